//! What each command does, up to the recording that it leaves. Nothing here prints an answer.

pub mod check;
pub mod cleanup;
mod command_line;
pub mod doctor;
pub mod history;
mod inquiries;
pub mod observe;
mod probe;
mod real_traffic;
mod start_agents;
mod survey;
pub mod trace;
