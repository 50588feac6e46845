//! The agent: loops, retries, saved state, status and metrics.
