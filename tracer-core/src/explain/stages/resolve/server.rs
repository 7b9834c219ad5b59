//! A DNS server's own failures.

use itertools::Itertools as _;

use crate::{
    diagnose::{
        owners,
        resolve::server::{self, Proof, ServerFault},
    },
    dns::{
        corefile,
        exchange::{Exchange, Reply},
        interception::Interception,
        servers::{Forwarding, ServerKind},
        survey::ServerCheck,
    },
    explain::Words,
    model::{Rcode, name_in_words},
    path::DnsStep,
    words::list,
};

pub fn describe(step: &DnsStep, check: &ServerCheck, fault: &ServerFault) -> Words {
    let reply = fault.exchange.reply;
    let name = name_in_words(&fault.exchange.query.question.name);
    let does = if reply.is_missing() {
        "gets queries and does not answer them".to_owned()
    } else {
        format!("answers {reply}")
    };
    let what = match fault.proof {
        Proof::OwnName => format!("{does}, even for the cluster's own names"),
        Proof::DeniesService => format!("answers NXDOMAIN for {name}, though that Service exists"),
        Proof::WrongAddress(service, _) => format!(
            "answers {} for {name}, where that Service has {}, and the calls there fail",
            list(reply.records()),
            list(&service.cluster_ips)
        ),
        Proof::Malformed(why) => format!("sends a malformed answer for {name}: {why}"),
        Proof::UpstreamAnswers(_) => format!("{does} for {name}, though its upstream answers that"),
        Proof::Outside => format!("{does} for {name}"),
    };
    let words = match &check.server.node {
        Some(node) => Words::on(node, format!("{} {what}.", servers_alike(step, check, reply))),
        None => Words::new(format!("The DNS server {} {what}.", check.server.address.ip())),
    };
    let upstream = if let Proof::UpstreamAnswers(upstream) = fault.proof { Some(upstream) } else { None };
    let shown =
        [fault.exchange].into_iter().chain(upstream).chain(sound_sibling(step, check, fault.exchange));
    let words = words.evidence(shown.map(|exchange| said(step, exchange)));
    match fault.interception {
        Some(interception) => by_configuration(interception, words),
        None => with_candidates(step, check, fault, words),
    }
}

fn by_configuration(Interception { zone, plugin }: Interception, mut words: Words) -> Words {
    let block = format!("{}:{}", if zone.name.is_empty() { "." } else { &zone.name }, zone.port);
    let Some(plugin) = plugin else {
        words.what = format!(
            "{} In its Corefile, the block {block} takes that name, and has no kubernetes plugin.",
            words.what
        );
        return words
            .advice("Remove that block, or narrow its zone, and have the server load the Corefile again.");
    };
    words.what = format!("{} The plugin {} in its Corefile gives that answer.", words.what, plugin.words[0]);
    let change = match plugin.words[0].as_str() {
        "acl" => "Have its access list admit these clients, which for pods is to admit the pod range",
        "kubernetes" => "Add that namespace to its list",
        _ => "Take those lines out, or make them pass this query on",
    };
    words
        .evidence([format!("the Corefile's block {block} has `{plugin}`")])
        .advice(format!("{change}. Then have the server load the Corefile again."))
}

/// Those that its log and its configuration do not rule out.
fn with_candidates(step: &DnsStep, check: &ServerCheck, fault: &ServerFault, mut words: Words) -> Words {
    const CACHED: &str = "It passes within a minute.";
    let log = owners::dns_server(&check.server).and_then(|topic| step.whole.recording.log(&topic));
    let may_lack_api = log.is_none_or(|log| log.lines.iter().any(|line| corefile::is_about_the_api(line)));
    let servers = step.survey.servers;
    let zone = servers.zone(&check.server, &fault.exchange.query.question.name);
    let is_read = zone.is_some_and(|zone| !zone.is_partial);
    let cannot_read_api = matches!(fault.proof, Proof::OwnName | Proof::DeniesService) && may_lack_api;
    if cannot_read_api {
        words = words.could_be("It cannot read the API server.", "It logs errors of its kubernetes plugin.");
    }
    match fault.proof {
        Proof::OwnName if is_read && check.forwarding == Forwarding::Authoritative => {
            words.could_be("It has not yet loaded the Services, or hangs.", "It answers after a restart.")
        }
        Proof::OwnName => {
            words.could_be("It does not serve the cluster's domain.", "Its configuration names another, or none.")
        }
        Proof::DeniesService => {
            let words = words.could_be("It has that answer cached from before the Service was made.", CACHED);
            if is_read {
                return words.could_be("It runs with an older Corefile.", "It answers after a restart.");
            }
            words.could_be("It leaves that namespace out.", "Its configuration lists the namespaces, or rewrites the name.")
        }
        Proof::WrongAddress(..) => words
            .could_be("It has the address cached from before the Service was made anew.", CACHED)
            .could_be("It has stopped following the API.", "It answers well after a restart."),
        Proof::Malformed(_) => words
            .could_be("The server writes it so.", "It answers alike on loopback.")
            .could_be("Something on the way rewrites its answers.", "It answers well on loopback."),
        Proof::UpstreamAnswers(_) if fault.exchange.reply.code() == Some(Rcode::REFUSED) => words.could_be(
            "Its access list leaves these clients out. Pods on its own node reach it with their own addresses.",
            "Read its configuration, which must admit the pod range.",
        ),
        Proof::UpstreamAnswers(_) => words
            .could_be("It is overloaded.", "It fails more as the load rises.")
            .could_be("It has the failure cached from a few seconds ago.", CACHED),
        Proof::Outside => words
            .could_be("That server is at fault.", "It fails its own names too.")
            .could_be("A server behind it is.", "It answers its own names."),
    }
}

/// This server, or all replicas that fail in the same way.
fn servers_alike(step: &DnsStep, check: &ServerCheck, reply: Reply) -> String {
    if check.server.kind != ServerKind::Replica {
        return check.server.to_string();
    }
    let alike = step.survey.checks.iter().filter(|other| {
        other.server.kind == ServerKind::Replica
            && server::check(step, other).is_some_and(|fault| fault.exchange.reply.code() == reply.code())
    });
    format!("the cluster's DNS in {}", list(alike.map(|each| each.server.to_string()).sorted().dedup()))
}

/// Another replica's sound answer to the same question.
fn sound_sibling<'a>(step: &DnsStep<'a>, check: &ServerCheck, failed: &Exchange) -> Option<&'a Exchange<'a>> {
    let siblings = step.survey.checks.iter().filter(|other| {
        other.server.kind == ServerKind::Replica
            && other.server != check.server
            && other.question == failed.query.question
    });
    siblings
        .flat_map(|other| &other.asked)
        .find(|each| each.reply.is_sound() && each.reply.code() != failed.reply.code())
}

fn said(step: &DnsStep, exchange: &Exchange) -> String {
    let query = &exchange.query;
    format!(
        "{} asked {} for {} {}: {}",
        query.source.label(),
        step.whole.named(query.server),
        query.question.record,
        name_in_words(&query.question.name),
        exchange.reply
    )
}
