//! The pods that are part of a cluster's network. Unlike an application's, their logs are quoted by default.

use super::{ingress_controllers::is_known_proxy, is_agents_pod};
use crate::model::Pod;

/// The label selectors of the pods that announce load balancers' addresses.
pub const SPEAKERS: [&str; 3] = [
    "app.kubernetes.io/name=metallb,app.kubernetes.io/component=speaker",
    "app=metallb,component=speaker",
    "app.kubernetes.io/name in (kube-vip,kube-vip-ds)",
];

const DNS_APPS: [&str; 3] = ["kube-dns", "coredns", "node-local-dns"];

pub fn is_infrastructure(pod: &Pod) -> bool {
    let is_dns = pod.labels.get("k8s-app").is_some_and(|app| DNS_APPS.contains(&app.as_str()));
    is_dns || is_agents_pod(&pod.labels) || is_known_proxy(pod)
}
