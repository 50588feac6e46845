//! Reads the table back from the kernel.

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;

use fairlead_netlink::{Attributes, NETFILTER_HEADER, Request, flags};

use super::{FEATURE, IN_TABLE, Kernel, message_type};
use crate::Error;
use crate::loopback::DEFAULT_SIZE;
use crate::peer_sets::is_peer_set;
use crate::probe::ChainName;
use crate::state::{
    BaseChain, ChainState, Element, Expression, SetDefinition, SetState, TableState, Value, Verdict,
};
use crate::uapi::*;

const MAX_ELEMENT_DUMPS: usize = 6;

impl Kernel {
    pub(super) fn read_table(&mut self) -> Result<TableState, Error> {
        let tables = self.list(NFT_MSG_GETTABLE, None, |table| {
            Some(table.be32(NFTA_TABLE_FLAGS).unwrap_or_default())
        });
        let tables = tables.map_err(|cause| Error::new("list the nftables tables", &cause, Some(FEATURE)))?;
        let Some(&flags) = tables.first() else {
            return Ok(TableState::default());
        };
        self.contents(flags)
            .map_err(|cause| Error::new("read the nftables table", &cause, None))
    }

    /// Returns the number of packets that the counters of one chain have seen.
    pub fn packets(&mut self, chain: &str) -> io::Result<u64> {
        let counts = self.list(NFT_MSG_GETRULE, Some((NFTA_RULE_CHAIN, chain)), |rule| {
            let counter = rule
                .nested(NFTA_RULE_EXPRESSIONS)
                .entries()
                .find(|expression| expression.text(NFTA_EXPR_NAME) == Some("counter"))?;
            counter
                .nested(NFTA_EXPR_DATA)
                .array(NFTA_COUNTER_PACKETS)
                .map(u64::from_be_bytes)
        })?;
        Ok(counts.into_iter().sum())
    }

    pub(super) fn rule_handles(&mut self, chain: &str) -> io::Result<Vec<[u8; 8]>> {
        self.list(NFT_MSG_GETRULE, Some((NFTA_RULE_CHAIN, chain)), |rule| {
            rule.array(NFTA_RULE_HANDLE)
        })
    }

    /// Lists the chains of every table, in every family.
    pub fn all_chains(&mut self) -> Result<Vec<ChainName>, Error> {
        let request = Request::one(
            message_type(NFT_MSG_GETCHAIN),
            flags::DUMP,
            &netfilter_header(NFPROTO_UNSPEC, 0),
            |_| {},
        );
        let chains = self.socket.dump(&request, |message| {
            let chain = message.attributes(NETFILTER_HEADER);
            Some(ChainName {
                table: chain.text(IN_TABLE)?.into(),
                chain: chain.text(NFTA_CHAIN_NAME)?.into(),
            })
        });
        chains.map_err(|cause| Error::new("list the nftables chains", &cause, Some(FEATURE)))
    }

    fn contents(&mut self, flags: u32) -> io::Result<TableState> {
        let chains = self.list(NFT_MSG_GETCHAIN, None, |chain| {
            Some((
                chain.text(NFTA_CHAIN_NAME)?.to_owned(),
                ChainState {
                    base: base(chain),
                    rules: Arc::default(),
                },
            ))
        })?;
        let mut state = TableState {
            flags: Some(flags),
            chains: chains.into_iter().collect(),
            ..TableState::default()
        };
        // A dump of the whole table starts again from its first rule for each message, which is quadratic.
        for (name, chain) in &mut state.chains {
            let rules = self.list(NFT_MSG_GETRULE, Some((NFTA_RULE_CHAIN, name)), |rule| {
                let expressions = rule.nested(NFTA_RULE_EXPRESSIONS).entries();
                Some(expressions.map(expression).collect())
            })?;
            chain.rules = Arc::new(rules);
        }
        let sets = self.list(NFT_MSG_GETSET, None, |set| {
            let number = |attribute| set.be32(attribute).unwrap_or_default();
            let size = set.nested(NFTA_SET_DESC).be32(NFTA_SET_DESC_SIZE);
            let definition = SetDefinition {
                flags: number(NFTA_SET_FLAGS),
                key_type: number(NFTA_SET_KEY_TYPE),
                key_length: number(NFTA_SET_KEY_LEN),
                size: size.filter(|size| *size != DEFAULT_SIZE).unwrap_or_default(),
            };
            // An anonymous set is part of its rule, and goes with it.
            if definition.flags & SetDefinition::ANONYMOUS != 0 {
                return None;
            }
            Some((set.text(NFTA_SET_NAME)?.to_owned(), definition))
        })?;
        for (name, definition) in sets {
            // Traffic fills the other dynamic sets, so their elements are no part of the rules.
            let elements = if definition.flags & SetDefinition::DYNAMIC == 0 || is_peer_set(&name) {
                Arc::new(self.elements(&name)?)
            } else {
                Arc::default()
            };
            state.sets.insert(name, SetState { definition, elements });
        }
        Ok(state)
    }

    /// A dump that takes several messages resumes by position. It skips elements, and does not say so, if the
    /// kernel resizes the set or collects deleted elements meanwhile. So it counts once two dumps agree.
    pub fn elements(&mut self, set: &str) -> io::Result<BTreeSet<Element>> {
        let mut previous = None;
        for _ in 0..MAX_ELEMENT_DUMPS {
            let lists = self.element_lists(set)?;
            let is_one_message = lists.len() <= 1;
            let elements: BTreeSet<_> = lists.into_iter().flatten().collect();
            if is_one_message || previous.as_ref() == Some(&elements) {
                return Ok(elements);
            }
            previous = Some(elements);
        }
        Err(io::Error::other(format!("the set {set} keeps changing")))
    }

    /// Reads a set that may change all the time, and so may miss some elements. One that is gone has none.
    pub fn changing_elements(&mut self, set: &str) -> io::Result<Vec<Element>> {
        match self.element_lists(set) {
            Err(error) if error.raw_os_error() == Some(ENOENT) => Ok(Vec::new()),
            lists => Ok(lists?.into_iter().flatten().collect()),
        }
    }

    fn element_lists(&mut self, set: &str) -> io::Result<Vec<Vec<Element>>> {
        self.list(NFT_MSG_GETSETELEM, Some((NFTA_SET_ELEM_LIST_SET, set)), |list| {
            let entries = list.nested(NFTA_SET_ELEM_LIST_ELEMENTS).entries();
            Some(entries.filter_map(element).collect())
        })
    }

    fn list<T>(
        &mut self,
        message: u16,
        filter: Option<(u16, &str)>,
        parse: impl Fn(Attributes<'_>) -> Option<T>,
    ) -> io::Result<Vec<T>> {
        let table = self.table;
        let request = Request::one(
            message_type(message),
            flags::DUMP,
            &table.header(),
            |attributes| {
                attributes.text(IN_TABLE, table.name);
                if let Some((attribute, name)) = filter {
                    attributes.text(attribute, name);
                }
            },
        );
        // Dumps of tables and chains ignore the filter.
        self.socket.dump(&request, |message| {
            let attributes = message.attributes(NETFILTER_HEADER);
            if attributes.text(IN_TABLE) != Some(table.name) {
                return None;
            }
            parse(attributes)
        })
    }
}

fn base(chain: Attributes<'_>) -> Option<BaseChain> {
    let hook = chain.nested(NFTA_CHAIN_HOOK);
    Some(BaseChain {
        kind: chain.text(NFTA_CHAIN_TYPE)?.into(),
        hook: hook.be32(NFTA_HOOK_HOOKNUM)?,
        priority: hook.be32(NFTA_HOOK_PRIORITY)?.cast_signed(),
        policy: chain.be32(NFTA_CHAIN_POLICY)?,
        device: hook.text(NFTA_HOOK_DEV).map(Into::into),
    })
}

fn expression(expression: Attributes<'_>) -> Expression {
    let name = expression.text(NFTA_EXPR_NAME).unwrap_or_default();
    let value = |attribute, bytes: &[u8]| match (name, attribute) {
        ("immediate", NFTA_IMMEDIATE_DATA)
        | ("cmp", NFTA_CMP_DATA)
        | ("bitwise", NFTA_BITWISE_MASK | NFTA_BITWISE_XOR) => {
            let data = Attributes(bytes);
            verdict(data).map_or_else(
                || Value::Data(data.get(NFTA_DATA_VALUE).unwrap_or_default().into()),
                Value::Verdict,
            )
        }
        ("dynset", NFTA_DYNSET_EXPR) => crate::encode::flows::normalized(Attributes(bytes)),
        _ => Value::Plain(bytes.into()),
    };
    // What a counter has counted is no part of the rule.
    let attributes = expression
        .nested(NFTA_EXPR_DATA)
        .iter()
        .filter(|_| name != "counter")
        // The kernel lists a timeout of zero for a set that has none, and would refuse it in a restored rule.
        .filter(|attribute| name != "dynset" || *attribute != (NFTA_DYNSET_TIMEOUT, &[0_u8; 8][..]))
        .map(|(attribute, bytes)| (attribute, value(attribute, bytes)));
    Expression {
        name: name.into(),
        attributes: attributes.collect(),
    }
}

fn verdict(data: Attributes<'_>) -> Option<Verdict> {
    let verdict = data.nested(NFTA_DATA_VERDICT);
    Some(Verdict {
        code: verdict.be32(NFTA_VERDICT_CODE)?.cast_signed(),
        chain: verdict.text(NFTA_VERDICT_CHAIN).map(Into::into),
    })
}

fn element(element: Attributes<'_>) -> Option<Element> {
    let key = element
        .nested(NFTA_SET_ELEM_KEY)
        .get(NFTA_DATA_VALUE)
        .unwrap_or_default();
    let flags = element.be32(NFTA_SET_ELEM_FLAGS).unwrap_or_default();
    // `nft` starts an interval set with an end at zero, which means nothing.
    let is_padding = flags == Element::INTERVAL_END && key.iter().all(|byte| *byte == 0);
    if is_padding {
        return None;
    }
    Some(Element {
        key: key.into(),
        flags,
        verdict: verdict(element.nested(NFTA_SET_ELEM_DATA)).map(Box::new),
    })
}
