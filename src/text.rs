//! Words for people. Names and labels come from the input, and stay plain text wherever they go.

use std::fmt::Display;

use anstyle::{AnsiColor, Style};
use fairlead_model::address::AddressSet;
use fairlead_model::labels::{Operator, Requirement};

pub const GOOD: Style = AnsiColor::Green.on_default().bold();
pub const BAD: Style = AnsiColor::Red.on_default().bold();
pub const CAUTION: Style = AnsiColor::Yellow.on_default().bold();
const SHOWN: usize = 4;

pub fn paint(style: Style, text: impl Display) -> String {
    format!("{style}{text}{style:#}")
}

/// Spells out what would move a terminal's cursor or reorder its text.
pub fn plain(text: impl Display) -> String {
    let is_active = |c: char| {
        c.is_control()
            || matches!(c, '\u{200e}'..='\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
    };
    escape(text, |c| is_active(c).then(|| c.escape_default().to_string()))
}

pub fn markdown(text: impl Display) -> String {
    escape(plain(text), |c| {
        (!is_inert(c)).then(|| format!("&#{};", u32::from(c)))
    })
}

/// For a quoted label.
pub fn mermaid(text: impl Display) -> String {
    escape(plain(text), |c| {
        (!is_inert(c)).then(|| format!("#{};", u32::from(c)))
    })
}

fn is_inert(c: char) -> bool {
    c.is_ascii_alphanumeric() || " -./,:;()".contains(c)
}

fn escape(text: impl Display, replacement: impl Fn(char) -> Option<String>) -> String {
    text.to_string()
        .chars()
        .map(|c| replacement(c).unwrap_or_else(|| c.into()))
        .collect()
}

/// The first few, and how many more there are.
pub fn some_of<T: Display>(items: impl IntoIterator<Item = T>) -> String {
    let mut items = items.into_iter();
    let shown = items
        .by_ref()
        .take(SHOWN)
        .map(|item| item.to_string())
        .collect::<Vec<_>>()
        .join(", ");
    match items.count() {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}

pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// By what it leaves out, where that is shorter.
pub fn addresses(set: &AddressSet) -> String {
    let everything = AddressSet::all();
    let families: AddressSet = everything
        .cidrs()
        .filter(|all| set.cidrs().any(|cidr| all.contains(&cidr)))
        .collect();
    let (whole, missing) = (
        if families == everything {
            "any address".into()
        } else {
            families.to_string()
        },
        families.difference(set),
    );
    match missing.cidrs().count() {
        0 => whole,
        gaps if gaps + 1 < set.cidrs().count() => format!("{whole} except {}", some_of(missing.cidrs())),
        _ => some_of(set.cidrs()),
    }
}

/// As `kubectl -l` writes them.
pub fn requirements<'a>(requirements: impl IntoIterator<Item = &'a Requirement>) -> String {
    let words = |Requirement { key, operator }: &Requirement| {
        let list = |values: &[String]| values.join(",");
        match operator {
            Operator::In(values) if values.len() == 1 => format!("{key}={}", list(values)),
            Operator::In(values) => format!("{key} in ({})", list(values)),
            Operator::NotIn(values) if values.len() == 1 => format!("{key}!={}", list(values)),
            Operator::NotIn(values) => format!("{key} notin ({})", list(values)),
            Operator::Exists => key.clone(),
            Operator::DoesNotExist => format!("!{key}"),
        }
    };
    requirements.into_iter().map(words).collect::<Vec<_>>().join(",")
}
