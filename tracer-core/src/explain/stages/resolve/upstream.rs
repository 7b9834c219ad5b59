//! A DNS server's upstream.

use std::net::SocketAddr;

use crate::{
    diagnose::resolve::upstream::Upstream,
    dns::{
        exchange::Exchange,
        servers::{Forwarding, ServerKind},
        survey::ServerCheck,
    },
    explain::{Words, inconclusive, stages::wire},
    model::name_in_words,
    path::DnsStep,
    words::list,
};

pub fn describe(step: &DnsStep, check: &ServerCheck, exchange: &Exchange, state: Upstream) -> Words {
    let Exchange { query, reply, .. } = exchange;
    let server = &check.server;
    let name = name_in_words(&check.question.name);
    let address = query.server.ip();
    let whose =
        if server.kind == ServerKind::Replica { "the cluster's DNS".to_owned() } else { server.to_string() };
    let setting = where_it_is_set(&check.forwarding);
    let fault = |what: String| with_evidence(step, check, exchange, what);
    match state {
        Upstream::Loop => fault(format!(
            "The cluster's DNS sends its query for {name} on to {address}, which inside its pod leads back to itself, so no \
             outside name resolves."
        ))
        .advice(format!(
            "Give it a real resolver. {setting} Where the node has a local stub, point the kubelet's resolvConf at the real \
             list, such as /run/systemd/resolve/resolv.conf, and recreate the DNS pods."
        )),
        Upstream::Silent => {
            let unresolved = if check.is_upstream_test {
                "no name that goes there resolves".to_owned()
            } else {
                format!("{name} does not resolve, nor any other name that goes there")
            };
            dead_or_blocked(fault(format!("The upstream {address} of {whose} does not answer, so {unresolved}.")), query.server)
                .advice(format!("Another upstream would serve too. {setting}"))
        }
        Upstream::SilentToClient => {
            let what = format!("The nameserver {address} does not answer, so lookups of {name} through it fail, or wait for the next nameserver.");
            dead_or_blocked(fault(what), query.server).advice("Another nameserver in resolv.conf would serve too.")
        }
        Upstream::Failing if check.is_upstream_test => Words::note(
            "no-upstream",
            format!("The upstream {address} answers {reply} for {name}. That is expected if your site does not resolve public names."),
        ),
        Upstream::Failing => fault(format!("The upstream {address} of {whose} answers {reply} for {name}."))
            .could_be("It does not serve this client.", "It answers for that name on its own network.")
            .could_be("The name's own servers are failing.", "It fails there too, and its log names them.")
            .advice(format!("Another upstream would serve too. {setting}")),
        Upstream::Spare => Words::note(
            "dns-upstream",
            format!("The upstream {address} of {whose} fails for {name} ({reply}). Lookups work, and may be slow."),
        ),
        Upstream::Unmasqueraded(case, journey, pod) => {
            wire::unmasqueraded(case, journey, pod).evidence([format!("{address} is the upstream of {whose}")])
        }
        Upstream::AnswersOnlyNode => Words::new(format!(
            "The upstream {address} answers {} and not {server} there. A firewall or access list beyond that node may admit \
             the node's address and not the pod's.",
            query.source.host
        )),
        Upstream::NotConfigured if check.is_upstream_test => {
            Words::note("no-upstream", format!("No upstream is configured for {whose}, so it resolves only its own names."))
        }
        Upstream::NotConfigured => fault(format!("No upstream is configured for {name} in {whose}, which answers {reply}."))
            .advice("If that name is meant to resolve, give the server an upstream for it: for CoreDNS, a forward line in its Corefile."),
        Upstream::Unseen => untested(step, check, exchange),
    }
}

fn dead_or_blocked(words: Words, server: SocketAddr) -> Words {
    let address = server.ip();
    words
        .could_be(
            format!("{address} is not running."),
            format!("`dig @{address} .` fails on its own network too."),
        )
        .could_be(
            "A firewall beyond the nodes drops the queries.",
            format!("It answers there. Then let UDP and TCP port {} through to it.", server.port()),
        )
}

fn where_it_is_set(forwarding: &Forwarding) -> String {
    match forwarding {
        Forwarding::To { file: Some(file), .. } => {
            format!(
                "The server takes that address from its {file}, which a pod copies from its node when it is made."
            )
        }
        _ => "The server's configuration names it: for CoreDNS, the Corefile's forward line.".to_owned(),
    }
}

fn with_evidence(step: &DnsStep, check: &ServerCheck, exchange: &Exchange, what: String) -> Words {
    let (server, name, query, reply) =
        (&check.server, name_in_words(&check.question.name), &exchange.query, exchange.reply);
    let answers =
        check.asked.first().filter(|_| query.server != server.address).map(|asked| match asked.reply {
            reply if reply.is_sound() => format!("{server} still answers for {name}, from its cache"),
            reply => format!("{server} gives {reply} for {name}"),
        });
    let sent = format!("{} asked {} for {name}: {reply}", query.source.label(), query.server);
    let icmp = exchange
        .probe
        .and_then(|id| step.journey(id)?.1.icmp())
        .map(|icmp| format!("{} answered with ICMP {}", icmp.from, icmp.meaning()));
    let of_node =
        check.from_node.iter().find(|each| each.query.server == query.server && each.reply.is_missing());
    Words::new(what)
        .evidence([sent])
        .evidence(step.describe_end(exchange).filter(|_| reply.is_missing()))
        .evidence(icmp.into_iter().chain(answers))
        .evidence(
            of_node.map(|each| format!("{} itself gets no answer from it either", each.query.source.host)),
        )
}

fn untested(step: &DnsStep, check: &ServerCheck, exchange: &Exchange) -> Words {
    let (server, name, reply) = (&check.server, name_in_words(&check.question.name), exchange.reply);
    let (why, next) = match (&server.node, &server.source) {
        (Some(node), None) => (
            format!("{node} was not traced"),
            exchange
                .probe
                .and_then(|id| step.journey(id))
                .map(|(case, journey)| inconclusive::follow(case, journey, node)),
        ),
        _ => ("it was not seen to ask one, and its configuration could not be read".to_owned(), None),
    };
    let summary = format!("For {name}, {server} gives {reply}. Its upstream could not be tested: {why}.");
    next.into_iter().fold(Words::new(summary), Words::next)
}

pub fn differing(check: &ServerCheck, knowing: &Exchange, denying: &Exchange) -> Words {
    let known = knowing.query.server.ip();
    let denied = denying.query.server.ip();
    Words::new(format!(
        "The DNS server's upstreams disagree: {known} knows {}, and {denied} says that it does not exist. Each query goes to \
         either, so some lookups fail.",
        check.question.name
    ))
    .evidence([format!("{known} answers {}, and {denied} NXDOMAIN", list(knowing.reply.records()))])
    .advice(format!("Forward that zone to {known} alone, in a block of its own in the Corefile, or take {denied} off the list."))
}
