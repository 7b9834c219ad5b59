//! Drops that Kubernetes' own NetworkPolicies explain.

use super::{admission, by_design};
use crate::{
    case::{Case, clients, proposal::Opens},
    diagnose::filter::policy::{Intent, Reason, WrongPort, is_inside_call, policy_names},
    explain::Words,
    journey::{Hop, Journey, rules},
    model::{Aim, DNS_PORT},
    policy::{Connection, Direction, Isolation},
    words::list,
};

pub fn describe(
    case: &Case,
    journey: &Journey,
    isolation: &Isolation,
    connection: Connection,
    reason: &Reason,
) -> Words {
    let names = list(policy_names(isolation));
    let port = connection.port;
    match reason {
        Reason::WrongPort(wrong) => wrong.describe(case, journey, isolation, connection),
        Reason::Masqueraded(hop) => masqueraded(case, journey, hop, &names, connection),
        Reason::Client(Intent::MeantToPass | Intent::ClosedToAll) => {
            not_admitted(case, Some(journey), isolation, connection)
        }
        Reason::Client(Intent::PodAtNodePort) => by_design(format!(
            "NetworkPolicy {names} keeps {} from the NodePorts, which are not meant for pods.",
            journey.probe.source.label()
        )),
        Reason::Client(Intent::Sampled) => {
            let clients = match isolation.direction {
                Direction::Ingress => "some of the probing nodes and pods".to_owned(),
                Direction::Egress => format!("pod {}", isolation.pod.name),
            };
            by_design(format!(
                "NetworkPolicy {names} keeps {clients} from port {port}. That is by design; --from pod/NAME tests one client."
            ))
        }
    }
}

fn masqueraded(case: &Case, journey: &Journey, hop: &Hop, policies: &str, connection: Connection) -> Words {
    let what = format!(
        "NetworkPolicy {policies} admits {} ({}), but {} masquerades it, and the policy sees {}.",
        journey.probe.source.label(),
        journey.hops[0].packet.flow.source.ip(),
        hop.node,
        connection.from
    );
    let rule =
        rules::rule_behind(case.recording, hop).map(|rule| format!("{} masquerades it by {rule}", hop.node));
    Words::new(what).evidence(rule).advice(if is_inside_call(journey) {
        "Pods must keep their addresses inside the cluster. Turn off kube-proxy's masqueradeAll, and see that its \
         clusterCIDR and the CNI's masquerade rule cover all pods."
    } else {
        "Keep the client's address: set externalTrafficPolicy: Local, and send clients to a node that runs a pod. \
         Admitting the node's address would admit every client."
    })
}

/// For a connection that no packet has tried.
pub fn as_read(case: &Case, isolation: &Isolation) -> Words {
    let mut words = not_admitted(case, None, isolation, isolation.connection);
    words.what += " This was read from the API, and not observed.";
    words.evidence([
        "it holds if the CNI enforces NetworkPolicies, and no policy of another kind admits the call"
            .to_owned(),
    ])
}

fn not_admitted(
    case: &Case,
    journey: Option<&Journey>,
    isolation: &Isolation,
    connection: Connection,
) -> Words {
    let (policies, port) = (policy_names(isolation), connection.port);
    let named = || format!("pod {}", case.pod_name(connection.from).unwrap_or_default());
    let client = journey.map_or_else(named, |journey| journey.probe.source.label());
    let names = list(&policies);
    let peer = if isolation.direction == Direction::Ingress { connection.from } else { connection.to };
    let what = match isolation.direction {
        Direction::Ingress => format!(
            "NetworkPolicy {names} isolates pod {} for ingress, and admits nothing from {client} to port {port}.",
            isolation.pod.name
        ),
        Direction::Egress => format!(
            "NetworkPolicy {names} isolates pod {} for egress, and allows nothing to port {port} of {}{}.",
            isolation.pod.name,
            connection.to,
            case.whose(connection.to)
        ),
    };
    let words = Words::new(what);
    if isolation.ignores_blocks() && case.cluster().pod_with(peer).is_none() {
        return words.advice(
            "This CNI lets no ipBlock match a node or a pod. If that traffic should pass, allow it with the \
             CNI's own kind of policy.",
        );
    }
    let advice = if port == DNS_PORT && isolation.direction == Direction::Egress {
        "A pod that is isolated for egress resolves no name unless a policy lets it reach DNS. Allow that:"
    } else if journey.is_some_and(|journey| matches!(journey.probe.aim, Aim::Mesh { .. })) {
        "The mesh carries its calls for every port to that one, and has policies of its own for the rest. Allow it:"
    } else if isolation.direction == Direction::Egress {
        "If that pod should reach it, allow just this egress:"
    } else {
        "If that client should get in, admit it:"
    };
    words.advice(advice).run_or_explain(case, admission::command(case, journey, isolation, connection))
}

impl WrongPort<'_> {
    fn describe(
        &self,
        case: &Case,
        journey: &Journey,
        isolation: &Isolation,
        connection: Connection,
    ) -> Words {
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
        let words = Words::new(what);
        if journey.probe.source.is_named_client() {
            let advice = format!(
                "Have the policy's author name the pod's port, which opens {opens}. Or admit just this client:"
            );
            // Through a NodePort the pod has a node's address, which it does not need to have admitted.
            if clients::is_pods_node_port_call(case, journey) {
                return words.advice(advice);
            }
            return words
                .advice(advice)
                .run_or_explain(case, admission::command(case, Some(journey), isolation, connection));
        }
        words.advice("Make the policy name the pod's port:").run(
            case,
            [case
                .replacement(&policy.namespace, "networkpolicy", &policy.name, &path, target)
                .opening(opens)],
        )
    }
}
