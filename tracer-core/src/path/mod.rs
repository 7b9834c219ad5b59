//! The way that a call is expected to take, as stages, and the decisions that a packet met on it.
//!
//! Nothing here names a cause. [`crate::diagnose`] holds each decision against what was expected.

pub mod data_rules;
pub mod deciding_state;
mod decisions;
mod dns_step;
pub mod expected_routes;
mod later_steps;
pub mod proxies;
pub mod reads;
mod trace;

pub use self::{
    decisions::{Decision, Stage, decisions},
    dns_step::DnsStep,
    later_steps::{Fetch, LaterSteps, fetches},
    trace::{Trace, TracePart},
};
