//! Finds where a Kubernetes Service's packets die, why, and how to fix it.
//!
//! This crate is all that acts on the world. [`cluster`] turns a target into a subject. The [`collector`]
//! starts one [`agent`] on each node and sends them what the planner asks for, round after round, until it
//! asks for nothing. All of it goes into a recording, from which [`nettrace_core`] makes the answer.

#![cfg_attr(
    not(target_os = "linux"),
    allow(dead_code, unused_imports, reason = "some of it serves only the agent")
)]

#[cfg_attr(not(target_os = "linux"), path = "agent/absent.rs")]
mod agent;
pub mod cli;
mod cluster;
mod collector;
mod files;
mod outbox;

use nettrace_core::{
    diagnose, journey, model, names, packets, plan, protocol, recording, report, ruleset, target, via, watch,
    words,
};

/// What the user types to run us.
fn program() -> &'static str {
    let is_plugin = std::env::args_os()
        .next()
        .is_some_and(|path| std::path::Path::new(&path).ends_with("kubectl-nettrace"));
    if is_plugin { "kubectl nettrace" } else { "nettrace" }
}
