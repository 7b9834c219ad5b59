//! The service meshes that a pod's object tells of.

use serde::{Deserialize, Serialize};

use super::Labels;

/// The containers that service meshes add to a pod.
pub const SIDECARS: [&str; 4] = ["istio-proxy", "linkerd-proxy", "kuma-sidecar", "consul-dataplane"];
/// The label selector of the proxies that each serve all meshed pods of a node.
pub const NODE_PROXIES: &str = "app=ztunnel";

/// A mesh that carries its members' calls to a port of the server's proxy, whichever port they are for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum MeshTunnel {
    /// Istio without sidecars.
    Ambient,
    Linkerd,
}

impl MeshTunnel {
    pub fn of_pod(annotations: &Labels) -> Option<Self> {
        if annotations.get("ambient.istio.io/redirection").is_some_and(|value| value == "enabled") {
            return Some(Self::Ambient);
        }
        let version = annotations.get("linkerd.io/proxy-version")?;
        linkerd_tunnels_every_port(version).then_some(Self::Linkerd)
    }

    pub const fn port(self) -> u16 {
        match self {
            Self::Ambient => 15008,
            Self::Linkerd => 4143,
        }
    }
}

/// That is its default from 2.18, whose edge releases are numbered by year and month.
fn linkerd_tunnels_every_port(version: &str) -> bool {
    let mut numbers = version.split(['-', '.']).filter_map(|part| part.parse::<u32>().ok());
    let first_release = if version.starts_with("edge-") { (25, 4) } else { (2, 18) };
    numbers.next().zip(numbers.next()).is_some_and(|release| release >= first_release)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_newer_releases_of_linkerd_have_a_tunnel() {
        for (version, expected) in [
            ("edge-25.4.4", Some(MeshTunnel::Linkerd)),
            ("enterprise-2.18.0", Some(MeshTunnel::Linkerd)),
            ("edge-24.11.8", None),
            ("stable-2.14.10", None),
            ("dev", None),
        ] {
            let annotations = [("linkerd.io/proxy-version".to_owned(), version.to_owned())].into();
            assert_eq!(MeshTunnel::of_pod(&annotations), expected, "{version}");
        }
    }
}
