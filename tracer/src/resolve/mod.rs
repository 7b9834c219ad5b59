//! Turns what was typed into the subject of a trace, its sources, and the nodes that get an agent.

mod aliases;
pub mod ingress;
pub mod names;
pub mod nodes;
pub mod obstacle;
pub mod ports;
mod service;
pub mod sources;
pub mod target;
pub mod this_machine;
pub mod transports;
