//! The plain data that the stages hand to each other. All of it can end up in a recording, so a
//! change to a serialised name here is a change of format.

mod api_server;
mod change;
mod cluster;
mod cni;
mod connections;
mod dns;
mod facts;
mod firewall;
mod follow;
mod history;
mod host;
mod http;
mod ingress;
mod mesh;
mod network;
mod packet;
mod probe;
mod resolver;
mod service;
mod sighting;
mod statement;
mod traffic;

pub use self::{
    api_server::*, change::*, cluster::*, cni::*, connections::*, dns::*, facts::*, firewall::*, follow::*,
    history::*, host::*, http::*, ingress::*, mesh::*, network::*, packet::*, probe::*, resolver::*,
    service::*, sighting::*, statement::*, traffic::*,
};
