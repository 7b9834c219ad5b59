//! The page of `history`: a lane for each node, the timeline, and each episode.

use itertools::Itertools as _;
use jiff::tz::TimeZone;
use maud::{Markup, html};

use super::{badge, blocks, document, section};
use crate::{
    history::{Timeline, window},
    model::Period,
    report::{
        history::{
            rows::{Row, RowKind, Rows},
            timeline, write_notes,
        },
        page::Page,
    },
    words::printable,
};

const WIDTH: u64 = 1000;
const LANE: usize = 30;
const CHARACTER: u64 = 8;
const TICKS: u64 = 5;
/// For the last label of the axis.
const RIGHT_MARGIN: u64 = 60;

pub fn render(own: &Timeline, zone: &TimeZone, verbose: bool) -> String {
    let (title, (class, verdict)) = (printable(&timeline::title(own)), badge(own.verdict));
    let Rows { lines: rows, episodes, omitted } = Rows::of(own, verbose);
    let mut notes = Page::default();
    write_notes(&mut notes, &own.doubts, &own.notes);
    let body = html! {
        header class={"verdict " (class)} {
            h1 { span.badge { (verdict) } " " (title) }
            p { (timeline::summary(own)) }
        }
        p.faint { (printable(&timeline::about(own, zone))) }
        (section("timeline", "Timeline", &html! {
            div.wide { (lanes(own, &rows, zone)) }
            (table(&rows, zone))
            @if let Some(omitted) = omitted { p.faint { (omitted) } }
        }))
        @for (number, episode) in (1..).zip(episodes) {
            @let page = {
                let mut page = Page::default();
                timeline::write_episode(&mut page, own, episode, zone);
                page
            };
            (section(&format!("episode-{number}"), &format!("Episode {number}"), &blocks::draw(&page.blocks)))
        }
        (section("notes", "Notes", &blocks::draw(&notes.blocks)))
    };
    document(&title, &body)
}

fn table(rows: &[Row], zone: &TimeZone) -> Markup {
    html! {
        table.events {
            @for row in rows {
                @let (style, word) = row.kind.label();
                tr {
                    td { (window::shown(row.period.first_ms, zone)) }
                    td { @if row.node.is_empty() { "API" } @else { (printable(&row.node)) } }
                    td class=[blocks::class(style)] { (word) }
                    td { (printable(&row.text)) }
                }
            }
        }
    }
}

/// Where times lie in the picture.
struct Axis {
    window: Period,
    left: u64,
}

impl Axis {
    fn x(&self, time_ms: u64) -> u64 {
        let Period { first_ms, last_ms } = self.window;
        let room = u128::from(WIDTH - RIGHT_MARGIN - self.left);
        let along = u128::from(time_ms.min(last_ms).saturating_sub(first_ms)) * room
            / self.window.length().as_millis().max(1);
        self.left + u64::try_from(along).unwrap_or(0)
    }

    /// Wide enough to be seen.
    fn bar(&self, class: &str, period: Period, top: usize, title: &str) -> Markup {
        let (left, right) = (self.x(period.first_ms), self.x(period.last_ms));
        html! { rect class=(class) x=(left) y=(top + 4) width=(right.saturating_sub(left).max(3)) height=(LANE - 8) rx="2" { title { (printable(title)) } } }
    }
}

fn lanes(own: &Timeline, rows: &[Row], zone: &TimeZone) -> Markup {
    const MOST_CHARACTERS: usize = 40;
    let has_api = rows.iter().any(|row| row.node.is_empty());
    let nodes = own.recording.hosts.keys().map(String::as_str).chain(has_api.then_some("")).collect_vec();
    let longest = nodes.iter().map(|node| node.len()).max().unwrap_or(0).clamp(6, MOST_CHARACTERS);
    let axis = Axis { window: own.question.window, left: (longest as u64 + 2) * CHARACTER };
    let (bottom, span_ms) = (nodes.len() * LANE, axis.window.last_ms.saturating_sub(axis.window.first_ms));
    let form = if axis.window.length().as_secs() > 86_400 { "%m-%d %H:%M" } else { "%T" };
    html! {
        svg.timeline role="img" aria-label="Failures, changes and gaps on each node" viewBox={"0 0 " (WIDTH) " " (bottom + 2 * LANE)} {
            @for (index, &node) in nodes.iter().enumerate() {
                @let top = index * LANE;
                text x="0" y=(top + LANE / 2) { @if node.is_empty() { "API" } @else { (printable(node)) } }
                (axis.bar("lane", axis.window, top, ""))
                @for gap in own.gaps.iter().filter(|gap| gap.node == node) { (axis.bar("unkept", gap.period, top, "nothing was kept")) }
                @for row in rows.iter().filter(|row| row.node == node && row.kind == RowKind::Failing) { (axis.bar("end", row.period, top, &row.text)) }
                @for row in rows.iter().filter(|row| row.node == node && matches!(row.kind, RowKind::Changed | RowKind::Event)) {
                    circle cx=(axis.x(row.period.first_ms)) cy=(top + LANE / 2) r="5" { title { (printable(&row.text)) } }
                }
            }
            @for time_ms in (0..=TICKS).map(|tick| axis.window.first_ms + span_ms / TICKS * tick) {
                text.faint text-anchor="middle" x=(axis.x(time_ms)) y=(bottom + LANE / 3) { (window::zoned(time_ms, zone).strftime(form)) }
            }
            text x=(axis.left) y=(bottom + 3 * LANE / 2) {
                tspan.bad { "■ failing" } tspan.changed dx="20" { "● changed" } tspan.unsure dx="20" { "■ nothing kept" }
            }
        }
    }
}
