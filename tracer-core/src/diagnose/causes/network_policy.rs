//! A NetworkPolicy's enforcement dropped the packet. Shutting a client out is what policies are
//! for, so it is a fault only where the user asked about that client, or the policy is a mistake.

use std::net::IpAddr;

use ipnet::IpNet;
use itertools::Itertools as _;
use serde_json::json;

use super::{Case, Cause, CauseRule, Endings, Explanation, Hypothesis, Note, Of};
use crate::{
    dataplane::{Meaning, NodeView, Problem},
    journey::{Ending, Hop, Journey, needs::Need, rules::NamedRule},
    model::{DNS_PORT, Labels, Pod, Policy, Protocol, Service, SourceKind},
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
    let (field, side, peer): (&str, &str, fn(&Connection) -> IpAddr) = match isolation.direction {
        Direction::Ingress => ("ingress", "from", |each| each.from),
        Direction::Egress => ("egress", "to", |each| each.to),
    };
    let what = match isolation.direction {
        Direction::Ingress => format!(
            "NetworkPolicy {names} isolates pod {} for ingress, and admits nothing from {} to port {port}.",
            isolation.pod.name,
            source.label()
        ),
        Direction::Egress => format!(
            "NetworkPolicy {names} isolates pod {} for egress, and allows nothing to port {port} of {}{}.",
            isolation.pod.name,
            connection.to,
            case.whose(connection.to)
        ),
    };
    let policy = isolation.policies[0];
    let has_list = isolation.clauses().iter().any(|clause| clause.policy.name == policy.name);
    let stopped = all_stopped(case, isolation, connection);
    let clause = |ports: (Option<Protocol>, u16)| {
        let peers = stopped
            .iter()
            .filter(|each| ports_of(each) == ports)
            .flat_map(|each| with_its_like(case, peer(each)))
            .map(|address| peer_selector(case, address));
        let protocols = ports.0.map_or(vec![Protocol::Udp, Protocol::Tcp], |protocol| vec![protocol]);
        let listed =
            protocols.iter().map(|protocol| json!({"protocol": protocol.to_string(), "port": ports.1}));
        json!({ side: peers.unique().collect_vec(), "ports": listed.collect_vec() })
    };
    // A second patch that makes the list would replace the first.
    let patch = if has_list {
        (format!("/spec/{field}/-"), clause(ports_of(&connection)))
    } else {
        (format!("/spec/{field}"), stopped.iter().map(ports_of).unique().map(clause).collect())
    };
    let advice = if port == DNS_PORT && isolation.direction == Direction::Egress {
        "A pod that is isolated for egress resolves no name unless a policy lets it reach DNS. This opens UDP and TCP port 53:"
    } else if isolation.direction == Direction::Egress {
        "If that pod should reach it, allow this egress, and no more:"
    } else {
        "If that client should get in, admit it. This opens the port to it:"
    };
    Hypothesis::elsewhere(Cause::NetworkPolicy, what).key(policies).advice(advice).run([case.patch_with(
        "add",
        (&policy.namespace, "networkpolicy", &policy.name),
        &patch.0,
        patch.1,
    )])
}

/// `None` for both protocols: a long DNS answer makes the client ask again over TCP.
fn ports_of(connection: &Connection) -> (Option<Protocol>, u16) {
    ((connection.port != DNS_PORT).then_some(connection.protocol), connection.port)
}

/// All that the same policy has stopped for the clients that the user named.
fn all_stopped(case: &Case, isolation: &Isolation, own: Connection) -> Vec<Connection> {
    let asked = case.journeys.iter().filter(|each| each.has_failed() && each.probe.source.requested);
    let stopped = asked.filter_map(|each| match detect(case, each)? {
        PolicyDrop::NotAdmitted(other, connection) => ((other.policies[0], other.direction)
            == (isolation.policies[0], isolation.direction))
            .then_some(connection),
        _ => None,
    });
    stopped.chain([own]).sorted_by_key(|each| (each.port, each.protocol, each.from, each.to)).collect()
}

/// Any of the API servers may make the next call.
fn with_its_like(case: &Case, address: IpAddr) -> Vec<IpAddr> {
    let of_api = case.recording.steps.control_plane.iter().map(|plane| plane.addresses.clone());
    of_api.into_iter().find(|all| all.contains(&address)).unwrap_or_else(|| vec![address])
}

/// A pod by its namespace and the labels that outlive a rollout, anything else by its address.
fn peer_selector(case: &Case, address: IpAddr) -> serde_json::Value {
    let Some(pod) = case.cluster().pod_with(address) else {
        return json!({"ipBlock": {"cidr": IpNet::from(address)}});
    };
    let lasting: Labels = pod
        .labels
        .clone()
        .into_iter()
        .filter(|(key, _)| !key.ends_with("-hash") && !key.ends_with("-generation"))
        .collect();
    json!({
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
