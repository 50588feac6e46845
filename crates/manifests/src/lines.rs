//! The lines on which fields are written. A second pass finds the few that are asked for, so that
//! no other field of a large dump has to carry its own.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ops::Range;

use serde_saphyr::granit_parser::{Event, Options, Parser};

use super::documents::MAX_NESTING;

/// A field, by the number of its document among those that are mappings, and its path in it.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct FieldPath {
    pub document: usize,
    pub path: String,
}

impl FieldPath {
    pub fn join(&self, field: &str) -> Self {
        let dot = if self.path.is_empty() || field.is_empty() {
            ""
        } else {
            "."
        };
        Self {
            document: self.document,
            path: format!("{}{dot}{field}", self.path),
        }
    }

    /// Itself, and then each thing that contains it.
    fn outwards(&self) -> impl Iterator<Item = Self> {
        let cuts = self.path.rmatch_indices(['.', '[']).map(|(position, _)| position);
        let ends = [self.path.len()].into_iter().chain(cuts).chain([0]);
        ends.map(|end| Self {
            document: self.document,
            path: self.path[..end].into(),
        })
    }
}

pub(super) struct Lines(BTreeMap<FieldPath, Option<u64>>);

struct Container {
    path_length: usize,
    next: Next,
    /// Whether anything in it is asked for.
    is_wanted: bool,
}

enum Next {
    Item(usize),
    Key,
    Value,
}

impl Lines {
    /// `item_spans` has, for each document, the places of its `items` where those are known.
    pub fn find<'a>(
        text: &str,
        item_spans: &[Vec<Range<usize>>],
        field_paths: impl Iterator<Item = &'a FieldPath>,
    ) -> Self {
        let mut lines = Self(
            field_paths
                .flat_map(FieldPath::outwards)
                .map(|field_path| (field_path, None))
                .collect(),
        );
        let (mut here, mut stack) = (FieldPath::default(), Vec::<Container>::new());
        let Some(last_document) = lines
            .0
            .last_key_value()
            .map(|(field_path, _)| field_path.document)
        else {
            return lines;
        };
        let text = lines.without_unwanted_items(text, item_spans);
        let mut options = Options::default();
        options.block_nesting_limit = MAX_NESTING;
        options.flow_nesting_limit = MAX_NESTING;
        for (event, span) in Parser::new_from_str_with_options(&text, options).map_while(Result::ok) {
            let (opens, key) = match &event {
                Event::MappingStart { .. } => (Some(Next::Key), None),
                Event::SequenceStart { .. } => (Some(Next::Item(0)), None),
                Event::Scalar { value, .. } => (None, Some(value)),
                Event::Alias { .. } => (None, None),
                Event::MappingEnd { .. } | Event::SequenceEnd { .. } => {
                    stack.pop();
                    here.document +=
                        usize::from(stack.is_empty() && matches!(event, Event::MappingEnd { .. }));
                    if here.document > last_document {
                        break;
                    }
                    continue;
                }
                _ => continue,
            };
            let in_scope = match stack.last_mut() {
                None => {
                    here.path.clear();
                    matches!(opens, Some(Next::Key))
                }
                Some(parent) if parent.is_wanted => {
                    parent.step(&mut here, key.map(|key| &**key));
                    true
                }
                Some(_) => false,
            };
            // A key comes before its value, and so gives the line.
            let line = in_scope.then(|| lines.0.get_mut(&here)).flatten();
            let is_wanted = line
                .map(|line| line.get_or_insert(span.start.line() as u64))
                .is_some();
            stack.extend(opens.map(|next| Container {
                path_length: here.path.len(),
                next,
                is_wanted,
            }));
        }
        lines
    }

    /// For a field that is absent or comes from an alias, that of the nearest thing around it.
    pub fn of(&self, field_path: &FieldPath) -> Option<u64> {
        field_path
            .outwards()
            .find_map(|field_path| *self.0.get(&field_path)?)
    }

    /// The parser is slow, and most of a dump is pods that nothing is asked about. Their line breaks stay.
    fn without_unwanted_items<'a>(&self, text: &'a str, item_spans: &[Vec<Range<usize>>]) -> Cow<'a, str> {
        let (mut shortened, mut done) = (String::new(), 0);
        for (document, spans) in item_spans.iter().enumerate() {
            for (index, span) in spans.iter().enumerate() {
                if !self.0.contains_key(&FieldPath {
                    document,
                    path: format!("items[{index}]"),
                }) {
                    shortened.extend([&text[done..span.start], "{}"]);
                    let breaks = text[span.clone()]
                        .bytes()
                        .filter(|byte| matches!(byte, b'\r' | b'\n'));
                    shortened.extend(breaks.map(char::from));
                    done = span.end;
                }
            }
        }
        if done == 0 {
            text.into()
        } else {
            (shortened + &text[done..]).into()
        }
    }
}

impl Container {
    /// Moves `here` to the node that comes next.
    fn step(&mut self, here: &mut FieldPath, scalar: Option<&str>) {
        if !matches!(self.next, Next::Value) {
            here.path.truncate(self.path_length);
        }
        self.next = match self.next {
            Next::Item(index) => {
                here.path += &format!("[{index}]");
                Next::Item(index + 1)
            }
            Next::Key => {
                *here = here.join(&scalar.unwrap_or("?").escape_debug().to_string());
                Next::Value
            }
            Next::Value => Next::Key,
        };
    }
}
