//! Test namespaces, probes, API server and demo; not shipped.
