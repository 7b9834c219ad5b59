//! Decides what a probing command does next, from its task and its recording alone.
//!
//! [`next`] walks through the command's steps, and each opens parts of the recording. [`rounds`] plans the probes and
//! questions for the parts that are open.

mod action;
mod breadth;
pub mod calls;
pub mod check;
pub mod cni;
mod confirmations;
pub mod connections;
pub mod controls;
mod experiments;
pub mod facts;
mod full_size;
pub mod kprobes;
pub mod names;
pub mod owners;
pub mod probes;
mod proxies;
pub mod rechecks;
pub mod repeats;
pub mod rounds;
pub mod rule_traces;
pub mod sources;
pub mod stalls;
mod steps;
mod task;
#[cfg(test)]
mod tests;
pub mod tunnels;

use std::time::Duration;

use self::rounds::{UNSENT, open_cases, unused_serials};
pub use self::{
    action::{Action, Hooks, PlannedDial, Round, unasked},
    breadth::is_large,
    steps::Caller,
    task::{RequestOptions, Route, Routes, Task, TraceTask},
};
use crate::recording::Recording;

/// What to do, in order, before asking again. Nothing once the command is over.
///
/// `time_left` is what remains of `--timeout`.
pub fn next(task: &Task, recording: &Recording, time_left: Duration) -> Vec<Action> {
    match task {
        Task::Trace(trace) => steps::next(trace, &steps::OF_A_TRACE, recording, time_left),
        Task::Check(check) => check.next(recording, time_left),
        Task::Dependency(trace) => steps::next(trace, &steps::OF_A_DEPENDENCY, recording, time_left),
    }
}
