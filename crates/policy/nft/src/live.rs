//! What the table in the kernel would do to a connection's first packet, whoever wrote its rules.

use std::net::IpAddr;

use fairlead_model::policy::{ByDirection, Direction};
use fairlead_model::ports::Protocol;
use fairlead_model::report::InstalledVerdict;

use crate::Error;
use crate::datapath::Datapath;
use crate::encode::{self, ACCEPT, DROP, GOTO, JUMP, RETURN};
use crate::kernel::{Kernel, Nftables};
use crate::ruleset::TO_POD_CHAIN;
use crate::state::{Element, Expression, SetDefinition, TableState, Value, Verdict, octets};

const CLIENT_PORT: u16 = 40_000;
/// The kernel's own limit.
const MAX_JUMPS: usize = 16;

/// `None` for an end to which no rule applies, as when its pod is not isolated or is on another node.
pub fn evaluate(
    client: IpAddr,
    server: IpAddr,
    protocol: Protocol,
    port: u16,
) -> Result<ByDirection<Option<InstalledVerdict>>, Error> {
    let (state, mut datapath) = (Kernel::open()?.read()?, Datapath::open()?);
    let mut packet = Packet::new(client, server, protocol, port);
    packet.has_local_socket = datapath.is_local(client);
    Ok(packet.walk(&state, datapath.is_local(server)))
}

pub(crate) struct Packet {
    nfproto: u8,
    protocol: u8,
    network: Vec<u8>,
    transport: Vec<u8>,
    has_local_socket: bool,
}

enum Outcome {
    Next,
    Verdict(Verdict),
    Unknown(String),
}

impl Packet {
    pub fn new(client: IpAddr, server: IpAddr, protocol: Protocol, port: u16) -> Self {
        let (nfproto, mut network) = if client.is_ipv4() {
            (2, vec![0; 12])
        } else {
            (10, vec![0; 8])
        };
        network[if client.is_ipv4() { 9 } else { 6 }] = protocol.number();
        network.extend([client, server].into_iter().flat_map(octets));
        let mut transport = [CLIENT_PORT.to_be_bytes(), port.to_be_bytes()].concat();
        transport.resize(20, 0);
        transport[13] = encode::TCP_SYN;
        Self {
            nfproto,
            protocol: protocol.number(),
            network,
            transport,
            has_local_socket: false,
        }
    }

    pub fn walk(&self, state: &TableState, to_node: bool) -> ByDirection<Option<InstalledVerdict>> {
        let hook = if to_node {
            encode::INPUT
        } else {
            encode::POSTROUTING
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
                (base.policy == DROP.cast_unsigned()).then(|| InstalledVerdict {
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
                *side = self.run_chain(state, name, 0).or_else(by_policy).or(side.take());
            }
        }
        sides
    }

    fn run_chain(&self, state: &TableState, name: &str, depth: usize) -> Option<InstalledVerdict> {
        for (number, rule) in (1..).zip(
            state
                .chains
                .get(name)
                .filter(|_| depth <= MAX_JUMPS)?
                .rules
                .iter(),
        ) {
            let verdict = |allowed, remark: &str| {
                Some(InstalledVerdict {
                    allowed,
                    by: format!("rule {number} of the chain {name}{remark}"),
                })
            };
            match self.run_rule(state, &rule.expressions()) {
                Outcome::Unknown(what) => {
                    return verdict(None, &format!(", whose {what} expression is none of ours"));
                }
                Outcome::Verdict(Verdict { code: ACCEPT, .. }) => return verdict(Some(true), ""),
                Outcome::Verdict(Verdict { code: DROP, .. }) => return verdict(Some(false), ""),
                Outcome::Verdict(Verdict { code: RETURN, .. }) => return None,
                Outcome::Verdict(Verdict {
                    code: code @ (JUMP | GOTO),
                    chain: Some(chain),
                }) => {
                    let decided = self.run_chain(state, &chain, depth + 1);
                    if decided.is_some() || code == GOTO {
                        return decided;
                    }
                }
                Outcome::Verdict(_) | Outcome::Next => {}
            }
        }
        None
    }

    fn run_rule(&self, state: &TableState, rule: &[Expression]) -> Outcome {
        let mut registers = Registers([0; 80]);
        for expression in rule {
            match self.run_expression(state, expression, &mut registers) {
                Some(None) => {}
                Some(Some(outcome)) => return outcome,
                None => return Outcome::Unknown(expression.name.clone()),
            }
        }
        Outcome::Next
    }

    /// `None` if it cannot be run, and `Some(None)` if the rule goes on.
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
        let goes_on_if = |holds: bool| Some((!holds).then_some(Outcome::Next));
        let loaded: Vec<u8> = match (&*expression.name, number(2)) {
            ("counter" | "limit" | "log", _) => return Some(None),
            ("meta", Some(encode::META_NFPROTO)) => vec![self.nfproto],
            ("meta", Some(encode::META_L4PROTO)) => vec![self.protocol],
            ("meta", Some(encode::META_SKUID)) if self.has_local_socket => vec![0; 4],
            ("meta", Some(encode::META_SKUID)) => return goes_on_if(false),
            ("ct", Some(encode::CT_STATE)) => encode::NEW.to_ne_bytes().into(),
            ("ct", Some(encode::CT_DIRECTION | encode::CT_MARK)) => vec![0; 4],
            ("ct", Some(encode::CT_LABELS)) => vec![0; 16],
            ("payload", Some(header @ (encode::NETWORK_HEADER | encode::TRANSPORT_HEADER))) => {
                let header = if header == encode::NETWORK_HEADER {
                    &self.network
                } else {
                    &self.transport
                };
                header
                    .get(number(3)? as usize..)?
                    .get(..number(4)? as usize)?
                    .into()
            }
            ("bitwise", Some(destination)) if number(6).unwrap_or(0) == 0 => {
                let (mask, flip) = (bytes(4)?, bytes(5)?);
                let result = registers
                    .get(number(1)?, mask.len())?
                    .iter()
                    .zip(mask)
                    .zip(flip)
                    .map(|((v, m), f)| v & m ^ f);
                return registers
                    .set(destination, &result.collect::<Vec<_>>())
                    .map(|()| None);
            }
            ("cmp", Some(operator)) => {
                let order = registers.get(number(1)?, bytes(3)?.len())?.cmp(bytes(3)?);
                let holds = [
                    order.is_eq(),
                    order.is_ne(),
                    order.is_lt(),
                    order.is_le(),
                    order.is_gt(),
                    order.is_ge(),
                ];
                return goes_on_if(*holds.get(operator as usize)?);
            }
            ("lookup", Some(source)) => {
                let set = state
                    .sets
                    .get(str::from_utf8(bytes(1)?.strip_suffix(&[0])?).ok()?)?;
                let key = registers.get(source, set.definition.key_length as usize)?;
                let found = if set.definition.flags & SetDefinition::INTERVAL == 0 {
                    set.elements.iter().find(|element| *element.key == *key)
                } else {
                    // Where one interval ends and the next begins, the beginning counts.
                    let before = set.elements.iter().filter(|element| *element.key <= *key);
                    let nearest =
                        before.max_by_key(|element| (&element.key, element.flags != Element::INTERVAL_END));
                    nearest.filter(|element| element.flags != Element::INTERVAL_END)
                };
                return match found.and_then(|element| element.verdict.clone()) {
                    Some(verdict) => Some(Some(Outcome::Verdict(*verdict))),
                    None => goes_on_if(found.is_some() == (number(5).unwrap_or(0) == 0)),
                };
            }
            ("immediate", _) => {
                let Value::Verdict(verdict) = expression.attributes.get(&2)? else {
                    return None;
                };
                return Some(Some(Outcome::Verdict(verdict.clone())));
            }
            _ => return None,
        };
        registers.set(number(1)?, &loaded).map(|()| None)
    }
}

/// Numbers 1 to 4 are 16 bytes each; from 8 on, the same bytes go by fours.
struct Registers([u8; 80]);

impl Registers {
    fn span(register: u32, length: usize) -> std::ops::Range<usize> {
        let start = if register < 8 {
            register * 16
        } else {
            register.saturating_sub(4).saturating_mul(4)
        } as usize;
        start..start.saturating_add(length)
    }

    fn get(&self, register: u32, length: usize) -> Option<&[u8]> {
        self.0.get(Self::span(register, length))
    }

    fn set(&mut self, register: u32, value: &[u8]) -> Option<()> {
        self.0
            .get_mut(Self::span(register, value.len().next_multiple_of(4)))?
            .fill(0);
        self.0
            .get_mut(Self::span(register, value.len()))
            .map(|bytes| bytes.copy_from_slice(value))
    }
}
