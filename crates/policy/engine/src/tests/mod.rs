mod fail_closed;
mod limits;
mod local_dns;
mod objects;
mod properties;
mod scenarios;
mod tier_properties;
mod tiers;
