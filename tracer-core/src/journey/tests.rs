//! Hops and endings of hand-built probes.

use itertools::Itertools as _;

use super::{Ending, HopKind, Origin, Outcome, Recipient, Translation, all};
use crate::{
    fixture::{CLUSTER_IP, Fixture, WEB, address},
    model::{Point, SocketEnd, SwitchPort, Symptom},
};

/// Each as "node kind device".
fn hops(fixture: &Fixture) -> Vec<String> {
    let word = |kind| match kind {
        HopKind::Translate(Translation::Dnat, _) => "dnat".to_owned(),
        HopKind::Drop(_) => "drop".to_owned(),
        other => format!("{other:?}").to_lowercase(),
    };
    let journeys = all(&fixture.recording);
    journeys[0]
        .hops
        .iter()
        .map(|hop| [hop.node, &word(hop.kind)].into_iter().chain(hop.device).join(" "))
        .collect()
}

fn ending(walk: impl FnOnce(&mut Fixture)) -> (Ending, Outcome) {
    let mut fixture = Fixture::new();
    walk(&mut fixture);
    let journeys = all(&fixture.recording);
    (journeys[0].ending(), journeys[0].outcome)
}

#[test]
fn nodes_are_ordered_by_the_packets_way_and_not_by_their_clocks() {
    let mut fixture = Fixture::new();
    fixture.probe("a", WEB).reaches_web().times_out();
    assert_eq!(
        hops(&fixture),
        ["a send", "a transmit eth0", "b receive eth0", "b transmit veth0", "b receive eth0"]
    );
}

#[test]
fn a_translation_and_a_tunnel_are_read_off_the_headers() {
    let mut fixture = Fixture::new();
    let walk = fixture.probe("a", CLUSTER_IP).dnat(WEB).in_tunnel(true).crosses_to_b();
    walk.in_tunnel(false).leaves("veth0").times_out();
    assert_eq!(
        hops(&fixture),
        [
            "a send",
            "a dnat",
            "a encap",
            "a transmit eth0",
            "b receive eth0",
            "b decap veth0",
            "b transmit veth0"
        ]
    );
    assert_eq!(all(&fixture.recording)[0].destination(), address(WEB));
}

#[test]
fn a_free_before_the_last_step_was_a_copy() {
    let mut fixture = Fixture::new();
    fixture.probe("a", WEB).leaves("eth0").dropped("NOT_SPECIFIED").enters("b", "eth0").times_out();
    assert_eq!(hops(&fixture), ["a send", "a transmit eth0", "b receive eth0"]);
}

#[test]
fn a_drop_ends_a_journey_by_its_reason() {
    let cases = [
        ("NETFILTER_DROP", Ending::Netfilter, Outcome::Dropped),
        ("TC_INGRESS", Ending::Program, Outcome::Dropped),
        ("XDP", Ending::Program, Outcome::Dropped),
        ("IP_INNOROUTES", Ending::NoRoute, Outcome::Dropped),
        ("NEIGH_FAILED", Ending::Neighbour, Outcome::Dropped),
        ("NO_SOCKET", Ending::NoSocket, Outcome::Refused),
        ("QDISC_DROP", Ending::Kernel, Outcome::Dropped),
    ];
    for (reason, expected, outcome) in cases {
        assert_eq!(
            ending(|it| it.probe("a", WEB).crosses_to_b().dropped(reason).times_out()),
            (expected, outcome)
        );
    }
}

#[test]
fn without_a_drop_the_last_hop_tells() {
    let lost = |expected| (expected, Outcome::Lost);
    assert_eq!(ending(|it| it.probe("a", WEB).leaves("eth0").times_out()), lost(Ending::BetweenNodes));
    assert_eq!(
        ending(|it| it.probe("a", "192.0.2.1:80").leaves("eth0").times_out()),
        lost(Ending::LeftCluster)
    );
    assert_eq!(
        ending(|it| it.probe("a", WEB).at(Point::NeighbourWait, "eth0").times_out()),
        lost(Ending::Neighbour)
    );
    assert_eq!(ending(|it| it.probe("a", WEB).crosses_to_b().times_out()), lost(Ending::Unknown));
    let into_switch = |it: &mut Fixture| {
        it.link("b", "eth0").switch_port = Some(SwitchPort::Attached);
        it.probe("a", WEB).crosses_to_b().times_out();
    };
    assert_eq!(ending(into_switch), lost(Ending::Switch));
}

#[test]
fn without_a_packet_the_socket_tells() {
    let fails = |it: &mut Fixture, error: &str| it.probe("a", WEB).ends(SocketEnd::Failed(error.to_owned()));
    assert_eq!(ending(|it| fails(it, "Network is unreachable")).0, Ending::NoRoute);
    assert_eq!(ending(|it| fails(it, "Operation not permitted")).0, Ending::Unknown);
    let with_program = |it: &mut Fixture| {
        it.host("a").connect_programs.push("balance (id 3)".to_owned());
        fails(it, "Operation not permitted");
    };
    assert_eq!(ending(with_program).0, Ending::Program);
}

#[test]
fn a_delivery_says_whose_socket_took_the_packet() {
    let to = |recipient| (Ending::Delivered(recipient), Outcome::Ok);
    assert_eq!(ending(|it| it.probe("a", WEB).reaches_web().answered()), to(Recipient::Application));
    assert_eq!(ending(|it| it.probe("a", "192.0.2.1:80").leaves("eth0").answered()), to(Recipient::Unknown));
    let redirected = |it: &mut Fixture| {
        it.probe("a", WEB).reaches_web().dnat("10.1.2.2:15006").at(Point::Deliver, "eth0").answered();
    };
    assert_eq!(ending(redirected), to(Recipient::Proxy));
    let meshed = |it: &mut Fixture| {
        it.setup().subject.cluster.pods[1].meshed = true;
        it.probe("a", WEB).reaches_web().answered();
    };
    assert_eq!(ending(meshed), to(Recipient::Proxy));
}

#[test]
fn a_real_packet_has_no_send_and_no_socket() {
    let mut fixture = Fixture::new();
    fixture.probe("a", WEB).crosses_to_b().dropped("QDISC_DROP").was_seen(Symptom::Dropped);
    assert_eq!(hops(&fixture), ["a transmit eth0", "b receive eth0", "b drop eth0"]);
    let journeys = all(&fixture.recording);
    assert_eq!((journeys[0].origin(), journeys[0].socket_end()), (Origin::Seen(Symptom::Dropped), None));
    assert!(fixture.recording.probes.is_empty());
}
