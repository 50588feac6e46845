//! The record of this node's pod sandboxes: which pod each is for, and its IP addresses.

mod binders;
pub mod feed;
mod local_pods;
pub mod pod;
pub mod policy;
mod saved_pod;
#[cfg(target_os = "linux")]
pub mod survey;

pub use self::local_pods::{LocalPodCache, LocalPods};
pub use self::saved_pod::SavedPod;
