//! flannel, which gives each node a route to every other's pods.

use std::net::IpAddr;

use super::{
    Agent, AgentState, Announced, DataPlane, Job, NodeView, Problem, Remedy, RouteSource, agent::K3S,
};
use crate::{case::Case, model::RuleHit, words::quote};

const AGENT: Agent = Agent {
    built_into: &K3S,
    ..Agent::new(
        "flanneld",
        &[("app", "flannel"), ("k8s-app", "flannel"), ("k8s-app", "canal")],
        &["flanneld"],
    )
};
const BACKEND: &str = "flannel.alpha.coreos.com/backend-type";
const ADDRESSES: [&str; 2] = ["flannel.alpha.coreos.com/public-ip", "flannel.alpha.coreos.com/public-ipv6"];

pub struct Flannel;

impl DataPlane for Flannel {
    fn name(&self) -> &'static str {
        "flannel"
    }

    fn is_on(&self, node: &NodeView) -> bool {
        node.annotation(BACKEND).is_some()
            || node.process(AGENT.processes).is_some()
            || node.is_stopped_by(self)
    }

    fn agent(&self) -> Option<&'static Agent> {
        Some(&AGENT)
    }

    fn does(&self, _: &NodeView, job: Job) -> bool {
        job == Job::Routes
    }

    fn owns(&self, hit: &RuleHit) -> bool {
        hit.chain.starts_with("FLANNEL-") || hit.table.name.starts_with("flannel-")
    }

    fn annotations(&self) -> &'static [&'static str] {
        &[BACKEND, ADDRESSES[0], ADDRESSES[1]]
    }

    fn announced_address(&self, node: &NodeView, ipv6: bool) -> Option<Announced> {
        let setting = ADDRESSES[usize::from(ipv6)];
        Some(Announced { address: node.annotation(setting)?.parse().ok()?, setting, may_be_public: true })
    }

    /// Its other back ends leave the routes to a cloud or to IPsec.
    fn route_source(&self, node: &NodeView, _: &NodeView, _: IpAddr) -> Option<RouteSource> {
        matches!(node.annotation(BACKEND)?, "vxlan" | "host-gw" | "wireguard" | "ipip")
            .then_some(RouteSource::Agent)
    }

    fn remedy(&self, case: &Case, node: &NodeView, problem: &Problem) -> Option<Remedy> {
        match *problem {
            Problem::WrongAnnouncedAddress(right) => {
                let link = right.and_then(|right| node.host()?.netns.link_with(right.addr()));
                let device = link.map_or("DEVICE".to_owned(), |link| quote(&link.name));
                Some(Remedy {
                    evidence: AgentState::of(&AGENT, node).evidence().into_iter().collect(),
                    ..Remedy::advice(format!(
                        "flanneld takes the device of the default route unless it is told another. Add \
                         --iface={device} to its arguments (k3s: --flannel-iface={device}), and restart it \
                         on every node."
                    ))
                })
            }
            Problem::Unmasqueraded { to, .. } => {
                let restart = AgentState::of(&AGENT, node).restart(case);
                Some(Remedy {
                    evidence: restart.evidence,
                    ..Remedy::advice(format!(
                        "flanneld masquerades only if it has --ip-masq, and only what leaves the Network of \
                         its net-conf.json. Check that it has that flag, and that this range holds the pods \
                         and not {to}."
                    ))
                })
            }
            _ => None,
        }
    }
}
