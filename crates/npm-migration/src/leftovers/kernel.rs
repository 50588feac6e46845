//! What we ask of the kernel directly, over netlink, so that no `ipset` program is needed.

use std::io::{self, ErrorKind};
use std::thread::sleep;
use std::time::Duration;

use fairlead_netlink::{AttributeWriter, Attributes, Bus, NETFILTER_HEADER, Request, Socket, flags};

use super::plan::{Ipset, owns_chain, sets_to_destroy};
use super::{Error, TABLE};
use fairlead_iptables::nftables::{IPV4_HEADER, NFT_MSG_GETCHAIN, NFTA_CHAIN_NAME, NFTA_TABLE};

// From linux/netfilter/ipset/ip_set.h.
const IPSET_CMD_DESTROY: u16 = 6 << 8 | 3;
const IPSET_CMD_LIST: u16 = 6 << 8 | 7;
const IPSET_ATTR_PROTOCOL: u16 = 1;
const IPSET_ATTR_SETNAME: u16 = 2;
const IPSET_ATTR_TYPENAME: u16 = 3;
/// With the bit that marks its value as big-endian.
const IPSET_ATTR_FLAGS: u16 = 0x4000 | 6;
const IPSET_FLAG_LIST_HEADER: u32 = 1 << 2;
const IPSET_PROTOCOL: u8 = 6;
const IPSET_ERR_BUSY: i32 = 4100;
const EPROTONOSUPPORT: i32 = 93;

/// A deleted rule or list lets go of its sets a moment later.
const RELEASE_PAUSES: [Duration; 3] = [Duration::ZERO, Duration::from_millis(100), Duration::from_secs(1)];

pub(super) fn nftables_holds_chains() -> Result<bool, Error> {
    let request = Request::one(NFT_MSG_GETCHAIN, flags::DUMP, &IPV4_HEADER, |_| {});
    let found = list("nftables chains", &request, |chain| {
        (chain.text(NFTA_TABLE)? == TABLE && owns_chain(chain.text(NFTA_CHAIN_NAME)?)).then_some(())
    })?;
    Ok(!found.is_empty())
}

/// Adds to `destroyed`, even if it then fails. A set in use is left whole: emptying it would change
/// what someone's rule does.
pub(super) fn destroy_sets(destroyed: &mut usize) -> Result<(), Error> {
    let mut left = sets_to_destroy(list_sets()?);
    for pause in RELEASE_PAUSES {
        if left.is_empty() {
            break;
        }
        sleep(pause);
        let mut socket = Socket::open(Bus::Netfilter).map_err(|cause| Error::List {
            what: "ipsets",
            cause,
        })?;
        for name in std::mem::take(&mut left) {
            let request = ipset_request(IPSET_CMD_DESTROY, flags::ACK, |set| {
                _ = set.text(IPSET_ATTR_SETNAME, &name)
            });
            match socket.request(request, |_| {}).map_err(|refusal| refusal.error) {
                Ok(()) => *destroyed += 1,
                Err(cause) if cause.kind() == ErrorKind::NotFound => {}
                Err(cause) if cause.raw_os_error() == Some(IPSET_ERR_BUSY) => left.push(name),
                Err(cause) => return Err(Error::Destroy { name, cause }),
            }
        }
    }
    let count = left.len();
    left.into_iter()
        .next()
        .map_or(Ok(()), |first| Err(Error::SetsInUse { count, first }))
}

fn list_sets() -> Result<Vec<Ipset>, Error> {
    let request = ipset_request(IPSET_CMD_LIST, flags::DUMP, |options| {
        options.be32(IPSET_ATTR_FLAGS, IPSET_FLAG_LIST_HEADER);
    });
    list("ipsets", &request, |set| {
        let name = set.text(IPSET_ATTR_SETNAME)?.to_owned();
        Some(Ipset {
            name,
            is_list: set.text(IPSET_ATTR_TYPENAME)? == "list:set",
        })
    })
}

fn ipset_request(command: u16, flags: u16, more: impl FnOnce(&mut AttributeWriter<'_>)) -> Request {
    Request::one(command, flags, &IPV4_HEADER, |attributes| {
        more(attributes.bytes(IPSET_ATTR_PROTOCOL, &[IPSET_PROTOCOL]));
    })
}

/// A kernel that lacks the subsystem holds nothing in it.
fn list<T>(
    what: &'static str,
    request: &Request,
    parse: impl Fn(Attributes<'_>) -> Option<T>,
) -> Result<Vec<T>, Error> {
    let listed = Socket::open(Bus::Netfilter)
        .and_then(|mut socket| socket.dump(request, |message| parse(message.attributes(NETFILTER_HEADER))));
    match listed {
        Err(cause) if is_unsupported(&cause) => Ok(Vec::new()),
        listed => listed.map_err(|cause| Error::List { what, cause }),
    }
}

/// nfnetlink answers EINVAL for a subsystem that it cannot load.
pub(super) fn is_unsupported(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::Unsupported)
        || error.raw_os_error() == Some(EPROTONOSUPPORT)
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use fairlead_testkit::{Netns, require};

    use super::*;

    #[test]
    fn a_subsystem_that_the_kernel_lacks_is_empty_and_other_refusals_are_errors() {
        let netns = require!(Netns::new("npm"));
        const UNASSIGNED_SUBSYSTEM: u16 = 200 << 8;
        let ask = |command| {
            let request = Request::one(command, flags::DUMP, &IPV4_HEADER, |_| {});
            netns.enter(|| list("things", &request, |_| Some(())))
        };
        assert_eq!(ask(UNASSIGNED_SUBSYSTEM).unwrap(), []);
        // It names no protocol version.
        assert!(ask(IPSET_CMD_LIST).is_err());
    }
}
