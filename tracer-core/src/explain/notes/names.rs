//! What is worth knowing about how a name was resolved.

use itertools::Itertools as _;

use crate::{
    diagnose::WayPart,
    dns::{
        exchange::Reply,
        survey::{Resolution, Survey},
    },
    explain::Note,
    model::{DnsAnswer, DnsClient, Libc},
    words::list,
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
        .leaving_untested(WayPart::Dns, false)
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
