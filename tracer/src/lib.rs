//! Finds where a Kubernetes Service's packets die, why, and how to fix it.
//!
//! This crate is all that acts on the world. [`cli`] parses and prints. `resolve` turns what was typed into a
//! subject, sources and nodes, with the help of `cluster`. `run` has the `collector` start one `agent` on each
//! node and send them what the planner asks for, round after round. All of it goes into a recording, from which
//! [`nettrace_core`] makes the answer. A monitor writes to the `store` instead, from which an agent reads it back.

#![cfg_attr(
    not(target_os = "linux"),
    allow(dead_code, unused_imports, reason = "some of it serves only the agent")
)]

#[cfg_attr(not(target_os = "linux"), path = "agent/absent.rs")]
mod agent;
mod certificates;
pub mod cli;
mod cluster;
mod collector;
mod files;
mod flags;
mod outbox;
mod progress;
mod resolve;
mod run;
mod signals;
mod small_agent;
mod store;
mod typed_words;

/// Breaks a line in an error message. A newline from anywhere else is escaped.
const LINE_BREAK: char = '\u{2028}';

/// What the user types to run us.
fn program() -> &'static str {
    let is_plugin = std::env::args_os()
        .next()
        .is_some_and(|path| std::path::Path::new(&path).ends_with("kubectl-nettrace"));
    if is_plugin { "kubectl nettrace" } else { "nettrace" }
}
