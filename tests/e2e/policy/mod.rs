//! Policy from manifests to verdicts and ACLs, with no agent.

mod compile;
mod published;
mod wild;
