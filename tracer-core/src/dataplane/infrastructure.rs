//! The pods that are part of a cluster's network. Unlike an application's, their logs are quoted by default.

use super::{ingress_controllers::is_known_proxy, is_agents_pod};
use crate::model::Pod;

/// The label selectors of the pods that announce load balancers' addresses.
pub const SPEAKERS: [&str; 3] = [
    "app.kubernetes.io/name=metallb,app.kubernetes.io/component=speaker",
    "app=metallb,component=speaker",
    "app.kubernetes.io/name in (kube-vip,kube-vip-ds)",
];

/// The `ConfigMap`s that their usual installations have. The manifest's role may read these by name.
pub const CONFIG_MAPS: [&str; 11] = [
    "coredns",
    "node-local-dns",
    "kube-proxy",
    "kube-proxy-config",
    "kube-flannel-cfg",
    "canal-config",
    "calico-config",
    "kube-router-cfg",
    "ingress-nginx-controller",
    "nginx-config",
    "haproxy-kubernetes-ingress",
];

/// The part of a component's work that has failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Duty {
    Translate,
    Masquerade,
    Route,
    ServeRequests,
    Intercept,
}

impl Duty {
    /// Parts of the names of the settings that bear on it, as [`crate::quoting::name_of`] gives those.
    /// The most telling comes first.
    pub const fn settings(self) -> &'static [&'static str] {
        match self {
            Self::Translate => &[
                "hostnameoverride",
                "nodeportaddresses",
                "server",
                "clustercidr",
                "proxymode",
                "kubeproxyreplacement",
            ],
            Self::Masquerade => &["masq", "natoutgoing", "network", "clustercidr", "nativeroutingcidr"],
            Self::Route => {
                &["iface", "publicip", "autodetection", "backend", "routingmode", "tunnel", "vni", "mtu"]
            }
            Self::ServeRequests => &[
                "backendprotocol",
                "serversscheme",
                "rewrite",
                "proxyprotocol",
                "buffersize",
                "timeout",
                "bodysize",
                "ingressclass",
                "watchnamespace",
                "sslcertificate",
                "serverstransport",
            ],
            Self::Intercept => &[
                "inboundports",
                "outboundports",
                "opaqueports",
                "outboundipranges",
                "holdapplication",
                "proxyawait",
            ],
        }
    }
}

const DNS_APPS: [&str; 3] = ["kube-dns", "coredns", "node-local-dns"];

pub fn is_infrastructure(pod: &Pod) -> bool {
    let is_dns = pod.labels.get("k8s-app").is_some_and(|app| DNS_APPS.contains(&app.as_str()));
    is_dns || is_agents_pod(&pod.labels) || is_known_proxy(pod)
}
