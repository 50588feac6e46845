//! The name that one pod last looked up for each address, whether or not a rule allows it.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

/// A connection follows its lookup closely, so only the most recent addresses are kept.
pub const MAX_LOOKUPS: usize = 512;

#[derive(Debug, Default)]
pub struct Lookups {
    names: BTreeMap<IpAddr, (u64, Arc<str>)>,
    by_age: BTreeMap<u64, IpAddr>,
    recorded: u64,
}

impl Lookups {
    pub fn record(&mut self, address: IpAddr, name: &Arc<str>) {
        self.recorded += 1;
        if let Some((age, _)) = self.names.insert(address, (self.recorded, name.clone())) {
            self.by_age.remove(&age);
        }
        self.by_age.insert(self.recorded, address);
        if self.names.len() > MAX_LOOKUPS
            && let Some((_, oldest)) = self.by_age.pop_first()
        {
            self.names.remove(&oldest);
        }
    }

    pub fn name_of(&self, address: IpAddr) -> Option<&str> {
        self.names.get(&address).map(|(_, name)| &**name)
    }
}
