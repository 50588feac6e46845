//! Lists and watches against a stand-in that answers as a real server rarely does.

mod definitions;
mod lists;
mod objects;
mod server;
mod watches;
