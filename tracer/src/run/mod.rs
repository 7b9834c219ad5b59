//! What each command does, up to the recording that it leaves. Nothing here prints an answer.

mod api_server;
mod behind;
pub mod check;
pub mod cleanup;
mod command_line;
pub mod doctor;
mod forward_proxy;
mod real_traffic;
pub mod request;
mod start_agents;
mod steps;
mod survey;
pub mod trace;
pub mod watch;
