//! A NetworkPolicy's enforcement dropped the packet. Shutting a client out is what policies are
//! for, so it is a fault only where the user asked about that client, or the policy is a mistake.

use std::net::IpAddr;

use ipnet::IpNet;
use itertools::Itertools as _;

use super::{Case, Cause, CauseRule, Endings, Explanation, Hypothesis, Note, Of};
use crate::{
    dataplane::{Meaning, NodeView, Problem},
    journey::{Ending, Hop, Journey, needs::Need, rules::NamedRule},
    model::{Labels, Pod, Policy, Service, SourceKind},
    policy::{Connection, Direction, Isolation},
    words::list,
};

pub const RULE: CauseRule = CauseRule::new(
    Of(Cause::NetworkPolicy),
    Endings::Only(&[Ending::Netfilter, Ending::Program, Ending::Switch]),
    |case, journey| Some(detect(case, journey)?.describe(case, journey)),
)
.needs(&[Need::DroppingRule]);

enum PolicyDrop<'a> {
    /// The engine has not set the pod up, and lets nothing through for it.
    PodNotProgrammed,
    /// A policy that could not be read, or one of the CNI's own kind.
    Unread,
    WrongPort(WrongPort<'a>),
    NotAdmitted(Isolation<'a>, Connection),
}

/// The policy lists the Service's port, where it needs the pod's.
struct WrongPort<'a> {
    policy: &'a Policy,
    direction: Direction,
    clause: usize,
    entry: usize,
    service: &'a Service,
    listed: u16,
    target: u16,
}

fn detect<'a>(case: &Case<'a>, journey: &Journey<'a>) -> Option<PolicyDrop<'a>> {
    let hop = Some(journey.end()).filter(|hop| hop.is_plain_request())?;
    let node = NodeView::at_end_of(journey);
    let meanings = node.meanings(journey);
    if meanings.contains(&Meaning::PodNotProgrammed) {
        return Some(PolicyDrop::PodNotProgrammed);
    }
    let (is_engines, is_in_data_path) =
        (meanings.contains(&Meaning::Policy), meanings.contains(&Meaning::PossiblyPolicy));
    let flow = hop.packet.flow;
    let connection = Connection {
        from: flow.source.ip(),
        to: flow.destination.ip(),
        protocol: flow.protocol,
        port: flow.destination.port(),
    };
    let isolations = [Direction::Ingress, Direction::Egress]
        .into_iter()
        .filter_map(|direction| Isolation::of(case.cluster(), connection, direction))
        .filter(|each| each.pod.node.as_deref() == Some(hop.node))
        .collect_vec();
    if isolations.is_empty() {
        let is_for_pod = [connection.from, connection.to].iter().any(|&end| {
            case.recording.owner(end).is_some_and(|owner| owner.is_pod() && owner.name == hop.node)
        });
        // Without the API, such a drop of one pod's probe may well be a policy.
        let source = &journey.probe.source;
        let may_be_policy = is_in_data_path
            && case.service().is_some_and(|service| service.from_rules)
            && source.kind == SourceKind::Pod
            && !source.requested;
        return ((is_engines || may_be_policy) && is_for_pod).then_some(PolicyDrop::Unread);
    }
    let isolation = isolations.into_iter().find(|each| !each.admits())?;
    // A policy that nothing enforces does not explain some other rule's drop.
    let is_enforcement = is_engines
        || is_in_data_path
        || node.rule.as_ref().map_or(journey.ending() == Ending::Netfilter, |rule| {
            is_reached_per_pod(case, hop, rule, isolation.pod)
        });
    is_enforcement.then(|| match wrong_port(case, journey, &isolation, connection) {
        Some(wrong) => PolicyDrop::WrongPort(wrong),
        None => PolicyDrop::NotAdmitted(isolation, connection),
    })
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

fn wrong_port<'a>(
    case: &Case<'a>,
    journey: &Journey,
    isolation: &Isolation<'a>,
    connection: Connection,
) -> Option<WrongPort<'a>> {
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
    Some(WrongPort {
        policy: clause.policy,
        direction: isolation.direction,
        clause: clause.index,
        entry,
        service,
        listed: port.port,
        target: connection.port,
    })
}

impl PolicyDrop<'_> {
    fn describe(&self, case: &Case, journey: &Journey) -> Explanation {
        let (node, is_requested) = (NodeView::at_end_of(journey), journey.probe.source.requested);
        let hypothesis = match self {
        Self::PodNotProgrammed => return not_programmed(case, journey, &node).into(),
        Self::Unread if !is_requested => {
            return by_design((), format!("{UNREAD} If it is not by design, --from pod/NAME tests one client."));
        }
        Self::NotAdmitted(isolation, connection) if !is_requested => return isolated(isolation, connection.port),
        Self::Unread => Hypothesis::elsewhere(Cause::NetworkPolicy, UNREAD).advice(
            "List the CNI's policies, such as with `kubectl get globalnetworkpolicies,networkpolicies -A`, and admit this client in the one that selects the pod.",
        ),
        Self::WrongPort(wrong) => wrong.describe(case),
        Self::NotAdmitted(isolation, connection) => not_admitted(case, journey, isolation, *connection),
    };
        let seen = match &node.rule {
            Some(rule) => format!("{} dropped {}: {rule}", node.name, journey.end().packet.flow),
            None => case.describe_end(journey),
        };
        hypothesis.involving([node.name]).evidence([seen]).into()
    }
}

const UNREAD: &str = "The CNI's policy rules drop some probes. No NetworkPolicy that could be read explains it: it may be one of the CNI's own kind.";

fn by_design(key: impl std::hash::Hash, summary: String) -> Explanation {
    Explanation::by_design(Cause::NetworkPolicy, key, Note::new("network-policy", summary))
}

fn not_programmed(case: &Case, journey: &Journey, node: &NodeView) -> Hypothesis {
    let remedy = node.remedy(case, &Problem::PodNotProgrammed);
    let what = format!("{}, and drops its packets. No policy does this.", remedy.detail);
    Hypothesis::on(node.name, Cause::Firewall, what)
        .key("pod not programmed")
        .evidence(node.rule.as_ref().map(ToString::to_string))
        .evidence([case.describe_end(journey)])
        .remedy(remedy)
}

fn policy_names(isolation: &Isolation) -> Vec<String> {
    isolation.policies.iter().map(|policy| format!("{}/{}", policy.namespace, policy.name)).collect()
}

fn isolated(isolation: &Isolation, port: u16) -> Explanation {
    let policies = policy_names(isolation);
    let (names, client) =
        (list(&policies), (isolation.direction == Direction::Egress).then_some(&isolation.pod.name));
    let what = match client {
        None => format!("NetworkPolicy {names} keeps some of the probing nodes and pods from port {port}."),
        Some(pod) => format!("NetworkPolicy {names} keeps pod {pod} from port {port}."),
    };
    by_design(
        (policies, client, port),
        format!("{what} That is by design; --from pod/NAME tests one client."),
    )
}

fn not_admitted(case: &Case, journey: &Journey, isolation: &Isolation, connection: Connection) -> Hypothesis {
    let (policies, port, source) = (policy_names(isolation), connection.port, &journey.probe.source);
    let names = list(&policies);
    let (field, side, peer) = match isolation.direction {
        Direction::Ingress => ("ingress", "from", connection.from),
        Direction::Egress => ("egress", "to", connection.to),
    };
    let what = format!(
        "NetworkPolicy {names} isolates pod {} for {field}, and admits nothing from {} to port {port}.",
        isolation.pod.name,
        source.label()
    );
    let clause = serde_json::json!({ side: [peer_selector(case, peer)], "ports": [{"protocol": connection.protocol.to_string(), "port": port}] });
    let policy = isolation.policies[0];
    let has_list = isolation.clauses().iter().any(|clause| clause.policy.name == policy.name);
    let patch = if has_list {
        (format!("/spec/{field}/-"), clause)
    } else {
        (format!("/spec/{field}"), serde_json::json!([clause]))
    };
    Hypothesis::elsewhere(Cause::NetworkPolicy, what)
        .key(policies)
        .advice("If that client should get in, admit it. This opens the port to it:")
        .run([case.patch_with("add", (&policy.namespace, "networkpolicy", &policy.name), &patch.0, patch.1)])
}

/// A pod by its namespace and the labels that outlive a rollout, anything else by its address.
fn peer_selector(case: &Case, address: IpAddr) -> serde_json::Value {
    let Some(pod) = case.cluster().pod_with(address) else {
        return serde_json::json!({"ipBlock": {"cidr": IpNet::from(address)}});
    };
    let lasting: Labels = pod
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

impl WrongPort<'_> {
    fn describe(&self, case: &Case) -> Hypothesis {
        let &Self { policy, direction, clause, entry, service, listed, target } = self;
        let what = format!(
            "NetworkPolicy {}/{} allows port {listed}, which is the port of Service {}. Policies apply after DNAT, where the packet is for port {target}.",
            policy.namespace, policy.name, service.name
        );
        let path = format!("/spec/{}/{clause}/ports/{entry}/port", direction.field());
        Hypothesis::elsewhere(Cause::NetworkPolicy, what)
            .key((&policy.namespace, &policy.name, &service.name, listed, target))
            .advice("Make the policy name the pod's port:")
            .run([case.patch(&policy.namespace, "networkpolicy", &policy.name, &path, target)])
    }
}
