//! Turns what the user typed into a subject: through the API, or failing that, the nodes' rules.

mod api;
mod convert;
pub mod from_rules;
pub mod in_pod;
mod kubeconfig;
pub mod local_node;
mod lookup;
mod surroundings;
mod workloads;

pub use self::{
    api::{Api, Unavailable},
    kubeconfig::Access,
};
