//! A DNS server cannot get an answer from its upstream, though no node stops its queries.

use super::{Cause, CauseRule, Hypothesis, Note, Of, no_masquerade};
use crate::{
    diagnose::{
        dns_step::{Conclusion, ConclusionKind, DnsStep},
        inconclusive,
    },
    dns::{
        exchange::{Exchange, Reply},
        servers::{Forwarding, ServerKind},
        survey::ServerCheck,
    },
    model::Rcode,
    model::name_in_words,
};

pub const RULE: CauseRule = CauseRule::of_names(Of(Cause::DnsUpstream), |step| {
    let conclude = |check| {
        detect(step, check).into_iter().map(move |(state, exchange)| {
            let mut conclusion = Conclusion::new(state.describe(step, check, exchange), [exchange]);
            // The path that is shown is the first probe's.
            conclusion.probes.extend(
                step.failures(check)
                    .iter()
                    .filter_map(|each| each.probe)
                    .filter(|_| exchange.reply.is_error()),
            );
            conclusion
        })
    };
    step.survey.checks.iter().flat_map(conclude).collect()
});

#[derive(Clone, Copy)]
enum Upstream {
    Silent,
    /// It answers with an error.
    Failing,
    /// The server has another, or got its answer all the same.
    Spare,
    /// The server's node gets an answer from it, and the server does not.
    AnswersOnlyNode,
    NotConfigured,
    /// Where the server sends the name cannot be told.
    Unseen,
    /// A client's own nameserver, outside the cluster.
    SilentToClient,
}

fn detect<'c, 'a>(step: &DnsStep<'_, 'a>, check: &'c ServerCheck<'a>) -> Vec<(Upstream, &'c Exchange<'a>)> {
    let failures = step.failures(check);
    if check.server.kind == ServerKind::Other && check.upstream.is_empty() {
        let silent =
            check.asked.iter().filter(|each| step.finds_no_server(each) && check.server.source.is_none());
        return silent.filter(|_| !check.is_upstream).map(|each| (Upstream::SilentToClient, each)).collect();
    }
    let is_observed = match (&check.forwarding, failures.first()) {
        (Forwarding::To { is_observed, .. }, _) => *is_observed,
        (Forwarding::Authoritative, _) | (_, None) => return Vec::new(),
        (forwarding, Some(&failure)) => {
            // A server that has nowhere to send a name refuses it, and this one was not seen to send it anywhere.
            let refuses = check.server.source.is_some() && failure.reply.code() == Some(Rcode::REFUSED);
            let state = if *forwarding == Forwarding::Nowhere || refuses {
                Upstream::NotConfigured
            } else {
                Upstream::Unseen
            };
            return vec![(state, failure)];
        }
    };
    let failed = || check.upstream.iter().filter(|each| each.reply.has_failed());
    let has_got_through = is_observed && check.asked.iter().any(|each| each.reply.is_sound());
    let matters = !failures.is_empty() || (failed().count() == check.upstream.len() && !has_got_through);
    let state = |exchange: &Exchange| {
        // A server in the cluster has a check of its own.
        let is_followed =
            step.survey.checks.iter().any(|other| other.is_upstream && other.question == check.question)
                && step.is_servers_failure(exchange)
                && (step.whole.node_of(exchange.query.server.ip()).is_some()
                    || step
                        .survey
                        .servers
                        .service(
                            &exchange.query.source,
                            exchange.query.server,
                            exchange.query.transport.protocol(),
                        )
                        .is_some());
        let answers_node = check.from_node.iter().any(|each| {
            each.query.server == exchange.query.server
                && matches!(each.reply, Reply::Answer(_) | Reply::Connected)
        });
        match () {
            () if !matters => Some(Upstream::Spare),
            () if is_followed => None,
            () if exchange.reply.is_error() => Some(Upstream::Failing),
            () if !step.finds_no_server(exchange) && !step.is_ignored(exchange) => None,
            () if answers_node => Some(Upstream::AnswersOnlyNode),
            () => Some(Upstream::Silent),
        }
    };
    failed().filter_map(|each| Some((state(each)?, each))).collect()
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

impl Upstream {
    fn describe(self, step: &DnsStep, check: &ServerCheck, exchange: &Exchange) -> ConclusionKind {
        let (server, name, query) = (&check.server, name_in_words(&check.question.name), &exchange.query);
        let (address, reply) = (query.server.ip(), exchange.reply);
        let whose = if server.kind == ServerKind::Replica {
            "the cluster's DNS".to_owned()
        } else {
            server.to_string()
        };
        let unclear =
            |summary: String| Note { probe: exchange.probe, ..Note::new(inconclusive::CODE, summary) };
        let fault = |what: String| with_evidence(step, check, exchange, what);
        let setting = where_it_is_set(&check.forwarding);
        let restore = format!(
            "Get {address} running, or let UDP and TCP port {} through to it in the firewalls beyond the \
             nodes",
            query.server.port()
        );
        let is_loop = server.kind == ServerKind::Replica
            && (address.is_loopback()
                || step.survey.servers.setup.cluster_dns().is_some_and(|own| own.has_address(address)));
        let unresolved = if check.is_upstream_test {
            "no name that goes there resolves".to_owned()
        } else {
            format!("{name} does not resolve, nor any other name that goes there")
        };
        match self {
            Self::Silent | Self::Failing if is_loop && query.server.port() == crate::model::DNS_PORT => {
                fault(format!(
                    "The cluster's DNS sends its query for {name} on to {address}, which inside its pod leads back to \
                     itself, so no outside name resolves."
                ))
                .advice(format!(
                    "Give it a real resolver. {setting} Where the node has a local stub, point the \
                     kubelet's resolvConf at the real list, such as /run/systemd/resolve/resolv.conf, and \
                     recreate the DNS pods."
                ))
                .into()
            }
            Self::Silent => fault(format!(
                "The upstream {address} of {whose} does not answer, so {unresolved}."
            ))
            .advice(format!("{restore}, or use another upstream. {setting}"))
            .into(),
            Self::SilentToClient => fault(format!(
                "The nameserver {address} does not answer, so lookups of {name} through it fail, or wait \
                 for the next nameserver."
            ))
            .advice(format!("{restore}, or name another in resolv.conf."))
            .into(),
            Self::Failing if check.is_upstream_test => ConclusionKind::NoFault(Note::new(
                "no-upstream",
                format!(
                    "The upstream {address} answers {reply} for {name}. That is expected if your site does \
                     not resolve public names."
                ),
            )),
            Self::Failing => fault(format!("The upstream {address} of {whose} answers {reply} for {name}."))
                .advice(format!(
                    "The cluster's network is not at fault. Read that server's log: it may not serve this \
                     client, or the name's own servers may be failing. {setting}"
                ))
                .into(),
            Self::Spare => ConclusionKind::NoFault(Note::new(
                "dns-upstream",
                format!(
                    "The upstream {address} of {whose} fails for {name} ({reply}). Lookups work, and may be \
                     slow."
                ),
            )),
            Self::AnswersOnlyNode
                if let Some((case, journey)) = exchange.probe.and_then(|id| step.journey(id))
                    && let Some(pod) = no_masquerade::kept_address(journey) =>
            {
                no_masquerade::describe(case, journey, pod)
                    .evidence([format!("{address} is the upstream of {whose}")])
                    .into()
            }
            Self::AnswersOnlyNode => ConclusionKind::Unclear(unclear(format!(
                "The upstream {address} answers {} and not {server} there. A firewall or access list beyond \
                 that node may admit the node's address and not the pod's.",
                query.source.host
            ))),
            Self::NotConfigured if check.is_upstream_test => ConclusionKind::NoFault(Note::new(
                "no-upstream",
                format!("No upstream is configured for {whose}, so it resolves only its own names."),
            )),
            Self::NotConfigured => {
                fault(format!("No upstream is configured for {name} in {whose}, which answers {reply}."))
                    .key(name)
                    .advice(
                        "If that name is meant to resolve, give the server an upstream for it: for CoreDNS, \
                         a forward line in its Corefile.",
                    )
                    .into()
            }
            Self::Unseen => ConclusionKind::Unclear(untested(step, check, exchange)),
        }
    }
}

fn with_evidence(step: &DnsStep, check: &ServerCheck, exchange: &Exchange, what: String) -> Hypothesis {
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
    Hypothesis::elsewhere(Cause::DnsUpstream, what)
        .key(query.server.ip())
        .involving([&query.source.host])
        .evidence([sent])
        .evidence(step.describe_end(exchange).filter(|_| reply.is_missing()))
        .evidence(icmp.into_iter().chain(answers))
        .evidence(
            of_node.map(|each| format!("{} itself gets no answer from it either", each.query.source.host)),
        )
}

fn untested(step: &DnsStep, check: &ServerCheck, exchange: &Exchange) -> Note {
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
    Note { next, probe: exchange.probe, ..Note::new(inconclusive::CODE, summary) }
}
