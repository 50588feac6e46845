use std::time::Duration;

use super::server::*;
use crate::cluster::resources::local_pods;

fn two_pages(second: impl Fn(&[Request]) -> Answer + Send + 'static) -> Server {
    Server::start(move |request, earlier| match request.parameter("continue") {
        _ if request.is_watch() => Answer::Watch(String::new()),
        Some(_) => second(earlier),
        None => page(7, [pod("a", 1)], "more%2F"),
    })
}

fn is_second_page(request: &Request) -> bool {
    request.parameter("continue") == Some("more%252F")
}

#[test]
fn a_single_list_has_all_its_pages_or_fails() {
    let fetch = |second: fn(&[Request]) -> Answer| {
        let server = two_pages(second);
        let pods = server.run(local_pods(&server.client, "n1").fetch());
        pods.map(|pods| pods.len()).map_err(|error| error.to_string())
    };
    assert_eq!(fetch(|_| page(7, [pod("b", 1)], "")), Ok(2));
    let throttled_once = |earlier: &[Request]| match earlier.iter().any(is_second_page) {
        true => page(7, [pod("b", 1)], ""),
        false => Answer::Throttled { retry_after: 0 },
    };
    assert_eq!(fetch(throttled_once), Ok(2));
    let cut_short = fetch(|_| Answer::Body(r#"{"items":[{}"#.into())).unwrap_err();
    assert!(cut_short.starts_with("cannot list local-pods"), "{cut_short}");
    let expired = fetch(|_| Answer::Status(410)).unwrap_err();
    assert_eq!(
        expired,
        "cannot list local-pods: the API server answered 410: refused"
    );
}

#[test]
fn requests_name_the_program_and_lists_are_paged_and_compressed() {
    let server = two_pages(|_| page(7, [pod("b", 1)], ""));
    let collected = server.follow(&local_pods(&server.client, "n1"), 1);
    assert_eq!(listed_pods(&collected.changes[0]), ["a", "b"]);
    assert_eq!(
        server
            .requests(|request| !request.head.contains("user-agent: fairlead/0."))
            .len(),
        0
    );
    let pages = server.requests(Request::is_page);
    assert_eq!(pages.len(), 2);
    for page in pages {
        assert!(page.head.contains("accept-encoding: gzip"), "{page:?}");
        assert_eq!(page.parameter("limit"), Some("500"));
        assert_eq!(page.parameter("fieldSelector"), Some("spec.nodeName%3Dn1"));
        // With nothing seen yet, any version of the cache could be older than the rules in force.
        assert_eq!(page.parameter("resourceVersion"), None);
    }
}

#[test]
fn a_throttled_page_is_reported_and_asked_for_again_after_retry_after() {
    let server = two_pages(|earlier| match earlier.iter().any(is_second_page) {
        true => page(7, [pod("b", 1)], ""),
        false => Answer::Throttled { retry_after: 2 },
    });
    let collected = server.follow(&local_pods(&server.client, "n1"), 1);
    assert_eq!(listed_pods(&collected.changes[0]), ["a", "b"]);
    assert_eq!(
        collected.failures,
        ["the API server answered 429: too many requests"]
    );
    let pages = server.requests(Request::is_page);
    assert_eq!(
        pages.iter().map(is_second_page).collect::<Vec<_>>(),
        [false, true, true]
    );
    assert!(pages[2].time - pages[1].time >= Duration::from_secs(2));
}

#[test]
fn a_list_whose_continue_token_keeps_expiring_is_reported_and_ends() {
    let server = Server::start(|request, _| match request.parameter("limit") {
        _ if request.parameter("continue").is_some() => Answer::Status(410),
        Some("8000") => page(7, [pod("a", 1), pod("b", 1)], ""),
        _ => page(7, [pod("deleted-meanwhile", 1)], "more"),
    });
    let collected = server.follow(&local_pods(&server.client, "n1"), 1);
    assert_eq!(listed_pods(&collected.changes[0]), ["a", "b"]);
    assert_eq!(collected.failures, ["the API server answered 410: refused"; 2]);
}

#[test]
fn a_relist_comes_from_the_cache_only_if_that_is_not_behind() {
    for (cache, expected) in [(9, Some("9")), (8, None)] {
        let server = Server::start(move |request, _| match request {
            _ if request.is_watch() => {
                Answer::Watch(event("ADDED", &pod("a", 9)) + &event("ERROR", &status(410)))
            }
            _ if request.is_version_check() => page(cache, [], ""),
            _ => page(7, [], ""),
        });
        let collected = server.follow(&local_pods(&server.client, "n1"), 3);
        assert_eq!((collected.failures.len(), collected.stale), (0, 2));
        let relist = &server.requests(Request::is_page)[1];
        assert_eq!(relist.parameter("resourceVersion"), expected);
        assert_eq!(
            (relist.is_from_cache(), relist.parameter("limit")),
            (expected.is_some(), Some("500"))
        );
    }
}
