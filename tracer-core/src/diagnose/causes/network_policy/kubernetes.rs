//! Drops that Kubernetes' own NetworkPolicies explain.

use super::{Case, Cause, Explanation, Hypothesis, admission, by_design};
use crate::{
    case::{clients, proposal::Opens},
    journey::Journey,
    journey::{HopKind, Translation, rules},
    model::{Aim, Goal, Leg, SourceKind},
    model::{DNS_PORT, Policy, Service},
    policy::{Connection, Direction, Isolation},
    words::list,
};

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

pub fn describe<'a>(
    case: &Case<'a>,
    journey: &Journey,
    isolation: &Isolation<'a>,
    connection: Connection,
) -> Explanation {
    match wrong_port(case, journey, isolation, connection) {
        Some(wrong) => wrong.describe(case, journey, isolation, connection).into(),
        None if let Some(hypothesis) = masqueraded(case, journey, isolation, connection) => hypothesis.into(),
        // A pod calls a Service by its ClusterIP. Through a NodePort it has a node's address.
        None if clients::is_pods_node_port_call(case, journey) => {
            let (names, client) = (policy_names(isolation), journey.probe.source.label());
            by_design(
                ("node ports", &names),
                format!(
                    "NetworkPolicy {} keeps {client} from the NodePorts, which are not meant for pods.",
                    list(&names)
                ),
            )
        }
        None if journey.probe.source.requested => not_admitted(case, journey, isolation, connection).into(),
        None => isolated(isolation, connection.port),
    }
}

/// The policy admits the client, and a node has replaced the client's address.
fn masqueraded(
    case: &Case,
    journey: &Journey,
    isolation: &Isolation,
    connection: Connection,
) -> Option<Hypothesis> {
    let (source, client) = (&journey.probe.source, journey.hops[0].packet.flow.source.ip());
    let hop =
        journey.leg(Leg::Request).find(|hop| matches!(hop.kind, HopKind::Translate(Translation::Snat, _)))?;
    let is_admitted =
        Isolation::of(case.cluster(), Connection { from: client, ..connection }, Direction::Ingress)?
            .admits();
    if isolation.direction != Direction::Ingress
        || !is_admitted
        || client == connection.to
        || source.kind == SourceKind::Node
    {
        return None;
    }
    let advice = match journey.probe.aim {
        Aim::ClusterIp | Aim::Endpoint if source.kind == SourceKind::Pod => {
            "Pods must keep their addresses inside the cluster. Turn off kube-proxy's masqueradeAll, and see \
             that its clusterCIDR and the CNI's masquerade rule cover all pods."
        }
        _ if source.requested
            && (source.kind != SourceKind::Pod || case.setup.subject.goal != Goal::Service) =>
        {
            "Keep the client's address: set externalTrafficPolicy: Local, and send clients to a node that \
             runs a pod. Admitting the node's address would admit every client."
        }
        _ => return None,
    };
    let names = policy_names(isolation);
    let what = format!(
        "NetworkPolicy {} admits {} ({client}), but {} masquerades it, and the policy sees {}.",
        list(&names),
        source.label(),
        hop.node,
        connection.from
    );
    let rule =
        rules::rule_behind(case.recording, hop).map(|rule| format!("{} masquerades it by {rule}", hop.node));
    Some(
        Hypothesis::elsewhere(Cause::NetworkPolicy, what)
            .key(("masqueraded", names))
            .involving([hop.node])
            .evidence(rule)
            .advice(advice),
    )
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
    let peer = if isolation.direction == Direction::Ingress { connection.from } else { connection.to };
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
    let hypothesis = Hypothesis::elsewhere(Cause::NetworkPolicy, what).key(policies);
    if isolation.ignores_blocks() && case.cluster().pod_with(peer).is_none() {
        return hypothesis.advice(
            "This CNI lets no ipBlock match a node or a pod. If that traffic should pass, allow it with the \
             CNI's own kind of policy.",
        );
    }
    let advice = if port == DNS_PORT && isolation.direction == Direction::Egress {
        "A pod that is isolated for egress resolves no name unless a policy lets it reach DNS. Allow that:"
    } else if isolation.direction == Direction::Egress {
        "If that pod should reach it, allow just this egress:"
    } else {
        "If that client should get in, admit it:"
    };
    hypothesis.advice(advice).run_or_explain(case, admission::command(case, journey, isolation, connection))
}

impl WrongPort<'_> {
    fn describe(
        &self,
        case: &Case,
        journey: &Journey,
        isolation: &Isolation,
        connection: Connection,
    ) -> Hypothesis {
        let &Self { policy, direction, clause, entry, service, listed, target } = self;
        let what = format!(
            "NetworkPolicy {}/{} allows port {listed}, which is the port of Service {}. Policies apply \
             after DNAT, where the packet is for port {target}.",
            policy.namespace, policy.name, service.name
        );
        let path = format!("/spec/{}/{clause}/ports/{entry}/port", direction.field());
        let rule = format!("rule {} of its {}", clause + 1, direction.field());
        let opens = match direction {
            Direction::Ingress => Opens::new(
                format!("port {target} of the policy's pods"),
                format!("every client that {rule} allows"),
            ),
            Direction::Egress => {
                Opens::new(format!("port {target} of every server that {rule} allows"), "the policy's pods")
            }
        };
        let hypothesis = Hypothesis::elsewhere(Cause::NetworkPolicy, what).key((
            &policy.namespace,
            &policy.name,
            &service.name,
            listed,
            target,
        ));
        if journey.probe.source.is_named_client() {
            let advice = format!(
                "Have the policy's author name the pod's port, which opens {opens}. Or admit just this client:"
            );
            // Through a NodePort the pod has a node's address, which it does not need to have admitted.
            if clients::is_pods_node_port_call(case, journey) {
                return hypothesis.advice(advice);
            }
            return hypothesis
                .advice(advice)
                .run_or_explain(case, admission::command(case, journey, isolation, connection));
        }
        hypothesis.advice("Make the policy name the pod's port:").run(
            case,
            [case
                .replacement(&policy.namespace, "networkpolicy", &policy.name, &path, target)
                .opening(opens)],
        )
    }
}
