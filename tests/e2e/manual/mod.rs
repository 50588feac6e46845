//! The README and docs/: their examples run, their links lead somewhere, and what they name exists.
//!
//! A unit test, in `src/reference.rs`, keeps the command page equal to the help.

mod links;
pub mod metrics;
mod options;
mod readme;
mod workflow;

use std::fs;
use std::path::{Path, PathBuf};

use fairlead_testkit::repo_root;
use pulldown_cmark::{CodeBlockKind, Event, Options, Parser, Tag};
use walkdir::{DirEntry, WalkDir};

struct Page {
    path: PathBuf,
    text: String,
}

impl Page {
    fn read(path: impl AsRef<Path>) -> Self {
        let path = repo_root().join(path);
        Self {
            text: fs::read_to_string(&path).unwrap(),
            path,
        }
    }

    fn all() -> Vec<Self> {
        files(&repo_root(), "md").into_iter().map(Self::read).collect()
    }

    fn events(&self) -> Parser<'_> {
        Parser::new_ext(&self.text, Options::ENABLE_TABLES)
    }

    /// The language and the text of each block of code.
    fn blocks(&self) -> Vec<(String, String)> {
        let mut events = self.events();
        let mut blocks = Vec::new();
        while let Some(event) = events.next() {
            let language = match event {
                Event::Start(Tag::CodeBlock(CodeBlockKind::Fenced(language))) => language.to_string(),
                Event::Start(Tag::CodeBlock(CodeBlockKind::Indented)) => String::new(),
                _ => continue,
            };
            blocks.push((language, text_until_end(&mut events)));
        }
        blocks
    }

    /// Each span of code, and each line of a block.
    fn code(&self) -> Vec<String> {
        let spans = self.events().filter_map(|event| match event {
            Event::Code(code) => Some(code.to_string()),
            _ => None,
        });
        spans
            .chain(
                self.blocks()
                    .iter()
                    .flat_map(|(_, text)| text.lines().map(str::to_owned)),
            )
            .collect()
    }
}

/// The text of the heading or block of code that has just started.
fn text_until_end(events: &mut Parser<'_>) -> String {
    use pulldown_cmark::TagEnd::{CodeBlock, Heading};
    let inside = events.take_while(|event| !matches!(event, Event::End(CodeBlock | Heading(_))));
    let texts = inside.filter_map(|event| match event {
        Event::Text(text) | Event::Code(text) => Some(text.to_string()),
        _ => None,
    });
    texts.collect()
}

fn files(dir: &Path, extension: &str) -> Vec<PathBuf> {
    let is_ours = |entry: &DirEntry| {
        ![".git", "target", "dist"]
            .iter()
            .any(|name| entry.file_name() == *name)
    };
    let entries = WalkDir::new(dir)
        .sort_by_file_name()
        .into_iter()
        .filter_entry(is_ours);
    let paths = entries.map(|entry| entry.unwrap().into_path());
    let found: Vec<_> = paths
        .filter(|path| path.extension().is_some_and(|found| found == extension))
        .collect();
    assert!(!found.is_empty(), "{} has no .{extension} file", dir.display());
    found
}

/// Runs of letters, digits, `_` and `-`.
fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|letter: char| !is_in_word(letter))
        .filter(|word| !word.is_empty())
}

fn is_in_word(letter: char) -> bool {
    letter.is_alphanumeric() || "_-".contains(letter)
}
