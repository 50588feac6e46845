//! Relative links, and their anchors as GitHub makes them.

use pulldown_cmark::{Event, Tag};

use super::{Page, is_in_word, text_until_end};

#[test]
fn every_relative_link_and_anchor_resolves() {
    let mut broken = Vec::new();
    for page in Page::all() {
        let dead = links(&page).into_iter().filter(|link| !resolves(&page, link));
        broken.extend(dead.map(|link| format!("{}: {link}", page.path.display())));
    }
    assert!(broken.is_empty(), "{broken:#?}");
}

#[test]
fn the_readme_leads_to_every_page() {
    let links = links(&Page::read("README.md"));
    for page in Page::all()
        .iter()
        .filter(|page| page.path.parent().unwrap().ends_with("docs"))
    {
        assert!(
            links.iter().any(|link| page.path.ends_with(link)),
            "no link to {}",
            page.path.display()
        );
    }
}

fn links(page: &Page) -> Vec<String> {
    let targets = page.events().filter_map(|event| match event {
        Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) => Some(dest_url.to_string()),
        _ => None,
    });
    targets.filter(|target| !target.contains(':')).collect()
}

fn resolves(from: &Page, link: &str) -> bool {
    let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
    let path = if file.is_empty() {
        from.path.clone()
    } else {
        from.path.with_file_name(file)
    };
    path.exists() && (anchor.is_empty() || anchors(&Page::read(path)).iter().any(|found| found == anchor))
}

fn anchors(page: &Page) -> Vec<String> {
    let mut events = page.events();
    let mut anchors = Vec::new();
    while events.any(|event| matches!(event, Event::Start(Tag::Heading { .. }))) {
        let title = text_until_end(&mut events).to_lowercase().replace(' ', "-");
        anchors.push(title.replace(|letter| !is_in_word(letter), ""));
    }
    anchors
}
