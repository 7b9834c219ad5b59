//! The change to the NetworkPolicies that admits one client to one port, and nobody else.

use std::net::IpAddr;

use anyhow::Result;
use ipnet::IpNet;
use itertools::Itertools as _;
use serde_json::{Value, json};

use crate::{
    case::{
        Case, clients,
        proposal::{Edits, Opens, Proposal},
    },
    journey::Journey,
    model::{DNS_PORT, Pod, Policy, Protocol},
    policy::{Connection, Direction, Isolation, question::workload_labels},
    words::{list, quote},
};

/// The error says, in sentences, why no policy can admit that client alone.
pub fn command(
    case: &Case,
    journey: Option<&Journey>,
    isolation: &Isolation,
    connection: Connection,
) -> Result<Proposal, String> {
    let (peer, side) = match isolation.direction {
        Direction::Ingress => (connection.from, "from"),
        Direction::Egress => (connection.to, "to"),
    };
    let peers = with_other_api_servers(case, peer);
    let mut opens = opens(case, journey, connection)?;
    if peers.len() > 1 && isolation.direction == Direction::Ingress {
        opens.whom = format!("the API servers ({})", list(&peers));
    } else if peers.len() > 1 {
        opens.what = format!(
            "{} of the API servers ({})",
            connection.protocol.with_port(connection.port),
            list(&peers)
        );
    }
    // A long DNS answer makes the client ask again over TCP.
    let protocols = if connection.port == DNS_PORT {
        vec![Protocol::Udp, Protocol::Tcp]
    } else {
        vec![connection.protocol]
    };
    if connection.port == DNS_PORT {
        opens.what = format!("UDP and TCP port {DNS_PORT} of {}", party(case, connection.to)?);
    }
    let ports =
        protocols.iter().map(|protocol| json!({"protocol": protocol.to_string(), "port": connection.port}));
    let selectors = peers.into_iter().map(|address| peer_selector(case, address)).unique();
    let clause = json!({ side: selectors.collect_vec(), "ports": ports.collect_vec() });

    let field = isolation.direction.field();
    let Some(policy) = isolation.policies.iter().find(|policy| is_only_for(case, policy, isolation.pod))
    else {
        return Ok(new_policy(case, isolation, connection, &clause, opens));
    };
    let mut patch = case.patch_of(Some(&policy.namespace), "networkpolicy", &policy.name);
    if !isolation.clauses().iter().any(|clause| clause.policy.name == policy.name) {
        patch = patch.with("add", &format!("/spec/{field}"), json!([]));
    }
    Ok(patch.with("add", &format!("/spec/{field}/-"), clause).opening(opens))
}

/// What a rule opens that names both ends of the connection, pods by their labels and others by their address.
pub fn opens(case: &Case, journey: Option<&Journey>, connection: Connection) -> Result<Opens, String> {
    let is_pod = case.cluster().pod_with(connection.from).is_some();
    let whom =
        match journey.filter(|own| !is_pod && own.probe.source.requested && own.end().is_plain_request()) {
            Some(journey) => clients::single(case, journey)?.name,
            None => party(case, connection.from)?,
        };
    let what =
        format!("{} of {}", connection.protocol.with_port(connection.port), party(case, connection.to)?);
    Ok(Opens::new(what, whom))
}

/// One end of a connection, as a policy would name it.
fn party(case: &Case, address: IpAddr) -> Result<String, String> {
    let Some(pod) = case.cluster().pod_with(address) else {
        return Ok(format!("{address}{}", case.whose(address)));
    };
    let labels = workload_labels(&case.recording.cni, pod);
    if labels.is_empty() {
        return Err(format!(
            "No command is given, because pod {} has no lasting label, so a policy could name only its whole \
             namespace. Label it first.",
            pod.full_name()
        ));
    }
    let labels = labels.iter().map(|(key, value)| format!("{key}={value}")).join(",");
    Ok(format!("the pods with {labels} in namespace {}", pod.namespace))
}

/// Whether a rule added to this policy would last, and would apply to this pod's workload and to no other.
fn is_only_for(case: &Case, policy: &Policy, pod: &Pod) -> bool {
    let selector = json!(policy.spec.pod_selector);
    let is_narrow = workload_labels(&case.recording.cni, pod)
        .iter()
        .all(|(key, value)| selector["matchLabels"][key] == **value);
    is_narrow && policy.manager.is_none()
}

/// Policies add up, so one of its own admits the client and leaves the others as they are.
fn new_policy(
    case: &Case,
    isolation: &Isolation,
    connection: Connection,
    clause: &Value,
    opens: Opens,
) -> Proposal {
    let field = isolation.direction.field();
    let name = format!(
        "allow-{}-to-{}-{}-{field}",
        short_name(case, connection.from),
        short_name(case, connection.to),
        connection.port
    );
    let policy = json!({
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": {"name": name},
        "spec": {
            "podSelector": {"matchLabels": workload_labels(&case.recording.cni, isolation.pod)},
            "policyTypes": [if isolation.direction == Direction::Ingress { "Ingress" } else { "Egress" }],
            field: [clause],
        },
    });
    let create = case.kubectl(&isolation.pod.namespace, "create -f -");
    let run = format!("printf %s {} | {create}", quote(&policy.to_string()));
    Proposal::opening(Edits::Addition, run, opens).through_api()
}

/// A part of an object's name, which is the same for a workload's replicas.
fn short_name(case: &Case, address: IpAddr) -> String {
    let name = case.cluster().pod_with(address).map_or_else(
        || address.to_string(),
        |pod| {
            let app =
                ["app.kubernetes.io/name", "app", "k8s-app"].iter().find_map(|key| pod.labels.get(*key));
            app.unwrap_or(&pod.name).to_lowercase()
        },
    );
    name.replace(|c: char| !c.is_ascii_alphanumeric(), "-")
}

/// Any of the API servers may make the next call.
fn with_other_api_servers(case: &Case, address: IpAddr) -> Vec<IpAddr> {
    let of_api = case.recording.steps.control_plane.iter().map(|plane| plane.addresses.clone());
    of_api.into_iter().find(|all| all.contains(&address)).unwrap_or_else(|| vec![address])
}

/// A pod by its namespace and the labels that outlive a rollout, anything else by its address.
fn peer_selector(case: &Case, address: IpAddr) -> Value {
    let Some(pod) = case.cluster().pod_with(address) else {
        return json!({"ipBlock": {"cidr": IpNet::from(address)}});
    };
    json!({
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": pod.namespace}},
        "podSelector": {"matchLabels": workload_labels(&case.recording.cni, pod)},
    })
}
