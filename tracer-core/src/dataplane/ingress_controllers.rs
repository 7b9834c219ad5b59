//! The Ingress controllers whose own pods are the proxy. A cloud's controller only configures a balancer, so no
//! request passes its pods.

use crate::model::{Labels, Pod};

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

/// How a controller reads an Ingress, beyond what Kubernetes defines.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Dialect {
    /// A backend's port may be that of the Service's pods.
    pub takes_target_ports: bool,
    /// A prefix is a regular expression.
    pub has_patterns: bool,
    /// It answers by itself, and calls no backend.
    pub redirects: bool,
    /// More names for each host.
    pub aliases: Vec<String>,
}

impl Dialect {
    /// `controller` is that of the Ingress's class, or the class's name if there is no such object.
    pub fn of(controller: Option<&str>, annotations: &Labels) -> Self {
        if !controller.is_some_and(|name| name == "nginx" || name.starts_with("k8s.io/ingress-nginx")) {
            return Self::default();
        }
        let setting = |name: &str| annotations.get(&format!("nginx.ingress.kubernetes.io/{name}"));
        let aliases = setting("server-alias").into_iter().flat_map(|names| names.split(','));
        Self {
            takes_target_ports: true,
            has_patterns: setting("use-regex").is_some_and(|value| value == "true")
                || setting("rewrite-target").is_some(),
            redirects: setting("permanent-redirect").or(setting("temporal-redirect")).is_some(),
            aliases: aliases.map(|name| name.trim().to_lowercase()).collect(),
        }
    }
}
