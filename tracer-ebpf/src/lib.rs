//! What the kernel programs and the agent share.
//!
//! A probe carries its identity in bytes that NAT and tunnels leave alone, so every hook on every
//! node recognises it without coordination. The programs run [`headers::locate`] on each packet
//! to decide whether it is ours, and send the raw headers of those that are. The agent runs the
//! same code on those headers to read their addresses. Real traffic has no mark: see [`traffic`].
#![no_std]

pub mod config;
pub mod connections;
pub mod dns;
pub mod event;
pub mod frame;
pub mod headers;
pub mod identity;
pub mod prefilter;
pub mod traffic;
pub mod verifier;
