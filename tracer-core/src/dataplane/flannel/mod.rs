//! flannel, which gives each node a route to every other's pods.

use std::net::IpAddr;

use ipnet::IpNet;

use super::{
    Agent, AgentState, Announced, DataPlane, Job, NodeView, Problem, Remedy, RouteSource, agent::K3S,
};
use crate::{case::Case, quoting::name_of, words::quote};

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

    fn writes(&self, table: &str, chain: &str) -> bool {
        chain.starts_with("FLANNEL-") || table.starts_with("flannel-")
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
            Problem::Unmasqueraded { pod, to } => Some(unmasqueraded(case, node, pod, to)),
            _ => None,
        }
    }
}

/// It masquerades only with `--ip-masq`, and only what leaves the Network of its net-conf.json.
fn unmasqueraded(case: &Case, node: &NodeView, pod: IpAddr, to: IpAddr) -> Remedy {
    let state = AgentState::of(&AGENT, node);
    let settings = state.statement(case).map_or(&[][..], |own| &own.settings);
    let lines = || settings.iter().map(|setting| setting.line.as_str());
    let has_flag = lines().any(|line| name_of(line).ends_with("ipmasq") && !line.ends_with("false"));
    let ranges = lines().filter(|line| name_of(line).ends_with("network")).flat_map(|line| line.split('"'));
    let network = ranges
        .filter_map(|word| word.parse::<IpNet>().ok())
        .find(|range| range.addr().is_ipv6() == pod.is_ipv6());
    let advice = match network {
        None if !has_flag => format!(
            "flanneld masquerades only if it has --ip-masq, and only what leaves the Network of its net-conf.json. \
             Those were not read. It needs that flag, and a range that holds the pods and not {to}."
        ),
        None => format!(
            "The Network of flanneld's net-conf.json was not read. It must hold the pods, and not {to}."
        ),
        Some(_) if !has_flag => {
            "flanneld masquerades only with --ip-masq. Add that to its arguments.".to_owned()
        }
        Some(range) if !range.contains(&pod) || range.contains(&to) => format!(
            "flanneld masquerades only what leaves its Network, {range}. Give its net-conf.json a range that holds the \
             pods, and not {to}."
        ),
        Some(_) => {
            let restart = state.restart(case);
            let advice = format!(
                "flanneld is set up to masquerade this, so its rule has been removed. {}",
                restart.advice
            );
            return Remedy { advice, ..restart };
        }
    };
    Remedy { evidence: state.evidence().into_iter().collect(), ..Remedy::advice(advice) }
}
