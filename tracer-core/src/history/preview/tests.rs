use std::{
    collections::BTreeMap,
    io,
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use flate2::read::GzDecoder;
use itertools::Itertools as _;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Cut, Preview};
use crate::{
    diagnose::Verdict,
    model::{
        Cluster, Endpoint, EndpointState, Ends, Fact, FlowCount, FlowEvent, HistoryRequest, Holder, Labels,
        NodeHistory, Period, Pod, PodPort, PolicyProposal, Protocol, Query, Service, ServicePort, Tenancy,
        Wanted,
    },
    policy::{Direction, file},
    recording::{HostRecord, Recording},
};

const HOUR: Period = Period { first_ms: 0, last_ms: 3_600_000 };
const WEB: &str = "10.244.0.2";
const DB: &str = "10.244.0.3";

#[derive(Deserialize)]
struct Generated {
    namespaces: BTreeMap<String, Labels>,
    pods: Vec<GeneratedPod>,
    flows: Vec<(IpAddr, SocketAddr, Protocol)>,
    sets: Vec<PolicySet>,
}

#[derive(Deserialize)]
struct GeneratedPod {
    namespace: String,
    name: String,
    addresses: Vec<IpAddr>,
    labels: Labels,
    ports: Vec<PodPort>,
}

#[derive(Deserialize)]
struct PolicySet {
    policies: Vec<Value>,
    /// For each flow, `x` if it is denied and `.` if not.
    verdicts: String,
}

/// The policies are random, and the verdicts are those of the policy engine of Cilium 1.20.0-dev (commit 26d721f0, by
/// the Cilium authors). It was asked so as to avoid three departures from the Kubernetes API:
///
/// - It enforces the rules of a direction that `policyTypes` leaves out, so it was not given those.
/// - With a cluster name, an ingress `ipBlock` admits the policy's whole namespace, so flows between pods had none.
/// - Without one, a `namespaceSelector` of only negations admits outside addresses, so the other flows had one.
#[test]
fn cuts_are_what_cilium_denies() {
    let packed: &[u8] = include_bytes!("../../../samples/history/policy-verdicts.json.gz");
    let Generated { namespaces, pods, flows, sets } =
        serde_json::from_str(&io::read_to_string(GzDecoder::new(packed)).unwrap()).unwrap();
    let pods = pods.into_iter().map(|GeneratedPod { namespace, name, addresses, labels, ports }| Pod {
        namespace,
        name,
        addresses,
        labels,
        ports,
        ..Pod::default()
    });
    let cluster = Cluster { pods: pods.collect(), namespace_labels: namespaces, ..Cluster::default() };
    let name = |address: IpAddr| {
        cluster.pod_with(address).map_or(address.to_string(), |pod| format!("pod/{}", pod.full_name()))
    };
    for (index, PolicySet { policies, verdicts }) in sets.iter().enumerate() {
        let traffic = flows.iter().map(|&(from, to, protocol)| count(Ends::between(from, to, protocol)));
        let recording = recording(traffic.collect(), &[]);
        let proposal =
            PolicyProposal { cluster: cluster.clone(), ..file::read(policies, "default").unwrap() };
        let cuts = Preview::of(&recording, &proposal).cuts;
        let text = json!(policies).to_string();
        for (&(from, to, protocol), verdict) in flows.iter().zip_eq(verdicts.chars()) {
            let flow = (&name(from), &name(to.ip()), to.port(), protocol);
            let cut = cuts
                .iter()
                .find(|Cut { call, .. }| (&call.client, &call.server, call.port, call.protocol) == flow);
            assert_eq!(cut.is_some(), verdict == 'x', "{flow:?} in set {index}: {text}");
            // Cilium is one of the CNIs with which no ipBlock matches a pod.
            if let Some(doubt) = cut.and_then(|cut| cut.denial.doubt) {
                let is_between_pods = cluster.pod_with(from).and(cluster.pod_with(to.ip())).is_some();
                assert!(
                    is_between_pods && doubt.contains("ipBlock") && text.contains("ipBlock"),
                    "{doubt}: {flow:?} in set {index}: {text}"
                );
            }
        }
    }
}

fn count(ends: Ends) -> FlowCount {
    FlowCount { period: Some(HOUR), ..FlowCount::new(ends, FlowEvent::Called, 1) }
}

fn call(from: &str, to: &str, port: u16) -> FlowCount {
    count(Ends::between(from.parse().unwrap(), SocketAddr::new(to.parse().unwrap(), port), Protocol::Tcp))
}

/// An hour on the node `one`.
fn recording(traffic: Vec<FlowCount>, holders: &[(&str, Holder)]) -> Recording {
    let tenancy = |(address, holder): &(&str, Holder)| Tenancy {
        address: address.parse().unwrap(),
        holder: holder.clone(),
        period: HOUR,
    };
    let tenancies = holders.iter().map(tenancy).collect();
    let history = NodeHistory { covered: vec![HOUR], tenancies, traffic, ..NodeHistory::default() };
    let request = HistoryRequest {
        directory: None,
        now_ms: HOUR.last_ms,
        since_ms: HOUR.first_ms,
        until_ms: HOUR.last_ms,
        wanted: Wanted::Traffic,
    };
    let facts = [(Query::History(request), Some(Fact::History(Arc::new(history))))].into();
    let mut recording = Recording::default();
    recording.hosts = Arc::new([("one".to_owned(), HostRecord { facts, ..HostRecord::default() })].into());
    recording
}

fn policy(name: &str, spec: &Value) -> Value {
    json!({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": {"name": name}, "spec": spec})
}

/// Lets only `web` call `db`, and only on this port.
fn db_policy(name: &str, port: u16) -> Value {
    let rule = json!({"from": [{"podSelector": {"matchLabels": {"app": "web"}}}], "ports": [{"port": port}]});
    policy(name, &json!({"podSelector": {"matchLabels": {"app": "db"}}, "ingress": [rule]}))
}

/// For a cluster with `web` and `db` on the node `one`.
fn proposal(in_force: Option<Value>, proposed: Value) -> PolicyProposal {
    let pod = |name: &str, app: &str, address: &str| Pod {
        namespace: "shop".to_owned(),
        name: name.to_owned(),
        node: Some("one".to_owned()),
        addresses: vec![address.parse().unwrap()],
        labels: [("app".to_owned(), app.to_owned())].into(),
        ..Pod::default()
    };
    let read = |policy: Value| file::read(&[policy], "shop").unwrap();
    let cluster = Cluster {
        pods: vec![pod("web-7c9d6b5f4-x2k8q", "web", WEB), pod("db-0", "db", DB)],
        policies: in_force.map(read).unwrap_or_default().policies,
        ..Cluster::default()
    };
    PolicyProposal { cluster, ..read(proposed) }
}

/// A doubtful one ends in a question mark.
fn cuts(preview: &Preview) -> Vec<String> {
    let line = |Cut { call, denial, .. }: &Cut| {
        format!("{} > {}{}", call.client, call.destination(), denial.doubt.map_or("", |_| "?"))
    };
    preview.cuts.iter().map(line).collect()
}

#[test]
fn a_policy_replaces_the_one_of_its_name() {
    let recording = recording(vec![call(WEB, DB, 5432)], &[]);
    let replacing = proposal(Some(db_policy("db", 5432)), db_policy("db", 9187));
    let preview = Preview::of(&recording, &replacing);
    assert_eq!(cuts(&preview), ["deploy/shop/web > pod/shop/db-0:5432"]);
    assert_eq!((preview.cuts[0].denial.direction, preview.verdict), (Direction::Ingress, Verdict::Broken));
    assert_eq!(preview.cuts[0].denial.policies, ["shop/db"]);

    let adding = proposal(Some(db_policy("db", 5432)), db_policy("metrics", 9187));
    let preview = Preview::of(&recording, &adding);
    assert_eq!((preview.cuts.len(), preview.kept, preview.verdict), (0, 1, Verdict::Healthy));
}

#[test]
fn a_call_that_is_already_denied_is_no_new_cut() {
    let recording = recording(vec![call(WEB, DB, 22), call(WEB, DB, 5432)], &[]);
    let proposal = proposal(Some(db_policy("db", 5432)), db_policy("db", 9187));
    assert_eq!(cuts(&Preview::of(&recording, &proposal)), ["deploy/shop/web > pod/shop/db-0:5432"]);
}

#[test]
fn a_call_to_a_service_is_held_against_its_backends() {
    let address = SocketAddr::new(DB.parse().unwrap(), 5432);
    let port = ServicePort {
        index: 0,
        name: String::new(),
        protocol: Protocol::Tcp,
        port: 80,
        node_port: None,
        target: None,
        endpoints: vec![Endpoint {
            address,
            pod: None,
            node: None,
            state: EndpointState::Ready,
            slice: None,
        }],
    };
    let service =
        Service { cluster_ips: vec!["10.96.0.7".parse().unwrap()], ports: vec![port], ..Service::default() };
    let called = call(WEB, "10.96.0.7", 80);
    let translated = FlowCount { backend: Some(address), ..called.clone() };
    for (count, services) in [(called, vec![service]), (translated, Vec::new())] {
        let recording = recording(vec![count], &[]);
        let admitting = |port: u16| PolicyProposal {
            services: services.clone(),
            ..proposal(None, db_policy("db", port))
        };
        assert_eq!(cuts(&Preview::of(&recording, &admitting(80))), ["deploy/shop/web > pod/shop/db-0:5432"]);
        assert_eq!(Preview::of(&recording, &admitting(5432)).verdict, Verdict::Healthy);
    }
}

#[test]
fn a_pod_that_is_gone_is_judged_by_its_successor() {
    let holders = [
        ("10.244.0.8", Holder::Pod("shop/web-5f6d8c7b9-m4zvt".to_owned())),
        ("10.244.0.9", Holder::Pod("shop/migration".to_owned())),
    ];
    let traffic =
        vec![call("10.244.0.8", DB, 5432), call("10.244.0.8", DB, 22), call("10.244.0.9", DB, 5432)];
    let (recording, proposal) = (recording(traffic, &holders), proposal(None, db_policy("db", 5432)));
    let preview = Preview::of(&recording, &proposal);
    assert_eq!(cuts(&preview), ["deploy/shop/web > pod/shop/db-0:22", "10.244.0.9 > pod/shop/db-0:5432?"]);
    assert_eq!(preview.kept, 1);
}

#[test]
fn a_pod_that_only_an_ip_block_admits_may_be_cut() {
    let recording = recording(vec![call(WEB, DB, 22), call(WEB, DB, 5432)], &[]);
    let rule = json!({"from": [{"ipBlock": {"cidr": "10.244.0.0/16"}}], "ports": [{"port": 5432}]});
    let proposal = proposal(None, policy("all", &json!({"podSelector": {}, "ingress": [rule]})));
    assert_eq!(
        cuts(&Preview::of(&recording, &proposal)),
        ["deploy/shop/web > pod/shop/db-0:22", "deploy/shop/web > pod/shop/db-0:5432?"]
    );
}

#[test]
fn the_kubelets_probes_pass() {
    let recording = recording(vec![call("10.244.0.1", DB, 8080)], &[("10.244.0.1", Holder::Node)]);
    let mut proposal = proposal(None, db_policy("db", 5432));
    assert_eq!(Preview::of(&recording, &proposal).verdict, Verdict::Healthy);
    proposal.cluster.pods[1].node = Some("two".to_owned());
    assert_eq!(cuts(&Preview::of(&recording, &proposal)), ["node/one > pod/shop/db-0:8080"]);
}

#[test]
fn nothing_seen_is_inconclusive() {
    let proposal = proposal(None, db_policy("db", 5432));
    for traffic in [Vec::new(), vec![call(WEB, "192.0.2.1", 443)]] {
        let recording = recording(traffic, &[]);
        let preview = Preview::of(&recording, &proposal);
        assert_eq!(preview.verdict, Verdict::Inconclusive);
        assert!(preview.doubts[0].summary.starts_with("No connection was seen"));
    }
}

fn refusal(spec: &Value) -> String {
    format!("{:#}", file::read(&[policy("db", spec)], "shop").unwrap_err())
}

#[test]
fn a_misspelt_field_is_refused() {
    let spec =
        json!({"podSelector": {}, "ingress": [{"from": [{"podSelector": {"matchLabel": {"app": "web"}}}]}]});
    assert!(refusal(&spec).ends_with("no field spec.ingress[0].from[0].podSelector.matchLabel"));
}

#[test]
fn a_bad_range_is_refused() {
    for block in [json!({"cidr": "10.0.0.0/33"}), json!({"cidr": "10.0.0.0/8", "except": ["10.0.0.1"]})] {
        let spec = json!({"podSelector": {}, "egress": [{"to": [{"ipBlock": block}]}]});
        assert!(refusal(&spec).contains("is not a range"));
    }
}

#[test]
fn a_list_is_read_and_other_kinds_of_policy_are_named() {
    let other =
        |version: &str, kind: &str| json!({"apiVersion": version, "kind": kind, "metadata": {"name": "x"}});
    let mut elsewhere = db_policy("db", 5432);
    elsewhere["metadata"]["namespace"] = json!("data");
    let documents = [
        json!({"apiVersion": "v1", "kind": "List", "items": [db_policy("db", 5432), elsewhere, other("v1", "Service")]}),
        other("cilium.io/v2", "CiliumNetworkPolicy"),
        other("projectcalico.org/v3", "NetworkPolicy"),
    ];
    let proposal = file::read(&documents, "shop").unwrap();
    assert_eq!(proposal.policies.iter().map(|policy| &policy.namespace).collect_vec(), ["shop", "data"]);
    assert_eq!(
        proposal.other_kinds,
        ["CiliumNetworkPolicy x (cilium.io/v2)", "NetworkPolicy x (projectcalico.org/v3)"]
    );
    assert!(file::read(&[other("v1", "Service")], "shop").is_err());
}
