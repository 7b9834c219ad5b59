//! Ways to break the lab: the five founding cases, then one file for each kind of fault.
#![allow(clippy::wildcard_imports, reason = "every scenario speaks the vocabulary that is imported here")]

mod bad_checksum;
mod balancer;
mod bgp;
mod bpf_drop;
mod bridge_netfilter_off;
mod calico;
pub mod cidr_mismatch;
mod cidr_overlap;
mod conntrack_full;
mod dns_cache_dead;
mod dns_egress_policy;
mod dns_misconfigured;
mod dns_name_unknown;
mod dns_server;
mod dns_upstream;
mod egress;
mod firewall_forward_policy;
mod firewall_in_pod;
pub mod firewall_overlay_port;
mod firewall_reject;
mod firewall_reply;
mod firewall_split;
mod flannel;
mod forwarding_off;
pub mod founding_a;
pub mod founding_b;
pub mod founding_c;
pub mod founding_d;
pub mod founding_e;
mod hairpin_off;
mod hairpin_off_slow_path;
mod host_firewalls;
mod host_port;
mod http;
pub mod ingress;
mod ipvs_port_reuse;
mod kernel_drop;
mod kube_router;
mod link_down;
mod listen_queue_full;
pub mod lost_between_nodes;
mod mesh;
mod misrouted;
mod missing_service_rules;
mod mtu;
mod neighbour_table_full;
mod neighbour_unreachable;
mod network_policy;
mod no_endpoints;
pub mod no_local_endpoints;
mod no_route;
mod not_listening;
mod overlay_misconfigured;
mod policy_routing;
mod queue;
mod rp_filter;
pub mod stale_service_rules;
pub mod webhook;
mod wireguard;

use std::net::SocketAddr;

use anyhow::{Context as _, Result, ensure};
use serde_json::json;

use crate::{
    client::Client,
    lab::{CniAgent, Lab, NODES, Pod, SHOP},
    outcome::Outcome,
    scenario::{Chaos, Fault, Scenario},
    system::{MachineSetting, eventually},
    world::{Encapsulation, Mode, NAT_ADDRESS, World},
};

/// Why most exceptions to [`Outcome::Solved`] exist: without BTF there is no tracepoint for drops.
const UNSEEN: &str = "sees only the firewall's drops";

/// Case E is not among them, since nothing in it is broken.
pub const FOUNDING: [&Scenario; 5] = [
    &founding_a::SCENARIO,
    &founding_a::ROUTED,
    &founding_b::SCENARIO,
    &founding_c::SCENARIO,
    &founding_d::SCENARIO,
];

pub const CATALOGUE: &[&Scenario] = &[
    &bad_checksum::SCENARIO,
    &bpf_drop::TC,
    &bpf_drop::TC_ON_TUNNEL,
    &bpf_drop::REDIRECT,
    &bpf_drop::XDP,
    &bpf_drop::GENERIC_XDP,
    &bridge_netfilter_off::SCENARIO,
    &cidr_mismatch::SCENARIO,
    &cidr_overlap::VPN,
    &cidr_overlap::LAN,
    &firewall_forward_policy::SCENARIO,
    &firewall_in_pod::SCENARIO,
    &firewall_overlay_port::SCENARIO,
    &firewall_reject::SCENARIO,
    &firewall_reply::SCENARIO,
    &firewall_split::SCENARIO,
    &forwarding_off::SCENARIO,
    &hairpin_off::SCENARIO,
    &hairpin_off_slow_path::SCENARIO,
    &kernel_drop::SCENARIO,
    &link_down::POD_PORT,
    &link_down::BRIDGE,
    &link_down::TUNNEL,
    &link_down::UPLINK,
    &listen_queue_full::SCENARIO,
    &lost_between_nodes::OVERLAY,
    &lost_between_nodes::KUBELET,
    &misrouted::MISSING,
    &misrouted::OVERRIDDEN,
    &missing_service_rules::SCENARIO,
    &mtu::SCENARIO,
    &neighbour_unreachable::HOST,
    &neighbour_unreachable::POD,
    &neighbour_unreachable::ROUTED_POD,
    &network_policy::SCENARIO,
    &no_endpoints::SELECTOR,
    &no_endpoints::UNREADY,
    &no_endpoints::PORT_NAME,
    &no_local_endpoints::SCENARIO,
    &no_route::NO_DEFAULT,
    &no_route::ROUTE,
    &no_route::RULE,
    &not_listening::TARGET_PORT,
    &not_listening::LOOPBACK,
    &not_listening::IPV4_ONLY,
    &overlay_misconfigured::MAC,
    &overlay_misconfigured::NAT_CARD,
    &rp_filter::SCENARIO,
    &stale_service_rules::SCENARIO,
    &stale_service_rules::TERMINATING,
    &stale_service_rules::EMPTY,
];

pub const SHOP_FROM_APP: &str = "http://shop.example --from deploy/app";
pub const DATABASE_FROM_APP: &str = "addr db.prod:5432 --from deploy/app";

/// Each is traced by name. Those that chaos may pair are all asked as [`SHOP_FROM_APP`].
pub const DNS: &[&Scenario] = &[
    &dns_cache_dead::SCENARIO,
    &dns_egress_policy::SCENARIO,
    &dns_egress_policy::CLOUDS_NAMESERVER,
    &dns_misconfigured::KUBELET,
    &dns_misconfigured::HOST_NETWORK,
    &dns_name_unknown::SCENARIO,
    &dns_server::ONE_FAILS,
    &dns_server::ONE_REFUSES,
    &dns_server::ALL_FAIL,
    &dns_server::ALL_REFUSE,
    &dns_upstream::BLOCKED,
    &dns_upstream::DEAD,
    &dns_upstream::FIREWALL,
    &dns_upstream::FIREWALL_ON_ONE,
];

/// Out of the cluster, and into it. Each has a target of its own, and so chaos pairs none.
pub const EDGE: &[&Scenario] = &[
    &balancer::NOT_ANNOUNCED,
    &balancer::NOT_ANNOUNCED_TO_A_CLIENT,
    &balancer::ANNOUNCED_TWICE,
    &egress::NO_MASQUERADE,
    &egress::REJECTED,
    &egress::DROPPED,
    &egress::FIREWALL,
    &egress::MTU,
    &egress::LARGE_REPLIES,
    &http::UNAVAILABLE,
    &http::HANGS,
    &http::WRONG_NAME,
    &http::EXPIRED,
    &http::UNTRUSTED,
    &ingress::FIREWALL,
    &ingress::POLICY,
    &ingress::TARGET_PORT,
    &ingress::NO_SERVICE,
    &ingress::NO_PORT,
    &ingress::ROUTE_WITHOUT_PORT,
    &mesh::SERVER_DEAD,
    &mesh::AMBIENT_SERVER_DEAD,
    &mesh::DESTINATION_DEAD,
    &mesh::AMBIENT_DESTINATION_DEAD,
    &mesh::NO_PROXY_OUTBOUND,
    &mesh::NO_PROXY_INBOUND,
    &webhook::POLICY,
    &webhook::CLOUD_FIREWALL,
];

/// With Debian's firewalls, BIRD and the CNI plugins, or with routing rules as AWS's VPC CNI writes them.
pub const DATA_PLANES: &[&Scenario] = &[
    &bgp::BLOCKED,
    &bgp::SPEAKER_DEAD,
    &host_firewalls::FIREWALLD,
    &host_firewalls::FIREWALLD_FORWARD,
    &host_firewalls::UFW,
    &host_firewalls::UFW_FORWARD,
    &host_firewalls::UFW_RULE,
    &host_port::MISSING,
    &host_port::STALE,
    &policy_routing::MARK,
    &policy_routing::MARK_REFUSED,
    &policy_routing::FROM_RULE,
    &policy_routing::TO_RULE,
];

/// Each needs its agent's binary.
pub const WITH_AGENTS: &[(CniAgent, &[&Scenario])] = &[
    (
        CniAgent::Flannel,
        &[&flannel::DEVICE_GONE, &flannel::ROUTE_GONE, &flannel::STALE_MAC, &flannel::WRONG_CARD],
    ),
    (CniAgent::KubeRouter, &[&kube_router::EGRESS, &kube_router::HUNG, &kube_router::WRONG_PORT]),
    (
        CniAgent::Felix,
        &[
            &calico::ADMIN_POLICY,
            &calico::DEAD_PARTIAL,
            &calico::DEAD_STALE_POLICY,
            &calico::DEAD_UNKNOWN_POD,
            &calico::DENY_ALL,
            &calico::DENY_OVER_POLICY,
            &calico::HOST_ENDPOINT,
            &calico::NO_OUTGOING_NAT,
            &calico::TIER,
            &calico::WRONG_ADDRESS,
            &calico::WRONG_PORT,
        ],
    ),
];

/// These change the whole machine, or need modules that not every kernel has.
pub const IN_A_VM: &[&Scenario] = &[
    &conntrack_full::SCENARIO,
    &ipvs_port_reuse::SCENARIO,
    &neighbour_table_full::SCENARIO,
    &queue::READER,
    &queue::NO_READER,
    &queue::KINDNET,
    &wireguard::ALLOWED_IPS,
    &wireguard::KEY,
];

pub fn all() -> impl Iterator<Item = &'static Scenario> {
    let with_agents = WITH_AGENTS.iter().flat_map(|(_, scenarios)| *scenarios);
    FOUNDING
        .into_iter()
        .chain(CATALOGUE.iter().chain(DNS).chain(EDGE).chain(DATA_PLANES).chain(with_agents).copied())
}

pub fn named(name: &str) -> Result<&'static Scenario> {
    let names = || itertools::join(all().map(|scenario| scenario.name), ", ");
    all()
        .find(|scenario| scenario.name.eq_ignore_ascii_case(name))
        .with_context(|| format!("there is no scenario {name}. There are: healthy, e, {}", names()))
}

impl Lab {
    /// A pod on another node, calling this one directly.
    fn client_of(&self, pod: &Pod) -> Client {
        Client::new(&self.shell_pod((pod.node + 1) % 3).netns, self.endpoint(pod))
    }

    /// A client whose way to the Service's pod leads into or out of this node.
    fn client_across(&self, node: usize) -> Client {
        let pod = self.backend();
        if pod.node == node {
            self.client_of(&pod)
        } else {
            Client::new(&self.shell_pod(node).netns, self.endpoint(&pod))
        }
    }

    /// Creates a NetworkPolicy for the pods of one app, and returns its path.
    pub fn add_policy(
        &self,
        name: &str,
        app: &str,
        direction: &str,
        rules: &serde_json::Value,
    ) -> Result<String> {
        let spec = json!({"podSelector": {"matchLabels": {"app": app}}, "policyTypes": [direction], direction.to_lowercase(): rules});
        self.master.create(&self.policies_path(), &json!({"metadata": {"name": name}, "spec": spec}))?;
        Ok(format!("{}/{name}", self.policies_path()))
    }

    /// The arguments that trace the Service from the client of [`Self::client_of`].
    fn svc_from_client(&self) -> String {
        format!("{} --from pod/{}", self.svc(), self.shell_pod((self.backend().node + 1) % 3).name)
    }

    fn far_client(&self) -> Client {
        Client::new(&self.app_pods()[0].netns, (self.world.far(), 80)).once()
    }

    /// Something on each node's kubelet port that says which node it is.
    pub fn serve_kubelets(&mut self) -> Result<()> {
        NODES.iter().try_for_each(|&node| {
            self.serve(&format!("kubelet-{node}"), &self.node(node), "--tcp 0.0.0.0:10250")
        })
    }
}
