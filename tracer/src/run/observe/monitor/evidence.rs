//! Records the node's state when a new kind of failure appears, as a watch would.

use anyhow::Result;
use nettrace_core::{
    history::cases::{self, Cases, Drops},
    model::{Connections, Ends, EvidenceId, FlowCount, FlowEvent, Poll},
    recording::{Entry, Recording, format},
};

use super::Outputs;
use crate::{agent::uptime_ms, collector::Fleet, flags::Flags, run::observe::investigator::Investigator};

pub struct Evidence<'a> {
    node: String,
    flags: &'a Flags,
    drops: Drops,
    sockets: Cases<(Ends, FlowEvent)>,
    /// With the number of its recording.
    investigation: Option<(u64, Investigator<'a>)>,
}

impl<'a> Evidence<'a> {
    pub fn new(node: String, flags: &'a Flags) -> Self {
        Self { node, flags, drops: Drops::default(), sockets: Cases::default(), investigation: None }
    }

    pub fn note_change(&mut self, now_ms: u64) {
        self.drops.cases.note_change(now_ms);
    }

    pub fn take_drops(&mut self, recording: &Recording, poll: &Poll, outputs: &mut Outputs) {
        let now_ms = uptime_ms();
        self.drops.take(recording, &self.node, poll, now_ms, || outputs.store.new_recording(now_ms));
    }

    /// Those since the last call, and how many more had no room.
    pub fn counted_drops(&mut self) -> (Vec<FlowCount>, u64) {
        (self.drops.counts.take(), std::mem::take(&mut self.drops.uncounted))
    }

    /// Gives each of the failures its recording. One that shows no cause is not written.
    pub fn take_sockets(
        &mut self,
        whole: &Recording,
        sockets: &Connections,
        failures: &mut [FlowCount],
        outputs: &mut Outputs,
    ) {
        let now_ms = uptime_ms();
        for count in failures.iter_mut().filter(|count| count.ends.server.is_some()) {
            let key = (count.ends, count.event);
            if cases::may_show_a_cause(count)
                && self.sockets.wants(&key, count.ends.client, now_ms)
                && let Some(number) = outputs.store.new_recording(now_ms)
            {
                let mut entries = whole.opening();
                entries.extend([
                    Entry::Connections(self.node.clone(), Box::new(cases::sockets_behind(count, sockets))),
                    Entry::Finished,
                ]);
                let mut recording = Recording::default();
                entries.iter().cloned().for_each(|entry| recording.apply(entry));
                let has_fault = outputs.metrics().add_recording(number, &recording);
                if has_fault {
                    write(number, &entries, outputs);
                }
                self.sockets.open(
                    key,
                    count.ends.client,
                    EvidenceId { recording: number, part: None },
                    now_ms,
                );
            }
            count.evidence = self.sockets.evidence(&key, now_ms);
        }
    }

    /// Begins the next recording of drops, or goes on with the one under way. With `is_last` it waits for its end.
    pub async fn advance(&mut self, fleet: &mut Fleet, outputs: &mut Outputs, is_last: bool) -> Result<()> {
        if self.investigation.is_none()
            && let Some(subject) = fleet.recording.setup.as_ref().map(|setup| &setup.subject)
            && let Some((number, failures)) = self.drops.take_next_recording()
        {
            let subject = subject.clone();
            fleet.begin_anew()?;
            let (_, investigator) = self.investigation.insert((number, Investigator::new(None, self.flags)));
            investigator.open_parts(fleet, &failures, &subject).await?;
        }
        let Some((number, investigator)) = &mut self.investigation else { return Ok(()) };
        if investigator.advance(fleet, is_last).await? {
            fleet.finish()?;
            outputs.metrics().add_recording(*number, &fleet.recording);
            write(*number, &fleet.take_entries(), outputs);
            self.investigation = None;
        }
        Ok(())
    }
}

fn write(number: u64, entries: &[Entry], outputs: &mut Outputs) {
    let written = outputs.store.add_recording(number, &format::packed(entries));
    outputs.note_write(written);
}
