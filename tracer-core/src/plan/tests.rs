//! What the planner asks of a hand-built cluster.

use itertools::Itertools as _;

use super::rounds::{first_probes, next};
use crate::{
    fixture::{CLUSTER_IP, Fixture, WEB},
    model::{Fact, Query, SocketEnd},
    protocol::{Report, Request},
    recording::Entry,
};

fn probes(fixture: &Fixture) -> Vec<String> {
    first_probes(&fixture.recording)
        .iter()
        .map(|probe| format!("{} {}", probe.source.label(), probe.to))
        .collect()
}

fn questions(fixture: &Fixture) -> Vec<String> {
    let describe = |query: &Query| match query {
        Query::Network(netns) => format!("network {}", netns.0),
        Query::Counters { netns, .. } => format!("counters {}", netns.0),
        Query::Listeners(netns) => format!("listeners {}", netns.0),
        Query::Device { netns, name } => format!("device {} {name}", netns.0),
        other => format!("{other:?}"),
    };
    let asked = next(&fixture.recording, false).into_iter().flat_map(|(host, request)| {
        let Request::Ask(queries) = request else { panic!("{request:?}") };
        queries.iter().map(|query| format!("{host}: {}", describe(query))).collect_vec()
    });
    asked.sorted().collect()
}

/// Plays agents whose sockets all end so, and that can read nothing. Returns what each round asked for.
fn rounds(end: &SocketEnd) -> Vec<String> {
    let (mut fixture, mut rounds) = (Fixture::new(), Vec::new());
    for _ in 0..10 {
        let (mut sent, mut asked) = (0, 0);
        for (host, request) in next(&fixture.recording, true) {
            fixture.recording.apply(Entry::Request { host: host.clone(), request: request.clone() });
            match request {
                Request::Probe(probes) => {
                    sent += probes.len();
                    for probe in probes {
                        fixture.report(&host, Report::Closed { probe: probe.id, end: end.clone(), at_ns: 1 });
                    }
                }
                Request::Ask(queries) => {
                    asked += queries.len();
                    for query in queries {
                        fixture.fact(&host, query, Fact::Unknown("no such tool".to_owned()));
                    }
                }
                other => panic!("{other:?}"),
            }
        }
        if sent + asked == 0 {
            return rounds;
        }
        rounds.push(format!("{sent} probes, {asked} facts"));
    }
    panic!("it does not end: {rounds:?}");
}

#[test]
fn nodes_try_every_address_of_a_service_and_pods_the_inner_ones() {
    assert_eq!(
        probes(&Fixture::new()),
        [
            "node/a 10.96.0.10:80",
            "node/a 10.0.0.1:30080",
            "node/a 10.0.0.2:30080",
            "node/a 10.1.2.2:8080",
            "pod/default/client 10.96.0.10:80",
            "pod/default/client 10.1.2.2:8080",
            "node/b 10.96.0.10:80",
            "node/b 10.0.0.1:30080",
            "node/b 10.0.0.2:30080",
            "node/b 10.1.2.2:8080",
        ]
    );
}

#[test]
fn a_backend_that_only_one_nodes_rules_have_is_probed_from_there() {
    let mut fixture = Fixture::new();
    fixture.proxy_rules("b", &["10.1.2.9:8080"]);
    let unlisted =
        probes(&fixture).into_iter().filter(|probe| probe.ends_with("10.1.2.9:8080")).collect_vec();
    assert_eq!(unlisted, ["node/b 10.1.2.9:8080"]);
}

#[test]
fn a_probe_that_gets_through_has_its_way_asked_only_for_what_a_handshake_does_not_meet() {
    let mut fixture = Fixture::new();
    fixture.probe("a", CLUSTER_IP).dnat(WEB).reaches_web().answered();
    assert_eq!(
        questions(&fixture),
        [
            "a: DataRules(NetnsId(1))",
            "b: DataRules(NetnsId(12))",
            "b: DataRules(NetnsId(2))",
            "b: Tables(NetnsId(12))"
        ]
    );
}

#[test]
fn a_refusal_has_the_sockets_and_devices_at_its_end_read() {
    let mut fixture = Fixture::new();
    fixture.probe("a", WEB).reaches_web().dropped("NO_SOCKET").ends(SocketEnd::Refused);
    assert_eq!(
        questions(&fixture),
        [
            "a: Daemons",
            "a: counters 1",
            "a: network 1",
            "b: Daemons",
            "b: counters 12",
            "b: counters 2",
            "b: device 12 eth0",
            "b: device 2 eth0",
            "b: listeners 12",
            "b: network 12",
            "b: network 2",
        ]
    );
}

#[test]
fn a_firewalls_drop_has_no_device_read() {
    let mut fixture = Fixture::new();
    fixture.probe("a", WEB).crosses_to_b().dropped_by("filter", "FORWARD", "-j DROP").times_out();
    let asked = questions(&fixture);
    assert!(
        asked.contains(&"b: network 2".to_owned()) && !asked.iter().any(|each| each.contains("device")),
        "{asked:?}"
    );
}

#[test]
fn a_healthy_service_takes_one_round() {
    assert_eq!(rounds(&SocketEnd::Answered { full_size: None }), ["10 probes, 0 facts"]);
}

#[test]
fn quick_failures_are_tried_once_more_after_the_nodes_are_read() {
    assert_eq!(
        rounds(&SocketEnd::Refused),
        ["10 probes, 0 facts", "0 probes, 11 facts", "10 probes, 0 facts"]
    );
}
