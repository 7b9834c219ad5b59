//! The lines of a timeline, in the order of their times.

use anstyle::Style;
use itertools::Itertools as _;

use crate::{
    history::{ChangeAt, Timeline, episodes::Episode},
    model::{Area, Focus, Period},
    report::{BAD, FAINT, GOOD, STRONG, UNSURE},
    words::{count, length, list},
};

/// Without `-v`. The largest are shown.
const MOST_EPISODES: usize = 20;
/// And the latest of the changes that bear on none of them.
const MOST_OTHER_CHANGES: usize = 20;

pub struct Row {
    pub period: Period,
    /// Empty for the API.
    pub node: String,
    pub kind: RowKind,
    pub text: String,
}

/// In the order in which those of one moment are shown.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum RowKind {
    Gap,
    Changed,
    Event,
    Failing,
    Ended,
}

impl RowKind {
    pub const fn label(self) -> (Style, &'static str) {
        match self {
            Self::Gap => (UNSURE, "gap"),
            Self::Changed => (STRONG, "changed"),
            Self::Event => (FAINT, "event"),
            Self::Failing => (BAD, "failing"),
            Self::Ended => (GOOD, "ended"),
        }
    }
}

pub struct Rows<'t, 'a> {
    pub lines: Vec<Row>,
    pub episodes: Vec<&'t Episode<'a>>,
    /// What was left out, as a sentence.
    pub omitted: Option<String>,
}

impl<'t, 'a> Rows<'t, 'a> {
    pub fn of(timeline: &'t Timeline<'a>, verbose: bool) -> Self {
        let most = |limit: usize| if verbose { usize::MAX } else { limit };
        let by_size = timeline.episodes.iter().sorted_by_key(|each| {
            (each.finding().is_some(), each.failed_connections(), each.dropped_packets())
        });
        let episodes =
            by_size.rev().take(most(MOST_EPISODES)).sorted_by_key(|each| each.period.first_ms).collect_vec();
        let (mut rows, mut bearing) = (Vec::new(), Vec::new());
        for episode in &episodes {
            let (beginning, end) = (timeline.began_with(episode), timeline.ended_with(episode));
            rows.extend(of_episode(timeline, episode, beginning, end));
            bearing.extend(beginning.into_iter().chain(end));
        }
        let (bearing, others): (Vec<_>, Vec<_>) =
            timeline.changes().partition(|change| bearing.contains(change));
        let others = others
            .into_iter()
            .filter(|change| change.period().is_near(timeline.question.window, 0))
            .collect_vec();
        let is_wanted = |change: &&ChangeAt| match change {
            ChangeAt::Node(_, own) => {
                verbose || (own.what.area() != Area::Routine && timeline.question.focus == Focus::Everything)
            }
            ChangeAt::Cluster(_) => true,
        };
        let shown = others
            .iter()
            .filter(is_wanted)
            .sorted_by_key(|change| change.period().first_ms)
            .rev()
            .take(most(MOST_OTHER_CHANGES))
            .collect_vec();
        let omitted = [
            (timeline.episodes.len() - episodes.len(), "smaller episode"),
            (others.len() - shown.len(), "other change"),
        ];
        let omitted = omitted
            .into_iter()
            .filter(|&(number, _)| number > 0)
            .map(|(number, noun)| count(number, noun))
            .collect_vec();
        rows.extend(bearing.iter().chain(shown).map(|&change| of_change(change)));
        rows.extend(
            timeline.gaps.iter().filter(|gap| timeline.recording.why_no_history(gap.node).is_none()).map(
                |gap| Row {
                    period: gap.period,
                    node: gap.node.to_owned(),
                    kind: RowKind::Gap,
                    text: format!("nothing was kept for {}", length(gap.period.length())),
                },
            ),
        );
        rows.sort_by_key(|row| (row.period.first_ms, row.kind));
        Self {
            lines: rows,
            episodes,
            omitted: (!omitted.is_empty()).then(|| format!("-v also lists {}.", list(omitted))),
        }
    }
}

/// A change that was only polled for is noticed late, and must still come before its effect.
fn of_episode(
    timeline: &Timeline,
    episode: &Episode,
    beginning: Option<ChangeAt>,
    end: Option<ChangeAt>,
) -> Vec<Row> {
    let first_ms = episode.period.first_ms.max(beginning.map_or(0, |change| change.period().first_ms));
    let last_ms = episode.period.last_ms.max(first_ms);
    let row = |period: Period, kind: RowKind, text: String| Row {
        period,
        node: episode.node().to_owned(),
        kind,
        text,
    };
    let cause = episode.finding().map_or("cause unknown".to_owned(), |finding| finding.cause.code());
    let mut rows = vec![row(
        Period { first_ms, last_ms },
        RowKind::Failing,
        format!("{} [{cause}]", timeline.calls(episode)),
    )];
    let lasted = episode.period.length();
    if end.is_some() || (!timeline.is_ongoing(episode) && lasted.as_secs() > 0) {
        let time_ms = last_ms.max(end.map_or(0, |change| change.period().first_ms));
        rows.push(row(
            Period::at(time_ms),
            RowKind::Ended,
            format!("no more failures to {} [{cause}]", list(timeline.servers(episode))),
        ));
    }
    rows
}

fn of_change(change: ChangeAt) -> Row {
    let (node, kind) = match change {
        ChangeAt::Node(node, _) => (node, RowKind::Changed),
        ChangeAt::Cluster(own) => ("", if own.event.is_some() { RowKind::Event } else { RowKind::Changed }),
    };
    Row { period: change.period(), node: node.to_owned(), kind, text: in_words(change) }
}

/// Without who made it.
pub fn what(change: ChangeAt) -> String {
    match change {
        ChangeAt::Node(_, own) if own.times > 1 => {
            format!("{} ({} times in {})", own.what, own.times, length(own.period.length()))
        }
        ChangeAt::Node(_, own) => own.what.to_string(),
        ChangeAt::Cluster(own) => {
            let object = format!("{} {}", own.kind, own.namespace.iter().chain([&own.name]).join("/"));
            own.event.as_ref().map_or(format!("wrote {object}"), |event| format!("{object}: {event}"))
        }
    }
}

pub fn by(change: ChangeAt) -> Option<String> {
    match change {
        ChangeAt::Node(_, own) => own.by.as_ref().map(ToString::to_string),
        ChangeAt::Cluster(own) => own.by.clone(),
    }
}

pub fn in_words(change: ChangeAt) -> String {
    by(change).into_iter().chain([what(change)]).join(" ")
}
