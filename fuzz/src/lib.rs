//! What must hold of nettrace's parsers for any input.
//!
//! Each module has a `check` that panics where it does not. The property tests feed it damaged copies of
//! the files in `seeds`, and `cargo xtask fuzz` hands it to libFuzzer with the same files.

pub mod dns;
pub mod frames;
pub mod packets;
pub mod recordings;
pub mod rule_text;
#[cfg(test)]
mod secrets;
pub mod targets;
#[cfg(test)]
mod tests;
