//! What the role would find at its start, for `doctor`. Nothing here changes anything.

pub use super::error::ScanError;
pub use super::inputs::{PoolConfigError, first_pool_config};

/// Returns how many addresses the node's sandboxes hold. It blocks.
pub fn scan() -> Result<usize, ScanError> {
    super::gc::addresses_in_use().map(|ips_in_use| ips_in_use.len())
}
