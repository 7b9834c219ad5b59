//! What `app` leaves unclear, and its notes.

use itertools::Itertools as _;

use super::Digest;
use crate::{
    case::dependencies::{self, State},
    diagnose::WayPart,
    explain::{Note, inconclusive},
    model::Source,
    plan::connections::MAX_TRACED,
    words::list,
};

impl Digest<'_> {
    /// `doubts` are the notes on the dependencies that fail without a cause.
    pub(super) fn conclude_app(&mut self, mut doubts: Vec<Note>) {
        let dependencies = dependencies::all(&self.whole);
        let named =
            |state: State| dependencies.iter().filter(move |each| each.state() == state).map(|each| &each.to);
        if self.findings.is_empty() && doubts.is_empty() {
            doubts.extend(self.why_unproven(named(State::Working).next().is_some()));
        }
        let seconds = self.whole.recording.counts.seconds;
        let mut notes = vec![Note::not_tested(
            WayPart::Client,
            format!(
                "A dependency that was neither called nor connected in those {seconds:.0} s is not listed."
            ),
        )];
        for (state, what) in [
            (State::Idle, "Open, and unused in that time"),
            (State::Unconfirmed, "The kernel cannot tell whether datagrams arrive"),
        ] {
            let names = named(state).collect_vec();
            notes.extend(
                (!names.is_empty())
                    .then(|| Note::not_tested(WayPart::Server, format!("{what}: {}.", list(names)))),
            );
        }
        let uncalled = dependencies::uncalled_names(&self.whole);
        if !uncalled.is_empty() {
            notes.push(Note::not_tested(
                WayPart::Path,
                format!("Looked up, and no connection followed: {}.", list(uncalled)),
            ));
        }
        if dependencies.iter().filter(|each| each.state().is_suspect()).count() > MAX_TRACED {
            notes.push(Note::not_tested(
                WayPart::Path,
                format!("Only {MAX_TRACED} of the failing dependencies were traced."),
            ));
        }
        let unchecked = self.whole.recording.steps.unchecked.iter();
        notes.extend(unchecked.map(|what| Note::not_tested(WayPart::Client, what)));
        notes.extend(self.connection_notes());
        self.notes.extend(notes);
        self.doubts = doubts;
    }

    /// Why it cannot be called healthy, though nothing has failed.
    fn why_unproven(&self, has_working_dependency: bool) -> Option<Note> {
        let recording = self.whole.recording;
        let clients = self.whole.setup.sources.iter();
        let unseen = clients.filter(|source| {
            let sums = recording.connections.by_host.get(&source.host);
            !recording.is_live(&source.host) || sums.is_none_or(|sums| sums.polled_because.is_some())
        });
        let unseen = unseen.map(Source::label).collect_vec();
        let why = match () {
            () if !has_working_dependency => {
                "No call was seen to work, and none to fail. Observe while the application is in use, or for longer with \
                 --duration."
                    .to_owned()
            }
            () if !unseen.is_empty() => format!("No call was seen to fail, but some of {} may have gone unseen.", list(unseen)),
            () if !recording.steps.unchecked.is_empty() => "No call was seen to fail, but not every pod was observed.".to_owned(),
            () => return None,
        };
        Some(Note::new(inconclusive::CODE, why))
    }
}
