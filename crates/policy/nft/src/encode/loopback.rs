//! Encodes the rules that turn the agent's messages into set elements. See [`crate::loopback`].

use std::sync::Arc;

use fairlead_model::address::Family;
use fairlead_model::ports::Protocol;

use super::dns::WATCHDOG_SET;
use super::layout;
use super::rules::{compare, expression, milliseconds, payload, rule, text};
use crate::dns::{BACKSTOP_TIMEOUT, WATCHDOG_TIMEOUT, is_learned_set};
use crate::loopback::{DISPATCH_MAP, KEY_OFFSET, OPERATION_OFFSET, PORT, Secret, operation};
use crate::packed::PackedRule;
use crate::ruleset::{End, Match, Rule, Statement};
use crate::state::{BaseChain, ChainState, Expression, SetDefinition};
use crate::uapi::*;

/// This is ahead of conntrack and of every iptables table.
const PRIORITY: i32 = -400;
const UDP_HEADER_LENGTH: usize = 8;

pub(crate) fn base_chain(secret: &Secret) -> ChainState {
    let encoded = |matches, statement| rule(&Rule { matches, statement }).expressions();
    let from_agent = |statement| -> PackedRule {
        let port = vec![
            Match::Protocol(Protocol::Udp),
            Match::PortRange(End::Destination, PORT..=PORT),
        ];
        let mut expressions = encoded(port, Statement::Continue);
        // The secret takes the place of the `continue`.
        expressions.pop();
        expressions.extend([load(0, secret.len() as u32), compare(NFT_CMP_EQ, secret)]);
        expressions.extend(encoded(Vec::new(), statement));
        expressions.into_iter().collect()
    };
    let dispatch = Statement::Dispatch(End::Destination, Family::V4, DISPATCH_MAP.into());
    ChainState {
        base: Some(BaseChain {
            kind: "filter".into(),
            hook: NF_INET_LOCAL_OUT,
            priority: PRIORITY,
            policy: NF_ACCEPT.cast_unsigned(),
            device: None,
        }),
        rules: Arc::new(vec![from_agent(dispatch), from_agent(Statement::Drop)]),
    }
}

pub(crate) fn dispatch_map() -> SetDefinition {
    SetDefinition {
        flags: SetDefinition::MAP,
        key_type: layout(Family::V4).key_type,
        key_length: layout(Family::V4).length,
        size: 0,
    }
}

pub(crate) fn set_chain(set: &str, key_length: u32) -> ChainState {
    let timeout = match set {
        WATCHDOG_SET => Some(WATCHDOG_TIMEOUT),
        _ => is_learned_set(set).then_some(BACKSTOP_TIMEOUT),
    };
    let rules = [(true, NFT_DYNSET_OP_UPDATE), (false, NFT_DYNSET_OP_DELETE)].map(|(adds, change)| {
        let mut dynset = expression(
            "dynset",
            [(NFTA_DYNSET_OP, change), (NFTA_DYNSET_SREG_KEY, NFT_REG_1)],
            [(NFTA_DYNSET_SET_NAME, text(set))],
        );
        if let Some(timeout) = timeout.filter(|_| adds) {
            dynset
                .attributes
                .insert(NFTA_DYNSET_TIMEOUT, milliseconds(timeout));
        }
        let operation = operation(set, adds);
        PackedRule::from_iter([
            load(OPERATION_OFFSET, operation.len() as u32),
            compare(NFT_CMP_EQ, &operation),
            load(KEY_OFFSET, key_length),
            dynset,
        ])
    });
    ChainState {
        base: None,
        rules: Arc::new(rules.into()),
    }
}

/// Loads a part of a UDP datagram's payload.
pub(super) fn load(offset: usize, length: u32) -> Expression {
    let offset = (UDP_HEADER_LENGTH + offset) as u32;
    payload(NFT_PAYLOAD_TRANSPORT_HEADER, offset, length, NFT_REG_1)
}
