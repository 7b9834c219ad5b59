//! Turns what the user typed into a subject: through the API, or failing that, the nodes' rules.

mod api;
mod client;
mod cni;
mod control_plane;
mod convert;
pub mod from_rules;
mod gateways;
pub mod in_pod;
pub mod ingresses;
mod kubeconfig;
mod kubeconfig_file;
pub mod local_node;
mod lookup;
mod plugin;
mod surroundings;
pub mod workloads;

pub use self::{
    api::{Api, Unavailable},
    kubeconfig::Access,
};
