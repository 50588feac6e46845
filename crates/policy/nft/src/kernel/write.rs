//! Committing operations as one batch, which the kernel applies whole or not at all.

use fairlead_netlink::{AttributeWriter, Request, flags};

use super::{FEATURE, HEADER, IN_TABLE, Kernel, Object, SUBSYSTEM};
use crate::diff::Operation;
use crate::ruleset::parent_chain;
use crate::state::{Element, Expression, SetDefinition, Value, Verdict};
use crate::{Error, TABLE};

const BATCH_BEGIN: u16 = 16;
const BATCH_END: u16 = 17;
const VERDICT_TYPE: u32 = 0xffff_ff00;
/// A list of elements must stay under 64 KiB, and the largest takes about 90 bytes.
const ELEMENTS_PER_MESSAGE: usize = 512;

pub(crate) struct Rejection {
    pub error: Error,
    /// The chain or set that the kernel objected to or, if it named none, the largest.
    pub object: Option<String>,
}

#[derive(PartialEq, Eq)]
enum Ending {
    Commit,
    /// A batch with no end is checked and then undone, which is how `nft --check` works.
    Abort,
}

impl Kernel {
    pub(super) fn send_batch(&mut self, operations: &[Operation<'_>]) -> Result<(), Rejection> {
        self.send(TABLE, operations, Ending::Commit)
    }

    /// The kernel makes every check of a commit, and keeps nothing.
    pub fn dry_run(&mut self, table: &str, operations: &[Operation<'_>]) -> Result<(), Error> {
        self.send(table, operations, Ending::Abort)
            .map_err(|rejection| rejection.error)
    }

    fn send(&mut self, table: &str, operations: &[Operation<'_>], ending: Ending) -> Result<(), Rejection> {
        let [high, low] = SUBSYSTEM.to_be_bytes();
        let mut batch = Request::one(BATCH_BEGIN, 0, &[0, 0, high, low], |_| {});
        let mut ends = Vec::new();
        for (position, operation) in operations.iter().enumerate() {
            // An acknowledgement for each message would overflow the socket.
            write(
                &mut batch,
                table,
                operation,
                if position + 1 == operations.len() {
                    flags::ACK
                } else {
                    0
                },
            );
            ends.push(batch.message_count());
        }
        if ending == Ending::Commit {
            batch.message(BATCH_END, 0, &[0, 0, high, low], |_| {});
        }

        self.socket.request(batch, |_| {}).map_err(|refusal| {
            let message = refusal.message.filter(|message| *message > 0);
            match message.and_then(|message| operations.get(ends.partition_point(|end| *end <= message))) {
                Some(operation) => Rejection {
                    error: Error::new(operation.to_string(), &refusal.error, feature(operation)),
                    object: operation.adds_to().map(Into::into),
                },
                None => Rejection {
                    error: Error::new("commit to nftables", &refusal.error, None),
                    object: largest(operations),
                },
            }
        })
    }
}

fn largest(operations: &[Operation<'_>]) -> Option<String> {
    let size = |run: &&[Operation<'_>]| -> usize {
        let size = |operation: &Operation<'_>| match operation {
            Operation::AddElements(_, elements) => elements.len(),
            Operation::AddRule(_, rule) => 2 * rule.expressions().len(),
            _ => 0,
        };
        run.iter().map(size).sum()
    };
    operations
        .chunk_by(|a, b| a.adds_to().map(parent_chain) == b.adds_to().map(parent_chain))
        .max_by_key(size)?
        .first()?
        .adds_to()
        .map(Into::into)
}

fn feature(operation: &Operation<'_>) -> Option<&'static str> {
    match operation {
        Operation::AddTable | Operation::AddChain(_, Some(_)) => Some(FEATURE),
        Operation::AddRule(_, rule)
            if rule
                .expressions()
                .iter()
                .any(|expression| expression.name == "ct") =>
        {
            Some(
                "nft_ct with conntrack labels and marks (CONFIG_NFT_CT, CONFIG_NF_CONNTRACK_LABELS and _MARK)",
            )
        }
        _ => None,
    }
}

fn write(batch: &mut Request, table: &str, operation: &Operation<'_>, ack: u16) {
    let set_id = batch.message_count() as u32;
    let mut message = |kind, flags, attributes: &dyn Fn(&mut AttributeWriter<'_>)| {
        batch.message(kind, flags | ack, &HEADER, |writer| {
            attributes(writer.text(IN_TABLE, table))
        });
    };
    match operation {
        Operation::AddTable => message(Object::Table.add(), flags::CREATE, &|_| {}),
        Operation::DeleteTable => message(Object::Table.delete(), 0, &|_| {}),
        Operation::AddChain(name, base) => message(Object::Chain.add(), flags::CREATE, &|chain| {
            chain.text(3, name);
            if let Some(base) = base {
                chain.nested(4, |hook| {
                    _ = hook.be32(1, base.hook).be32(2, base.priority.cast_unsigned())
                });
                chain.be32(5, base.policy).text(7, &base.kind);
            }
        }),
        Operation::FlushChain(name) => message(Object::Rule.delete(), 0, &|rules| _ = rules.text(2, name)),
        Operation::DeleteChain(name) => message(Object::Chain.delete(), 0, &|chain| _ = chain.text(3, name)),
        Operation::AddRule(chain, rule) => {
            let expressions = rule.expressions();
            message(Object::Rule.add(), flags::CREATE | flags::APPEND, &|rule| {
                rule.text(2, chain).nested(4, |list| {
                    expressions.iter().for_each(|each| write_expression(list, each))
                });
            })
        }
        Operation::AddSet(name, definition) => message(Object::Set.add(), flags::CREATE, &|set| {
            set.text(2, name)
                .be32(3, definition.flags)
                .be32(4, definition.key_type)
                .be32(5, definition.key_length)
                .be32(10, set_id);
            if definition.flags & SetDefinition::MAP != 0 {
                set.be32(6, VERDICT_TYPE);
            }
        }),
        Operation::FlushSet(name) => message(Object::Elements.delete(), 0, &|list| _ = list.text(2, name)),
        Operation::DeleteSet(name) => message(Object::Set.delete(), 0, &|set| _ = set.text(2, name)),
        Operation::AddElements(name, elements) | Operation::DeleteElements(name, elements) => {
            let adds = matches!(operation, Operation::AddElements(..));
            let (kind, flags) = if adds {
                (Object::Elements.add(), flags::CREATE)
            } else {
                (Object::Elements.delete(), 0)
            };
            for chunk in elements.chunks(ELEMENTS_PER_MESSAGE) {
                message(kind, flags, &|list| {
                    list.text(2, name).nested(3, |list| {
                        chunk.iter().for_each(|each| write_element(list, each, adds))
                    });
                });
            }
        }
    }
}

fn write_element(list: &mut AttributeWriter<'_>, element: &Element, with_verdict: bool) {
    list.nested(1, |entry| {
        // Somebody's catch-all element has no key.
        if !element.key.is_empty() {
            entry.nested(1, |key| _ = key.bytes(1, &element.key));
        }
        if element.flags != 0 {
            entry.be32(3, element.flags);
        }
        if let Some(verdict) = element.verdict.as_ref().filter(|_| with_verdict) {
            entry.nested(2, |data| write_verdict(data, verdict));
        }
    });
}

fn write_expression(list: &mut AttributeWriter<'_>, expression: &Expression) {
    list.nested(1, |entry| {
        entry.text(1, &expression.name).nested(2, |attributes| {
            for (&attribute, value) in &expression.attributes {
                match value {
                    Value::Plain(bytes) => attributes.bytes(attribute, bytes),
                    Value::Data(bytes) => attributes.nested(attribute, |data| _ = data.bytes(1, bytes)),
                    Value::Verdict(verdict) => {
                        attributes.nested(attribute, |data| write_verdict(data, verdict))
                    }
                };
            }
        });
    });
}

fn write_verdict(data: &mut AttributeWriter<'_>, verdict: &Verdict) {
    data.nested(2, |fields| {
        fields.be32(1, verdict.code.cast_unsigned());
        verdict.chain.iter().for_each(|chain| _ = fields.text(2, chain));
    });
}
