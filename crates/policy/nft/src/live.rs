//! Works out what the table in the kernel would do to a connection's first packet, for `explain --live`.
//!
//! It interprets the kernel's own expressions, so it also follows rules that another program has added.

use std::cell::Cell;
use std::net::IpAddr;
use std::sync::Arc;

use fairlead_model::policy::{ByDirection, Direction};
use fairlead_model::ports::Protocol;
use fairlead_model::report::InstalledVerdict;

use crate::Error;
use crate::conntrack::NO_LABELS;
use crate::dns::{is_learned_set, learned_key};
use crate::pod_network::PodNetwork;
use crate::uapi::*;

use crate::kernel::{Kernel, Nftables};
use crate::ruleset::{TO_POD_CHAIN, is_deny_chain, tier_of_chain};
use crate::state::{Element, Expression, SetDefinition, SetState, TableState, Value, Verdict, octets};

const CLIENT_PORT: u16 = 40_000;
/// This is the kernel's own limit.
const MAX_JUMPS: usize = 16;
const TCP_HEADER_LENGTH: usize = 20;

/// Returns `None` for an end to which no rule applies, as when its pod is not isolated or is on another node.
pub fn evaluate(
    client: IpAddr,
    server: IpAddr,
    protocol: Protocol,
    port: u16,
) -> Result<ByDirection<Option<InstalledVerdict>>, Error> {
    let mut kernel = Kernel::open()?;
    let mut state = kernel.read()?;
    let key = learned_key(client, server);
    for (name, set) in state.sets.iter_mut().filter(|(name, _)| is_learned_set(name)) {
        let failed = |cause| Error::new("read the learned addresses", &cause, None);
        if set.definition.key_length as usize == key.key.len()
            && kernel.has_element(name, &key).map_err(failed)?
        {
            Arc::make_mut(&mut set.elements).insert(key.clone());
        }
    }
    let mut pod_network = PodNetwork::open()?;
    let mut packet = Packet::new(client, server, protocol, port);
    packet.has_local_socket = pod_network.is_local(client);
    Ok(packet.walk(&state, pod_network.is_local(server)))
}

pub(crate) struct Packet {
    nfproto: u8,
    protocol: u8,
    network: Vec<u8>,
    transport: Vec<u8>,
    has_local_socket: bool,
    is_to_node: bool,
    priority: Cell<u32>,
}

/// The places of the cluster tiers' rules that a packet has matched on the way to its verdict.
#[derive(Default)]
struct Trace {
    passes: Vec<String>,
    /// A long tier's Deny only tags the packet, and the pod's chain gives the verdict.
    deny: Option<String>,
}

enum Outcome {
    Next,
    Verdict(Verdict),
    Unknown(String),
}

impl Packet {
    pub fn new(client: IpAddr, server: IpAddr, protocol: Protocol, port: u16) -> Self {
        let (nfproto, protocol_offset, source_offset) = match client {
            IpAddr::V4(_) => (NFPROTO_IPV4, IPV4_PROTOCOL_OFFSET, IPV4_SOURCE_OFFSET),
            IpAddr::V6(_) => (NFPROTO_IPV6, IPV6_NEXT_HEADER_OFFSET, IPV6_SOURCE_OFFSET),
        };
        let mut network = vec![0; source_offset as usize];
        network[protocol_offset as usize] = protocol.number();
        network.extend([client, server].into_iter().flat_map(octets));
        let mut transport = [CLIENT_PORT.to_be_bytes(), port.to_be_bytes()].concat();
        transport.resize(TCP_HEADER_LENGTH, 0);
        transport[TCP_FLAGS_OFFSET as usize] = TCP_SYN;
        Self {
            nfproto,
            protocol: protocol.number(),
            network,
            transport,
            has_local_socket: false,
            is_to_node: false,
            priority: Cell::new(0),
        }
    }

    pub fn walk(mut self, state: &TableState, to_node: bool) -> ByDirection<Option<InstalledVerdict>> {
        self.is_to_node = to_node;
        let hook = if to_node {
            NF_INET_LOCAL_IN
        } else {
            NF_INET_POST_ROUTING
        };
        let mut sides = ByDirection::<Option<InstalledVerdict>>::default();
        for (name, chain) in state
            .chains
            .iter()
            .filter(|_| state.flags.is_some_and(|flags| flags & TableState::DORMANT == 0))
        {
            let Some(base) = chain.base.as_ref().filter(|base| base.hook == hook) else {
                continue;
            };
            let by_policy = || {
                if base.policy != NF_DROP.cast_unsigned() {
                    return None;
                }
                Some(InstalledVerdict {
                    allowed: Some(false),
                    by: format!("the policy of the chain {name}"),
                })
            };
            let side = &mut sides[if name == TO_POD_CHAIN {
                Direction::Ingress
            } else {
                Direction::Egress
            }];
            if side.as_ref().is_none_or(|earlier| earlier.allowed == Some(true)) {
                let mut trace = Trace::default();
                let mut verdict = self.run_chain(state, name, 0, &mut trace);
                if let Some(verdict) = &mut verdict {
                    verdict.by.extend(
                        trace
                            .passes
                            .iter()
                            .map(|pass| format!(", after a Pass by {pass}")),
                    );
                }
                *side = verdict.or_else(by_policy).or(side.take());
            }
        }
        sides
    }

    fn run_chain(
        &self,
        state: &TableState,
        name: &str,
        depth: usize,
        trace: &mut Trace,
    ) -> Option<InstalledVerdict> {
        let rules = &state.chains.get(name).filter(|_| depth <= MAX_JUMPS)?.rules;
        let tier = tier_of_chain(name);
        for (number, rule) in (1..).zip(rules.iter()) {
            let place = || match tier {
                Some(tier) => format!("rule {number} of the chain {name} ({} tier)", tier.name()),
                None => format!("rule {number} of the chain {name}"),
            };
            let verdict = |allowed, remark: &str| {
                Some(InstalledVerdict {
                    allowed,
                    by: place() + remark,
                })
            };
            match self.run_rule(state, &rule.expressions()) {
                Outcome::Unknown(what) => {
                    return verdict(None, &format!(", whose {what} expression is none of ours"));
                }
                Outcome::Verdict(Verdict { code: NF_ACCEPT, .. }) => return verdict(Some(true), ""),
                Outcome::Verdict(Verdict { code: NF_DROP, .. }) => return verdict(Some(false), ""),
                Outcome::Verdict(Verdict { code: NFT_RETURN, .. }) => {
                    trace.passes.extend(tier.map(|_| place()));
                    return None;
                }
                Outcome::Verdict(Verdict {
                    code: code @ (NFT_JUMP | NFT_GOTO),
                    chain: Some(chain),
                }) => {
                    // A tier's last rule leaves it too, for the packets that nothing matched.
                    let leaves_tier = tier.is_some() && tier_of_chain(&chain) != tier;
                    if leaves_tier && number < rules.len() && !is_deny_chain(&chain) {
                        trace.passes.push(place());
                    }
                    let decided = self.run_chain(state, &chain, depth + 1, trace);
                    if is_deny_chain(&chain) {
                        let by = trace.deny.get_or_insert_with(place).clone();
                        if let Some(allowed) = decided.as_ref().map(|verdict| verdict.allowed)
                            && allowed.is_some()
                        {
                            return Some(InstalledVerdict { allowed, by });
                        }
                    }
                    if decided.is_some() || code == NFT_GOTO {
                        return decided;
                    }
                }
                Outcome::Verdict(_) | Outcome::Next => {}
            }
        }
        None
    }

    fn run_rule(&self, state: &TableState, rule: &[Expression]) -> Outcome {
        let mut registers = Registers([0; Registers::SIZE]);
        for expression in rule {
            match self.run_expression(state, expression, &mut registers) {
                Some(None) => {}
                Some(Some(outcome)) => return outcome,
                None => return Outcome::Unknown(expression.name.clone()),
            }
        }
        Outcome::Next
    }

    /// Returns `None` if the expression is unknown, and `Some(None)` if the rule goes on.
    fn run_expression(
        &self,
        state: &TableState,
        expression: &Expression,
        registers: &mut Registers,
    ) -> Option<Option<Outcome>> {
        let bytes = |attribute| match expression.attributes.get(&attribute)? {
            Value::Plain(bytes) | Value::Data(bytes) => Some(&bytes[..]),
            Value::Verdict(_) => None,
        };
        let number = |attribute| Some(u32::from_be_bytes(bytes(attribute)?.try_into().ok()?));
        let goes_on_if = |holds: bool| Some(if holds { None } else { Some(Outcome::Next) });
        let (destination, loaded): (u16, Vec<u8>) = match &*expression.name {
            "counter" | "limit" | "log" => return Some(None),
            // Setting a label decides nothing.
            "ct" if number(NFTA_CT_SREG).is_some() && number(NFTA_CT_KEY)? == NFT_CT_LABELS => {
                return Some(None);
            }
            "meta" if number(NFTA_META_SREG).is_some() && number(NFTA_META_KEY)? == NFT_META_PRIORITY => {
                let value = registers.get(number(NFTA_META_SREG)?, size_of::<u32>())?;
                self.priority.set(u32::from_ne_bytes(value.try_into().ok()?));
                return Some(None);
            }
            "meta" => {
                let value = match number(NFTA_META_KEY)? {
                    NFT_META_NFPROTO => vec![self.nfproto],
                    NFT_META_L4PROTO => vec![self.protocol],
                    NFT_META_SKUID if self.has_local_socket => 0_u32.to_ne_bytes().into(),
                    NFT_META_SKUID => return goes_on_if(false),
                    NFT_META_PKTTYPE => vec![PACKET_HOST],
                    // A pod that uses its own address is found by that, so the packet needs no link.
                    NFT_META_OIF if !self.is_to_node => u32::MAX.to_ne_bytes().into(),
                    NFT_META_IIF | NFT_META_OIF => 0_u32.to_ne_bytes().into(),
                    NFT_META_PRIORITY => self.priority.get().to_ne_bytes().into(),
                    NFT_META_OIFKIND => return goes_on_if(false),
                    _ => return None,
                };
                (NFTA_META_DREG, value)
            }
            "ct" => {
                let value = match number(NFTA_CT_KEY)? {
                    NFT_CT_STATE => CT_STATE_NEW.to_ne_bytes().into(),
                    NFT_CT_DIRECTION => vec![IP_CT_DIR_ORIGINAL],
                    NFT_CT_MARK => 0_u32.to_ne_bytes().into(),
                    NFT_CT_LABELS => NO_LABELS.into(),
                    _ => return None,
                };
                (NFTA_CT_DREG, value)
            }
            "payload" => {
                let header = match number(NFTA_PAYLOAD_BASE)? {
                    NFT_PAYLOAD_NETWORK_HEADER => &self.network,
                    NFT_PAYLOAD_TRANSPORT_HEADER => &self.transport,
                    _ => return None,
                };
                let rest = header.get(number(NFTA_PAYLOAD_OFFSET)? as usize..)?;
                (
                    NFTA_PAYLOAD_DREG,
                    rest.get(..number(NFTA_PAYLOAD_LEN)? as usize)?.into(),
                )
            }
            // The default operation is a mask and then an exclusive or.
            "bitwise" if number(NFTA_BITWISE_OP).unwrap_or(0) == 0 => {
                let mask = bytes(NFTA_BITWISE_MASK)?;
                let source = registers.get(number(NFTA_BITWISE_SREG)?, mask.len())?;
                let operands = source.iter().zip(mask).zip(bytes(NFTA_BITWISE_XOR)?);
                (
                    NFTA_BITWISE_DREG,
                    operands.map(|((value, mask), xor)| value & mask ^ xor).collect(),
                )
            }
            "cmp" => {
                let operand = bytes(NFTA_CMP_DATA)?;
                let order = registers.get(number(NFTA_CMP_SREG)?, operand.len())?.cmp(operand);
                return goes_on_if(match number(NFTA_CMP_OP)? {
                    NFT_CMP_EQ => order.is_eq(),
                    NFT_CMP_NEQ => order.is_ne(),
                    NFT_CMP_LT => order.is_lt(),
                    NFT_CMP_LTE => order.is_le(),
                    NFT_CMP_GT => order.is_gt(),
                    NFT_CMP_GTE => order.is_ge(),
                    _ => return None,
                });
            }
            "lookup" => {
                let name = str::from_utf8(bytes(NFTA_LOOKUP_SET)?.strip_suffix(&[0])?).ok()?;
                let set = state.sets.get(name)?;
                let key = registers.get(number(NFTA_LOOKUP_SREG)?, set.definition.key_length as usize)?;
                let found = look_up(set, key);
                let is_inverted = number(NFTA_LOOKUP_FLAGS).unwrap_or(0) & NFT_LOOKUP_F_INV != 0;
                return match found.and_then(|element| element.verdict.clone()) {
                    Some(verdict) => Some(Some(Outcome::Verdict(*verdict))),
                    None => goes_on_if(found.is_some() != is_inverted),
                };
            }
            "immediate" => match expression.attributes.get(&NFTA_IMMEDIATE_DATA)? {
                Value::Verdict(verdict) => return Some(Some(Outcome::Verdict(verdict.clone()))),
                Value::Plain(value) | Value::Data(value) => (NFTA_IMMEDIATE_DREG, value.clone()),
            },
            _ => return None,
        };
        registers.set(number(destination)?, &loaded).map(|()| None)
    }
}

fn look_up<'a>(set: &'a SetState, key: &[u8]) -> Option<&'a Element> {
    if set.definition.flags & SetDefinition::INTERVAL == 0 {
        return set.elements.iter().find(|element| *element.key == *key);
    }
    // Where one interval ends and the next begins, the beginning counts.
    let before = set.elements.iter().filter(|element| *element.key <= *key);
    let nearest = before.max_by_key(|element| (&element.key, element.flags != Element::INTERVAL_END));
    nearest.filter(|element| element.flags != Element::INTERVAL_END)
}

/// The verdict register and four data registers of 16 bytes each. The 32-bit registers alias the latter.
struct Registers([u8; Registers::SIZE]);

impl Registers {
    const SIZE: usize = 5 * NFT_REG_SIZE as usize;

    fn span(register: u32, length: usize) -> std::ops::Range<usize> {
        let start = match register.checked_sub(NFT_REG32_00) {
            Some(index) => index.saturating_mul(NFT_REG32_SIZE).saturating_add(NFT_REG_SIZE),
            None => register * NFT_REG_SIZE,
        } as usize;
        start..start.saturating_add(length)
    }

    fn get(&self, register: u32, length: usize) -> Option<&[u8]> {
        self.0.get(Self::span(register, length))
    }

    fn set(&mut self, register: u32, value: &[u8]) -> Option<()> {
        self.0
            .get_mut(Self::span(
                register,
                value.len().next_multiple_of(NFT_REG32_SIZE as usize),
            ))?
            .fill(0);
        self.0
            .get_mut(Self::span(register, value.len()))
            .map(|bytes| bytes.copy_from_slice(value))
    }
}
