//! Encodes the matches and sets of [`crate::ruleset::flow_chains`].

use fairlead_model::address::Family;
use fairlead_netlink::Attributes;

use super::rules::{
    address, compare, expression, is_family, load_meta, lookup, mask, milliseconds, port, text,
};
use super::{Layout, TYPE_BITS, TYPE_PORT, TYPE_PROTOCOL, layout};
use crate::ruleset::End;
use crate::ruleset::flow_chains::{
    ELEMENT_TIMEOUT, FlowMatch, LOG_GROUP, MAX_SOURCES, SOURCE_LOG_BURST, SOURCE_LOGS_PER_SECOND, recent_set,
    source_set,
};
use crate::state::{Expression, SetDefinition, Value};
use crate::uapi::*;

pub(super) fn condition(condition: &FlowMatch) -> Vec<Expression> {
    let conntrack_bit = |key, bit: u32, operator| {
        vec![
            expression("ct", [(NFTA_CT_DREG, NFT_REG_1), (NFTA_CT_KEY, key)], []),
            mask(&bit.to_ne_bytes()),
            compare(operator, &0_u32.to_ne_bytes()),
        ]
    };
    let dynset = |operation, set: String| {
        expression(
            "dynset",
            [(NFTA_DYNSET_OP, operation), (NFTA_DYNSET_SREG_KEY, NFT_REG_1)],
            [
                (NFTA_DYNSET_SET_NAME, text(&set)),
                (NFTA_DYNSET_TIMEOUT, milliseconds(ELEMENT_TIMEOUT)),
            ],
        )
    };
    match *condition {
        FlowMatch::Unconfirmed => conntrack_bit(NFT_CT_STATUS, IPS_CONFIRMED, NFT_CMP_EQ),
        FlowMatch::Untracked => conntrack_bit(NFT_CT_STATE, CT_STATE_UNTRACKED, NFT_CMP_NEQ),
        FlowMatch::Limit(rate) => {
            let fields = limit(rate, rate).map(|(attribute, bytes)| (attribute, Value::Plain(bytes)));
            vec![expression("limit", [], fields)]
        }
        FlowMatch::SourceLimit(family) => {
            let mut update = dynset(NFT_DYNSET_OP_UPDATE, source_set(family));
            let budget = nested(b"limit\0", limit(SOURCE_LOGS_PER_SECOND, SOURCE_LOG_BURST));
            update.attributes.insert(NFTA_DYNSET_EXPR, budget);
            [
                is_family(family),
                vec![address(End::Source, family, NFT_REG_1), update],
            ]
            .concat()
        }
        FlowMatch::IsRecent(family) => {
            [is_family(family), key(family), vec![lookup(&recent_set(family))]].concat()
        }
        // It follows a source's limit, which has tested the family.
        FlowMatch::AddRecent(family) => {
            [key(family), vec![dynset(NFT_DYNSET_OP_ADD, recent_set(family))]].concat()
        }
        FlowMatch::Log(logged) => vec![expression(
            "log",
            [(NFTA_LOG_SNAPLEN, logged.bytes_copied())],
            [
                (NFTA_LOG_GROUP, Value::Plain(LOG_GROUP.to_be_bytes().into())),
                (NFTA_LOG_PREFIX, text(logged.prefix())),
            ],
        )],
    }
}

pub(super) fn recent_flows(family: Family) -> SetDefinition {
    let Layout { key_type, length, .. } = layout(family);
    let fields = [key_type, key_type, TYPE_PROTOCOL, TYPE_PORT];
    SetDefinition {
        flags: SetDefinition::DYNAMIC | SetDefinition::TIMEOUT,
        key_type: fields.into_iter().fold(0, |all, field| all << TYPE_BITS | field),
        key_length: 2 * (length + NFT_REG32_SIZE),
        size: 0,
    }
}

pub(super) fn sources(family: Family) -> SetDefinition {
    SetDefinition {
        flags: SetDefinition::DYNAMIC | SetDefinition::TIMEOUT,
        key_type: layout(family).key_type,
        key_length: layout(family).length,
        size: MAX_SOURCES,
    }
}

/// Rewrites the expression inside a `dynset` as we would send it. Kernels differ in which zero defaults they list.
pub(crate) fn normalized(listed: Attributes<'_>) -> Value {
    let fields = listed.nested(NFTA_EXPR_DATA).iter();
    let set = fields.filter(|(_, bytes)| bytes.iter().any(|byte| *byte != 0));
    nested(
        listed.get(NFTA_EXPR_NAME).unwrap_or_default(),
        set.map(|(attribute, bytes)| (attribute, bytes.to_vec())),
    )
}

fn nested(name: &[u8], fields: impl IntoIterator<Item = (u16, Vec<u8>)>) -> Value {
    fn attribute((kind, value): (u16, Vec<u8>)) -> Vec<u8> {
        let length = (2 * size_of::<u16>() + value.len()) as u16;
        let mut bytes = [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), &value].concat();
        bytes.resize(bytes.len().next_multiple_of(size_of::<u32>()), 0);
        bytes
    }
    let data = fields.into_iter().flat_map(attribute).collect();
    let parts = [(NFTA_EXPR_NAME, name.to_vec()), (NFTA_EXPR_DATA, data)];
    Value::Plain(parts.into_iter().flat_map(attribute).collect())
}

fn limit(per_second: u32, burst: u32) -> [(u16, Vec<u8>); 3] {
    [
        (NFTA_LIMIT_RATE, u64::from(per_second).to_be_bytes().into()),
        (NFTA_LIMIT_UNIT, 1_u64.to_be_bytes().into()),
        (NFTA_LIMIT_BURST, burst.to_be_bytes().into()),
    ]
}

fn key(family: Family) -> Vec<Expression> {
    let Layout {
        next_register,
        port_registers: [protocol_register, port_register],
        ..
    } = layout(family);
    let mut protocol = load_meta(NFT_META_L4PROTO);
    (protocol.attributes).insert(NFTA_META_DREG, Value::number(protocol_register));
    vec![
        address(End::Source, family, NFT_REG_1),
        address(End::Destination, family, next_register),
        protocol,
        port(End::Destination, port_register),
    ]
}
