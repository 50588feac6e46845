//! A node plan as HNS endpoint ACLs, and the HCN calls that install them.
