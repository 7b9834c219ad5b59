//! A packet's path as a drawing: a lane for each node, and a line down through its hops.

use itertools::Itertools as _;
use maud::{Markup, html};

use super::blocks::class;
use crate::{
    report::page::{PathRow, RowRole},
    words::printable,
};

/// In pixels. The style sheet's monospaced font is no wider.
pub const CHARACTER: usize = 8;
const ROW: usize = 28;
const NARROWEST_LANE: usize = 64;

pub fn draw(rows: &[PathRow]) -> Markup {
    let is_hop = |row: &&PathRow| row.role != RowRole::Remark;
    let nodes = rows.iter().filter(is_hop).map(|row| &row.cells[0].1).unique().collect_vec();
    let length = |text: &str| printable(text).chars().count() * CHARACTER;
    let lane = nodes.iter().map(|name| length(name) + 2 * CHARACTER).fold(NARROWEST_LANE, usize::max);
    let x =
        |row: &PathRow| nodes.iter().position(|&name| *name == row.cells[0].1).unwrap_or(0) * lane + lane / 2;
    let y = |index: usize| (index + 1) * ROW + ROW / 2;
    // The lanes stand for the first cell, which is the node.
    let words = |row: &PathRow| row.cells[usize::from(row.cells.len() > 1)..].to_vec();
    let widest = |column: usize| {
        rows.iter().filter_map(|row| Some(length(&words(row).get(column)?.1) + 2 * CHARACTER)).max()
    };
    let starts = (0..).map_while(widest).scan(nodes.len() * lane + CHARACTER, |next, width| {
        Some((std::mem::replace(next, *next + width), *next))
    });
    let starts = starts.collect_vec();
    let (width, height) = (starts.last().map_or(0, |(_, end)| *end), (rows.len() + 1) * ROW);
    let hops = || rows.iter().enumerate().filter(|(_, row)| is_hop(row));
    html! {
        svg width=(width) height=(height) role="img" aria-label="The packet's path across the nodes" {
            @for (index, name) in nodes.iter().enumerate() {
                rect.lane x=(index * lane + 3) width=(lane - 6) height=(height) rx="6" {}
                text.node x=(index * lane + lane / 2) y=(ROW / 2) { (printable(name)) }
            }
            @for (index, _) in hops().filter(|(_, row)| row.role == RowRole::FailingHop) {
                rect.failing y=(y(index) - ROW / 2) width=(width) height=(ROW) rx="6" {}
            }
            polyline points=(hops().map(|(index, row)| format!("{},{}", x(row), y(index))).join(" ")) {}
            @for (index, row) in hops() {
                @if row.role == RowRole::FailingHop {
                    circle.end cx=(x(row)) cy=(y(index)) r="10" {}
                    path.cross d=(format!("M{} {}l8 8m0 -8l-8 8", x(row) - 4, y(index) - 4)) {}
                } @else {
                    circle cx=(x(row)) cy=(y(index)) r="4.5" {}
                }
            }
            @for (index, row) in rows.iter().enumerate() {
                @for ((style, text), (start, _)) in words(row).iter().zip(&starts) {
                    text class=[class(*style)] x=(start) y=(y(index)) { (printable(text)) }
                }
            }
        }
    }
}
