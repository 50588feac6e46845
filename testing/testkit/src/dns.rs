//! A scripted DNS resolver, a client for it, and servers at the addresses that it gives out.

mod client;
mod message;
mod resolver;
mod sink;

pub use client::{Query, Transport, send_as};
pub use message::{Record, Reply};
pub use resolver::Resolver;
pub use sink::Sink;
