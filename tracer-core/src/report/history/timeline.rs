//! The answer of `history`, for people and as JSON.

use itertools::Itertools as _;
use jiff::tz::TimeZone;
use serde_json::{Value, json};

use super::{
    rows::{self, Rows},
    write_notes, write_verdict,
};
use crate::{
    diagnose::Certainty,
    explain::{Finding, Verdict},
    history::{ChangeAt, Timeline, episodes::Episode, window},
    model::{Focus, Period, Protocol},
    report::{BAD, FAINT, GOOD, PLAIN, STRONG, UNSURE, json, page::Page},
    target::Target,
    words::{count, instant, list},
};

pub fn title(timeline: &Timeline) -> String {
    match &timeline.question.focus {
        Focus::Everything => "all traffic".to_owned(),
        Focus::Node(name) => format!("node/{name}"),
        Focus::Pods { title, .. } => title.clone(),
        Focus::Address { address, port: None } => address.to_string(),
        &Focus::Address { address, port: Some(port) } => std::net::SocketAddr::new(address, port).to_string(),
        Focus::Service { namespace, name, .. } => format!("svc/{namespace}/{name}"),
    }
}

/// "2027-01-03 03:02:00 to 03:22:00".
fn span(period: Period, zone: &TimeZone) -> String {
    let (first, last) = (window::shown(period.first_ms, zone), window::shown(period.last_ms, zone));
    match last.split_once(' ') {
        _ if first == last => first,
        Some((date, time)) if first.starts_with(date) => format!("{first} to {time}"),
        _ => format!("{first} to {last}"),
    }
}

pub fn about(timeline: &Timeline, zone: &TimeZone) -> String {
    let asked = timeline.question.window;
    let nodes = list(timeline.recording.histories().map(|(node, _)| node));
    format!("{}, {}. Nodes read: {nodes}", span(asked, zone), window::zone_name(asked.last_ms, zone))
}

pub fn summary(timeline: &Timeline) -> String {
    let causes = timeline.episodes.iter().filter_map(Episode::finding).map(|finding| finding.cause.code());
    let episodes = count(timeline.episodes.len(), "episode");
    match timeline.verdict {
        Verdict::Broken => {
            let lasting = timeline.episodes.iter().filter(|episode| is_open(timeline, episode)).count();
            let state = if lasting == 0 { "none lasting".to_owned() } else { format!("{lasting} lasting") };
            format!("{episodes} of failures, {state} to the end of that time. Causes: {}.", list(causes))
        }
        Verdict::Healthy => format!(
            "No failure was recorded, and at least {} worked.",
            count(timeline.working_connections, "connection")
        ),
        Verdict::Inconclusive if timeline.episodes.is_empty() => {
            "No failure was recorded, and the record does not show that there was none.".to_owned()
        }
        Verdict::Inconclusive => format!("{episodes} of failures, for which the record has no cause."),
    }
}

fn is_open(timeline: &Timeline, episode: &Episode) -> bool {
    timeline.is_ongoing(episode) && timeline.ended_with(episode).is_none()
}

pub fn page(timeline: &Timeline, zone: &TimeZone, verbose: bool) -> Page {
    let mut page = Page::default();
    page.line(&[(STRONG, title(timeline)), (FAINT, format!("  {}", about(timeline, zone)))]);
    write_verdict(&mut page, timeline.verdict, &summary(timeline));
    let Rows { lines: rows, episodes, omitted } = Rows::of(timeline, verbose);
    let width = rows.iter().map(|row| row.node.len().max("API".len())).max().unwrap_or(0);
    let mut day = window::zoned(timeline.question.window.first_ms, zone).date();
    for row in &rows {
        let time = window::zoned(row.period.first_ms, zone);
        if std::mem::replace(&mut day, time.date()) != time.date() {
            page.line(&[(FAINT, day.to_string())]);
        }
        let ((style, word), node) = (row.kind.label(), if row.node.is_empty() { "API" } else { &row.node });
        page.paragraph(
            style,
            &time.strftime("%T").to_string(),
            &format!("{node:width$}  {word:7}  {}", row.text),
        );
    }
    if let Some(omitted) = &omitted {
        page.paragraph(PLAIN, "", omitted);
    }
    for episode in episodes {
        page.gap();
        write_episode(&mut page, timeline, episode, zone);
    }
    write_notes(&mut page, &timeline.doubts, &timeline.notes);
    page
}

pub fn write_episode(page: &mut Page, timeline: &Timeline, episode: &Episode, zone: &TimeZone) {
    let finding = past_finding(timeline, episode);
    match &finding {
        Some(own) => {
            let label = if own.certainty == Certainty::Proven { "Cause" } else { "Located" };
            page.paragraph(BAD, label, &format!("{} [{}]", own.summary, own.cause.code()));
        }
        None => page.paragraph(
            UNSURE,
            "Unclear",
            &format!("{} {}", symptoms(episode), Timeline::why_unexplained(episode)),
        ),
    }
    page.paragraph(STRONG, "Affected", &timeline.calls(episode));
    page.paragraph(STRONG, "When", &span(episode.period, zone));
    for (label, change) in [("After", timeline.began_with(episode)), ("Until", timeline.ended_with(episode))]
    {
        if let Some(change) = change {
            page.paragraph(
                STRONG,
                label,
                &format!("{}, at {}", rows::in_words(change), window::shown(change.period().first_ms, zone)),
            );
        }
    }
    let Some(finding) = finding else { return };
    for (index, line) in finding.evidence.iter().enumerate() {
        page.paragraph(STRONG, if index == 0 { "Evidence" } else { "" }, &format!("- {line}"));
    }
    for (index, candidate) in finding.candidates.iter().enumerate() {
        page.paragraph(UNSURE, if index == 0 { "Could be" } else { "" }, &format!("- {candidate}"));
    }
    page.paragraph(GOOD.bold(), "Next", &finding.advice);
}

fn symptoms(episode: &Episode) -> String {
    format!("Calls failed: {}.", list(episode.counts().map(|count| count.event.word()).sorted()))
}

/// Without its fix, which was for the node as it stood then.
fn past_finding(timeline: &Timeline, episode: &Episode) -> Option<Finding> {
    let called = episode
        .counts()
        .filter(|count| count.ends.server.is_some())
        .max_by_key(|count| (count.backend.is_some(), count.times));
    let command = called.and_then(|count| {
        let (server, protocol): (_, Protocol) = (count.ends.server?, count.ends.protocol);
        let target = Target::Address { host: server.ip().to_string(), port: server.port(), protocol };
        Some(format!("`nettrace {target}{}`", timeline.question.reach))
    });
    let trace = command.unwrap_or_else(|| "A trace".to_owned());
    let advice = if is_open(timeline, episode) {
        format!("It may still last. {trace} gives the fix for the nodes as they are now.")
    } else {
        format!("The failures have stopped. {trace} shows whether the fault is gone too.")
    };
    Some(Finding { advice, commands: Vec::new(), period: Some(episode.period), ..episode.finding()?.clone() })
}

pub fn json(timeline: &Timeline) -> Value {
    let findings = timeline.episodes.iter().filter_map(|episode| {
        let mut fields = json::finding(&past_finding(timeline, episode)?);
        add_episode(&mut fields, timeline, episode);
        Some(fields)
    });
    let unexplained = timeline.episodes.iter().filter(|episode| episode.finding().is_none()).map(|episode| {
        let Period { first_ms, last_ms } = episode.period;
        let mut fields =
            json!({"node": episode.node(), "first_seen": instant(first_ms), "last_seen": instant(last_ms)});
        add_episode(&mut fields, timeline, episode);
        fields
    });
    let notes = timeline.doubts.iter().chain(&timeline.notes);
    let mut fields = json::common_fields(
        timeline.recording,
        (&title(timeline), timeline.verdict),
        findings.collect(),
        notes,
    );
    let asked = timeline.question.window;
    (fields["since"], fields["until"]) = (json!(instant(asked.first_ms)), json!(instant(asked.last_ms)));
    fields["unexplained"] = unexplained.collect();
    let changes = timeline.changes().filter(|each| each.period().is_near(asked, 0));
    fields["changes"] = changes.sorted_by_key(|each| each.period().first_ms).map(change).collect();
    let gaps = timeline.gaps.iter();
    fields["gaps"] = gaps.map(|gap| json!({"node": gap.node, "from": instant(gap.period.first_ms), "to": instant(gap.period.last_ms)})).collect();
    fields
}

fn add_episode(fields: &mut Value, timeline: &Timeline, episode: &Episode) {
    fields["clients"] = json!(timeline.clients(episode));
    fields["servers"] = json!(timeline.servers(episode));
    fields["connections"] = json!(episode.failed_connections());
    fields["packets"] = json!(episode.dropped_packets());
    fields["ongoing"] = json!(is_open(timeline, episode));
    fields["began_with"] = json!(timeline.began_with(episode).map(change));
    fields["ended_with"] = json!(timeline.ended_with(episode).map(change));
}

fn change(change: ChangeAt) -> Value {
    let node = if let ChangeAt::Node(node, _) = change { Some(node) } else { None };
    let mut fields =
        json!({"time": instant(change.period().first_ms), "node": node, "what": rows::what(change)});
    if let Some(by) = rows::by(change) {
        fields["by"] = by.into();
    }
    fields
}
