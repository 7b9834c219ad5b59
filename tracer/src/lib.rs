//! Finds where a Kubernetes Service's packets die, why, and how to fix it.
//!
//! [`cluster`] turns a target into a subject. The [`collector`] starts one agent on each node and
//! sends them what [`plan`] asks for, round after round, until it asks for nothing. All of it goes
//! into a [`recording`]. From there on nothing touches a kernel, a network or a clock: [`journey`]
//! joins each probe's sightings, [`diagnose`] explains the failed ones, and [`report`] prints.
//! Real traffic first passes through [`watch`], which picks the few packets worth recording.

#![cfg_attr(not(target_os = "linux"), allow(dead_code, reason = "much of the model is built by the agent"))]

#[cfg_attr(not(target_os = "linux"), path = "agent/absent.rs")]
mod agent;
pub mod cli;
mod cluster;
mod collector;
mod diagnose;
mod journey;
mod model;
mod plan;
mod policy;
mod protocol;
mod recording;
mod report;
mod ruleset;
mod watch;
mod words;
