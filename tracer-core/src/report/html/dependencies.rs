//! A workload and what it calls, as a drawing.

use itertools::Itertools as _;
use maud::{Markup, html};

use super::{blocks::class, picture::CHARACTER, section};
use crate::{
    case::{Case, dependencies},
    report::text::dependencies::{MOST_ROWS, state_cell},
    words::printable,
};

/// In pixels.
const ROW: usize = 40;
const BOX: usize = 30;
const ARROW: usize = 120;

pub fn draw(case: &Case) -> Markup {
    let Some(workload) = case.setup.workload.as_deref().map(printable) else { return html! {} };
    let rows = dependencies::all(case).into_iter().take(MOST_ROWS).map(|each| {
        let (style, state) = state_cell(each.state());
        let failed = if each.failed() > 0 {
            format!(", {} of {}", each.failed(), each.attempts())
        } else {
            String::new()
        };
        (class(style), printable(&each.to), state + &failed)
    });
    let rows = rows.collect_vec();
    let width_of = |text: &str| (text.chars().count() + 3) * CHARACTER;
    let (left, height) = (width_of(&workload), rows.len() * ROW);
    let names = rows.iter().map(|(_, to, _)| width_of(to)).max().unwrap_or(0);
    let states = rows.iter().map(|(.., state)| width_of(state)).max().unwrap_or(0);
    let (middle, right) = (height / 2, left + ARROW);
    let picture = html! {
        @if !rows.is_empty() {
            div.wide { svg.calls width=(right + names + states) height=(height) role="img" aria-label="What the workload calls" {
                rect.lane y=(middle - BOX / 2) width=(left) height=(BOX) rx="6" {}
                text.node x=(left / 2) y=(middle) { (workload) }
                @for (index, (class, to, state)) in rows.iter().enumerate() {
                    @let (y, bend) = (index * ROW + ROW / 2, left + ARROW / 2);
                    g class=[class] {
                        path d=(format!("M{left} {middle}C{bend} {middle} {bend} {y} {right} {y}")) {}
                        rect x=(right) y=(y - BOX / 2) width=(names) height=(BOX) rx="6" {}
                        text x=(right + CHARACTER) y=(y) { (to) }
                        text x=(right + names + CHARACTER) y=(y) { (state) }
                    }
                }
            } }
        }
    };
    section("dependencies", "Dependencies", &picture)
}
