//! What iptables-nft last printed for each chain, and when that still holds. Pure: it is handed the time.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::rule::Rule;

/// Forgets chains that are gone, and shows in time if the programs have stopped working.
const LIFETIME: Duration = Duration::from_secs(600);

pub struct Listings<Imprint>(BTreeMap<(String, String), Listing<Imprint>>);

struct Listing<Imprint> {
    imprint: Imprint,
    rules: Vec<Rule>,
    made: Instant,
}

impl<Imprint> Default for Listings<Imprint> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<Imprint: PartialEq> Listings<Imprint> {
    /// The rules of a chain that has this imprint now, if they are known.
    pub fn recall(&mut self, table: &str, chain: &str, imprint: &Imprint, now: Instant) -> Option<Vec<Rule>> {
        self.0.retain(|_, listing| now < listing.made + LIFETIME);
        let listing = self.0.get(&(table.into(), chain.into()))?;
        (listing.imprint == *imprint).then(|| listing.rules.clone())
    }

    pub fn keep(&mut self, table: &str, chain: &str, imprint: Imprint, rules: &[Rule], now: Instant) {
        self.0.insert(
            (table.into(), chain.into()),
            Listing {
                imprint,
                rules: rules.into(),
                made: now,
            },
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_listing_holds_for_its_own_chain_and_imprint_and_not_for_ever() {
        let (mut listings, start, rules) = (
            Listings::default(),
            Instant::now(),
            vec![Rule::parse("-j RETURN")],
        );
        listings.keep("nat", "A", 1, &rules, start);
        assert_eq!(listings.recall("nat", "A", &1, start + LIFETIME / 2), Some(rules));
        assert_eq!(listings.recall("nat", "A", &2, start), None);
        assert_eq!(listings.recall("nat", "B", &1, start), None);
        assert_eq!(listings.recall("filter", "A", &1, start), None);
        assert_eq!(listings.recall("nat", "A", &1, start + LIFETIME), None);
    }
}
