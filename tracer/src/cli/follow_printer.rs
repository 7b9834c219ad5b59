//! Prints the journeys of `follow` as they come, and writes their packets.

use std::{
    collections::{HashMap, HashSet},
    process::ExitCode,
};

use anyhow::{Context as _, Result};
use itertools::Itertools as _;
use nettrace_core::{
    case::Case,
    explain::{Diagnosis, Note, limits_of_view},
    follow::{Explained, FollowedPacket, Groups},
    model::Hook,
    recording::Recording,
    report::{json, page::Page, pcap::Capture, terminal, text::follow as text},
    words::{list, printable},
};

use super::output;
use crate::{
    files::Exports,
    flags::{Flags, Format},
    run::observe::follow::{Ended, Printer},
};

pub struct FollowPrinter {
    filter: String,
    is_text: bool,
    verbose: bool,
    is_read: bool,
    groups: Groups,
    /// The findings and notes that have been printed.
    told: HashSet<String>,

    exports: Exports,
    capture: Option<Capture>,
}

fn case(recording: &Recording) -> Result<Case<'_>> {
    Ok(Case {
        recording,
        setup: recording.setup.as_ref().context("there is no target")?,
        journeys: Vec::new(),
    })
}

/// For the nodes that probe only some of `--functions`, or none.
fn unprobed_functions(recording: &Recording) -> impl Iterator<Item = Note> {
    recording.hosts.iter().filter_map(|(name, host)| {
        let failed = host
            .attachments
            .iter()
            .filter(|each| each.hook == Hook::Kprobe && each.failure.is_some())
            .collect_vec();
        let (targets, why) =
            (list(failed.iter().map(|each| &each.target)), failed.first()?.failure.as_ref()?);
        Some(Note::new("hook-unavailable", format!("{name} cannot probe {targets}: {why}.")))
    })
}

impl FollowPrinter {
    pub fn new(filter: &str, flags: &Flags) -> Result<Self> {
        Ok(Self {
            filter: filter.to_owned(),
            is_text: flags.output == Format::Text,
            verbose: flags.verbose,
            is_read: true,
            groups: Groups::default(),
            told: HashSet::new(),

            exports: flags.exports(None)?,
            capture: flags.pcap.is_some().then(Capture::new).transpose()?,
        })
    }

    /// With `-o json`, standard output has journeys alone.
    fn say(&mut self, page: &Page) -> Result<()> {
        let text = terminal::render(page, output::width());
        if self.is_text {
            self.is_read &= output::print_if_read(&text)?;
        } else {
            // After a hang-up there is no terminal to tell.
            let _ = std::io::Write::write_all(&mut anstream::stderr(), text.as_bytes());
        }
        Ok(())
    }

    fn say_once(&mut self, label: &str, note: &Note) -> Result<()> {
        if self.told.insert(note.summary.clone()) { self.say(&text::aside(label, note)) } else { Ok(()) }
    }

    fn write_packets(&mut self) -> Result<()> {
        self.capture.iter_mut().try_for_each(|capture| self.exports.add_packets(&capture.take()?))
    }

    fn journey(&mut self, case: &Case, explained: &Explained) -> Result<()> {
        let Explained { packet, journey, finding, .. } = explained;
        let title = || text::group_title(case, explained);
        let group = self.groups.add(explained, title).map(|group| (group.number, group.journeys == 1));
        let label = group.map_or("#".to_owned(), |(number, _)| format!("#{number}"));

        self.capture
            .iter_mut()
            .try_for_each(|capture| capture.add(case, journey, &format!("{label} {}", title())))?;
        if packet.weight > 1 {
            self.say_once(
                "Note",
                &Note::new("sampled", "Too many packets match to follow each, so only a sample is followed."),
            )?;
        }
        if !self.is_text {
            let line = json::follow::journey(case, explained, group.map(|(number, _)| number));
            self.is_read &= output::print_if_read(&json::line(&line))?;
        } else if self.verbose || group.is_some_and(|(_, is_new)| is_new) {
            self.say(&text::journey(case, explained, &label, self.verbose))?;
            if let Some(finding) = finding.filter(|finding| self.told.insert(finding.summary.clone())) {
                self.say(&text::finding(finding))?;
            }
            explained.note.iter().try_for_each(|note| self.say_once("Note", note))?;
        }
        Ok(())
    }

    pub fn conclude(mut self, Ended { recording, seconds, unfollowed }: &Ended) -> Result<ExitCode> {
        limits_of_view(&case(recording)?).iter().try_for_each(|note| self.say_once("Note", note))?;
        if self.is_text {
            self.say(&text::summary(&self.groups, *unfollowed, *seconds, self.verbose))?;
        } else {
            anstream::eprintln!("{}", printable(&text::totals(&self.groups, *unfollowed, *seconds)));
        }
        Ok(ExitCode::from(self.groups.verdict().exit_status()))
    }
}

impl Printer for FollowPrinter {
    fn is_read(&self) -> bool {
        self.is_read
    }

    fn opening(&mut self, recording: &Recording) -> Result<()> {
        let case = case(recording)?;
        let notes = limits_of_view(&case).into_iter().chain(unprobed_functions(recording)).collect_vec();
        self.told.extend(notes.iter().map(|note| note.summary.clone()));
        self.write_packets()?;
        self.say(&text::opening(recording, case.setup, &self.filter, &notes))
    }

    fn journeys(&mut self, recording: &Recording, packets: &[(FollowedPacket, Option<u32>)]) -> Result<()> {
        let (case, wanted) =
            (case(recording)?, packets.iter().filter_map(|&(_, part)| part).collect::<HashSet<u32>>());
        let sealed = recording.sealed.iter().filter_map(|each| Some((each.part.as_ref()?.index, each)));
        let parts: HashMap<u32, Diagnosis> = sealed
            .filter(|(index, _)| wanted.contains(index))
            .map(|(index, part)| Ok((index, Diagnosis::of(part)?)))
            .collect::<Result<_>>()?;
        for (packet, part) in packets {
            self.journey(&case, &Explained::of(&case, packet, part.and_then(|part| parts.get(&part))))?;
        }
        self.write_packets()
    }
}
