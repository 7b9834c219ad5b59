//! The answer of `policy`, for people and as JSON.

use itertools::Itertools as _;
use jiff::tz::TimeZone;
use serde_json::{Value, json};

use super::{write_notes, write_verdict};
use crate::{
    explain::{Finding, Verdict},
    history::{
        preview::{Cut, Preview},
        window,
    },
    report::{BAD, FAINT, PLAIN, STRONG, UNSURE, json, page::Page},
    words::{count, instant, length, list},
};

const MOST_SHOWN: usize = 40;

fn title(preview: &Preview) -> String {
    let own = preview.proposal.policies.iter().map(|policy| format!("{}/{}", policy.namespace, policy.name));
    list(own.chain(preview.proposal.other_kinds.clone()))
}

fn certain<'p>(preview: &'p Preview) -> impl Iterator<Item = &'p Cut> {
    preview.cuts.iter().filter(|cut| cut.denial.doubt.is_none())
}

fn summary(preview: &Preview) -> String {
    let seen = format!(
        "{} seen in {}",
        count(preview.kept + preview.cuts.len(), "call"),
        length(preview.record_length)
    );
    match preview.verdict {
        Verdict::Broken => format!("These policies would cut {} of the {seen}.", certain(preview).count()),
        Verdict::Healthy => format!("These policies would cut none of the {seen}."),
        Verdict::Inconclusive => format!("None of the {seen} is sure to be cut, and not all could be told."),
    }
}

pub fn page(preview: &Preview, zone: &TimeZone, verbose: bool) -> Page {
    let mut page = Page::default();
    let nodes = list(preview.recording.histories().map(|(node, _)| node));
    page.line(&[(STRONG, title(preview)), (PLAIN, format!("  against the connections of {nodes}"))]);
    write_verdict(&mut page, preview.verdict, &summary(preview));
    let row = |cut: &Cut| {
        let (style, word) = if cut.denial.doubt.is_some() { (UNSURE, "maybe") } else { (BAD, "cut") };
        let by = format!("{} of {}", cut.denial.direction.field(), list(&cut.denial.policies));
        let cells = [
            cut.call.client.clone(),
            cut.call.destination(),
            cut.connections.to_string(),
            window::shown(cut.period.last_ms, zone),
            by,
        ];
        std::iter::once((style, word.to_owned())).chain(cells.map(|text| (PLAIN, text))).collect_vec()
    };
    if let Some(first) = preview.cuts.first() {
        let last_seen = format!("last seen, {}", window::zone_name(first.period.last_ms, zone));
        let head = ["", "client", "server", "connections", &last_seen, "not admitted by"]
            .map(|text| (FAINT, text.to_owned()));
        let shown = if verbose { usize::MAX } else { MOST_SHOWN };
        page.columns(
            std::iter::once(head.to_vec()).chain(preview.cuts.iter().take(shown).map(row)).collect(),
        );
        if preview.cuts.len() > shown {
            page.line(&[(FAINT, format!("  and {} more, which -v lists", preview.cuts.len() - shown))]);
        }
    }
    write_notes(&mut page, &preview.doubts, &preview.notes);
    page
}

pub fn json(preview: &Preview) -> Value {
    let by_policies =
        certain(preview).into_group_map_by(|cut| (cut.denial.direction.field(), &cut.denial.policies));
    let findings = by_policies.into_iter().sorted_by_key(|(key, _)| *key).map(|((field, policies), cuts)| {
        let calls = cuts.iter().map(|cut| format!("{} calls {}", cut.call.client, cut.call.destination()));
        json::finding(&Finding::would_cut(field, policies, calls.collect()))
    });
    let notes = preview.doubts.iter().chain(&preview.notes);
    let mut fields =
        json::common_fields(preview.recording, (&title(preview), preview.verdict), findings.collect(), notes);
    let cut = |cut: &Cut| {
        json!({
            "from": cut.call.client,
            "to": cut.call.server,
            "port": cut.call.port,
            "protocol": cut.call.protocol,
            "connections": cut.connections,
            "first_seen": instant(cut.period.first_ms),
            "last_seen": instant(cut.period.last_ms),
            "direction": cut.denial.direction.field(),
            "policies": cut.denial.policies,
            "doubt": cut.denial.doubt,
        })
    };
    fields["context"] = json!(preview.proposal.cluster.context);
    fields["cuts"] = preview.cuts.iter().map(cut).collect();
    fields["kept"] = json!(preview.kept);
    fields["record_seconds"] = json!(preview.record_length.as_secs());
    fields
}
