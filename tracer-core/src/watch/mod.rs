//! Turns a stream of real traffic into counts, and a few packets worth diagnosing.
//!
//! The [`Sieve`] joins each sampled packet's sightings and judges it. The [`Ledger`] counts alike
//! failures and keeps one example of each, which then goes into the recording as if it were a probe.
//! Time is counted in polls, so nothing here reads a clock, and every table has a limit.

pub mod example;
mod housekeeping;
mod judge;
mod ledger;
mod pace;
mod sieve;
pub mod targets;

use self::ledger::Ledger;
pub use self::sieve::Sieve;

/// How often agents are polled. The limits that are counted in polls assume it.
pub const POLL_INTERVAL: std::time::Duration = std::time::Duration::from_millis(250);
