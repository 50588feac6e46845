//! Short names for things that outlive the process.

use std::fmt;

/// A hash that is the same on every platform and in every release, which `std`'s is not. It is
/// FNV-1a: good for telling names apart, and no defence against chosen collisions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Digest(u64);

impl Digest {
    pub fn of(text: &str) -> Self {
        let step = |hash: u64, byte: u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
        Self(text.bytes().fold(0xcbf2_9ce4_8422_2325, step))
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn matches_the_published_fnv_1a_vector() {
        assert_eq!(super::Digest::of("foobar").to_string(), "85944171f73967e8");
    }
}
