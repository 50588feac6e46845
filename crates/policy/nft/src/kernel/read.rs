//! Reading the table back.

use std::io;
use std::sync::Arc;

use fairlead_netlink::{Attributes, NETFILTER_HEADER, Request, flags};

use super::{FEATURE, HEADER, IN_TABLE, Kernel, Object};
use crate::probe::ChainName;
use crate::state::{
    BaseChain, ChainState, Element, Expression, SetDefinition, SetState, TableState, Value, Verdict,
};
use crate::{Error, TABLE};

impl Kernel {
    pub(super) fn read_table(&mut self) -> Result<TableState, Error> {
        let tables = self.list(Object::Table, None, |table| {
            Some(table.be32(2).unwrap_or_default())
        });
        let tables = tables.map_err(|cause| Error::new("list the nftables tables", &cause, Some(FEATURE)))?;
        let Some(&flags) = tables.first() else {
            return Ok(TableState::default());
        };
        self.contents(flags)
            .map_err(|cause| Error::new("read the nftables table", &cause, None))
    }

    /// The packets that the counters of one chain have seen.
    pub fn packets(&mut self, chain: &str) -> io::Result<u64> {
        let counts = self.list(Object::Rule, Some(chain), |rule| {
            let counter = rule
                .nested(4)
                .entries()
                .find(|expression| expression.text(1) == Some("counter"))?;
            counter.nested(2).array(2).map(u64::from_be_bytes)
        })?;
        Ok(counts.into_iter().sum())
    }

    /// Those of every table, in every family.
    pub fn all_chains(&mut self) -> Result<Vec<ChainName>, Error> {
        let request = Request::one(Object::Chain.get(), flags::DUMP, &[0; NETFILTER_HEADER], |_| {});
        let chains = self.socket.dump(&request, |message| {
            let chain = message.attributes(NETFILTER_HEADER);
            Some(ChainName {
                table: chain.text(IN_TABLE)?.into(),
                chain: chain.text(3)?.into(),
            })
        });
        chains.map_err(|cause| Error::new("list the nftables chains", &cause, Some(FEATURE)))
    }

    fn contents(&mut self, flags: u32) -> io::Result<TableState> {
        let chains = self.list(Object::Chain, None, |chain| {
            Some((
                chain.text(3)?.to_owned(),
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
        let rules = self.list(Object::Rule, None, |rule| {
            Some((
                rule.text(2)?.to_owned(),
                rule.nested(4).entries().map(expression).collect(),
            ))
        })?;
        for (chain, rule) in rules {
            Arc::make_mut(&mut state.chains.entry(chain).or_default().rules).push(rule);
        }
        let sets = self.list(Object::Set, None, |set| {
            let number = |attribute| set.be32(attribute).unwrap_or_default();
            let definition = SetDefinition {
                flags: number(3),
                key_type: number(4),
                key_length: number(5),
            };
            // Such a set is part of its rule, and goes with it.
            (definition.flags & SetDefinition::ANONYMOUS == 0)
                .then_some((set.text(2)?.to_owned(), definition))
        })?;
        for (name, definition) in sets {
            // Packets fill such a set, so its elements are no part of the rules.
            if definition.flags & SetDefinition::DYNAMIC != 0 {
                state.sets.insert(
                    name,
                    SetState {
                        definition,
                        elements: Arc::default(),
                    },
                );
                continue;
            }
            let lists = self.list(Object::Elements, Some(&name), |list| {
                Some(list.nested(3).entries().filter_map(element).collect::<Vec<_>>())
            })?;
            state.sets.insert(
                name,
                SetState {
                    definition,
                    elements: Arc::new(lists.into_iter().flatten().collect()),
                },
            );
        }
        Ok(state)
    }

    fn list<T>(
        &mut self,
        object: Object,
        within: Option<&str>,
        parse: impl Fn(Attributes<'_>) -> Option<T>,
    ) -> io::Result<Vec<T>> {
        let request = Request::one(object.get(), flags::DUMP, &HEADER, |attributes| {
            attributes.text(IN_TABLE, TABLE);
            within
                .into_iter()
                .for_each(|set_or_chain| _ = attributes.text(2, set_or_chain));
        });
        // Dumps of tables and chains ignore the filter.
        self.socket.dump(&request, |message| {
            let attributes = message.attributes(NETFILTER_HEADER);
            (attributes.text(IN_TABLE) == Some(TABLE)).then(|| parse(attributes))?
        })
    }
}

fn base(chain: Attributes<'_>) -> Option<BaseChain> {
    let hook = chain.nested(4);
    Some(BaseChain {
        kind: chain.text(7)?.into(),
        hook: hook.be32(1)?,
        priority: hook.be32(2)?.cast_signed(),
        policy: chain.be32(5)?,
    })
}

fn expression(expression: Attributes<'_>) -> Expression {
    let name = expression.text(1).unwrap_or_default();
    let value = |attribute, bytes: &[u8]| match (name, attribute) {
        ("immediate", 2) | ("cmp", 3) | ("bitwise", 4 | 5) => {
            let data = Attributes(bytes);
            verdict(data).map_or_else(
                || Value::Data(data.get(1).unwrap_or_default().into()),
                Value::Verdict,
            )
        }
        _ => Value::Plain(bytes.into()),
    };
    // What a counter has counted is no part of the rule.
    let attributes = expression
        .nested(2)
        .iter()
        .filter(|_| name != "counter")
        .map(|(attribute, bytes)| (attribute, value(attribute, bytes)));
    Expression {
        name: name.into(),
        attributes: attributes.collect(),
    }
}

fn verdict(data: Attributes<'_>) -> Option<Verdict> {
    let verdict = data.nested(2);
    Some(Verdict {
        code: verdict.be32(1)?.cast_signed(),
        chain: verdict.text(2).map(Into::into),
    })
}

fn element(element: Attributes<'_>) -> Option<Element> {
    let (key, flags) = (
        element.nested(1).get(1).unwrap_or_default(),
        element.be32(3).unwrap_or_default(),
    );
    // `nft` starts an interval set with an end at zero, which means nothing.
    let is_padding = flags == Element::INTERVAL_END && key.iter().all(|byte| *byte == 0);
    (!is_padding).then(|| Element {
        key: key.into(),
        flags,
        verdict: verdict(element.nested(2)).map(Box::new),
    })
}
