//! Whether this machine is one of the cluster's nodes, and which.

use std::net::IpAddr;

use itertools::Itertools as _;
use nettrace_core::model::Node;

pub struct Machine {
    pub hostname: String,
    addresses: Vec<IpAddr>,
    boot_id: String,
    id: String,
}

impl Machine {
    pub fn this() -> Self {
        Self {
            hostname: nix::unistd::gethostname().unwrap_or_default().to_string_lossy().to_lowercase(),
            addresses: if_addrs::get_if_addrs()
                .unwrap_or_default()
                .iter()
                .map(if_addrs::Interface::ip)
                .collect(),
            boot_id: crate::agent::boot_id(),
            id: std::fs::read_to_string("/etc/machine-id").unwrap_or_default().trim().to_owned(),
        }
    }

    /// Neither sign is enough alone. A workstation can have a node's private address or its name,
    /// and nodes that are containers have their host's boot id.
    pub fn among<'a>(&self, nodes: &'a [Node]) -> Option<&'a Node> {
        let has_name = |node: &Node| node.name.split('.').next() == self.hostname.split('.').next();
        let has_any = |addresses: &[IpAddr]| addresses.iter().any(|address| self.addresses.contains(address));
        // The boot id is out of date after a reboot until the kubelet is back.
        let is_same_machine = |node: &Node| {
            node.boot_id == self.boot_id || (!node.machine_id.is_empty() && node.machine_id == self.id)
        };
        let candidates = nodes.iter().filter(|node| {
            if has_any(&node.addresses) {
                is_same_machine(node) || node.boot_id.is_empty()
            } else {
                is_same_machine(node) && has_name(node)
            }
        });
        // Several nodes may have registered one address.
        let is_gateway_of_its_pods = |node: &Node| {
            node.pod_ranges.iter().any(|range| self.addresses.iter().any(|own| range.contains(own)))
        };
        let best = candidates.max_set_by_key(|node| {
            (has_name(node), is_gateway_of_its_pods(node), has_any(&node.other_addresses))
        });
        best.into_iter().exactly_one().ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn node(name: &str, address: &str, boot_id: &str) -> Node {
        Node {
            name: name.to_owned(),
            addresses: vec![address.parse().unwrap()],
            boot_id: boot_id.to_owned(),
            ..Node::default()
        }
    }

    fn found(hostname: &str, address: &str, boot_id: &str, nodes: &[Node]) -> Option<String> {
        let addresses = vec![address.parse().unwrap()];
        let machine = Machine {
            hostname: hostname.to_owned(),
            addresses,
            boot_id: boot_id.to_owned(),
            id: "m".to_owned(),
        };
        machine.among(nodes).map(|node| node.name.clone())
    }

    #[test]
    fn a_workstation_is_no_node_whatever_it_shares_with_one() {
        let nodes = [node("a", "10.0.2.15", "boot-a")];
        assert_eq!(found("a", "10.0.2.15", "other-boot", &nodes), None);
        assert_eq!(found("laptop", "172.18.0.1", "boot-a", &nodes), None);
        assert_eq!(found("a.example.org", "10.0.2.15", "boot-a", &nodes).as_deref(), Some("a"));
    }

    #[test]
    fn the_name_decides_between_nodes_with_one_address() {
        let nodes = [node("a", "10.0.2.15", ""), node("b", "10.0.2.15", "")];
        assert_eq!(found("b", "10.0.2.15", "boot", &nodes).as_deref(), Some("b"));
        assert_eq!(found("c", "10.0.2.15", "boot", &nodes), None);
    }
}
