//! What `follow` prints for people: each new kind of journey, and at the end how many there were of each.

use itertools::Itertools as _;

use super::{note, path, where_from};
use crate::{
    case::Case,
    explain::{Finding, Note},
    follow::{Explained, Fate, Groups},
    journey::{Hop, HopKind, Journey},
    model::{Point, Protocol},
    recording::{Recording, Setup},
    report::{
        BAD, FAINT, GOOD, PLAIN, STRONG, UNSURE, hop,
        page::{Cell, Page, PathRow, RowRole},
    },
    watch::observations::ends,
    words::{count, packets},
};

const MOST_ROWS: usize = 20;

pub fn opening(recording: &Recording, setup: &Setup, filter: &str, notes: &[Note]) -> Page {
    let mut page = Page::default();
    page.line(&[(STRONG, if filter.is_empty() { "every packet" } else { filter }.to_owned())]);
    where_from(&mut page, recording, setup);
    for each in notes {
        note(&mut page, "Note", each);
    }
    page.line(&[(FAINT, "Following, and sending nothing. Ctrl-C ends it.".to_owned())]);
    page
}

/// For all that are like it: TCP's flags differ within a group.
pub fn group_title(case: &Case, Explained { packet, journey, .. }: &Explained) -> String {
    let protocol = journey.probe.protocol;
    title(case, journey, if protocol == Protocol::Tcp { "TCP" } else { &packet.frame.kind })
}

/// Without the client's port.
fn title(case: &Case, journey: &Journey, kind: &str) -> String {
    let first = journey.hops[0].packet;
    let (client, server) = ends(first);
    let (client, server) = (case.named((client.ip(), 0).into()), case.named(server));
    let (from, to) = if first.flow.source == ends(first).0 { (client, server) } else { (server, client) };
    if first.flow.destination.ip().is_unspecified() {
        kind.to_owned()
    } else {
        format!("{kind} {from} -> {to}")
    }
}

const fn style(fate: Fate) -> anstyle::Style {
    match fate {
        Fate::Arrived => GOOD,
        Fate::Left | Fate::Merged => PLAIN,
        Fate::Dropped | Fate::Lost => BAD,
        Fate::Unknown => UNSURE,
    }
}

pub fn journey(case: &Case, explained: &Explained, label: &str, every_hop: bool) -> Page {
    let Explained { packet, journey, .. } = explained;
    let (mut page, frame, end) = (Page::default(), &packet.frame, packet.end(journey));
    let size = if frame.data > 0 { format!(", {}", count(frame.data, "byte")) } else { String::new() };
    let sample =
        if packet.weight > 1 { format!("  (sampled: 1 in {})", packet.weight) } else { String::new() };
    page.line(&[]);
    page.line(&[
        (FAINT, format!("{label}  ")),
        (STRONG, title(case, journey, &frame.kind)),
        (PLAIN, size),
        (FAINT, sample),
    ]);

    let every_hop = every_hop || !packet.calls.is_empty();
    let is_shown = |hop: &Hop| {
        std::ptr::eq(hop, end)
            || every_hop
            || (path::is_telling(journey, hop) && packet.is_on_its_way(journey, hop))
    };
    let (mut rows, mut previous) = (Vec::new(), None);
    for (index, hop) in journey.hops.iter().enumerate() {
        rows.extend(packet.calls_before(journey, Some(index)).map(|call| call_row(case, call)));
        if is_shown(hop) {
            let lapse = previous.replace(index).and_then(|previous| journey.lapse(previous, index));
            let mut cells = path::row(case, journey, hop, lapse, every_hop);
            if let (HopKind::Drop(_), Some((case, example))) = (hop.kind, explained.example) {
                let flow = if index == 0 { format!("{} ", hop.packet.flow) } else { String::new() };
                cells[4].1 = flow + &hop::detail(case, example, example.end());
            }
            if index == 0 && hop.packet.flow.destination.ip().is_unspecified() {
                let mac = |bytes: &[u8]| bytes.iter().map(|byte| format!("{byte:02x}")).join(":");
                cells[4].1 = format!(
                    "{} -> {} {}",
                    mac(&frame.ethernet[6..12]),
                    mac(&frame.ethernet[..6]),
                    hop::detail(case, journey, hop)
                );
            }
            rows.push(PathRow { cells, role: RowRole::Hop });
        }
    }
    rows.extend(packet.calls_before(journey, None).map(|call| call_row(case, call)));
    page.path(rows);
    page.line(&[(style(packet.fate), format!("  {}", explained.outcome(case)))]);
    page
}

fn call_row(case: &Case, (node, call): &(String, crate::model::Sighting)) -> PathRow {
    let place = case.pod_at(node, call.netns).into_iter().chain(call.device.clone()).join(" ");
    let function = if let Point::Function(name) = &call.point { name.clone() } else { String::new() };
    let cells = [
        (PLAIN, node.clone()),
        (PLAIN, place),
        (FAINT, "call".to_owned()),
        (PLAIN, String::new()),
        (FAINT, function),
    ];
    PathRow { cells: cells.into(), role: RowRole::Hop }
}

pub fn finding(finding: &Finding) -> Page {
    let mut page = Page::default();
    page.line(&[]);
    super::finding(&mut page, finding, None);
    page
}

pub fn aside(label: &str, each: &Note) -> Page {
    let mut page = Page::default();
    page.line(&[]);
    note(&mut page, label, each);
    page
}

pub fn summary(groups: &Groups, unfollowed: u64, seconds: f64, verbose: bool) -> Page {
    let (mut page, all) = (Page::default(), groups.sorted());
    let shown = if verbose { all.len() } else { MOST_ROWS.min(all.len()) };
    let rows = all[..shown].iter().map(|group| -> Vec<Cell> {
        let cause = group.cause.map_or(String::new(), |cause| format!(" [{}]", cause.code()));
        let place =
            if matches!(group.fate, Fate::Left | Fate::Lost | Fate::Unknown) { "last on" } else { "on" };
        vec![
            (FAINT, format!("#{}", group.number)),
            (PLAIN, packets(group.packets, group.packets != group.journeys)),
            (style(group.fate), format!("{}, {place} {}{cause}", group.fate.word(), group.node)),
            (PLAIN, group.title.clone()),
        ]
    });
    let rest =
        (shown < all.len()).then(|| vec![(FAINT, format!("and {} more, which -v lists", all.len() - shown))]);
    page.line(&[]);
    if !all.is_empty() {
        page.columns(rows.chain(rest).collect());
        page.gap();
    }
    page.paragraph(STRONG, "Summary", &totals(groups, unfollowed, seconds));
    page
}

pub fn totals(groups: &Groups, unfollowed: u64, seconds: f64) -> String {
    let is_sample = groups.packets != groups.journeys;
    let sentences = [
        Some(match groups.journeys {
            0 => format!("No packet matched in {seconds:.1} s."),
            _ => format!("The filter matched {} in {seconds:.1} s.", packets(groups.packets, is_sample)),
        }),
        is_sample.then(|| {
            format!(
                "That was too many to follow, so {} were sampled. `nettrace watch` counts every drop.",
                groups.journeys
            )
        }),
        (unfollowed > 0).then(|| {
            format!("A burst of traffic filled the buffers, and {unfollowed} more matches were left out.")
        }),
        (groups.ungrouped > 0).then(|| {
            format!(
                "{} took more different paths than can be listed. Use a narrower filter to see them.",
                packets(groups.ungrouped, is_sample)
            )
        }),
    ];
    sentences.into_iter().flatten().join(" ")
}
