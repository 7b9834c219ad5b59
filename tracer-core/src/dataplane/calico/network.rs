//! Calico's node addresses, pools and routes.

use std::net::IpAddr;

use ipnet::IpNet;
use serde_json::json;

use super::{AGENT, API};
use crate::{
    case::Case,
    case::proposal::{Opens, Proposal},
    dataplane::{AgentState, Announced, NodeView, Remedy, RouteSource},
    model::{CniObject, ObjectKind},
    policy::question::holds,
    words::quote,
};

pub const POOLS: ObjectKind = ObjectKind::new(API, "ippools", "IPPool");
pub const BGP_SETTINGS: ObjectKind = ObjectKind::new(API, "bgpconfigurations", "BGPConfiguration");
pub const ADDRESSES: [&str; 2] = ["projectcalico.org/IPv4Address", "projectcalico.org/IPv6Address"];
/// Where the operator runs calico-node. It undoes changes to the DaemonSet.
const OPERATORS_NAMESPACE: &str = "calico-system";

pub fn has_address(node: &NodeView) -> bool {
    ADDRESSES.iter().any(|key| node.annotation(key).is_some())
}

pub fn announced_address(node: &NodeView, ipv6: bool) -> Option<Announced> {
    let setting = ADDRESSES[usize::from(ipv6)];
    let annotated = node.annotation(setting).and_then(|text| text.split('/').next()?.parse().ok());
    // Format version 2 holds an annotated address without its key. Then only Felix's own drop shows that it is Calico's.
    let unkeyed = || {
        let object = node.recording.setup.as_ref()?.subject.cluster.node(node.name)?;
        let is_old = object.annotations.is_empty() && node.recording.daemons(node.name).is_none();
        object.other_addresses.first().copied().filter(|address| is_old && address.is_ipv6() == ipv6)
    };
    Some(Announced { address: annotated.or_else(unkeyed)?, setting, may_be_public: false })
}

fn pool_with<'a>(node: &NodeView<'a>, address: IpAddr) -> Option<&'a CniObject> {
    node.recording.cni.all(&POOLS).iter().find(|pool| holds(&pool.spec["cidr"], address))
}

pub fn route_source(node: &NodeView, peer: &NodeView, pod: IpAddr) -> Option<RouteSource> {
    let pool = &pool_with(node, pod).filter(|_| has_address(node))?.spec;
    let uses = |mode: &str| matches!(pool[mode].as_str(), Some("Always" | "CrossSubnet"));
    let settings = node.recording.cni.read(&BGP_SETTINGS)?.iter().find(|each| each.name == "default");
    // With the mesh off, routers or reflectors have the routes, and a node may need none.
    let is_mesh = settings.is_none_or(|settings| settings.spec["nodeToNodeMeshEnabled"] != false);
    if uses("vxlanMode") {
        Some(RouteSource::Agent)
    } else if is_mesh && (node.speaks_bgp() || peer.speaks_bgp()) {
        Some(RouteSource::Bgp)
    } else {
        uses("ipipMode").then_some(RouteSource::Agent)
    }
}

pub fn correct_address(case: &Case, node: &NodeView, right: Option<IpNet>) -> Remedy {
    let pod = AgentState::of(&AGENT, node).pod;
    let is_ipv6 = right.is_some_and(|right| right.addr().is_ipv6());
    let (variable, field) = if is_ipv6 { ("IP6", "V6") } else { ("IP", "V4") };
    // The method holds for every node, so it must be one that changes no other's address.
    let suits_all = case.cluster().nodes.iter().all(|each| {
        let own =
            announced_address(&NodeView::of(case.recording, &each.name), is_ipv6).map(|own| own.address);
        let wanted = if each.name == node.name { right.map(|right| right.addr()) } else { own };
        wanted.is_some_and(|wanted| each.addresses.contains(&wanted))
    });
    let method = pod.filter(|_| suits_all).and_then(|pod| {
        let daemon_set = pod.daemon_set.as_ref()?;
        Some(if pod.namespace == OPERATORS_NAMESPACE {
            let path = format!("/spec/calicoNetwork/nodeAddressAutodetection{field}");
            let installation = case.patch_of(None, "installations.operator.tigera.io", "default");
            installation.with("add", &path, json!({"kubernetes": "NodeInternalIP"})).repair()
        } else {
            let setting = format!("{variable}_AUTODETECTION_METHOD=kubernetes-internal-ip");
            let arguments = format!("set env daemonset/{} -c calico-node {setting}", quote(daemon_set));
            Proposal::setting(case.kubectl(&pod.namespace, &arguments)).through_api()
        })
    });
    let annotation = right.map(|right| {
        let setting = ADDRESSES[usize::from(is_ipv6)];
        let run = format!(
            "{} annotate node {} --overwrite {setting}={right}",
            case.setup.kubectl,
            quote(node.name)
        );
        Proposal::setting(run).through_api()
    });
    let advice = if method.is_some() {
        "Make Calico use each node's registered address, which restarts calico-node on one node after \
         another, and correct this node at once:"
            .to_owned()
    } else {
        format!(
            "Set calico-node's {variable}_AUTODETECTION_METHOD, or the Installation's \
             nodeAddressAutodetection{field}, so that it picks the network that the nodes share. Until you \
             do, it may put the wrong address back."
        )
    };
    Remedy { commands: method.into_iter().chain(annotation).collect(), ..Remedy::advice(advice) }
}

pub fn masquerade(case: &Case, node: &NodeView, pod: IpAddr, to: IpAddr) -> Option<Remedy> {
    node.recording.cni.read(&POOLS).filter(|_| has_address(node))?;
    let Some(pool) = pool_with(node, pod) else {
        return Some(Remedy::advice(format!(
            "Calico masquerades only pods that are in an IPPool, and none holds {pod}. Recreate the pod, or \
             add a pool with natOutgoing."
        )));
    };
    Some(match pool_with(node, to) {
        Some(other) => Remedy::advice(format!(
            "Calico masquerades nothing that goes to an IPPool, and {} holds {to}. Narrow that pool, or \
             give that network a route back to the pods.",
            other.name
        )),
        None if pool.spec["natOutgoing"] == true => AgentState::of(&AGENT, node).restart(case),
        None => Remedy {
            evidence: vec![format!("IPPool {} has natOutgoing off", pool.name)],
            commands: vec![
                case.patch_of(None, &POOLS.resource(), &pool.name)
                    .with("add", "/spec/natOutgoing", true)
                    .opening(Opens::new(
                        "whatever the nodes can reach",
                        format!("every pod of IPPool {}", pool.name),
                    )),
            ],
            ..Remedy::advice(
                "If the pods' addresses are meant to be routed there, give that network a route back to \
                 them. Otherwise turn on the pool's outgoing NAT, for all its pods, and in the Installation \
                 too if the operator manages the pool:",
            )
        },
    })
}
