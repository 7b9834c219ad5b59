//! Turns a stream of real traffic into counts, and a few packets worth diagnosing.
//!
//! The [`SampleJoiner`] joins each sampled packet's sightings and classifies it. The [`FailureCounts`] counts alike
//! failures and keeps one example of each, which then goes into the recording as an observation.
//! Time is counted in polls, so nothing here reads a clock, and every table has a limit.

mod attention;
mod backends;
pub(crate) mod classifier;
pub(crate) mod dns_failures;
pub mod drops_in_a_trace;
pub(crate) mod failure_counts;
pub mod housekeeping;
mod lost_replies;
pub mod observations;
mod sample_joiner;
pub(crate) mod sampling_rate;
mod second_looks;
pub mod targets;
mod untranslated;

pub use self::attention::Attention;
pub use self::failure_counts::{FailureCounts, ReadyFailure};
pub use self::sample_joiner::SampleJoiner;

/// How often agents are polled. The limits that are counted in polls assume it.
pub const POLL_INTERVAL: std::time::Duration = std::time::Duration::from_millis(250);
