//! The API as a pod's service account, without the ClusterIP, which may be the broken thing.

use kube::{Config, config::Kubeconfig};

/// Where a debug pod and any host-PID pod see their node's files.
const NODE_ROOTS: [&str; 2] = ["/host", "/proc/1/root"];

/// The kubelet's kubeconfig under kubeadm, the clouds, k3s, RKE2, Talos and Bottlerocket.
const KUBELETS: [&str; 6] = [
    "/etc/kubernetes/kubelet.conf",
    "/var/lib/kubelet/kubeconfig",
    "/var/lib/rancher/k3s/agent/kubelet.kubeconfig",
    "/var/lib/rancher/rke2/agent/kubelet.kubeconfig",
    "/etc/kubernetes/kubeconfig-kubelet",
    "/etc/kubernetes/kubelet/kubeconfig",
];

pub fn is_in_pod() -> bool {
    std::env::var_os("KUBERNETES_SERVICE_HOST").is_some()
}

/// Only the server's address is taken from the kubelet. Its credentials are not the pod's to use.
pub fn config() -> Option<Config> {
    let mut config = Config::incluster().ok()?;
    let server = itertools::iproduct!(NODE_ROOTS, KUBELETS).find_map(|(root, file)| {
        let cluster = Kubeconfig::read_from(format!("{root}{file}")).ok()?.clusters.pop()?.cluster?;
        Some((cluster.server?.parse().ok()?, cluster.tls_server_name))
    });
    if let Some(server) = server {
        (config.cluster_url, config.tls_server_name) = server;
    }
    Some(config)
}
