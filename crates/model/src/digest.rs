//! Short names for things that outlive the process.

use std::fmt;

use sha2::{Digest as _, Sha256};

/// The start of a SHA-256 hash. Tenants choose what is hashed, and none may be able to choose a
/// selector that takes the name of another's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Digest([u8; 10]);

impl Digest {
    pub fn of(text: &str) -> Self {
        let hash = Sha256::digest(text);
        Self(std::array::from_fn(|index| hash[index]))
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn names_never_change_between_releases() {
        assert_eq!(super::Digest::of("abc").to_string(), "ba7816bf8f01cfea4141");
    }
}
