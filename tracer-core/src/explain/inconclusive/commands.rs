//! The command that would find out more.

use std::net::SocketAddr;

use itertools::Itertools as _;

use super::reason::{NextHost, RealTraffic, Reason};
use crate::{case::Case, journey::Journey, recording::AgentPods, words::quote};

pub fn next(case: &Case, journey: &Journey, reason: &Reason) -> String {
    const DOCTOR: &str = "sudo nettrace doctor";
    let to = journey.probe.to;
    match reason {
        Reason::NotSent { .. } | Reason::LastSeen { is_reduced: true, .. } => DOCTOR.to_owned(),
        Reason::StillUnderWay { .. } | Reason::NodesUnread(_) => again(case, "--timeout 30s"),
        Reason::QueryUnanswered { .. } => {
            format!("nettrace dns NAME{}", case.setup.reach().unwrap_or_default())
        }
        Reason::PrivateAddress => {
            let others = case.cluster().nodes_with(to.ip()).flat_map(|node| &node.other_addresses);
            match others.into_iter().find(|address| address.is_ipv6() == to.is_ipv6()) {
                Some(&public) => format!(
                    "nettrace addr {} --from here",
                    quote(&SocketAddr::new(public, to.port()).to_string())
                ),
                None => format!("tracepath -n {}", to.ip()),
            }
        }
        Reason::PolicyUnread { .. } => format!("{} --from pod/NAMESPACE/NAME", case.setup.command),
        Reason::EventsLost => again(case, "--buffer 65536"),
        Reason::RateLimited { .. } => watch(case, journey.destination()),
        Reason::RealTraffic(RealTraffic::Forgotten { .. }) => {
            format!("conntrack -E -e DESTROY -p tcp --reply-src {}", to.ip())
        }
        Reason::AnsweredTooLate | Reason::LastSeen { .. } | Reason::RealTraffic(_) => again(case, "-v"),
        Reason::Left { toward, .. } => match *toward {
            NextHost::Blind(next) | NextHost::Untraced(next) => follow(case, journey, next),
            NextHost::BehindWireguard(_) => "wg show".to_owned(),
            NextHost::NotWatching(_) => "nettrace doctor".to_owned(),
            NextHost::NoNode { to, gateway: None } => follow(case, journey, &to.to_string()),
            NextHost::NoNode { to, .. } => format!("tracepath -n {to}"),
        },
    }
}

/// It sends nothing.
pub fn watch(case: &Case, to: SocketAddr) -> String {
    let command = format!("nettrace watch addr {}", quote(&to.to_string()));
    case.setup.reach().map_or(format!("sudo {command}"), |reach| format!("{command}{reach}"))
}

pub fn suggests_launch(case: &Case, reason: &Reason) -> bool {
    matches!(reason, Reason::Left { toward: NextHost::Untraced(next), .. } if can_launch_on(case, next))
}

fn can_launch_on(case: &Case, next: &str) -> bool {
    takes_pods(case, next) && matches!(case.setup.agent_pods, AgentPods::Allowed | AgentPods::Launched)
}

/// Pods are no way to a machine that is not a node, or to one where they have just failed.
fn takes_pods(case: &Case, next: &str) -> bool {
    case.setup.via.is_none()
        && case.cluster().node(next).is_some()
        && !case.recording.hosts.contains_key(next)
}

pub fn again(case: &Case, flags: &str) -> String {
    let command = &case.setup.command;
    match case.setup.reach() {
        Some(reach) => format!("{command}{reach} --nodes {} {flags}", traced(case).join(",")),
        None => format!("sudo {command} {flags}"),
    }
}

fn traced(case: &Case<'_>) -> Vec<String> {
    case.recording.hosts.keys().filter(|name| case.is_node(name)).map(|name| quote(name)).collect()
}

/// The command that adds the next node, and the one that the packet is finally for.
pub fn follow(case: &Case, journey: &Journey, next: &str) -> String {
    let behind = case
        .port(journey)
        .into_iter()
        .flat_map(|(_, port)| port.serving())
        .filter_map(|endpoint| endpoint.node.as_deref());
    let others =
        [next].into_iter().chain(case.node_of(journey.destination().ip())).chain(behind.take(3)).map(quote);
    let nodes = traced(case).into_iter().chain(others).unique().join(",");
    let reach = if can_launch_on(case, next) {
        " --launch".to_owned()
    } else if takes_pods(case, next) && case.setup.agent_pods == AgentPods::Standing {
        String::new()
    } else {
        format!(" --via {}", quote(case.setup.via.as_deref().unwrap_or("ssh {node} sudo")))
    };
    format!("{}{reach} --nodes {nodes}", case.setup.command)
}
