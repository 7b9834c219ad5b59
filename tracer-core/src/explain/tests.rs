//! Diagnoses of hand-built recordings.

use serde_json::json;

use super::{Diagnosis, Verdict};
use crate::{
    diagnose::Cause,
    fixture::{CLUSTER_IP, Fixture, WEB, address, namespace, route},
    model::{
        AttachedProgram, DeviceHooks, Fact, Listener, Policy, ProbeId, ProgramAttachment, Protocol, Query,
        SocketEnd, Symptom,
    },
    recording::AgentPods,
};

const GONE: &str = "10.0.0.9:8080";

/// Each finding as "code: summary" and its commands, and then what stays unclear.
fn answer(fixture: &Fixture) -> Vec<String> {
    let diagnosis = Diagnosis::of(&fixture.recording).unwrap();
    let findings = diagnosis.findings.iter().flat_map(|finding| {
        let commands = finding.commands.iter().map(|command| command.run().to_owned());
        [format!("{}: {}", finding.cause.code(), finding.summary)].into_iter().chain(commands)
    });
    findings.chain(diagnosis.doubts.iter().map(|note| note.summary.clone())).collect()
}

/// With the number of probes that each explains.
fn causes(fixture: &Fixture) -> Vec<(Cause, usize)> {
    let diagnosis = Diagnosis::of(&fixture.recording).unwrap();
    diagnosis.findings.iter().map(|finding| (finding.cause, finding.probes.len())).collect()
}

#[test]
fn a_firewalls_drop_names_the_rule_and_is_one_finding_for_all_its_probes() {
    let mut fixture = Fixture::with_networks();
    for to in [CLUSTER_IP, WEB] {
        let walk = fixture.probe("a", to).dnat(WEB).crosses_to_b();
        walk.dropped_by("filter", "FORWARD", "-d 10.1.2.0/24 -j DROP").times_out();
    }
    assert_eq!(
        answer(&fixture),
        [
            "firewall: On b, a firewall rule in chain FORWARD drops packets to 10.1.2.2:8080 (pod web) \
             (iptables-nft, table filter).",
            "iptables -I FORWARD 1 -s 10.0.0.1/32,10.0.0.2/32,10.1.1.0/24,10.1.2.0/24 -d 10.1.2.2/32 -p tcp --dport 8080 -j ACCEPT",
            // The rule would drop the replies to the server's neighbours too.
            "iptables -I FORWARD 1 -d 10.0.0.1/32,10.0.0.2/32,10.1.1.0/24,10.1.2.0/24 -s 10.1.2.2/32 -p tcp --sport 8080 \
             -m conntrack --ctstate ESTABLISHED,RELATED -j ACCEPT",
        ]
    );
    assert_eq!(causes(&fixture), [(Cause::Firewall, 2)]);
}

#[test]
fn one_drop_by_netfilter_is_no_firewall_if_the_retry_gets_further_and_fails() {
    let mut fixture = Fixture::with_networks();
    fixture.fact("b", Query::Listeners(namespace("web").1), Fact::Listeners(Vec::new()));
    let traced = std::mem::take(&mut fixture.recording.rules_traced_in);
    fixture.probe("a", WEB).crosses_to_b().dropped("NETFILTER_DROP").times_out();
    fixture.recording.rules_traced_in = traced;
    fixture.probe("a", WEB).retrying(ProbeId(1)).reaches_web().dropped("NO_SOCKET").ends(SocketEnd::Refused);
    assert_eq!(causes(&fixture), [(Cause::NotListening, 2)]);
}

#[test]
fn the_fix_goes_to_the_owner_of_the_table() {
    let mut fixture = Fixture::with_networks();
    fixture
        .probe("a", "10.0.0.2:22")
        .requested()
        .crosses_to_b()
        .dropped_by("firewalld", "filter_INPUT", "drop")
        .times_out();
    assert_eq!(
        answer(&fixture)[1..],
        ["", "--permanent "].map(|lasting| format!(
            "firewall-cmd {lasting}--add-rich-rule='rule family=ipv4 source address=10.0.0.1/32 \
             destination address=10.0.0.2/32 port port=22 protocol=tcp accept'"
        ))
    );
}

#[test]
fn no_cause_is_named_before_the_nodes_are_read() {
    let mut fixture = Fixture::new();
    fixture.probe("a", WEB).crosses_to_b().dropped_by("filter", "FORWARD", "-j DROP").times_out();
    assert_eq!(
        answer(&fixture),
        ["1 probe failed, and nettrace could not see why. The trace ended before the nodes were read: b \
          dropped the packet 10.0.0.1:40001 -> 10.1.2.2:8080 at eth0: NETFILTER_DROP."]
    );
}

#[test]
fn a_pod_that_listens_on_another_port_gets_the_target_port_patched() {
    let mut fixture = Fixture::with_networks();
    let listener = Listener {
        protocol: Protocol::Tcp,
        address: address("0.0.0.0:9090"),
        dual_stack: false,
        queued: 0,
        queue_limit: 128,
        process: None,
    };
    fixture.fact("b", Query::Listeners(namespace("web").1), Fact::Listeners(vec![listener]));
    fixture.probe("a", WEB).reaches_web().dropped("NO_SOCKET").ends(SocketEnd::Refused);
    assert_eq!(
        answer(&fixture),
        [
            "not-listening: On b, nothing in pod web listens on TCP 10.1.2.2:8080.",
            r#"kubectl -n default patch service web --type=json -p '[{"op":"replace","path":"/spec/ports/0/targetPort","value":9090}]'"#,
        ]
    );
}

fn with_failed_arp() -> Fixture {
    let mut fixture = Fixture::with_networks();
    fixture.proxy_rules("a", &[GONE]);
    fixture.probe("a", CLUSTER_IP).dnat(GONE).dropped("NEIGH_FAILED").times_out();
    fixture
}

#[test]
fn a_stale_endpoint_is_the_root_of_its_failed_arp() {
    assert_eq!(
        answer(&with_failed_arp()),
        ["stale-service-rules: On a, kube-proxy's rules are out of date: they still send default/web to \
          10.0.0.9:8080, which is no longer its endpoint.",]
    );
}

#[test]
fn a_listed_endpoint_that_fails_arp_is_an_unreachable_neighbour() {
    let mut fixture = with_failed_arp();
    let endpoint = &mut fixture.service().ports[0].endpoints[0];
    (endpoint.address, endpoint.pod, endpoint.node) = (address(GONE), None, None);
    assert_eq!(answer(&fixture), ["neighbour-unreachable: On a, 10.0.0.9 does not answer ARP on eth0."]);
}

#[test]
fn a_program_is_the_root_of_a_failed_arp_only_if_another_probe_proves_that_it_drops() {
    let mut fixture = Fixture::with_networks();
    let program = AttachedProgram {
        id: Some(5),
        name: "wall".to_owned(),
        egress: false,
        attachment: ProgramAttachment::Tcx,
    };
    let query = Query::Device { netns: namespace("b").1, name: "eth0".to_owned() };
    fixture.fact("b", query, Fact::Device(DeviceHooks { programs: vec![program], ..DeviceHooks::default() }));
    fixture.probe("a", WEB).dropped("NEIGH_FAILED").times_out();
    assert_eq!(causes(&fixture), [(Cause::NeighbourUnreachable, 1)]);

    fixture.probe("a", WEB).crosses_to_b().dropped("TC_INGRESS").times_out();
    assert_eq!(causes(&fixture), [(Cause::BpfDrop, 2)]);
}

#[test]
fn a_missing_route_is_the_root_of_the_loss_that_follows() {
    let mut fixture = Fixture::with_networks();
    fixture.probe("a", WEB).leaves("eth0").times_out();
    assert_eq!(causes(&fixture), [(Cause::LostBetweenNodes, 1)]);

    fixture.network("a", vec![route("0.0.0.0/0", Some("10.0.0.254"), "eth0")]);
    assert_eq!(
        answer(&fixture),
        [
            "misrouted: On a, the route to 10.1.2.2 (pod web) is missing, so its packets follow `default \
             via 10.0.0.254 dev eth0` and never arrive.",
            "ip route replace 10.1.2.0/24 via 10.0.0.2 dev eth0",
        ]
    );
}

#[test]
fn a_policys_drop_is_by_design_unless_the_user_named_that_client() {
    let isolated = || {
        let mut fixture = Fixture::with_networks();
        let spec = json!({"podSelector": {"matchLabels": {"app": "web"}}, "policyTypes": ["Ingress"]});
        let policy = Policy {
            manager: None,
            namespace: "default".to_owned(),
            name: "deny".to_owned(),
            spec: serde_json::from_value(spec).unwrap(),
        };
        fixture.setup().subject.cluster.policies.push(policy);
        fixture
    };
    let (mut chosen, mut named) = (isolated(), isolated());
    chosen.probe("a", WEB).crosses_to_b().dropped_by("filter", "cali-tw-veth0", "-j DROP").times_out();
    named
        .probe("a", WEB)
        .requested()
        .crosses_to_b()
        .dropped_by("filter", "cali-tw-veth0", "-j DROP")
        .times_out();

    let diagnosis = Diagnosis::of(&chosen.recording).unwrap();
    assert_eq!(
        (diagnosis.verdict, diagnosis.by_design.len(), diagnosis.notes[0].code),
        (Verdict::Inconclusive, 1, "network-policy")
    );
    assert_eq!(
        answer(&named)[0],
        "network-policy: NetworkPolicy default/deny isolates pod web for ingress, and admits nothing from \
         node/a to port 8080."
    );
}

#[test]
fn an_invalid_packets_drop_is_by_design_for_real_traffic_alone() {
    const RULE: &str = "-m conntrack --ctstate INVALID -j DROP";
    let (mut seen, mut sent) = (Fixture::with_networks(), Fixture::with_networks());
    seen.probe("a", WEB).crosses_to_b().dropped_by("filter", "FORWARD", RULE).was_seen(Symptom::Dropped);
    sent.probe("a", WEB).crosses_to_b().dropped_by("filter", "FORWARD", RULE).times_out();
    assert_eq!((causes(&seen), causes(&sent)), (vec![], vec![(Cause::Firewall, 1)]));
    assert_eq!(Diagnosis::of(&seen.recording).unwrap().notes[0].code, "invalid-packets");
}

#[test]
fn a_stray_packet_is_not_taken_for_a_lost_one() {
    let causes_of = |symptom| {
        let mut fixture = Fixture::with_networks();
        fixture.probe("a", WEB).leaves("eth0").was_seen(symptom);
        causes(&fixture)
    };
    assert_eq!(
        (causes_of(Symptom::Lost), causes_of(Symptom::Strayed)),
        (vec![(Cause::LostBetweenNodes, 1)], vec![])
    );
}

#[test]
fn launching_is_suggested_only_for_an_untraced_node_where_it_is_allowed() {
    let suggests = |agent_pods| {
        let mut fixture = Fixture::with_networks();
        fixture.setup().agent_pods = agent_pods;
        fixture.probe("a", WEB).leaves("eth0").times_out();
        std::sync::Arc::make_mut(&mut fixture.recording.hosts).remove("b");
        let diagnosis = Diagnosis::of(&fixture.recording).unwrap();
        (diagnosis.suggests_launch(), diagnosis.doubts[0].next.clone().unwrap())
    };
    assert_eq!(suggests(AgentPods::Allowed), (true, "nettrace svc web --launch --nodes a,b".to_owned()));
    assert_eq!(
        suggests(AgentPods::Unavailable),
        (false, "nettrace svc web --via 'ssh {node} sudo' --nodes a,b".to_owned())
    );
}

#[test]
fn a_free_on_a_netkit_device_is_a_programs_drop_or_a_policys() {
    let mut fixture = Fixture::with_networks();
    fixture.probe("client", WEB).requested().crosses_to_b().freed_in("netkit_xmit").times_out();
    assert_eq!(causes(&fixture), [(Cause::BpfDrop, 1)]);
    let spec = serde_json::from_value(json!({"podSelector": {}, "policyTypes": ["Ingress"]})).unwrap();
    fixture.setup().subject.cluster.policies.push(Policy {
        manager: None,
        namespace: "default".to_owned(),
        name: "deny".to_owned(),
        spec,
    });
    assert_eq!(causes(&fixture), [(Cause::NetworkPolicy, 1)]);
}

#[test]
fn no_fix_edits_a_chain_that_a_controller_owns() {
    for chain in [
        "cali-cidr-block",
        "KUBE-FIREWALL",
        "KUBE-ROUTER-INPUT",
        "FLANNEL-FWD",
        "CILIUM_INPUT",
        "DOCKER-ISOLATION-STAGE-2",
    ] {
        let mut fixture = Fixture::with_networks();
        fixture.probe("a", WEB).crosses_to_b().dropped_by("filter", chain, "-j DROP").times_out();
        assert!(
            matches!(&answer(&fixture)[..], [only] if only.starts_with("firewall: ")),
            "{:?}",
            answer(&fixture)
        );
    }
}
