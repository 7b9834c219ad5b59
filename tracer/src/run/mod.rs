//! What each command does, up to the recording that it leaves. Nothing here prints an answer.

pub mod check;
pub mod cleanup;
mod command_line;
pub mod doctor;
mod start_agents;
mod steps;
mod survey;
pub mod trace;
pub mod watch;
