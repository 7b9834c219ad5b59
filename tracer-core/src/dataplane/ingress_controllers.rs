//! The Ingress controllers whose own pods are the proxy. A cloud's controller only configures a balancer, so no
//! request passes its pods.

use crate::model::Pod;

pub const NAME_LABEL: &str = "app.kubernetes.io/name";
/// Each with the name that its chart gives its pods.
pub const PROXIES: [(&str, &str); 6] = [
    ("traefik.io/ingress-controller", "traefik"),
    ("k8s.io/ingress-nginx", "ingress-nginx"),
    ("k8s.io/ingress-nginx", "rke2-ingress-nginx"),
    ("nginx.org/ingress-controller", "nginx-ingress"),
    ("haproxy.org/ingress-controller", "kubernetes-ingress"),
    ("haproxy-ingress.github.io/controller", "haproxy-ingress"),
];

pub fn is_known_proxy(pod: &Pod) -> bool {
    pod.labels.get(NAME_LABEL).is_some_and(|name| PROXIES.iter().any(|(_, known)| known == name))
        || pod.labels.contains_key("gateway.networking.k8s.io/gateway-name")
}
