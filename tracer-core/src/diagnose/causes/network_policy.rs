//! A NetworkPolicy's enforcement dropped the packet. Shutting a client out is what policies are
//! for, so it is a fault only where the user asked about that client, or the policy is a mistake.

use super::{Case, Cause, Explanation, Hypothesis};
use crate::{
    diagnose::Note,
    journey::{
        Hop, Journey,
        rules::{self, NamedRule},
    },
    model::{Pod, SourceKind},
    policy::{Connection, Direction, Isolation},
    words::list,
};

/// How Calico, kube-router, Weave, Azure and kube-network-policies begin their chains' or tables' names.
const ENGINES: [&str; 7] = [
    "cali",
    "KUBE-POD-FW",
    "KUBE-NWPLCY",
    "WEAVE-NPC",
    "AZURE-NPM",
    "kube-network-policies",
    "kindnet-network-policies",
];

pub fn explain<'a>(case: &Case<'a>, journey: &Journey<'a>) -> Option<Explanation> {
    let hop = Some(journey.end()).filter(|hop| hop.is_plain_request())?;
    // Cilium enforces in TC, and OVN and Antrea in Open vSwitch.
    let is_in_data_path = journey.ended_in_switch().is_some()
        || journey.drop().is_some_and(|(_, drop_info)| drop_info.at_tc_ingress() || drop_info.at_tc_egress());
    if !is_in_data_path && journey.drop().is_none() {
        return None;
    }
    let flow = hop.packet.flow;
    let connection = Connection {
        from: flow.source.ip(),
        to: flow.destination.ip(),
        protocol: flow.protocol,
        port: flow.destination.port(),
    };
    let rule = rules::rule_behind(case.recording, hop);
    // Calico drops all traffic of a pod that it has not set up yet.
    if rule.as_ref().and_then(NamedRule::terms).is_some_and(|terms| terms.comment == "Unknown interface") {
        return Hypothesis::on(
            hop.node,
            Cause::Firewall,
            "Calico has not set up a pod's device, and drops its packets. No policy does this.",
        )
        .evidence(rule.map(|rule| rule.to_string()))
        .evidence([case.ending(journey)])
        .advice("Read the log of calico-node there, and restart it.")
        .found();
    }
    let is_engines = rule.as_ref().is_some_and(|rule| {
        ENGINES.iter().any(|name| rule.hit.chain.starts_with(name) || rule.hit.table.name.starts_with(name))
    });
    let seen =
        rule.as_ref().map_or(case.ending(journey), |rule| format!("{} dropped {flow}: {rule}", hop.node));

    let isolations = [Direction::Ingress, Direction::Egress]
        .into_iter()
        .filter_map(|direction| Isolation::of(case.cluster(), connection, direction));
    let isolations: Vec<Isolation> =
        isolations.filter(|each| each.pod.node.as_deref() == Some(hop.node)).collect();
    let Some(isolation) = isolations.iter().find(|each| !each.admits()) else {
        // A policy that we could not read, or one of the CNI's own kind.
        let is_for_pod = [connection.from, connection.to].iter().any(|&end| {
            case.recording.owner(end).is_some_and(|owner| owner.is_pod() && owner.name == hop.node)
        });
        // Without the API, such a drop of one pod's probe may well be a policy.
        let source = &journey.probe.source;
        let may_be_policy = is_in_data_path
            && case.service().is_some_and(|service| service.from_rules)
            && source.kind == SourceKind::Pod
            && !source.requested;
        return ((is_engines || may_be_policy) && is_for_pod && isolations.is_empty())
            .then(|| unseen_policy(journey, hop, seen));
    };
    // A policy that nothing enforces must not be blamed for some other rule's drop.
    let is_enforcement = is_engines
        || is_in_data_path
        || rule.as_ref().map_or(journey.dropped_by_netfilter(), |rule| {
            is_reached_per_pod(case, hop, rule, isolation.pod)
        });
    if !is_enforcement {
        return None;
    }
    if let Some(hypothesis) = wrong_port(case, journey, isolation, connection) {
        return hypothesis.evidence([seen]).found();
    }

    let names = list(isolation.policies.iter().map(|policy| format!("{}/{}", policy.namespace, policy.name)));
    let (port, source) = (connection.port, &journey.probe.source);
    if !source.requested {
        let what = match isolation.direction {
            Direction::Ingress => {
                format!("NetworkPolicy {names} keeps some of the probing nodes and pods from port {port}.")
            }
            Direction::Egress => {
                format!("NetworkPolicy {names} keeps pod {} from port {port}.", isolation.pod.name)
            }
        };
        return Some(Explanation::ByDesign(Note::new(
            "network-policy",
            format!("{what} That is by design; --from pod/NAME tests one client."),
        )));
    }
    let (field, side, peer) = match isolation.direction {
        Direction::Ingress => ("ingress", "from", connection.from),
        Direction::Egress => ("egress", "to", connection.to),
    };
    let what = format!(
        "NetworkPolicy {names} isolates pod {} for {field}, and admits nothing from {} to port {port}.",
        isolation.pod.name,
        source.label()
    );
    let clause = serde_json::json!({ side: [peer_selector(case, peer)], "ports": [{"protocol": flow.protocol.to_string(), "port": port}] });
    let policy = isolation.policies[0];
    let has_list = isolation.clauses().iter().any(|clause| clause.policy.name == policy.name);
    let patch = if has_list {
        (format!("/spec/{field}/-"), clause)
    } else {
        (format!("/spec/{field}"), serde_json::json!([clause]))
    };
    Hypothesis::elsewhere(Cause::NetworkPolicy, what)
        .key(names)
        .involving([hop.node])
        .evidence([seen])
        .advice("If that client should get in, admit it. This opens the port to it:")
        .run([case.patch_with("add", (&policy.namespace, "networkpolicy", &policy.name), &patch.0, patch.1)])
        .found()
}

/// Whether a rule that names the pod's address or port led to the chain that dropped it.
fn is_reached_per_pod(case: &Case, hop: &Hop, rule: &NamedRule, pod: &Pod) -> bool {
    let host = case.recording.host(hop.node);
    let port = host.and_then(|host| host.port_of(host.pod_with(*pod.addresses.first()?)?.id));
    let hits = case
        .recording
        .hits(hop.node, hop.netns, hop.packet.flow)
        .iter()
        .filter(|hit| hit.table == rule.hit.table && hit.chain != rule.hit.chain);
    hits.filter_map(|hit| NamedRule::of(case.recording, hop.node, hit).terms()).any(|terms| {
        let names_address = terms.ranges().any(|range| pod.addresses.iter().any(|&own| range == own.into()));
        terms.action().is_none() && (names_address || port.is_some_and(|port| terms.has(&port.name)))
    })
}

/// The policy lists the Service's port, where it needs the pod's.
fn wrong_port(
    case: &Case,
    journey: &Journey,
    isolation: &Isolation,
    connection: Connection,
) -> Option<Hypothesis> {
    let (service, port) = case.port(journey).filter(|(_, port)| port.port != connection.port)?;
    let clauses = isolation.clauses();
    let is_open_to_someone = clauses.iter().any(|clause| isolation.admits_port(clause));
    let (clause, entry) =
        clauses.iter().filter(|clause| !isolation.admits_port(clause)).find_map(|clause| {
            let entry = clause
                .ports
                .iter()
                .position(|entry| entry.end_port.is_none() && isolation.covers(entry, port.port))?;
            // For egress, port 80 to anywhere is no sign that this Service was meant.
            let is_meant = isolation.admits_peer(clause)
                || (isolation.direction == Direction::Ingress && !is_open_to_someone);
            (is_meant && (isolation.direction == Direction::Ingress || journey.probe.source.requested))
                .then_some((clause, entry))
        })?;
    let (policy, target) = (clause.policy, connection.port);
    let what = format!(
        "NetworkPolicy {}/{} allows port {}, which is the port of Service {}. Policies apply after DNAT, where the packet is for port {target}.",
        policy.namespace, policy.name, port.port, service.name
    );
    let path = format!("/spec/{}/{}/ports/{entry}/port", isolation.direction.field(), clause.index);
    let hypothesis = Hypothesis::elsewhere(Cause::NetworkPolicy, what)
        .involving([journey.end().node])
        .advice("Make the policy name the pod's port:");
    Some(hypothesis.run([case.patch(&policy.namespace, "networkpolicy", &policy.name, &path, target)]))
}

fn unseen_policy(journey: &Journey, hop: &Hop, seen: String) -> Explanation {
    let what = "The CNI's policy rules drop some probes. No NetworkPolicy that could be read explains it: it may be one of the CNI's own kind.";
    if !journey.probe.source.requested {
        return Explanation::ByDesign(Note::new(
            "network-policy",
            format!("{what} If it is not by design, --from pod/NAME tests one client."),
        ));
    }
    let advice = "List the CNI's policies, such as with `kubectl get globalnetworkpolicies,networkpolicies -A`, and admit this client in the one that selects the pod.";
    Explanation::Fault(Box::new(
        Hypothesis::elsewhere(Cause::NetworkPolicy, what)
            .involving([hop.node])
            .evidence([seen])
            .advice(advice),
    ))
}

/// A pod by its namespace and the labels that outlive a rollout, anything else by its address.
fn peer_selector(case: &Case, address: std::net::IpAddr) -> serde_json::Value {
    let Some(pod) = case.cluster().pod_with(address) else {
        return serde_json::json!({"ipBlock": {"cidr": ipnet::IpNet::from(address)}});
    };
    let lasting: crate::model::Labels = pod
        .labels
        .clone()
        .into_iter()
        .filter(|(key, _)| !key.ends_with("-hash") && !key.ends_with("-generation"))
        .collect();
    serde_json::json!({
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": pod.namespace}},
        "podSelector": {"matchLabels": lasting},
    })
}
