use std::time::Duration;

use super::*;
use crate::{
    dns::files,
    model::{NetnsId, SourceKind},
};

const POD: &str = "nameserver 10.96.0.10\nsearch shop.svc.k8s svc.k8s corp\noptions ndots:5";

fn answer(code: Rcode, records: Vec<Record>) -> Reply<'static> {
    Reply::Answer(Box::leak(Box::new(DnsAnswer::Complete { code, records, alias: None })))
}

fn found(query: &DnsQuery) -> Reply<'static> {
    let address = Record::Address([192, 0, 2, 9].into());
    answer(Rcode::NOERROR, Vec::from_iter((query.question.record == RecordType::A).then_some(address)))
}

/// `server` gives `None` for NXDOMAIN.
fn look_up(
    name: &str,
    resolver: &Resolver,
    server: impl Fn(&DnsQuery) -> Option<Reply<'static>>,
) -> Lookup<'static> {
    let source = Source {
        kind: SourceKind::Pod,
        name: "shop/app".to_owned(),
        host: "one".to_owned(),
        netns: NetnsId(1),
        requested: true,
    };
    let ask = |query: DnsQuery| {
        let reply = server(&query).unwrap_or(answer(Rcode::NXDOMAIN, Vec::new()));
        Exchange { query, probe: None, reply }
    };
    Lookup::of(&HostName { name: name.to_owned(), record: None }, &source, resolver, &ask)
}

/// For glibc, then for musl: the names that are tried, and the outcome.
fn both(name: &str, config: &str, server: impl Fn(&DnsQuery) -> Option<Reply<'static>>) -> [String; 2] {
    [Libc::Glibc, Libc::Musl].map(|libc| {
        let lookup = look_up(name, &files::resolver(config, libc), &server);
        format!("{}: {:?}", lookup.tries.iter().map(|each| &each.name).join(" "), lookup.outcome)
    })
}

#[test]
fn a_short_name_is_searched_for_first_and_one_with_a_last_dot_never() {
    let nothing = |_: &DnsQuery| None;
    assert_eq!(both("db", POD, nothing), ["db.shop.svc.k8s db.svc.k8s db.corp db: NotFound"; 2]);
    assert_eq!(both("db.", POD, nothing), ["db: NotFound"; 2]);
}

#[test]
fn past_ndots_only_glibc_searches() {
    let server = |query: &DnsQuery| (query.question.name == "db.prod.svc.k8s").then(|| found(query));
    assert_eq!(
        both("db.prod", &POD.replace("ndots:5", "ndots:1"), server),
        ["db.prod db.prod.shop.svc.k8s db.prod.svc.k8s: Resolved", "db.prod: NotFound"]
    );
}

#[test]
fn a_search_domain_without_records_or_with_an_error_stops_only_musl() {
    for (code, musl) in
        [(Rcode::NOERROR, "NotFound"), (Rcode::SERVFAIL, "Failed"), (Rcode::REFUSED, "Failed")]
    {
        let server = |query: &DnsQuery| match query.question.name.as_str() {
            "a.example.corp" => Some(answer(code, Vec::new())),
            _ => Some(found(query)),
        };
        assert_eq!(
            both("a.example", "nameserver 10.0.0.1\nsearch corp\noptions ndots:5", server),
            ["a.example.corp a.example: Resolved".to_owned(), format!("a.example.corp: {musl}")]
        );
    }
}

#[test]
fn an_error_for_aaaa_alone_fails_only_musl() {
    let server = |query: &DnsQuery| {
        Some(if query.question.record == RecordType::A {
            found(query)
        } else {
            answer(Rcode::SERVFAIL, Vec::new())
        })
    };
    assert_eq!(both("db.", POD, server), ["db: Resolved", "db: Failed"]);
}

#[test]
fn glibc_asks_the_second_nameserver_only_after_the_first_has_failed() {
    let asked = |libc: Libc, first: Reply<'static>| {
        let resolver = files::resolver("nameserver 10.0.0.1\nnameserver 10.0.0.2", libc);
        let is_first = |query: &DnsQuery| query.server.ip() == resolver.nameservers[0];
        let lookup =
            look_up("db.", &resolver, |query| Some(if is_first(query) { first } else { found(query) }));
        (lookup.exchanges().map(|each| each.query.server).unique().count(), lookup.outcome)
    };
    assert_eq!(asked(Libc::Glibc, Reply::Pending), (1, LookupOutcome::Unfinished));
    assert_eq!(asked(Libc::Glibc, Reply::None(Duration::from_secs(2))), (2, LookupOutcome::Resolved));
    assert_eq!(asked(Libc::Musl, Reply::Pending), (2, LookupOutcome::Resolved));
}

#[test]
fn a_truncated_answer_is_asked_for_again_over_tcp() {
    let server = |query: &DnsQuery| {
        Some(if query.transport == Transport::Udp {
            Reply::Answer(&DnsAnswer::Truncated)
        } else {
            found(query)
        })
    };
    let lookup = look_up("db.", &files::resolver(POD, Libc::Glibc), server);
    let transports = lookup.exchanges().map(|each| each.query.transport).collect_vec();
    assert_eq!(transports, [Transport::Udp, Transport::Tcp, Transport::Udp, Transport::Tcp]);
    assert_eq!(lookup.addresses().collect_vec(), [IpAddr::from([192, 0, 2, 9])]);
}

#[test]
fn the_hosts_file_comes_first() {
    let address = IpAddr::from([10, 0, 0, 9]);
    let resolver = Resolver { hosts: vec![("db".to_owned(), address)], ..files::resolver(POD, Libc::Glibc) };
    let lookup = look_up("db", &resolver, |query| Some(found(query)));
    assert_eq!((lookup.tries.len(), lookup.addresses().collect_vec()), (0, vec![address]));
}
