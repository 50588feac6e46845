//! Follows the kernel's notifications of nftables changes, which cover iptables-nft but not iptables-legacy.

use std::io;

use fairlead_netlink::{Message, NETFILTER_HEADER, NFTABLES_GROUP, Subscription};

// From linux/netfilter.h, linux/netfilter/nfnetlink.h and linux/netfilter/nf_tables.h.
const NFPROTO_IPV4: u8 = 2;
const NFNL_SUBSYS_NFTABLES: u8 = 10;
const NFT_MSG_NEWTABLE: u8 = 0;
const NFT_MSG_DELTABLE: u8 = 2;
const NFT_MSG_NEWCHAIN: u8 = 3;
const NFT_MSG_DELCHAIN: u8 = 5;
const NFT_MSG_NEWRULE: u8 = 6;
const NFT_MSG_DELRULE: u8 = 8;
/// `NFTA_TABLE_NAME`, `NFTA_CHAIN_TABLE` and `NFTA_RULE_TABLE` all have this value.
const NFTA_TABLE: u16 = 1;
const NFTA_CHAIN_NAME: u16 = 3;
const NFTA_RULE_CHAIN: u16 = 2;

/// Listens for changes to some chains of one IPv4 table.
pub struct Monitor {
    subscription: Subscription,
    filter: Filter,
}

impl Monitor {
    /// Changes from now on are queued, so open this before the first read of the rules.
    pub fn open(table: &'static str, chains: &'static [&'static str]) -> io::Result<Self> {
        Ok(Self {
            subscription: Subscription::open(NFTABLES_GROUP)?,
            filter: Filter { table, chains },
        })
    }

    /// Blocks until one of the chains may have changed. Meanwhile it calls `on_change` for each change to any IPv4
    /// table, chain or rule.
    pub fn wait(&mut self, on_change: impl Fn()) -> io::Result<()> {
        self.subscription.wait_for(|message| {
            if is_ipv4_change(message) {
                on_change();
            }
            self.filter.matches(message)
        })
    }
}

fn is_ipv4_change(message: Message<'_>) -> bool {
    let [subsystem, command] = message.kind.to_be_bytes();
    subsystem == NFNL_SUBSYS_NFTABLES
        && (NFT_MSG_NEWTABLE..=NFT_MSG_DELRULE).contains(&command)
        && message.payload.first() == Some(&NFPROTO_IPV4)
}

struct Filter {
    table: &'static str,
    chains: &'static [&'static str],
}

impl Filter {
    fn matches(&self, message: Message<'_>) -> bool {
        let chain_attribute = match message.kind.to_be_bytes() {
            [NFNL_SUBSYS_NFTABLES, NFT_MSG_NEWTABLE | NFT_MSG_DELTABLE] => None,
            [NFNL_SUBSYS_NFTABLES, NFT_MSG_NEWCHAIN | NFT_MSG_DELCHAIN] => Some(NFTA_CHAIN_NAME),
            [NFNL_SUBSYS_NFTABLES, NFT_MSG_NEWRULE | NFT_MSG_DELRULE] => Some(NFTA_RULE_CHAIN),
            _ => return false,
        };
        let attributes = message.attributes(NETFILTER_HEADER);
        let is_our_chain = |attribute| {
            attributes
                .text(attribute)
                .is_some_and(|name| self.chains.contains(&name))
        };
        is_ipv4_change(message)
            && attributes.text(NFTA_TABLE) == Some(self.table)
            && chain_attribute.is_none_or(is_our_chain)
    }
}

#[cfg(test)]
mod tests {
    use fairlead_netlink::{Request, messages};

    use super::*;

    const NFPROTO_IPV6: u8 = 10;
    const NAT: Filter = Filter {
        table: "nat",
        chains: &["POSTROUTING"],
    };

    fn matches(kind: u8, family: u8, table: &str, chain: Option<(u16, &str)>) -> bool {
        let kind = u16::from_be_bytes([NFNL_SUBSYS_NFTABLES, kind]);
        let request = Request::one(kind, 0, &[family, 0, 0, 0], |attributes| {
            attributes.text(NFTA_TABLE, table);
            if let Some((attribute, name)) = chain {
                attributes.text(attribute, name);
            }
        });
        messages(&request.numbered_from(0).unwrap()).any(|message| NAT.matches(message))
    }

    #[test]
    fn only_the_given_table_and_chains_match() {
        let deleted_rule =
            |family, table, chain| matches(NFT_MSG_DELRULE, family, table, Some((NFTA_RULE_CHAIN, chain)));
        assert!(deleted_rule(NFPROTO_IPV4, "nat", "POSTROUTING"));
        assert!(matches(
            NFT_MSG_NEWCHAIN,
            NFPROTO_IPV4,
            "nat",
            Some((NFTA_CHAIN_NAME, "POSTROUTING"))
        ));
        assert!(matches(NFT_MSG_DELTABLE, NFPROTO_IPV4, "nat", None));
        assert!(!deleted_rule(NFPROTO_IPV4, "nat", "KUBE-POSTROUTING"));
        assert!(!deleted_rule(NFPROTO_IPV4, "mangle", "POSTROUTING"));
        assert!(!deleted_rule(NFPROTO_IPV6, "nat", "POSTROUTING"));
    }
}
