//! The lines on which fields are written. A second pass finds the few that are asked for, so that
//! no other field of a large dump has to carry its own.

use std::collections::BTreeMap;

use serde_saphyr::granit_parser::{Event, Parser};

/// A field, by the number of its document among those that are mappings, and its path in it.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Spot {
    pub document: usize,
    pub path: String,
}

impl Spot {
    pub fn join(&self, field: &str) -> Self {
        let dot = if self.path.is_empty() || field.is_empty() { "" } else { "." };
        Self { document: self.document, path: format!("{}{dot}{field}", self.path) }
    }

    /// Itself, and then each thing that contains it.
    fn outwards(&self) -> impl Iterator<Item = Self> {
        let cuts = self.path.rmatch_indices(['.', '[']).map(|(position, _)| position);
        let ends = [self.path.len()].into_iter().chain(cuts).chain([0]);
        ends.map(|end| Self { document: self.document, path: self.path[..end].into() })
    }
}

pub(super) struct Lines(BTreeMap<Spot, Option<u64>>);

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
    pub fn find<'a>(text: &str, spots: impl Iterator<Item = &'a Spot>) -> Self {
        let mut lines = Self(spots.flat_map(Spot::outwards).map(|spot| (spot, None)).collect());
        let (mut here, mut stack) = (Spot::default(), Vec::<Container>::new());
        let Some(last_document) = lines.0.last_key_value().map(|(spot, _)| spot.document) else {
            return lines;
        };
        for (event, span) in Parser::new_from_str(text).map_while(Result::ok) {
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
            let is_wanted = line.map(|line| line.get_or_insert(span.start.line() as u64)).is_some();
            stack.extend(opens.map(|next| Container { path_length: here.path.len(), next, is_wanted }));
        }
        lines
    }

    /// For a field that is absent or comes from an alias, that of the nearest thing around it.
    pub fn of(&self, spot: &Spot) -> Option<u64> {
        spot.outwards().find_map(|spot| *self.0.get(&spot)?)
    }
}

impl Container {
    /// Moves `here` to the node that comes next.
    fn step(&mut self, here: &mut Spot, scalar: Option<&str>) {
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
