//! The incremental policy index and the plain evaluator.
