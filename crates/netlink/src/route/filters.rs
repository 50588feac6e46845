//! The tc filters on a link's ingress.

use std::io;

use super::INDEX_OFFSET;
use crate::{Attributes, Request, Socket, flags};

const RTM_GETTFILTER: u16 = 46;
/// This is the size of `struct tcmsg`.
const TC_HEADER: usize = 20;
const PARENT_OFFSET: usize = 12;
/// This names the ingress side of both the `ingress` and the `clsact` qdisc.
const INGRESS_PARENT: u32 = 0xffff_fff2;
const TCA_KIND: u16 = 1;
const TCA_OPTIONS: u16 = 2;
const TCA_U32_ACT: u16 = 7;
const TCA_ACT_KIND: u16 = 1;
const TCA_ACT_OPTIONS: u16 = 2;
const TCA_MIRRED_PARMS: u16 = 2;
/// This is where `struct tc_mirred` says what is done with the packet.
const MIRRED_ACTION_OFFSET: usize = 20;
const TCA_EGRESS_REDIR: u32 = 1;

/// Returns whether a `u32` filter sends the link's incoming packets to another link, as the CNI `bandwidth`
/// plugin's does.
pub fn redirects_ingress(socket: &mut Socket, link: u32) -> io::Result<bool> {
    let mut header = [0; TC_HEADER];
    for (offset, value) in [(INDEX_OFFSET, link), (PARENT_OFFSET, INGRESS_PARENT)] {
        header[offset..][..size_of::<u32>()].copy_from_slice(&value.to_ne_bytes());
    }
    let request = Request::one(RTM_GETTFILTER, flags::DUMP, &header, |_| {});
    let redirects = socket.dump(&request, |message| {
        let filter = message.attributes(TC_HEADER);
        let mut actions = filter.nested(TCA_OPTIONS).nested(TCA_U32_ACT).iter();
        let is_u32 = filter.text(TCA_KIND) == Some("u32");
        (is_u32 && actions.any(|(_, action)| is_redirect(Attributes(action)))).then_some(())
    })?;
    Ok(!redirects.is_empty())
}

fn is_redirect(action: Attributes<'_>) -> bool {
    let parameters = action.nested(TCA_ACT_OPTIONS).get(TCA_MIRRED_PARMS);
    action.text(TCA_ACT_KIND) == Some("mirred")
        && parameters
            .and_then(|parameters| parameters.get(MIRRED_ACTION_OFFSET..))
            .is_some_and(|rest| rest.starts_with(&TCA_EGRESS_REDIR.to_ne_bytes()))
}
