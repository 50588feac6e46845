//! Encodes the matches and sets of [`crate::ruleset::flow_chains`].

use fairlead_dataplane::network_mask;
use fairlead_model::address::Family;
use fairlead_netlink::Attributes;

use super::rules::{
    address, compare, expression, inverted_lookup, is_family, is_frame_of, load_meta, lookup, mask,
    milliseconds, port, text,
};
use super::{Layout, TYPE_BITS, TYPE_PORT, TYPE_PROTOCOL, layout};
use crate::ruleset::End;
use crate::ruleset::flow_chains::FlowMatch;
use crate::ruleset::flow_log::{BUDGET_BURST, BUDGET_PER_SECOND, ELEMENT_TIMEOUT, FloodKey, FloodSet};
use crate::state::{Expression, SetDefinition, Value, octets};
use crate::uapi::*;

pub(super) fn condition(condition: &FlowMatch) -> Vec<Expression> {
    let conntrack_bit = |key, bit: u32, operator| {
        vec![
            expression("ct", [(NFTA_CT_DREG, NFT_REG_1), (NFTA_CT_KEY, key)], []),
            mask(&bit.to_ne_bytes()),
            compare(operator, &0_u32.to_ne_bytes()),
        ]
    };
    let dynset = |operation, set: FloodSet, family| {
        expression(
            "dynset",
            [(NFTA_DYNSET_OP, operation), (NFTA_DYNSET_SREG_KEY, NFT_REG_1)],
            [
                (NFTA_DYNSET_SET_NAME, text(&set.name(family))),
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
        FlowMatch::Family(family) => is_family(family),
        FlowMatch::FrameFamily(family) => is_frame_of(family),
        FlowMatch::In(set, family) => [key(set, family), vec![lookup(&set.name(family))]].concat(),
        FlowMatch::NotIn(set, family) => {
            [key(set, family), vec![inverted_lookup(&set.name(family))]].concat()
        }
        FlowMatch::Add(set, family) => {
            [key(set, family), vec![dynset(NFT_DYNSET_OP_ADD, set, family)]].concat()
        }
        FlowMatch::OverBudget(set, family) => {
            let mut update = dynset(NFT_DYNSET_OP_UPDATE, set, family);
            let over = (NFTA_LIMIT_FLAGS, NFT_LIMIT_F_INV.to_be_bytes().into());
            let budget = limit(BUDGET_PER_SECOND, BUDGET_BURST).into_iter().chain([over]);
            (update.attributes).insert(NFTA_DYNSET_EXPR, nested(b"limit\0", budget));
            [key(set, family), vec![update]].concat()
        }
        FlowMatch::Log(logged) => vec![expression(
            "log",
            [(NFTA_LOG_SNAPLEN, logged.bytes_copied())],
            [
                (NFTA_LOG_GROUP, Value::Plain(logged.group().to_be_bytes().into())),
                (NFTA_LOG_PREFIX, text(logged.prefix())),
            ],
        )],
    }
}

pub(super) fn flood_set(set: FloodSet, family: Family) -> SetDefinition {
    let Layout { key_type, length, .. } = layout(family);
    let (fields, key_length): (&[u32], _) = match set.key() {
        FloodKey::Flow => (
            &[key_type, key_type, TYPE_PROTOCOL, TYPE_PORT],
            2 * (length + NFT_REG32_SIZE),
        ),
        FloodKey::Source => (&[key_type], length),
        FloodKey::Network => (&[key_type, key_type], 2 * length),
    };
    SetDefinition {
        flags: SetDefinition::DYNAMIC | SetDefinition::TIMEOUT,
        key_type: fields.iter().fold(0, |all, field| all << TYPE_BITS | field),
        key_length,
        size: set.size().unwrap_or_default(),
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

fn key(set: FloodSet, family: Family) -> Vec<Expression> {
    let Layout {
        next_register,
        port_registers: [protocol_register, port_register],
        ..
    } = layout(family);
    let mut protocol = load_meta(NFT_META_L4PROTO);
    (protocol.attributes).insert(NFTA_META_DREG, Value::number(protocol_register));
    let source = address(End::Source, family, NFT_REG_1);
    let destination = address(End::Destination, family, next_register);
    match set.key() {
        FloodKey::Flow => vec![
            source,
            destination,
            protocol,
            port(End::Destination, port_register),
        ],
        FloodKey::Source => vec![source],
        FloodKey::Network => vec![source, mask(&octets(network_mask(family))), destination],
    }
}
