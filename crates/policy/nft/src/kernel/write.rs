//! Commits operations as one batch, which the kernel applies whole or not at all.

use fairlead_netlink::{AttributeWriter, Request, flags};

use super::{FEATURE, IN_TABLE, Kernel, TableId, message_type};
use crate::Error;
use crate::diff::Operation;
use crate::ruleset::parent_chain;
use crate::state::{Element, Expression, SetDefinition, Value, Verdict};
use crate::uapi::*;

/// A list of elements must stay under 64 KiB, and the largest takes about 90 bytes.
const ELEMENTS_PER_MESSAGE: usize = 512;

pub(crate) struct Rejection {
    pub error: Error,
    /// This is the chain or set that the kernel rejected or, if it named none, the largest in the batch.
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
        self.send(self.table, operations, Ending::Commit)
    }

    /// The kernel makes every check of a commit, and keeps nothing.
    pub fn dry_run(&mut self, name: &'static str, operations: &[Operation<'_>]) -> Result<(), Error> {
        self.send(TableId { name, ..self.table }, operations, Ending::Abort)
            .map_err(|rejection| rejection.error)
    }

    fn send(
        &mut self,
        table: TableId,
        operations: &[Operation<'_>],
        ending: Ending,
    ) -> Result<(), Rejection> {
        let header = netfilter_header(NFPROTO_UNSPEC, NFNL_SUBSYS_NFTABLES);
        let mut batch = Request::one(NFNL_MSG_BATCH_BEGIN, 0, &header, |_| {});
        let mut ends = Vec::new();
        for (position, operation) in operations.iter().enumerate() {
            let handles = self.handles_for(operation)?;
            // An acknowledgement for each message would overflow the socket.
            write(
                &mut batch,
                table,
                operation,
                &handles,
                if position + 1 == operations.len() {
                    flags::ACK
                } else {
                    0
                },
            );
            ends.push(batch.message_count());
        }
        if ending == Ending::Commit {
            batch.message(NFNL_MSG_BATCH_END, 0, &header, |_| {});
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

    /// Returns the handles of the rules that the operation deletes singly.
    fn handles_for(&mut self, operation: &Operation<'_>) -> Result<Vec<[u8; 8]>, Rejection> {
        let Operation::DeleteFirstRules(chain, count) = operation else {
            return Ok(Vec::new());
        };
        let mut handles = self.rule_handles(chain).map_err(|cause| Rejection {
            error: Error::new(operation.to_string(), &cause, None),
            object: None,
        })?;
        handles.truncate(*count);
        Ok(handles)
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

fn write(batch: &mut Request, table: TableId, operation: &Operation<'_>, handles: &[[u8; 8]], mut ack: u16) {
    let set_id = batch.message_count() as u32;
    let mut message = |kind, flags, attributes: &dyn Fn(&mut AttributeWriter<'_>)| {
        // One acknowledgement is enough, since the kernel reports every message that fails.
        batch.message(
            message_type(kind),
            flags | std::mem::take(&mut ack),
            &table.header(),
            |writer| attributes(writer.text(IN_TABLE, table.name)),
        );
    };
    match operation {
        Operation::AddTable => message(NFT_MSG_NEWTABLE, flags::CREATE, &|_| {}),
        Operation::DeleteTable => message(NFT_MSG_DELTABLE, 0, &|_| {}),
        Operation::AddChain(name, base) => message(NFT_MSG_NEWCHAIN, flags::CREATE, &|chain| {
            chain.text(NFTA_CHAIN_NAME, name);
            if let Some(base) = base {
                chain.nested(NFTA_CHAIN_HOOK, |hook| {
                    hook.be32(NFTA_HOOK_HOOKNUM, base.hook)
                        .be32(NFTA_HOOK_PRIORITY, base.priority.cast_unsigned());
                    if let Some(device) = &base.device {
                        hook.text(NFTA_HOOK_DEV, device);
                    }
                });
                chain
                    .be32(NFTA_CHAIN_POLICY, base.policy)
                    .text(NFTA_CHAIN_TYPE, &base.kind);
            }
        }),
        Operation::FlushChain(name) => {
            message(NFT_MSG_DELRULE, 0, &|rules| _ = rules.text(NFTA_RULE_CHAIN, name))
        }
        Operation::DeleteFirstRules(chain, _) => {
            for handle in handles {
                message(NFT_MSG_DELRULE, 0, &|rule| {
                    rule.text(NFTA_RULE_CHAIN, chain).bytes(NFTA_RULE_HANDLE, handle);
                });
            }
        }
        Operation::DeleteChain(name) => message(NFT_MSG_DELCHAIN, 0, &|chain| {
            _ = chain.text(NFTA_CHAIN_NAME, name)
        }),
        Operation::AddRule(chain, rule) => {
            let expressions = rule.expressions();
            message(NFT_MSG_NEWRULE, flags::CREATE | flags::APPEND, &|rule| {
                rule.text(NFTA_RULE_CHAIN, chain)
                    .nested(NFTA_RULE_EXPRESSIONS, |list| {
                        for expression in &expressions {
                            write_expression(list, expression);
                        }
                    });
            })
        }
        Operation::AddSet(name, definition) => message(NFT_MSG_NEWSET, flags::CREATE, &|set| {
            set.text(NFTA_SET_NAME, name)
                .be32(NFTA_SET_FLAGS, definition.flags)
                .be32(NFTA_SET_KEY_TYPE, definition.key_type)
                .be32(NFTA_SET_KEY_LEN, definition.key_length)
                .be32(NFTA_SET_ID, set_id);
            if definition.flags & SetDefinition::MAP != 0 {
                set.be32(NFTA_SET_DATA_TYPE, NFT_DATA_VERDICT);
            }
            if definition.size != 0 {
                set.nested(NFTA_SET_DESC, |description| {
                    description.be32(NFTA_SET_DESC_SIZE, definition.size);
                });
            }
            if let Some(note) = crate::encode::byte_order_note(definition.key_type) {
                set.bytes(NFTA_SET_USERDATA, &note);
            }
        }),
        Operation::FlushSet(name) => message(NFT_MSG_DELSETELEM, 0, &|list| {
            _ = list.text(NFTA_SET_ELEM_LIST_SET, name)
        }),
        Operation::DeleteSet(name) => message(NFT_MSG_DELSET, 0, &|set| _ = set.text(NFTA_SET_NAME, name)),
        Operation::AddElements(name, elements) | Operation::DeleteElements(name, elements) => {
            let adds = matches!(operation, Operation::AddElements(..));
            let (kind, flags) = if adds {
                (NFT_MSG_NEWSETELEM, flags::CREATE)
            } else {
                (NFT_MSG_DELSETELEM, 0)
            };
            for chunk in elements.chunks(ELEMENTS_PER_MESSAGE) {
                message(kind, flags, &|list| write_elements(list, name, chunk, adds));
            }
        }
    }
}

pub(super) fn write_elements(
    message: &mut AttributeWriter<'_>,
    set: &str,
    elements: &[&Element],
    with_verdicts: bool,
) {
    message
        .text(NFTA_SET_ELEM_LIST_SET, set)
        .nested(NFTA_SET_ELEM_LIST_ELEMENTS, |list| {
            for element in elements {
                write_element(list, element, with_verdicts);
            }
        });
}

fn write_element(list: &mut AttributeWriter<'_>, element: &Element, with_verdict: bool) {
    list.nested(NFTA_LIST_ELEM, |entry| {
        // A catch-all element, which only another program would add, has no key.
        if !element.key.is_empty() {
            entry.nested(NFTA_SET_ELEM_KEY, |key| {
                _ = key.bytes(NFTA_DATA_VALUE, &element.key)
            });
        }
        if element.flags != 0 {
            entry.be32(NFTA_SET_ELEM_FLAGS, element.flags);
        }
        if let Some(verdict) = element.verdict.as_ref().filter(|_| with_verdict) {
            entry.nested(NFTA_SET_ELEM_DATA, |data| write_verdict(data, verdict));
        }
    });
}

fn write_expression(list: &mut AttributeWriter<'_>, expression: &Expression) {
    list.nested(NFTA_LIST_ELEM, |entry| {
        entry
            .text(NFTA_EXPR_NAME, &expression.name)
            .nested(NFTA_EXPR_DATA, |attributes| {
                for (&attribute, value) in &expression.attributes {
                    match value {
                        Value::Plain(bytes) => attributes.bytes(attribute, bytes),
                        Value::Data(bytes) => {
                            attributes.nested(attribute, |data| _ = data.bytes(NFTA_DATA_VALUE, bytes))
                        }
                        Value::Verdict(verdict) => {
                            attributes.nested(attribute, |data| write_verdict(data, verdict))
                        }
                    };
                }
            });
    });
}

fn write_verdict(data: &mut AttributeWriter<'_>, verdict: &Verdict) {
    data.nested(NFTA_DATA_VERDICT, |fields| {
        fields.be32(NFTA_VERDICT_CODE, verdict.code.cast_unsigned());
        if let Some(chain) = &verdict.chain {
            fields.text(NFTA_VERDICT_CHAIN, chain);
        }
    });
}
