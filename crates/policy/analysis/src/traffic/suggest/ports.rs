//! Turns the ports on which a peer was seen into those of a rule.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use fairlead_model::ports::{PortSet, Protocol};

/// Linux and Windows each take the port of a socket that asks for none from within these.
pub(super) const EPHEMERAL: RangeInclusive<u16> = 32768..=65535;
/// More scattered ephemeral ports than this were chosen at random, so the next connection will use yet another.
const MAX_FIXED_RUNS: usize = 4;
/// Two neighbouring ports, such as a server's and its metrics', are clearer apart.
const MIN_RANGE_LENGTH: usize = 3;

pub(super) type Port = (Protocol, u16);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PortRange {
    pub protocol: Protocol,
    pub first: u16,
    pub last: u16,
}

/// The flag says whether all ephemeral ports were added.
pub(super) fn ranges(recorded: &BTreeSet<Port>) -> (Vec<PortRange>, bool) {
    let mut ranges = Vec::new();
    let mut is_widened = false;
    for protocol in Protocol::ALL {
        let numbers = recorded.range((protocol, 0)..=(protocol, u16::MAX));
        let mut ports: PortSet = numbers.map(|(_, number)| *number..=*number).collect();
        if ports
            .ranges()
            .filter(|run| EPHEMERAL.contains(run.start()))
            .count()
            > MAX_FIXED_RUNS
        {
            ports.extend([EPHEMERAL]);
            is_widened = true;
        }
        let range = |first, last| PortRange {
            protocol,
            first,
            last,
        };
        for run in ports.ranges() {
            if run.len() < MIN_RANGE_LENGTH {
                ranges.extend(run.map(|number| range(number, number)));
            } else {
                ranges.push(range(*run.start(), *run.end()));
            }
        }
    }
    (ranges, is_widened)
}
