//! The answer of a check or a watch, and a watch's news on the way.

use itertools::Itertools as _;

use super::{dependencies, heading, measurement, note, pairs, path};
use crate::{
    case,
    explain::{Digest, Finding, PartResult, Verdict},
    model::{Goal, ProbeId, Service, SourceKind, Style},
    recording::{BackendCount, Counts, Mode, Recording, Role, Setup},
    report::{BAD, FAINT, GOOD, PLAIN, STRONG, UNSURE, page::Page},
    words::{count, list, packets},
};

pub fn answer(digest: &Digest, verbose: bool) -> Page {
    let (mut page, whole) = (Page::default(), &digest.whole);
    heading(&mut page, whole.recording, whole.setup);
    if whole.setup.mode == Mode::Check {
        pairs::write(&mut page, digest);
        services(&mut page, digest, verbose);
        measurement::write(&mut page, digest.repeats(), verbose);
    }
    if whole.setup.mode == Mode::App {
        page.gap();
        tables(&mut page, digest);
    }
    summary(&mut page, digest, verbose, |_| false);
    page
}

/// Findings that were told as they came are only counted.
pub fn summary(page: &mut Page, digest: &Digest, verbose: bool, is_told: impl Fn(&Finding) -> bool) {
    digest
        .findings
        .iter()
        .filter(|each| !is_told(each))
        .for_each(|each| finding(page, digest, each, verbose));
    for doubt in &digest.doubts {
        show_path(page, digest, doubt.probe, verbose);
        note(page, if digest.findings.is_empty() { "Unclear" } else { "Also" }, doubt);
    }
    page.gap();
    if digest.whole.setup.mode == Mode::Watch {
        watched_tables(page, digest);
    }
    match digest.verdict {
        Verdict::Healthy => page.paragraph(GOOD.bold(), "Healthy", &totals(digest)),
        Verdict::Broken | Verdict::Inconclusive => page.paragraph(STRONG, "Summary", &totals(digest)),
    }
    digest.notes.iter().for_each(|each| note(page, "Note", each));
}

pub(in crate::report) fn totals(digest: &Digest) -> String {
    match digest.whole.setup.mode {
        Mode::Check => checked(digest),
        Mode::App => dependencies::of_app(&digest.whole),
        Mode::Watch | Mode::Trace => watched(digest),
    }
}

/// Every Service of a check, the dependencies of a workload, or the counts of a watch.
pub(in crate::report) fn tables(page: &mut Page, digest: &Digest) {
    match digest.whole.setup.mode {
        Mode::Check => services(page, digest, true),
        Mode::App => dependencies::write(page, "dependency", &case::dependencies::all(&digest.whole)),
        Mode::Watch | Mode::Trace => watched_tables(page, digest),
    }
}

fn show_path(page: &mut Page, digest: &Digest, probe: Option<ProbeId>, verbose: bool) {
    if let Some(id) = probe {
        digest.with_journey(id, |case, journey| path::write(page, case, journey, verbose));
    }
    page.gap();
}

pub fn finding(page: &mut Page, digest: &Digest, finding: &Finding, verbose: bool) {
    show_path(page, digest, finding.probes.first().copied(), verbose);
    super::finding(page, finding, affected(digest, finding));
}

pub(in crate::report) fn affected(digest: &Digest, finding: &Finding) -> Option<String> {
    if digest.whole.setup.mode == Mode::App {
        let traced = finding.parts.iter().map(|part| digest.parts[part].name());
        return (!finding.parts.is_empty()).then(|| list(traced));
    }
    let services = digest.services(&finding.parts);
    let named = match services.len() {
        0 => None,
        1 => Some(format!("Service {}", services[0])),
        many => Some(format!("{many} Services: {}", list(&services))),
    };
    let amount = (digest.whole.setup.mode == Mode::Watch).then(|| amount(digest, finding)).flatten();
    let affected = amount.into_iter().chain(named).join(", of ");
    Some(affected).filter(|text| !text.is_empty())
}

/// `None` for a finding that rests on sockets, and not on packets.
#[expect(clippy::cast_precision_loss, reason = "a percentage")]
fn amount(digest: &Digest, finding: &Finding) -> Option<String> {
    let count = digest.count(&finding.parts);
    let share =
        count.out_of.map(|all| format!(" ({:.1}% on that way)", 100.0 * count.packets as f64 / all as f64));
    (!finding.parts.is_empty())
        .then(|| packets(count.packets, count.is_estimate) + &share.unwrap_or_default())
}

/// Those that are not healthy, or all.
fn services(page: &mut Page, digest: &Digest, verbose: bool) {
    const MOST_ROWS: usize = 12;
    let shown = digest
        .parts
        .values()
        .filter(|part| !matches!(part.recording.role(), Some(Role::Pair(_))))
        .filter(|part| verbose || !(part.verdict == Verdict::Healthy || part.is_untested()));
    let mut rows = shown.map(|part| {
        let probes = || part.probes.iter().filter(|each| !each.is_padded);
        let (style, state) = match part.verdict {
            _ if part.is_untested() => (FAINT, "not probed".to_owned()),
            Verdict::Healthy => (GOOD, "healthy".to_owned()),
            Verdict::Broken => {
                (BAD, part.findings.iter().map(|finding| finding.cause.code()).unique().join(", "))
            }
            Verdict::Inconclusive => (UNSURE, "unclear".to_owned()),
        };
        let failed = probes().filter(|each| each.has_failed).collect_vec();
        let from = failed.iter().map(|each| &each.probe.source.host).sorted().collect_vec();
        vec![
            (PLAIN, part.name()),
            (style, state),
            (PLAIN, format!("{}/{}", failed.len(), probes().count())),
            (PLAIN, if from.is_empty() { String::new() } else { list(from) }),
        ]
    });
    let head = ["Service", "state", "failed", "from"].map(|name| (FAINT, name.to_owned())).to_vec();
    let mut table = [head]
        .into_iter()
        .chain(rows.by_ref().take(if verbose { usize::MAX } else { MOST_ROWS }))
        .collect_vec();
    table.extend(
        Some(rows.count())
            .filter(|&rest| rest > 0)
            .map(|rest| vec![(FAINT, format!("and {rest} more, which -v lists"))]),
    );
    if table.len() > 1 {
        page.gap();
        page.columns(table);
    }
}

fn checked(digest: &Digest) -> String {
    let word = |part: &PartResult| match part {
        _ if part.is_untested() => "not probed",
        _ if part.verdict == Verdict::Healthy => "healthy",
        _ if part.verdict == Verdict::Broken => "broken",
        _ => "unclear",
    };
    let states = digest
        .service_parts()
        .counts_by(word)
        .into_iter()
        .sorted()
        .map(|(state, number)| format!("{number} {state}"));
    let (services, probes) = (
        count(digest.service_parts().count(), "Service"),
        count(digest.whole.recording.probes_sent().count(), "probe"),
    );
    format!(
        "{services}, {probes}: {}.{}{}{}",
        list(states),
        pairs::covered(digest),
        covered(digest),
        super::tested(&digest.tested(), None)
    )
}

/// What a check probed besides Services and pairs of nodes: a sentence after a space, or nothing.
fn covered(digest: &Digest) -> String {
    let probes =
        || digest.parts.values().flat_map(|part| part.probes.iter().map(move |each| (part, each.probe)));
    let asking =
        probes().filter(|(_, probe)| probe.style == Style::DnsQuery && probe.source.kind == SourceKind::Pod);
    let asking = asking.map(|(_, probe)| &probe.source.host).unique().count();
    let called = probes().filter(|(_, probe)| probe.source.kind == SourceKind::ApiServer);
    let dialled =
        digest.parts.values().filter(|part| !part.recording.steps.dials.is_empty() && !part.is_untested());
    let called = called.map(|(part, _)| part).chain(dialled).map(PartResult::name).unique().count();
    let outside = digest.parts.values().filter(|part| matches!(part.recording.role(), Some(Role::Egress(_))));
    let all = [
        (asking > 0).then(|| format!("DNS from a pod on {}", count(asking, "node"))),
        (called > 0).then(|| format!("{} from the API server", count(called, "Service"))),
    ];
    let all = all.into_iter().flatten().chain(outside.map(PartResult::name)).collect_vec();
    if all.is_empty() { String::new() } else { format!(" Also probed: {}.", list(all)) }
}

fn watched_tables(page: &mut Page, digest: &Digest) {
    let rows = digest.findings.iter().map(|finding| {
        let services = digest.services(&finding.parts);
        let services = if services.is_empty() { String::new() } else { list(services) };
        vec![
            (BAD, finding.cause.code()),
            (PLAIN, if finding.nodes.is_empty() { String::new() } else { list(&finding.nodes) }),
            (PLAIN, amount(digest, finding).unwrap_or_default()),
            (PLAIN, services),
        ]
    });
    if digest.findings.iter().any(|finding| !finding.parts.is_empty()) {
        let head = ["cause", "on", "count", "Services"].map(|name| (FAINT, name.to_owned())).to_vec();
        page.columns([head].into_iter().chain(rows).collect());
        page.gap();
    }
    let mut called = case::dependencies::all(&digest.whole);
    called.retain(|each| digest.whole.setup.subject.goal != Goal::Everything || each.state().is_failure());
    dependencies::write(page, "called", &called);
    backends(page, digest);
    dns_failures(page, &digest.whole.recording.counts);
}

fn watched(digest: &Digest) -> String {
    let counts = &digest.whole.recording.counts;
    let traffic = match (counts.packets, counts.followed) {
        (0, _) => String::new(),
        (all, followed) if all == followed => {
            format!(" {} followed, and {} seen to arrive.", packets(all, false), counts.arrived)
        }
        (all, followed) => format!(
            " Of {}, {followed} were followed, and {} seen to arrive.",
            packets(all, true),
            counts.arrived
        ),
    };
    let ordinary = if counts.housekeeping == 0 {
        String::new()
    } else {
        format!(" Harmless drops, such as duplicates: {}.", counts.housekeeping)
    };
    let rest = match counts.resting_seconds {
        ..1.0 => String::new(),
        seconds => {
            format!(" For {seconds:.0} s nothing failed, and only drops and connections were counted.")
        }
    };
    let (causes, connections) =
        (count(digest.findings.len(), "cause"), dependencies::of_watch(&digest.whole));
    format!("{causes} in {:.1} s.{connections}{traffic}{ordinary}{rest}", counts.seconds)
}

/// With the endpoints that got nothing. Those that fail come first.
fn backends(page: &mut Page, digest: &Digest) {
    const MOST_ROWS: usize = 20;
    let (case, counted) = (&digest.whole, &digest.whole.recording.counts.backends);
    let idle = case
        .service()
        .into_iter()
        .flat_map(Service::endpoints)
        .map(|each| (each.address, BackendCount::default()));
    let all = counted.iter().copied().chain(idle).unique_by(|(address, _)| *address);
    let mut rows = all
        .sorted_by_key(|(address, count)| (!count.is_silent, count.dropped == 0, *address))
        .map(|(address, count)| {
            let number = |value: u64, is_bad: bool| {
                (
                    if is_bad { BAD } else { PLAIN },
                    format!("{}{value}", if count.is_estimate && value > 0 { "about " } else { "" }),
                )
            };
            vec![
                (PLAIN, case.named(address)),
                number(count.connections, false),
                number(count.packets_in, false),
                number(count.packets_out, count.is_silent),
                number(count.dropped, count.dropped > 0),
            ]
        });
    if !counted.is_empty() {
        let head = ["backend", "connections", "data in", "data out", "dropped"]
            .map(|name| (FAINT, name.to_owned()))
            .to_vec();
        let mut table = [head].into_iter().chain(rows.by_ref().take(MOST_ROWS)).collect_vec();
        table.extend(
            Some(rows.count())
                .filter(|&rest| rest > 0)
                .map(|rest| vec![(FAINT, format!("and {rest} more, which -o json lists"))]),
        );
        page.columns(table);
        page.gap();
    }
}

fn dns_failures(page: &mut Page, counts: &Counts) {
    const MOST_ROWS: usize = 10;
    let rows = counts.dns_failures.iter().take(MOST_ROWS).map(|(failure, count)| {
        let style = if failure.code.is_error() { BAD } else { PLAIN };
        let number = format!("{}{}", if count.is_estimate { "about " } else { "" }, count.packets);
        vec![(PLAIN, failure.name.clone()), (style, failure.code.to_string()), (PLAIN, number)]
    });
    let rest = counts.dns_failures.len().checked_sub(MOST_ROWS).filter(|&rest| rest > 0);
    let rest = rest.map(|rest| vec![(FAINT, format!("and {rest} more, which -o json lists"))]);
    if !counts.dns_failures.is_empty() {
        let head = ["failed lookup", "code", "answers"].map(|name| (FAINT, name.to_owned())).to_vec();
        page.columns([head].into_iter().chain(rows).chain(rest).collect());
        page.gap();
    }
}

pub fn opening(recording: &Recording, setup: &Setup, is_timed: bool) -> Page {
    let mut page = Page::default();
    heading(&mut page, recording, setup);
    page.line(&[(
        FAINT,
        format!("Watching, and sending nothing.{}", if is_timed { "" } else { " Ctrl-C ends it." }),
    )]);
    page
}

pub fn news(seconds: f64, text: &str) -> Page {
    let mut page = Page::default();
    page.paragraph(FAINT, &format!("+{seconds:.0} s"), text);
    page
}

pub fn running_counts(digest: &Digest) -> String {
    let each = |finding: &Finding| {
        let amount = amount(digest, finding).map_or(String::new(), |amount| format!(": {amount}"));
        let place =
            if finding.nodes.is_empty() { String::new() } else { format!(" on {}", list(&finding.nodes)) };
        format!("{}{place}{amount}", finding.cause.code())
    };
    digest.findings.iter().map(each).join("; ")
}
