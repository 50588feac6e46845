//! What the kernel itself says of iptables-nft's chains, in microseconds where a process takes milliseconds.

use std::io::{self, ErrorKind};

use fairlead_netlink::{Attributes, Bus, Message, NETFILTER_HEADER, Request, Socket, flags};

// From linux/netfilter/nf_tables.h.
pub const IPV4_HEADER: [u8; NETFILTER_HEADER] = [2, 0, 0, 0];
pub const NFT_MSG_GETCHAIN: u16 = 10 << 8 | 4;
const NFT_MSG_GETRULE: u16 = 10 << 8 | 7;
const NFT_MSG_GETGEN: u16 = 10 << 8 | 16;
const NFTA_GEN_ID: u16 = 1;
/// `NFTA_TABLE_NAME`, `NFTA_CHAIN_TABLE` and `NFTA_RULE_TABLE` alike.
pub const NFTA_TABLE: u16 = 1;
pub const NFTA_CHAIN_NAME: u16 = 3;
const NFTA_CHAIN_USE: u16 = 6;
const NFTA_CHAIN_COUNTERS: u16 = 8;
pub const NFTA_RULE_CHAIN: u16 = 2;
const NFTA_RULE_EXPRESSIONS: u16 = 4;
const NFTA_EXPR_NAME: u16 = 1;

/// A chain and its rules in the kernel's encoding, less their counters. We do not read it: while it stays
/// the same, so does what `iptables -S` prints.
#[derive(Debug, PartialEq, Eq)]
pub struct Imprint {
    /// `None` if there is no such chain.
    chain: Option<Parts>,
    rules: Vec<Parts>,
}

type Parts = Vec<(u16, Vec<u8>)>;

/// The socket stays open, since closing one can hold up every writer of nftables for a grace period.
#[derive(Default)]
pub struct Nftables(Option<Socket>);

impl Nftables {
    pub fn has_chain(&mut self, table: &str, chain: &str) -> io::Result<bool> {
        self.ask(|socket| Ok(get_chain(socket, table, chain)?.is_some()))
    }

    pub fn imprint(&mut self, table: &str, chain: &str) -> io::Result<Imprint> {
        let rules = Request::one(NFT_MSG_GETRULE, flags::DUMP, &IPV4_HEADER, |attributes| {
            attributes.text(NFTA_TABLE, table).text(NFTA_RULE_CHAIN, chain);
        });
        self.ask(|socket| {
            let chain = get_chain(socket, table, chain)?;
            Ok(Imprint {
                chain,
                rules: socket.dump(&rules, |rule| Some(rule_parts(rule)))?,
            })
        })
    }

    /// It changes with each commit to any table.
    pub fn generation(&mut self) -> io::Result<u32> {
        self.ask(|socket| {
            let (request, mut found) = (
                Request::one(NFT_MSG_GETGEN, flags::ACK, &IPV4_HEADER, |_| {}),
                None,
            );
            let read = |reply: Message<'_>| found = reply.attributes(NETFILTER_HEADER).be32(NFTA_GEN_ID);
            socket.request(request, read).map_err(|refusal| refusal.error)?;
            found.ok_or_else(|| io::Error::other("the kernel named no generation"))
        })
    }

    /// A socket that has failed may be in the middle of a dump, and is not used again.
    fn ask<T>(&mut self, question: impl FnOnce(&mut Socket) -> io::Result<T>) -> io::Result<T> {
        let mut socket = self.0.take().map_or_else(|| Socket::open(Bus::Netfilter), Ok)?;
        let answer = question(&mut socket)?;
        self.0 = Some(socket);
        Ok(answer)
    }
}

fn get_chain(socket: &mut Socket, table: &str, chain: &str) -> io::Result<Option<Parts>> {
    let request = Request::one(NFT_MSG_GETCHAIN, flags::ACK, &IPV4_HEADER, |attributes| {
        attributes.text(NFTA_TABLE, table).text(NFTA_CHAIN_NAME, chain);
    });
    let mut parts = Parts::new();
    match socket
        .request(request, |reply| parts = chain_parts(reply))
        .map_err(|refusal| refusal.error)
    {
        Ok(()) => Ok(Some(parts)),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error),
    }
}

fn chain_parts(chain: Message<'_>) -> Parts {
    let attributes = chain.attributes(NETFILTER_HEADER).iter();
    let lasting = attributes.filter(|(kind, _)| ![NFTA_CHAIN_USE, NFTA_CHAIN_COUNTERS].contains(kind));
    lasting.map(|(kind, value)| (kind, value.into())).collect()
}

/// The handle alone would not do: `iptables -R` keeps it.
fn rule_parts(rule: Message<'_>) -> Parts {
    let mut parts = Parts::new();
    for (kind, value) in rule.attributes(NETFILTER_HEADER).iter() {
        if kind == NFTA_RULE_EXPRESSIONS {
            let expressions = Attributes(value).entries();
            let lasting = expressions.filter(|expression| expression.text(NFTA_EXPR_NAME) != Some("counter"));
            parts.extend(lasting.map(|expression| (kind, expression.0.into())));
        } else {
            parts.push((kind, value.into()));
        }
    }
    parts
}
