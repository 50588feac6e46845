//! What the role would find at its start, for `doctor`. Nothing here changes anything.

pub use super::view::first_pool_config;

/// How many addresses the node shows its sandboxes to hold. It blocks.
pub fn survey() -> Result<usize, String> {
    super::sweeper::addresses_in_use().map(|ips_in_use| ips_in_use.len())
}
