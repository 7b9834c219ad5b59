//! Loss and round trips, for each link and each backend.

use itertools::Itertools as _;

use crate::{
    case::Case,
    journey::measurement::{Repeat, Tally, by_backend, by_link},
    report::{
        BAD, FAINT, PLAIN, UNSURE,
        page::{Cell, Page},
    },
    words::{percent, time},
};

const MOST_ROWS: usize = 20;

/// A table's title, and each row's name and figures, the worst first.
pub type Table = (&'static str, Vec<(String, Tally)>);

/// With the share of loss that is allowed. `None` without repeats.
pub fn tables<'r, 'a: 'r>(
    repeats: impl Iterator<Item = (&'r Case<'a>, &'r Repeat<'a>)>,
) -> Option<([Table; 2], f64)> {
    let repeats = repeats.collect_vec();
    let (&(first, _), all) = (repeats.first()?, || repeats.iter().map(|&(_, repeat)| repeat));
    let links = by_link(all()).into_iter().map(|((from, to), tally)| (format!("{from} -> {to}"), tally));
    let backends = by_backend(all()).into_iter().map(|(address, tally)| {
        let case = repeats.iter().find(|(_, each)| each.journey.destination() == address);
        (case.map_or(first, |&(case, _)| case).named(address), tally)
    });
    let mut tables = [("link", links.collect_vec()), ("backend", backends.collect_vec())];
    for (_, rows) in &mut tables {
        rows.sort_by(|(_, one), (_, other)| other.loss().total_cmp(&one.loss()));
    }
    Some((tables, first.recording.repeats.limits.max_loss))
}

pub fn write<'r, 'a: 'r>(
    page: &mut Page,
    repeats: impl Iterator<Item = (&'r Case<'a>, &'r Repeat<'a>)>,
    verbose: bool,
) {
    let Some((tables, limit)) = tables(repeats) else { return };
    for (title, rows) in tables {
        let head = [title, "sent", "lost", "p50", "p90", "p99"].map(|name| (FAINT, name.to_owned())).to_vec();
        let shown = if verbose { rows.len() } else { MOST_ROWS };
        let rest = rows.len().checked_sub(shown).filter(|&rest| rest > 0);
        let rest = rest.map(|rest| vec![(FAINT, format!("and {rest} more, which -v lists"))]);
        let cells = rows.iter().take(shown).map(|(name, tally)| row(name, tally, limit));
        if !rows.is_empty() {
            page.gap();
            page.columns([head].into_iter().chain(cells).chain(rest).collect());
        }
    }
}

fn row(name: &str, tally: &Tally, limit: f64) -> Vec<Cell> {
    let lost = match tally.lost {
        0 => (PLAIN, "0".to_owned()),
        lost => {
            (if tally.loss() > limit { BAD } else { UNSURE }, format!("{lost} ({})", percent(tally.loss())))
        }
    };
    let times = [50, 90, 99].map(|each| (PLAIN, tally.percentile(each).map_or("-".to_owned(), time)));
    [(PLAIN, name.to_owned()), (PLAIN, tally.sent.to_string()), lost].into_iter().chain(times).collect()
}
