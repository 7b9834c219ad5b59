//! The table of what real clients have called.

use itertools::Itertools as _;

use crate::{
    case::{
        Case,
        dependencies::{self, Dependency, State},
    },
    model::{CallFailure, LookupFailure, total},
    report::{
        BAD, FAINT, GOOD, PLAIN, UNSURE,
        page::{Cell, Page},
    },
    words::{count, list, percent, time},
};

pub const MOST_ROWS: usize = 20;

/// Scripts get it with dashes for the spaces.
pub const fn word(state: State) -> &'static str {
    match state {
        State::Working => "ok",
        State::Idle => "idle",
        State::Unconfirmed => "unconfirmed",
        State::Waiting => "waiting",
        State::Failing(CallFailure::NoPort) => "no port",
        State::Failing(CallFailure::Refused) => "refused",
        State::Failing(CallFailure::Unreachable) => "unreachable",
        State::Failing(CallFailure::TimedOut) => "timed out",
        State::Failing(CallFailure::Stalled) => "stalled",
        State::Failing(CallFailure::Reset) => "reset",
        State::Failing(CallFailure::Closed) => "closed",
        State::Failing(CallFailure::Unanswered) => "no answer",
        State::Unresolved(LookupFailure::Unknown) => "unknown name",
        State::Unresolved(LookupFailure::Error(_) | LookupFailure::Unanswered) => "lookup fails",
    }
}

pub fn state_cell(state: State) -> Cell {
    let style = match state {
        State::Working => GOOD,
        State::Idle | State::Unconfirmed => FAINT,
        State::Waiting => UNSURE,
        State::Failing(_) | State::Unresolved(_) => BAD,
    };
    (style, word(state).to_owned())
}

pub fn write(page: &mut Page, title: &str, dependencies: &[Dependency]) {
    if dependencies.is_empty() {
        return;
    }
    let head = [title, "connections", "failed", "retransmits", "round trip", "state", "called by"];
    let mut table = vec![head.map(|name| (FAINT, name.to_owned())).to_vec()];
    table.extend(dependencies.iter().take(MOST_ROWS).map(row));
    let rest = dependencies.len().checked_sub(MOST_ROWS).filter(|&rest| rest > 0);
    table.extend(rest.map(|rest| vec![(FAINT, format!("and {rest} more, which -o json lists"))]));
    page.columns(table);
    page.gap();
}

fn row(dependency: &Dependency) -> Vec<Cell> {
    let attempts = if dependency.calls.is_empty() {
        count(dependency.attempts(), "lookup")
    } else {
        dependency.attempts().to_string()
    };
    let retransmits =
        dependency.retransmit_share().map(|share| if share > 0.0 { percent(share) } else { "0".to_owned() });
    vec![
        (PLAIN, dependency.to.clone()),
        (PLAIN, attempts),
        (PLAIN, dependency.failed().to_string()),
        (PLAIN, retransmits.unwrap_or_default()),
        (PLAIN, dependency.round_trip().map(time).unwrap_or_default()),
        state_cell(dependency.state()),
        (PLAIN, dependency.processes().join(", ")),
    ]
}

/// "1 of 4 dependencies fails: redis:6379."
pub fn of_app(case: &Case) -> String {
    let all = dependencies::all(case);
    let failing = all.iter().filter(|each| each.state().is_failure()).map(|each| &each.to).collect_vec();
    let working = all.iter().filter(|each| each.state() == State::Working).count();
    let of_all = format!("of {} {}", all.len(), if all.len() == 1 { "dependency" } else { "dependencies" });
    let seconds = case.recording.counts.seconds;
    match failing.len() {
        0 => format!("{working} {of_all} worked in {seconds:.1} s, and none was seen to fail."),
        some => format!("{some} {of_all} failed in {seconds:.1} s: {}.", list(failing)),
    }
}

/// A sentence after a space, or nothing if no connection was seen.
pub fn of_watch(case: &Case) -> String {
    let mut all = dependencies::all(case);
    all.retain(|each| !each.calls.is_empty());
    let (seen, failed) =
        (total(all.iter().map(Dependency::attempts)), total(all.iter().map(Dependency::failed)));
    if seen == 0 { String::new() } else { format!(" {failed} of {} failed.", count(seen, "connection")) }
}
