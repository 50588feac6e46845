//! The kernel's announcements of nftables changes, which cover iptables-nft but not iptables-legacy.

use std::io;

use fairlead_netlink::{Message, NETFILTER_HEADER, NFTABLES_GROUP, Subscription};

use crate::nftables::{NFTA_CHAIN_NAME, NFTA_RULE_CHAIN, NFTA_TABLE};

const NFNL_SUBSYS_NFTABLES: u8 = 10;
const NFPROTO_IPV4: u8 = 2;

/// Listens for changes to some chains of one IPv4 table.
pub struct Monitor {
    subscription: Subscription,
    interest: Interest,
}

impl Monitor {
    /// Changes from now on are queued, so open this before the first read of the rules.
    pub fn open(table: &'static str, chains: &'static [&'static str]) -> io::Result<Self> {
        Ok(Self {
            subscription: Subscription::open(NFTABLES_GROUP)?,
            interest: Interest { table, chains },
        })
    }

    /// Blocks until one of the chains may have changed.
    pub fn wait(&mut self) -> io::Result<()> {
        self.subscription
            .wait_for(|message| self.interest.touched_by(message))
    }
}

struct Interest {
    table: &'static str,
    chains: &'static [&'static str],
}

impl Interest {
    fn touched_by(&self, message: Message<'_>) -> bool {
        // The NEW and DEL messages of each object, from `enum nf_tables_msg_types`.
        let chain_attribute = match message.kind.to_be_bytes() {
            [NFNL_SUBSYS_NFTABLES, 0 | 2] => None,
            [NFNL_SUBSYS_NFTABLES, 3 | 5] => Some(NFTA_CHAIN_NAME),
            [NFNL_SUBSYS_NFTABLES, 6 | 8] => Some(NFTA_RULE_CHAIN),
            _ => return false,
        };
        let attributes = message.attributes(NETFILTER_HEADER);
        let is_our_chain = |attribute| {
            attributes
                .text(attribute)
                .is_some_and(|name| self.chains.contains(&name))
        };
        message.payload.first() == Some(&NFPROTO_IPV4)
            && attributes.text(NFTA_TABLE) == Some(self.table)
            && chain_attribute.is_none_or(is_our_chain)
    }
}

#[cfg(test)]
mod tests {
    use fairlead_netlink::{Request, messages};

    use super::*;

    const NEW_CHAIN: u16 = 3;
    const DELETE_TABLE: u16 = 2;
    const DELETE_RULE: u16 = 8;
    const NAT: Interest = Interest {
        table: "nat",
        chains: &["POSTROUTING"],
    };

    fn is_heard(kind: u16, family: u8, names: &[(u16, &str)]) -> bool {
        let request = Request::one(0x0a00 | kind, 0, &[family, 0, 0, 0], |attributes| {
            names
                .iter()
                .for_each(|(attribute, name)| _ = attributes.text(*attribute, name));
        });
        messages(&request.numbered_from(0).unwrap()).any(|message| NAT.touched_by(message))
    }

    #[test]
    fn hears_only_of_its_own_table_and_chains() {
        assert!(is_heard(DELETE_RULE, 2, &[(1, "nat"), (2, "POSTROUTING")]));
        assert!(is_heard(NEW_CHAIN, 2, &[(1, "nat"), (3, "POSTROUTING")]));
        assert!(is_heard(DELETE_TABLE, 2, &[(1, "nat")]));
        assert!(!is_heard(DELETE_RULE, 2, &[(1, "nat"), (2, "KUBE-POSTROUTING")]));
        assert!(!is_heard(DELETE_RULE, 2, &[(1, "mangle"), (2, "POSTROUTING")]));
        assert!(!is_heard(DELETE_RULE, 10, &[(1, "nat"), (2, "POSTROUTING")]));
    }
}
