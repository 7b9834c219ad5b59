//! What is worth knowing about how a name was resolved, and what keeps a lookup from proving health.

use std::collections::HashSet;

use itertools::Itertools as _;

use crate::{
    case::Case,
    dns::{
        exchange::Reply,
        lookup::LookupOutcome,
        survey::{CONTROL_NAME, Resolution, Survey},
    },
    explain::{Note, inconclusive},
    model::{DnsAnswer, DnsClient, Goal, Libc, ProbeId, Rcode, Service, SourceKind},
    path::DnsStep,
    words::{list, quote},
};

pub fn about(survey: &Survey) -> Vec<Note> {
    let setup = survey.servers.setup;
    let assumed = setup.clients.iter().filter_map(|client| {
        Some(((client.assumed.as_ref()?, client.pod.is_some()), client.source.short_label()))
    });
    let assumed = assumed.into_group_map().into_iter().sorted().map(|((why, is_pod), who)| {
        let summary = if is_pod {
            format!(
                "The resolver of {} is derived from the pod's spec, assuming glibc, because its own files \
                 could not be read: {why}.",
                list(who)
            )
        } else {
            format!("{} resolved the name as a pod in the namespace default would: {why}.", list(who))
        };
        Note::new("resolver-assumed", summary)
    });
    let unknown = setup.unknown.iter().map(|(source, why)| (why, source.short_label())).into_group_map();
    let unknown = unknown.into_iter().sorted().map(|(why, who)| {
        Note::new(
            "resolver-unknown",
            format!("DNS was not tested from {}, whose resolver is not known: {why}.", list(who)),
        )
    });
    let of_lookups = survey
        .resolutions
        .iter()
        .filter(|each| each.lookup.is_resolved())
        .flat_map(|each| of_lookup(survey, each));
    let ignored = setup.clients.iter().find_map(ignored_lines);
    assumed.chain(unknown).chain(ignored).chain(of_lookups.unique_by(|note| note.code)).collect()
}

fn ignored_lines(client: &DnsClient) -> Option<Note> {
    let resolver = &client.resolver;
    let lines = match &resolver.ignored_lines[..] {
        [] => return None,
        [one] => format!("line {one}"),
        several => format!("lines {}", list(several)),
    };
    let rule = match resolver.libc {
        Libc::Glibc => "glibc takes no line that is indented, and no address with a carriage return after it",
        Libc::Musl => "musl takes no line that is indented, or longer than 254 characters",
    };
    let summary = format!("{} ignores {lines} of its resolv.conf: {rule}.", client.source.short_label());
    Some(Note::new("resolver-lines-ignored", summary))
}

fn of_lookup(survey: &Survey, resolution: &Resolution) -> Vec<Note> {
    let (who, name, lookup) =
        (resolution.client.source.short_label(), &resolution.name.name, &resolution.lookup);
    let from_file = (lookup.tries.is_empty() && !lookup.addresses().all(|address| address.is_loopback()))
        .then(|| {
            Note::new(
                "hosts-file",
                format!("{who} takes {name} from its hosts file, and asks no DNS server."),
            )
        });
    let is_truncated = lookup.exchanges().any(|each| each.reply == Reply::Answer(&DnsAnswer::Truncated));
    let truncated = (is_truncated && resolution.client.resolver.libc == Libc::Musl).then(|| {
        Note::new(
            "dns-truncated",
            format!(
                "The answer for {name} needs TCP. {who} has musl, which asks again over TCP only from \
                 version 1.2.4 (Alpine 3.18)."
            ),
        )
    });
    let passed_over = lookup.tries.iter().filter(|each| survey.has_foreign_domain(each)).find_map(|each| {
        let summary = format!(
            "{} gets {}. glibc goes on to the next name, but a client with musl would fail there.",
            each.name,
            each.failure()?
        );
        Some(Note::new("search-domain", summary))
    });
    from_file.into_iter().chain(truncated).chain(passed_over).collect()
}

/// Why the lookups do not show that the name works, where no rule has said so. `excused` are the queries
/// whose failure is by design or is no fault.
pub fn unproven(step: &DnsStep, excused: &HashSet<ProbeId>) -> Option<Note> {
    let (survey, setup) = (step.survey, step.survey.servers.setup);
    let unclear = |summary: String| Note::new(inconclusive::CODE, summary);
    let is_excused = |resolution: &Resolution| {
        let mut failed = resolution
            .lookup
            .exchanges()
            .filter(|each| each.reply.has_failed() || resolution.is_unknown)
            .peekable();
        failed.peek().is_some() && failed.all(|each| each.probe.is_some_and(|id| excused.contains(&id)))
    };
    let asked = || survey.resolutions.iter().filter(|each| !each.is_upstream_test);
    let odd = asked().filter(|each| !is_excused(each)).find_map(|each| {
        let (who, name) = (each.client.source.short_label(), each.name);
        let tries = each
            .lookup
            .tries
            .iter()
            .filter(|attempt| !each.lookup.is_resolved() || !survey.has_foreign_domain(attempt));
        let failure = tries.into_iter().find_map(|attempt| Some((&attempt.name, attempt.failure()?)));
        Some(match (each.lookup.outcome, failure) {
            (LookupOutcome::Unfinished, _) => format!("The trace ended before {who} had resolved {name}."),
            (_, Some((tried, reply))) => format!(
                "{who} got {reply} for {tried}, and no server failed in the same way when it was asked \
                 directly."
            ),
            (LookupOutcome::Resolved, None) => return None,
            (_, None) => format!("{who} found no record for {name}, though a server has one."),
        })
    });
    if let Some(summary) = odd {
        return Some(unclear(summary).next(inconclusive::again(step.whole, "-v")));
    }
    if let Some(service) = step.whole.service() {
        return asked().find_map(|each| means_another(service, each));
    }
    let untested = setup.unknown.iter().find(|(source, _)| source.requested || setup.clients.is_empty());
    if let Some((source, why)) = untested {
        return Some(unclear(format!("The resolver of {} is not known: {why}.", source.short_label())));
    }
    let has_pods = asked().any(|each| each.client.source.kind == SourceKind::Pod);
    let counts = |each: &&Resolution| {
        !has_pods || each.client.source.kind == SourceKind::Pod || each.client.source.requested
    };
    (!asked().filter(counts).any(|each| each.lookup.is_resolved())).then(|| {
        unclear(
            "None of the pods that were tried resolves the name, as their policies intend. Use --from to \
             name a client that should."
                .to_owned(),
        )
        .next(format!("{} --from pod/NAMESPACE/NAME", step.whole.setup.command))
    })
}

/// The client's name leads somewhere else than to the Service that was traced.
fn means_another(service: &Service, resolution: &Resolution) -> Option<Note> {
    let is_its_own = |address| {
        service.has_address(address) || service.endpoints().any(|each| each.address.ip() == address)
    };
    let (name, lookup, who) = (&resolution.name.name, &resolution.lookup, resolution.client.source.label());
    let is_another = lookup.is_resolved()
        && name != CONTROL_NAME
        && service.external_name.is_none()
        && !lookup.addresses().any(is_its_own);
    let port = service.ports.first().filter(|_| is_another)?.port;
    let summary = format!(
        "To {who}, {name} means {}, which is not Service {}.",
        list(&lookup.records),
        service.full_name()
    );
    Some(Note::new(inconclusive::CODE, summary).next(format!(
        "nettrace addr {} --from {}",
        quote(&format!("{name}:{port}")),
        quote(&who)
    )))
}

/// A probe's own name does not exist, so a sound server says NXDOMAIN. One for other zones may refuse it.
pub fn error_for_probe(case: &Case) -> Option<Note> {
    let dns = &case.recording.dns;
    let is_clusters = case.service().is_some_and(|service| service.name == "kube-dns");
    let is_asked_by_name =
        dns.setup.as_ref().is_some_and(|setup| setup.outside_name.is_some() && !setup.clients.is_empty());
    let (journey, reply) =
        case.journeys.iter().filter(|each| !dns.questions.contains_key(&each.probe.id)).find_map(|each| {
            let reply = Reply::Answer(dns.answers.get(&each.probe.id)?);
            (reply.is_error() && (is_clusters || reply.code() != Some(Rcode::REFUSED)))
                .then_some((each, reply))
        })?;
    let summary = format!(
        "{} is reached, and gives {reply} for a name that does not exist. It may be failing all queries: \
         read its log.",
        case.named(journey.destination())
    );
    let is_covered = is_asked_by_name || matches!(case.setup.subject.goal, Goal::Name { port: None, .. });
    (!is_covered).then(|| Note::new(inconclusive::CODE, summary).next(format!("nettrace dns {CONTROL_NAME}")))
}
