//! Decides which chains, jumps and ipsets are NPM's, and in which order they can be deleted. It does no I/O.

use fairlead_iptables::rule::Table;

use crate::error::Error;
use crate::netlink::Ipset;

/// The names of NPM's chains vary by version, and most end in a hash.
const CHAIN_PREFIX: &str = "AZURE-NPM";
const SET_PREFIX: &str = "azure-npm-";

pub(super) fn owns_chain(name: &str) -> bool {
    name.starts_with(CHAIN_PREFIX)
}

fn owns_set(name: &str) -> bool {
    name.strip_prefix(SET_PREFIX).is_some_and(|hash| {
        !hash.is_empty() && hash.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'z'))
    })
}

/// One transaction on one back end.
#[derive(Debug, Default)]
pub(super) struct Plan {
    /// Each entry is another program's chain, followed by a rule in it that jumps to a chain of NPM's.
    jumps: Vec<String>,
    chains: Vec<String>,
}

impl Plan {
    pub fn for_table(table: &Table) -> Result<Self, Error> {
        let jumps = table.rules.iter().filter(|(chain, rule)| {
            !owns_chain(chain)
                && rule
                    .target
                    .as_ref()
                    .is_some_and(|target| owns_chain(&target.name))
        });
        // A jump is deleted by its text, because kube-proxy may shift the rules' positions before we commit.
        let jumps = jumps.map(|(chain, rule)| {
            let jump = format!("{chain} {}", rule.spec);
            if rule.can_be_deleted() {
                Ok(jump)
            } else {
                Err(Error::UndeletableJump(jump))
            }
        });
        Ok(Self {
            jumps: jumps.collect::<Result<_, _>>()?,
            chains: table
                .user_chains
                .iter()
                .filter(|chain| owns_chain(chain))
                .cloned()
                .collect(),
        })
    }

    pub fn jumps(&self) -> usize {
        self.jumps.len()
    }

    pub fn chains(&self) -> usize {
        self.chains.len()
    }

    /// NPM's chains jump to one another, so all are flushed before any is deleted.
    pub fn lines(&self) -> Vec<String> {
        let steps = [("-D", &self.jumps), ("-F", &self.chains), ("-X", &self.chains)];
        steps
            .iter()
            .flat_map(|(verb, subjects)| subjects.iter().map(move |it| format!("{verb} {it}")))
            .collect()
    }
}

/// Returns the names of NPM's sets. Lists come first, because their members cannot be destroyed before them.
pub(super) fn sets_to_destroy(mut sets: Vec<Ipset>) -> Vec<String> {
    sets.sort_by_key(|set| !set.is_list);
    sets.into_iter()
        .map(|set| set.name)
        .filter(|name| owns_set(name))
        .collect()
}

#[cfg(test)]
mod tests {
    use fairlead_iptables::rule::parse_table;

    use super::*;

    fn plan(listing: &str) -> Result<Vec<String>, Error> {
        Plan::for_table(&parse_table(&format!("-P FORWARD ACCEPT\n{listing}")).unwrap())
            .map(|plan| plan.lines())
    }

    #[test]
    fn jumps_go_first_and_no_chain_goes_until_all_are_empty() {
        let listing = "-N AZURE-NPM\n-N AZURE-NPM-INRGESS-DROPS\n-N SITE\n\
                       -A FORWARD -m conntrack --ctstate NEW -j AZURE-NPM\n-A FORWARD -j SITE\n\
                       -A AZURE-NPM -j AZURE-NPM-INRGESS-DROPS\n-A AZURE-NPM -j SITE\n-A SITE -g AZURE-NPM\n";
        let lines = [
            "-D FORWARD -m conntrack --ctstate NEW -j AZURE-NPM",
            "-D SITE -g AZURE-NPM",
            "-F AZURE-NPM",
            "-F AZURE-NPM-INRGESS-DROPS",
            "-X AZURE-NPM",
            "-X AZURE-NPM-INRGESS-DROPS",
        ];
        assert_eq!(plan(listing).unwrap(), lines);
    }

    #[test]
    fn a_similar_name_or_a_comment_is_not_taken_for_npms() {
        let listing = "-N NOT-AZURE-NPM\n-N azure-npm\n-A FORWARD -j NOT-AZURE-NPM\n\
                       -A FORWARD -m comment --comment \"was -j AZURE-NPM\n-N AZURE-NPM\" -j ACCEPT\n";
        assert_eq!(plan(listing).unwrap(), [""; 0]);
    }

    #[test]
    fn a_jump_that_would_span_two_lines_is_refused() {
        let listing = "-N AZURE-NPM\n-A FORWARD -m comment --comment \"a\n-F INPUT\" -j AZURE-NPM\n";
        assert!(matches!(plan(listing), Err(Error::UndeletableJump(_))));
    }

    #[test]
    fn only_npms_sets_are_destroyed_and_lists_first() {
        let sets = [
            ("azure-npm-123", false),
            ("azure-npm-", false),
            ("azure-npm-my-set", false),
            ("azure-npm-Big", true),
            ("x-azure-npm-1", false),
            ("azure-npm-0az9", true),
        ];
        let sets = sets.map(|(name, is_list)| Ipset {
            name: name.into(),
            is_list,
        });
        assert_eq!(sets_to_destroy(sets.into()), ["azure-npm-0az9", "azure-npm-123"]);
    }
}
