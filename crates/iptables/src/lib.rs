//! iptables back-end detection, the runner and the SNAT plan.
