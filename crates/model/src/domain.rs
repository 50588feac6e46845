//! The entries of a `domainNames` peer.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

const WILDCARD: &str = "*.";

/// A domain name, or `*.` and a domain name. It is kept in lower case, without a final dot.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct DomainPattern(Arc<str>);

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not a domain name such as api.example.com or *.example.com")]
pub struct InvalidDomain(String);

impl DomainPattern {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Whether the pattern matches a name, whatever its case, with or without a final dot. A wildcard stands
    /// for one or more labels.
    pub fn matches(&self, name: &str) -> bool {
        let name = name.strip_suffix('.').unwrap_or(name);
        self.matches_labels(name.split('.').map(str::as_bytes))
    }

    /// As [`Self::matches`], for a name from a DNS message, in which a label may hold a dot.
    pub fn matches_labels<'a>(&self, mut labels: impl DoubleEndedIterator<Item = &'a [u8]>) -> bool {
        let parent = self.0.strip_prefix(WILDCARD);
        let has_suffix = parent.unwrap_or(&self.0).rsplit('.').all(|ours| {
            let theirs = labels.next_back();
            theirs.is_some_and(|theirs| theirs.eq_ignore_ascii_case(ours.as_bytes()))
        });
        has_suffix
            && match labels.next_back() {
                Some(label) => parent.is_some() && !label.is_empty(),
                None => parent.is_none(),
            }
    }
}

impl FromStr for DomainPattern {
    type Err = InvalidDomain;

    /// Accepts what the API server accepts.
    fn from_str(text: &str) -> Result<Self, InvalidDomain> {
        let pattern = text.strip_suffix('.').unwrap_or(text);
        let name = pattern.strip_prefix(WILDCARD).unwrap_or(pattern);
        if name.contains('.') && name.split('.').map(str::as_bytes).all(is_label) {
            Ok(Self(pattern.to_ascii_lowercase().into()))
        } else {
            Err(InvalidDomain(text.into()))
        }
    }
}

impl TryFrom<String> for DomainPattern {
    type Error = InvalidDomain;

    fn try_from(text: String) -> Result<Self, InvalidDomain> {
        text.parse()
    }
}

impl fmt::Display for DomainPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

fn is_label(label: &[u8]) -> bool {
    let Some((first, rest)) = label.split_first() else {
        return false;
    };
    // The schema's range for the first character is `A-z`, which takes in `_` and five other signs.
    matches!(first, b'0'..=b'9' | b'A'..=b'z')
        && (rest.iter()).all(|byte| byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_'))
        && rest.last().is_none_or(u8::is_ascii_alphanumeric)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pattern(text: &str) -> DomainPattern {
        text.parse().unwrap()
    }

    #[test]
    fn reads_what_the_api_server_accepts() {
        for good in ["a.b", "*.a.b.", "192.0.2.1", "^.test", "_sip._tcp.a-b.test"] {
            assert!(good.parse::<DomainPattern>().is_ok(), "{good}");
        }
        let wildcards = ["*", "*.com", "a.*.com", "*a.b.com", "*.*.a.b"];
        let names = [
            "", ".", "com", "com.", "a..b", "a.b..", "-a.b", "a-.b", "é.fr", "a b.c",
        ];
        for bad in wildcards.into_iter().chain(names) {
            assert!(bad.parse::<DomainPattern>().is_err(), "{bad}");
        }
        assert_eq!(pattern("*.Example.COM.").as_str(), "*.example.com");
    }

    #[test]
    fn a_name_matches_itself_and_a_wildcard_matches_further_labels() {
        for (name, expected) in [
            ("example.com", [true, false]),
            ("EXAMPLE.Com.", [true, false]),
            ("www.example.com", [false, true]),
            ("a.b.Example.com.", [false, true]),
            ("badexample.com", [false, false]),
            ("example.com.test", [false, false]),
            (".example.com", [false, false]),
            ("com", [false, false]),
        ] {
            let found = ["example.com", "*.example.com"].map(|text| pattern(text).matches(name));
            assert_eq!(found, expected, "{name}");
        }
    }

    #[test]
    fn a_dot_inside_a_label_separates_nothing() {
        let matches = |labels: &[&str]| {
            pattern("*.example.com").matches_labels(labels.iter().map(|label| label.as_bytes()))
        };
        assert!(matches(&["a", "example", "com"]));
        assert!(!matches(&["a.example", "com"]));
    }
}
