//! A check's matrix of nodes.

use itertools::Itertools as _;

use crate::{
    explain::{Digest, PairState},
    plan::check::pairs::ALL_PAIRS_UP_TO,
    report::{
        BAD, FAINT, GOOD, PLAIN, UNSURE,
        page::{Cell, Page},
    },
    words::{count, list},
};

fn cell(state: PairState) -> Cell {
    let style = match state {
        PairState::Ok => GOOD,
        PairState::Isolated => FAINT,
        PairState::Unclear => UNSURE,
        PairState::Failed => BAD,
    };
    (style, state.word().to_owned())
}

/// Columns are numbered, since nodes' names are long. Many nodes get a row for each that did not reach all its peers.
pub fn write(page: &mut Page, digest: &Digest) {
    let pairs = digest.pairs();
    let nodes = pairs.keys().flat_map(|&(from, to)| [from, to]).sorted().dedup().collect_vec();
    let rows = if nodes.len() <= ALL_PAIRS_UP_TO {
        let head =
            ["from \\ to".to_owned()].into_iter().chain((1..=nodes.len()).map(|number| number.to_string()));
        let rows = (1..).zip(&nodes).map(|(number, &from)| {
            let states = nodes
                .iter()
                .map(|&to| pairs.get(&(from, to)).map_or((FAINT, "-".to_owned()), |&state| cell(state)));
            [(PLAIN, format!("{number} {from}"))].into_iter().chain(states).collect()
        });
        [head.map(|text| (FAINT, text)).collect()].into_iter().chain(rows).collect_vec()
    } else {
        let bad = pairs.iter().filter(|&(_, &state)| state != PairState::Ok);
        let groups = bad.map(|(&(from, to), &state)| ((from, state), to)).sorted().chunk_by(|(key, _)| *key);
        let rows = groups.into_iter().map(|((from, state), to)| {
            vec![(PLAIN, from.to_owned()), cell(state), (PLAIN, list(to.map(|(_, to)| to)))]
        });
        [["from", "state", "to"].map(|name| (FAINT, name.to_owned())).to_vec()]
            .into_iter()
            .chain(rows)
            .collect()
    };
    if rows.len() > 1 {
        page.gap();
        page.columns(rows);
    }
}

/// A sentence after a space, or nothing.
pub fn covered(digest: &Digest) -> String {
    let pairs = digest.pairs();
    let nodes = pairs.keys().flat_map(|&(from, to)| [from, to]).unique().count();
    let states = pairs
        .values()
        .sorted()
        .dedup_with_count()
        .map(|(number, state)| format!("{number} {}", state.word()));
    if pairs.is_empty() {
        return String::new();
    }
    format!(
        " Probed {} of the {} between {nodes} nodes: {}.",
        pairs.len(),
        count(nodes * (nodes - 1), "direction"),
        list(states)
    )
}
