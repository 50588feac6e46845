//! Tells how long ago an entry saw its last packet. Each packet sets the entry's timer to the full timeout of its
//! state, so that is the time that the timer has run.

use std::collections::BTreeMap;
use std::fs;
use std::time::Duration;

use fairlead_model::ports::Protocol;

use super::Flow;
use crate::uapi::*;

const SYSCTLS: &str = "/proc/sys/net/netfilter";
/// These are in the order of the kernel's numbers for the states, which start at one.
const TCP_STATES: [&str; 8] = [
    "tcp_timeout_syn_sent",
    "tcp_timeout_syn_recv",
    "tcp_timeout_established",
    "tcp_timeout_fin_wait",
    "tcp_timeout_close_wait",
    "tcp_timeout_last_ack",
    "tcp_timeout_time_wait",
    "tcp_timeout_close",
];
const SCTP_STATES: [&str; 8] = [
    "sctp_timeout_closed",
    "sctp_timeout_cookie_wait",
    "sctp_timeout_cookie_echoed",
    "sctp_timeout_established",
    "sctp_timeout_shutdown_sent",
    "sctp_timeout_shutdown_recd",
    "sctp_timeout_shutdown_ack_sent",
    "sctp_timeout_heartbeat_sent",
];
const CLOSED_STATES: [&str; 4] = [TCP_STATES[5], TCP_STATES[6], TCP_STATES[7], SCTP_STATES[0]];
/// A TCP entry gets one of these in place of its state's while it waits for an acknowledgement.
const TCP_WAITS: [&str; 2] = ["tcp_timeout_unacknowledged", "tcp_timeout_max_retrans"];

/// The node's timeouts in seconds, each by the name of its sysctl after `nf_conntrack_`.
pub(crate) struct Timeouts(BTreeMap<String, u32>);

impl Timeouts {
    pub fn read() -> Self {
        let files = fs::read_dir(SYSCTLS).into_iter().flatten().flatten();
        let timeouts = files.filter_map(|file| {
            let name = file.file_name().into_string().ok()?;
            let name = name
                .strip_prefix("nf_conntrack_")
                .filter(|name| name.contains("timeout"))?;
            Some((
                name.into(),
                fs::read_to_string(file.path()).ok()?.trim().parse().ok()?,
            ))
        });
        Self(timeouts.collect())
    }
}

impl Flow {
    pub fn is_closed(&self) -> bool {
        self.timeout_name()
            .is_some_and(|name| CLOSED_STATES.contains(&name))
    }

    /// Where there is doubt, this is too short rather than too long.
    pub fn idle_time(&self, timeouts: &Timeouts) -> Duration {
        let idle = || {
            let left = self.attributes().be32(CTA_TIMEOUT)?;
            let of_state = timeouts.0.get(self.timeout_name()?)?;
            let waits = TCP_WAITS
                .iter()
                .filter(|_| self.tuple.protocol == Protocol::Tcp.number());
            let possible = waits.filter_map(|name| timeouts.0.get(*name)).chain([of_state]);
            // The kernel rounds the time that is left down.
            Some(
                possible
                    .filter_map(|full| full.checked_sub(left))
                    .min()?
                    .saturating_sub(1),
            )
        };
        Duration::from_secs(idle().unwrap_or(0).into())
    }

    fn timeout_name(&self) -> Option<&'static str> {
        let entry = self.attributes();
        let status = entry.be32(CTA_STATUS)?;
        let of_state = |names: [&'static str; 8], protocol, attribute| {
            let [state] = entry.nested(CTA_PROTOINFO).nested(protocol).array(attribute)?;
            names.get(usize::from(state).checked_sub(1)?).copied()
        };
        let known = Protocol::ALL
            .into_iter()
            .find(|known| known.number() == self.tuple.protocol);
        match (known, self.tuple.protocol) {
            // The packets of a flowtable pass the timer by.
            _ if status & IPS_OFFLOAD != 0 => None,
            (Some(Protocol::Tcp), _) => of_state(TCP_STATES, CTA_PROTOINFO_TCP, CTA_PROTOINFO_TCP_STATE),
            (Some(Protocol::Sctp), _) => of_state(SCTP_STATES, CTA_PROTOINFO_SCTP, CTA_PROTOINFO_SCTP_STATE),
            (Some(Protocol::Udp), _) if status & IPS_ASSURED != 0 => Some("udp_timeout_stream"),
            (Some(Protocol::Udp), _) => Some("udp_timeout"),
            (None, IPPROTO_ICMP) => Some("icmp_timeout"),
            (None, IPPROTO_ICMPV6) => Some("icmpv6_timeout"),
            (None, IPPROTO_GRE) if status & IPS_SEEN_REPLY != 0 => Some("gre_timeout_stream"),
            (None, IPPROTO_GRE) => Some("gre_timeout"),
            (None, _) => Some("generic_timeout"),
        }
    }
}
