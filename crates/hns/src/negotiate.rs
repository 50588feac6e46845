//! Finding out how much of a rejected payload HNS will take, since it does not say what it objects to.
//!
//! First the Blocks go in, with whatever wanted Allows the endpoint already has. Then the rest is
//! offered in halves, and a rejected half in halves again, down to single addresses and ports.

use std::collections::{BTreeMap, VecDeque};

use fairlead_model::ports::PortSet;

use crate::acl::{Acl, Acls, Purpose, Traffic};

/// Each offer is a write, which may be slow and may reset connections.
const MOST_OFFERS: usize = 64;

#[derive(Debug, Default)]
pub(crate) struct Negotiator {
    substitutes: BTreeMap<Acl, Substitute>,
    search: Option<Search>,
}

/// What HNS took of an ACL that it would not take whole.
#[derive(Debug)]
struct Substitute {
    accepted: Vec<Acl>,
    refused: Vec<Acl>,
}

#[derive(Debug)]
struct Search {
    wanted: Acls,
    accepted: Acls,
    /// Offered on top of `accepted`; empty while `accepted` itself is on trial.
    offer: Vec<Acl>,
    queue: VecDeque<Vec<Acl>>,
    refused: Vec<Acl>,
    offers_left: usize,
}

/// HNS rejected a payload that had nothing left to take out.
#[derive(Debug)]
pub(crate) struct Deadlock;

impl Negotiator {
    /// The ACLs to write next.
    pub fn proposal(&mut self, wanted: &Acls) -> Acls {
        self.search.take_if(|search| search.wanted != *wanted);
        if let Some(search) = &self.search {
            return search.accepted.iter().chain(&search.offer).cloned().collect();
        }
        self.substitutes.retain(|acl, _| wanted.contains(acl));
        let parts =
            |acl| self.substitutes.get(acl).map_or(std::slice::from_ref(acl), |found| &found.accepted);
        wanted.iter().flat_map(parts).cloned().collect()
    }

    pub fn is_searching(&self) -> bool {
        self.search.is_some()
    }

    pub fn refused(&self) -> impl Iterator<Item = &Acl> {
        self.substitutes.values().flat_map(|substitute| &substitute.refused)
    }

    /// HNS holds the last proposal.
    pub fn accepted(&mut self) {
        if let Some(search) = &mut self.search {
            for acl in std::mem::take(&mut search.offer) {
                search.accepted.retain(|earlier| !acl.covers(earlier));
                search.accepted.insert(acl);
            }
            self.advance();
        }
    }

    /// HNS rejected the last proposal, made for `wanted` when the endpoint held `held`.
    pub fn rejected(&mut self, wanted: &Acls, held: &Acls) -> Result<(), Deadlock> {
        let Some(search) = &mut self.search else {
            self.search = Some(Search::new(wanted, held));
            return wanted.iter().any(is_negotiable).then_some(()).ok_or_else(|| self.give_up());
        };
        if search.offer.is_empty() {
            if !search.accepted.iter().any(is_negotiable) {
                return Err(self.give_up());
            }
            *search = Search::new(wanted, &Acls::new());
            return Ok(());
        }
        let offer = std::mem::take(&mut search.offer);
        search.divide(offer);
        self.advance();
        Ok(())
    }

    fn give_up(&mut self) -> Deadlock {
        *self = Self::default();
        Deadlock
    }

    fn advance(&mut self) {
        let Some(search) = self.search.take_if(|search| !search.next_offer()) else { return };
        let refused: Vec<_> = search.refused.iter().chain(search.queue.iter().flatten()).collect();
        let substitute = |whole: &Acl| Substitute {
            accepted: search.accepted.iter().filter(|part| whole.covers(part)).cloned().collect(),
            refused: refused.iter().filter(|part| whole.covers(part)).map(|part| (*part).clone()).collect(),
        };
        self.substitutes =
            search.wanted.difference(&search.accepted).map(|acl| (acl.clone(), substitute(acl))).collect();
    }
}

impl Search {
    fn new(wanted: &Acls, held: &Acls) -> Self {
        let mut accepted = Acls::new();
        for acl in wanted {
            if !is_negotiable(acl) || held.contains(acl) {
                accepted.insert(acl.clone());
                continue;
            }
            let alike =
                held.iter().filter(|old| old.direction == acl.direction && old.purpose == acl.purpose);
            accepted.extend(
                alike.filter_map(|old| old.traffic.intersection(&acl.traffic)).map(|part| acl.with(part)),
            );
        }
        let untried = wanted.difference(&accepted).cloned().collect();
        let mut search = Self {
            wanted: wanted.clone(),
            accepted,
            offer: Vec::new(),
            queue: VecDeque::new(),
            refused: Vec::new(),
            offers_left: MOST_OFFERS,
        };
        search.divide(untried);
        search
    }

    /// Breadth first, so that one hopeless ACL does not use up the offers.
    fn divide(&mut self, mut rejected: Vec<Acl>) {
        match &rejected[..] {
            [] => {}
            [acl] => match halves(&acl.traffic) {
                Some(halves) => self.queue.extend(halves.map(|half| vec![acl.with(half)])),
                None => self.refused.append(&mut rejected),
            },
            _ => {
                let second = rejected.split_off(rejected.len() / 2);
                self.queue.extend([rejected, second]);
            }
        }
    }

    fn next_offer(&mut self) -> bool {
        while self.offers_left > 0
            && let Some(mut offer) = self.queue.pop_front()
        {
            offer.retain(|acl| !self.accepted.iter().any(|have| have.covers(acl)));
            if !offer.is_empty() {
                (self.offer, self.offers_left) = (offer, self.offers_left - 1);
                return true;
            }
        }
        false
    }
}

/// Leaving out a Block would open the pod, and leaving out the fallback would cut it off.
fn is_negotiable(acl: &Acl) -> bool {
    !matches!(acl.purpose, Purpose::Block | Purpose::Wireserver | Purpose::Fallback)
}

/// Splits the longer list, or else a lone port range.
fn halves(traffic: &Traffic) -> Option<[Traffic; 2]> {
    let cidrs: Vec<_> = traffic.addresses.iter().flat_map(|addresses| addresses.cidrs()).collect();
    let mut ranges: Vec<_> = traffic.ports.iter().flat_map(PortSet::ranges).collect();
    if cidrs.len() > ranges.len().max(1) {
        let halves: [&[_]; 2] = cidrs.split_at(cidrs.len() / 2).into();
        return Some(
            halves.map(|half| Traffic { addresses: Some(half.iter().copied().collect()), ..traffic.clone() }),
        );
    }
    if let [range] = &ranges[..]
        && range.start() < range.end()
    {
        let middle = range.start().midpoint(*range.end());
        ranges = vec![*range.start()..=middle, middle + 1..=*range.end()];
    }
    let halves: [&[_]; 2] = ranges.split_at(ranges.len() / 2).into();
    (ranges.len() > 1).then(|| {
        halves.map(|half| Traffic { ports: Some(half.iter().cloned().collect()), ..traffic.clone() })
    })
}
