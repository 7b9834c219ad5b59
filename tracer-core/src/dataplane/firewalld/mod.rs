//! firewalld rewrites its table and may own it, so a fix goes through it.

use super::{DataPlane, NodeView, Problem, Remedy};
use crate::{
    case::{Case, pod_ranges::actual_range},
    model::Protocol,
};

const TABLE: &str = "firewalld";

pub struct Firewalld;

impl DataPlane for Firewalld {
    fn name(&self) -> &'static str {
        "firewalld"
    }

    fn is_on(&self, node: &NodeView) -> bool {
        node.rule.as_ref().is_some_and(|rule| rule.hit.table.name == TABLE)
    }

    /// Its zones open ports for input, and forward only for sources that they trust.
    fn remedy(&self, case: &Case, _: &NodeView, problem: &Problem) -> Option<Remedy> {
        let Problem::FirewallDrop(journey, _) = problem else { return None };
        let flow = journey.end().packet.outer();
        let (opened, command) = if journey.ended_in_transit() {
            let pods = actual_range(case, flow.destination.ip());
            (format!("trusts all traffic from {pods}"), format!("--zone=trusted --add-source={pods}"))
        } else if flow.protocol == Protocol::Ipip {
            (
                "opens IPIP to the whole default zone".to_owned(),
                format!("--add-protocol={}", flow.protocol.keyword()),
            )
        } else {
            let port = format!("{}/{}", flow.destination.port(), flow.protocol.keyword());
            (format!("opens {port} to the whole default zone"), format!("--add-port={port}"))
        };
        let advice =
            format!("Let it through firewalld, and repeat with --permanent to keep it. This {opened}.");
        Some(Remedy { commands: vec![format!("firewall-cmd {command}")], ..Remedy::advice(advice) })
    }
}
