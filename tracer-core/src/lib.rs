//! The part of nettrace that touches no kernel, network, file or clock.
//!
//! [`plan`] reads a [`recording`] and says what the agents should do next. [`journey`] joins each probe's
//! sightings, [`path`] lists the decisions that it met, [`diagnose`] finds the first that was not as expected,
//! [`explain`] puts that into words, and [`report`] lays the answer out. Real traffic first
//! passes through [`connections`], which sums up sockets and lookups, and [`watch`], which picks the few packets
//! worth recording. The parsers of everything that comes from outside are here too: [`packets`], [`ruleset`], [`filter`], [`protocol`] and [`target`].
//!
//! Each of these imports only from those before it: `model`, `recording`, `journey`, `case`, `dataplane`,
//! `path`, `diagnose`, `plan`, `explain`, `history` and `report`.

#![forbid(unsafe_code)]

pub mod case;
pub mod connections;
pub mod dataplane;
pub mod diagnose;
pub mod dns;
pub mod explain;
pub mod filter;
#[cfg(test)]
mod fixture;
pub mod follow;
pub mod history;
pub mod ingress;
pub mod journey;
pub mod model;
pub mod names;
pub mod packets;
pub mod path;
pub mod plan;
pub mod policy;
pub mod protocol;
pub mod quoting;
pub mod recording;
pub mod report;
pub mod ruleset;
#[cfg(test)]
mod samples;
pub mod secret;
pub mod target;
pub mod via;
pub mod watch;
pub mod words;
