//! Policy from manifests to verdicts, ACLs and packets, and other projects' results for the same input.

mod compile;
mod cyclonus;
mod published;
mod published_exposure;
mod third_party;
