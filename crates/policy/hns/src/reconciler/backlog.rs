//! The revisions of the plan that an endpoint's ACLs do not reflect yet.

#[derive(Debug, Default)]
pub(super) struct Backlog {
    /// This is the oldest revision that waits to be compiled.
    queued: Option<u64>,
    /// This is the oldest that is compiled, but not yet read back from HNS.
    compiled: Option<u64>,
}

impl Backlog {
    pub fn push(&mut self, revision: u64) {
        self.queued.get_or_insert(revision);
    }

    pub fn mark_compiled(&mut self) {
        self.compiled = self.oldest();
        self.queued = None;
    }

    pub fn mark_written(&mut self) {
        self.compiled = None;
    }

    pub fn oldest(&self) -> Option<u64> {
        self.compiled.or(self.queued)
    }
}
