//! Colours and escapes text for output. Names and labels come from the input, and must stay plain text.

use std::fmt::Display;

use anstyle::{AnsiColor, Style};
pub use fairlead_policy_analysis::text::{addresses, count};

pub const GOOD: Style = AnsiColor::Green.on_default().bold();
pub const BAD: Style = AnsiColor::Red.on_default().bold();
pub const CAUTION: Style = AnsiColor::Yellow.on_default().bold();

pub fn paint(style: Style, text: impl Display) -> String {
    format!("{style}{text}{style:#}")
}

/// Escapes characters that would move a terminal's cursor or reorder its text.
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

/// Escapes text for a quoted Mermaid label.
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
