//! Turns what the user typed into a subject: through the API, or failing that, the nodes' rules.

mod api;
mod client;
mod cni;
mod control_plane;
mod convert;
mod gateways;
pub mod in_pod;
mod ingresses;
mod kubeconfig;
mod kubeconfig_file;
pub mod local_node;
mod lookup;
mod past;
mod plugin;
mod statements;
mod surroundings;
mod workloads;

pub use self::{
    api::{Api, Unavailable},
    kubeconfig::Access,
    statements::{Interview, Logs},
};
