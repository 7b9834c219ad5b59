//! The ledgers, on sockets and queries that are made up. The lab's tests feed them real ones.

use std::{net::SocketAddr, time::Duration};

use super::{Closer, Ledger, LookupLedger, Phase, Socket, TcpInfo};
use crate::{
    dns::message,
    model::{CallFailure, CallKey, LookupFailure, NetnsId, Protocol, Question, Rcode, RecordType},
};

const SEARCH: [&str; 3] = ["shop.svc.cluster.local", "svc.cluster.local", "cluster.local"];

fn socket(phase: Phase, info: TcpInfo) -> Socket {
    let server = SocketAddr::from(([10, 0, 0, 2], 80));
    let key = CallKey { netns: NetnsId(1), protocol: Protocol::Tcp, server, uid: 0 };
    Socket { key, client: ([10, 0, 0, 1], 40_000).into(), phase, info }
}

/// With so many segments each way, the last of them so many milliseconds ago.
fn exchanged((segments_sent, sent): (u32, u64), (segments_received, received): (u32, u64)) -> TcpInfo {
    TcpInfo {
        segments_sent,
        segments_received,
        since_sent: Duration::from_millis(sent),
        since_received: Duration::from_millis(received),
        window: 64 << 10,
        ..TcpInfo::default()
    }
}

#[test]
fn only_a_client_that_waited_for_an_answer_has_failed_when_it_closes() {
    let cases = [
        ("a request that timed out", exchanged((1, 1000), (0, 1000)), Some(CallFailure::Unanswered)),
        ("the same on a pooled connection", exchanged((9, 1000), (8, 5000)), Some(CallFailure::Unanswered)),
        (
            "an answer whose start never came",
            TcpInfo { has_gap: true, ..exchanged((1, 1000), (1, 990)) },
            Some(CallFailure::Stalled),
        ),
        ("an idle pool", exchanged((9, 60_000), (9, 59_990)), None),
        ("an idle pool that acknowledged last", exchanged((9, 59_990), (9, 60_000)), None),
        ("one message", exchanged((1, 1), (0, 1)), None),
        ("a one-way stream", exchanged((50, 5000), (0, 60_000)), None),
        ("a connection that was never used", exchanged((0, 5000), (0, 5000)), None),
    ];
    for (what, info, expected) in cases {
        assert_eq!(socket(Phase::Ended(Closer::Client), info).failure(), expected, "{what}");
    }
}

#[test]
fn a_stall_counts_once_however_often_it_is_seen() {
    let info = TcpInfo { timeouts: 3, unacknowledged: 1, ..exchanged((2, 100), (1, 9000)) };
    let mut ledger = Ledger::new(0);
    for _ in 0..3 {
        ledger.sweep(|ledger| _ = ledger.add(&socket(Phase::Open, info), 1000));
    }
    ledger.add(&socket(Phase::Ended(Closer::Client), info), 2000);
    ledger.sweep(|ledger| _ = ledger.add(&socket(Phase::Orphaned, info), 3000));
    assert_eq!(
        ledger.calls().iter().map(|each| (each.connections, each.failed())).collect::<Vec<_>>(),
        [(1, 1)]
    );
}

#[test]
fn an_orphan_from_before_the_observation_is_no_failure() {
    let mut ledger = Ledger::new(0);
    for _ in 0..2 {
        let orphan = socket(Phase::Orphaned, TcpInfo { timeouts: 6, ..TcpInfo::default() });
        ledger.sweep(|ledger| _ = ledger.add(&orphan, 1000));
    }
    assert_eq!(ledger.calls(), []);
}

/// Walks the search list until `answer` gives NOERROR.
fn look_up(ledger: &mut LookupLedger, name: &str, answer: impl Fn(&str) -> Rcode) {
    const ADDRESS: [u8; 16] = [0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 5, 0, 4, 192, 0, 2, 9];
    let (client, server) =
        (SocketAddr::from(([10, 0, 0, 1], 40_000)), SocketAddr::from(([10, 0, 0, 10], 53)));
    for asked in SEARCH.map(|domain| format!("{name}.{domain}")).into_iter().chain([name.to_owned()]) {
        let mut bytes = message::query(7, &Question::new(&asked, RecordType::A)).unwrap();
        ledger.add((client, server), &bytes, |ip| ip == client.ip(), 0);
        let code = answer(&asked);
        (bytes[2], bytes[3], bytes[7]) = (0x81, code.0, u8::from(code == Rcode::NOERROR));
        bytes.extend(ADDRESS.iter().filter(|_| code == Rcode::NOERROR));
        ledger.add((server, client), &bytes, |ip| ip == client.ip(), 0);
        if code == Rcode::NOERROR {
            break;
        }
    }
}

#[test]
fn queries_are_put_together_as_the_application_spelt_them_and_fail_only_as_a_whole() {
    let mut ledger = LookupLedger::new(NetnsId(1), Some(SEARCH.map(str::to_owned).into()));
    let answer = |asked: &str| match asked {
        "redis.shop.svc.cluster.local" | "db.prod.svc.cluster.local" | "shop.example" => Rcode::NOERROR,
        "shop.example.cluster.local" | "broken.example" => Rcode::SERVFAIL,
        _ => Rcode::NXDOMAIN,
    };
    for name in ["redis", "db.prod", "shop.example", "gone", "gone", "broken.example"] {
        look_up(&mut ledger, name, answer);
    }
    let lookups = ledger.lookups();
    let sums: Vec<_> =
        lookups.iter().map(|each| (each.name.as_str(), each.count, each.failed, each.failure)).collect();
    let expected = [
        ("broken.example", 1, 1, Some(LookupFailure::Error(Rcode::SERVFAIL))),
        ("db.prod", 1, 0, None),
        ("gone", 2, 2, Some(LookupFailure::Unknown)),
        ("redis", 1, 0, None),
        ("shop.example", 1, 0, None),
    ];
    assert_eq!(sums, expected);
}
