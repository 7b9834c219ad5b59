//! How each source resolved a name: its steps, its tries, and the servers behind them.

use itertools::Itertools as _;

use crate::{
    dns::{
        exchange::{Exchange, Reply},
        servers::{Forwarding, ServerKind},
        survey::{Resolution, ServerCheck, Survey},
    },
    explain::{Diagnosis, StepKind},
    model::{DnsClient, Goal, Libc, ROOT, Rcode, SourceKind, Transport, name_in_words},
    report::{
        BAD, FAINT, GOOD, PLAIN, STRONG, UNSURE,
        page::{Cell, Page},
    },
    words::list,
};

pub fn write(page: &mut Page, diagnosis: &Diagnosis, verbose: bool) {
    let Some(survey) = &diagnosis.trace.survey else { return };
    let is_about_dns = matches!(diagnosis.case().setup.subject.goal, Goal::Name { port: None, .. });
    let requests = diagnosis.requests();
    let by_name = requests.iter().filter_map(|request| match request.steps[0].kind {
        StepKind::Resolve(resolution) => Some((request, resolution)),
        _ => None,
    });
    // Sources that fare alike are shown once.
    let blocks = by_name.map(|(request, resolution)| {
        let shows_tries =
            verbose || is_about_dns || !(resolution.lookup.is_resolved() || resolution.is_upstream_test);
        (
            (
                if resolution.name.name == ROOT { name_in_words(ROOT) } else { request.to.as_str() },
                super::requests::rows(request),
                shows_tries.then(|| (settings(resolution), tries(resolution))),
            ),
            resolution.client,
        )
    });
    let blocks = blocks.collect_vec();
    let mut shown = Vec::new();
    for (block @ (to, steps, tries), _) in &blocks {
        if shown.contains(&block) {
            continue;
        }
        shown.push(block);
        let sources = blocks.iter().filter(|(other, _)| other == block).map(|(_, client)| label(client));
        page.gap();
        page.line(&[(STRONG, format!("{} -> {to}", list(sources)))]);
        page.columns(steps.clone());
        if let Some((settings, rows)) = tries.as_ref().filter(|(_, rows)| rows.len() > 1) {
            page.gap();
            page.line(&[(FAINT, format!("  {settings}"))]);
            page.columns(rows.clone());
        }
    }
    let has_failure = survey.exchanges().any(|each| each.reply.has_failed());
    if verbose || is_about_dns || has_failure || survey.servers.setup.outside_name.is_some() {
        servers(page, survey, verbose);
    }
}

fn label(client: &DnsClient) -> String {
    let source = &client.source;
    match source.kind {
        _ if client.is_stand_in() => format!("node {} as a pod", source.name),
        SourceKind::Node => format!("node {}", source.name),
        _ => super::requests::label(source),
    }
}

fn settings(resolution: &Resolution) -> String {
    let resolver = &resolution.client.resolver;
    let libc = if resolver.libc == Libc::Musl { "musl" } else { "glibc" };
    format!("nameserver {}, ndots:{}, {libc}", resolver.nameservers.iter().join(" "), resolver.ndots)
}

fn cell(exchange: &Exchange) -> Cell {
    let over_tcp = if exchange.query.transport == Transport::Tcp { " (TCP)" } else { "" };
    let (style, text) = match exchange.reply {
        reply if !reply.records().is_empty() => (GOOD, list(reply.records())),
        reply if reply.code().is_some_and(|code| code == Rcode::NOERROR) => (PLAIN, "no records".to_owned()),
        reply @ Reply::None(_) => (UNSURE, reply.to_string()),
        reply => (if reply.has_failed() { BAD } else { PLAIN }, reply.to_string()),
    };
    (style, format!("{text}{over_tcp}"))
}

/// A row for each name and nameserver, a column for each record type.
fn tries(resolution: &Resolution) -> Vec<Vec<Cell>> {
    let exchanges = || resolution.lookup.exchanges();
    let types = exchanges().map(|each| each.query.question.record).unique().collect_vec();
    let has_several = resolution.client.resolver.nameservers.len() > 1;
    let rows = exchanges().map(|each| (&each.query.question.name, each.query.server)).unique().map(
        |(name, server)| {
            let answers = types.iter().map(|&record| {
                let own = exchanges().filter(|each| {
                    (&each.query.question.name, each.query.server, each.query.question.record)
                        == (name, server, record)
                });
                own.last().map_or((FAINT, "-".to_owned()), cell)
            });
            let name = if has_several { format!("{name} at {}", server.ip()) } else { name.clone() };
            [(PLAIN, name)].into_iter().chain(answers).collect()
        },
    );
    let head =
        ["try".to_owned()].into_iter().chain(types.iter().map(ToString::to_string)).map(|name| (FAINT, name));
    [head.collect()].into_iter().chain(rows).collect()
}

fn servers(page: &mut Page, survey: &Survey, verbose: bool) {
    let is_last_try = |check: &ServerCheck| {
        survey
            .resolutions
            .iter()
            .any(|each| each.lookup.tries.last().is_some_and(|last| last.name == check.question.name))
    };
    let has_failed = |check: &ServerCheck| check.asked.iter().any(|each| each.reply.has_failed());
    // A client's own outside nameserver shows in its tries.
    let shown = survey
        .checks
        .iter()
        .filter(|check| check.server.kind != ServerKind::Other || check.server.node.is_some());
    let shown = shown.filter(|check| verbose || is_last_try(check) || has_failed(check));
    let rows = shown
        .unique_by(|check| {
            (check.server.address, &check.server.node, &check.question.name, has_failed(check))
        })
        .flat_map(|check| {
            let place = check.server.node.as_ref().map_or(String::new(), |node| format!(" on {node}"));
            let worst = check.asked.iter().min_by_key(|each| !each.reply.has_failed());
            let own = [
                (PLAIN, format!("{}{place}", check.server)),
                (PLAIN, name_in_words(&check.question.name).to_owned()),
            ];
            let upstreams = check.upstream.iter().map(|each| {
                let is_observed = matches!(check.forwarding, Forwarding::To { is_observed: true, .. });
                let how = if is_observed { "seen in use" } else { "as configured" };
                vec![
                    (PLAIN, format!("  upstream {}", each.query.server)),
                    (FAINT, how.to_owned()),
                    cell(each),
                ]
            });
            [own.into_iter().chain(worst.map(cell)).collect()].into_iter().chain(upstreams).collect_vec()
        });
    let head = ["server", "asked directly for", "answer"].map(|name| (FAINT, name.to_owned())).to_vec();
    let rows = [head].into_iter().chain(rows).collect_vec();
    if rows.len() > 1 {
        page.gap();
        page.columns(rows);
    }
}
