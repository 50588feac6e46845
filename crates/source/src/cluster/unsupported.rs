//! Policies of kinds that we do not enforce, as the API server has them.
