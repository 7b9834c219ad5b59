//! A Kubernetes network in namespaces, and the scenarios that break it.
//!
//! etcd, the API server, the endpoint controllers and each node's kube-proxy are real. There is no
//! kubelet and no CNI: the [`lab`] writes Node and Pod objects and wires up pods itself, the way
//! flannel or Calico would. Nothing in it has a link or a route to this machine's network.

pub mod answer;
pub mod bench;
pub mod bpf;
pub mod chaos;
pub mod client;
pub mod faulty_api;
pub mod field;
pub mod fixes;
pub mod follow;
pub mod footprint;
pub mod lab;
pub mod machines;
pub mod meddling;
pub mod monitors;
pub mod outcome;
pub mod resolver;
pub mod sandbox;
pub mod scenario;
pub mod scenarios;
pub mod strangers;
pub mod system;
pub mod traffic;
pub mod unlisted;
pub mod watch;
pub mod world;
