mod properties;
mod questions;
mod scenarios;
