mod fail_closed;
mod properties;
mod scenarios;
