//! What a watch leaves unclear, and its notes.

use itertools::Itertools as _;

use super::{Digest, MAX_UNCLEAR};
use crate::{
    case::dependencies::{self, State},
    diagnose::Key,
    explain::{Diagnosis, Note, inconclusive},
    journey::Origin,
    model::{Goal, Symptom},
    watch::dns_failures::OTHER_NAMES,
    words::{count, list, packets, quote},
};

impl Digest<'_> {
    /// The notes of the parts that have no finding: each key's once, with the packets that it stands for.
    fn counted(&self, notes_of: for<'d> fn(&'d Diagnosis) -> Vec<(Key, &'d Note)>) -> Vec<Note> {
        let parts = self.parts.iter().filter(|(_, part)| part.findings.is_empty());
        let all = parts
            .filter_map(|(index, part)| Some((index, part.diagnosis.as_deref()?)))
            .flat_map(|(&index, part)| notes_of(part).into_iter().map(move |(key, note)| (key, note, index)))
            .collect_vec();
        let with_count = |&(key, note, _): &(Key, &Note, u32)| {
            let alike = all.iter().filter(|(each, ..)| *each == key).map(|&(.., part)| part).collect_vec();
            let amount = self.count(&alike);
            Note {
                summary: format!("{} ({})", note.summary, packets(amount.packets, amount.is_estimate)),
                ..note.clone()
            }
        };
        all.iter().unique_by(|(key, ..)| key).take(MAX_UNCLEAR).map(with_count).collect()
    }

    /// The reply itself is seldom sampled, so the node that let it through is not known.
    fn untranslated_replies(&self) -> Option<Note> {
        let all = self.whole.recording.counts.backends.iter();
        let (address, backend) =
            all.max_by_key(|(_, each)| each.untranslated).filter(|(_, each)| each.untranslated > 0)?;
        let what = format!(
            "Clients reset {} to the Service at the address of {}, so replies reach them untranslated. That \
             happens to a packet that conntrack calls invalid, such as one outside the window. On the \
             clients' nodes, drop INVALID packets in FORWARD or set \
             net.netfilter.nf_conntrack_tcp_be_liberal to 1.",
            count(backend.untranslated, "connection"),
            self.whole.named(*address)
        );
        Some(Note::new(inconclusive::CODE, what))
    }

    /// With no other backend that answers, the protocol may have no answers.
    fn silent_backends(&self) -> Option<Note> {
        let silent = self.whole.recording.counts.backends.iter().filter(|(_, count)| count.is_silent);
        let silent = silent.map(|&(address, _)| self.whole.named(address)).collect_vec();
        let what = format!(
            "{} took data from several clients and sent none back. The application probably hangs, unless \
             its protocol is one-way.",
            list(&silent)
        );
        (!silent.is_empty()).then(|| Note::new(inconclusive::CODE, what))
    }

    /// NXDOMAIN is left out, since every search list draws it.
    fn dns_errors(&self) -> Option<Note> {
        let failures = &self.whole.recording.counts.dns_failures;
        let errors = failures.iter().filter(|(failure, _)| failure.code.is_error()).collect_vec();
        let (example, _) = errors.iter().find(|(failure, _)| failure.name != OTHER_NAMES)?;
        let summary = format!(
            "DNS answered {} for {}, such as {}. A watch only counts such errors. The command below traces that lookup to find why.",
            list(errors.iter().map(|(failure, _)| failure.code).sorted().dedup()),
            count(errors.iter().unique_by(|(failure, _)| &failure.name).count(), "name"),
            example.name
        );
        // The name is from the wire, and could pass for a flag.
        let name = quote(&format!("{}.", example.name));
        let reach = self.whole.setup.reach().unwrap_or_default();
        Some(Note::new(inconclusive::CODE, summary).next(format!(
            "nettrace dns{reach} {}{name}",
            if example.name.starts_with('-') { "-- " } else { "" }
        )))
    }

    /// `unexplained` are the notes on the connections that fail without a cause.
    pub(super) fn conclude_watch(&mut self, unexplained: Vec<Note>) {
        let counts = &self.whole.recording.counts;
        let mut reasons = self.counted(|part| {
            // A packet that strays for no reason of the Service's was sent there on purpose.
            let has_failed =
                part.case().journeys.iter().any(|each| each.origin() != Origin::Seen(Symptom::Strayed));
            part.unexplained.iter().filter(|_| has_failed).map(|each| (each.key, &each.note)).collect()
        });
        let mut notes = self.counted(|part| part.intended.iter().map(|(key, note)| (*key, note)).collect());

        let of_backends = self.untranslated_replies().or_else(|| self.silent_backends());
        reasons.extend(of_backends.filter(|_| self.findings.is_empty()));
        reasons.extend(self.dns_errors().filter(|_| self.findings.is_empty()));
        reasons.extend(unexplained);
        let has_target = self.whole.setup.subject.goal != Goal::Everything;
        let has_worked =
            has_target && dependencies::all(&self.whole).iter().any(|each| each.state() == State::Working);
        if counts.arrived == 0 && !has_worked && self.findings.is_empty() && reasons.is_empty() {
            let why = match counts.followed {
                _ if !has_target => {
                    "None of the dropped packets points to a fault. That does not prove that a particular \
                     Service works: trace it with `nettrace svc NAME`."
                }
                0 => "No traffic of this target was seen. Start a client, or watch for longer.",
                _ => "Packets were seen, but none that carried data was seen to arrive or to be answered.",
            };
            reasons.push(Note::new(inconclusive::CODE, why));
        }
        let hosts = self.whole.recording.hosts.iter();
        let without_reasons =
            hosts.filter(|(_, host)| host.cannot_tell_drops_apart()).map(|(name, _)| name).collect_vec();
        if !without_reasons.is_empty() {
            let why = "the kernel gives no reasons, and kernel.kptr_restrict hides its functions";
            reasons.push(Note::new(
                inconclusive::CODE,
                format!("Drops on {} go unseen: {why}.", list(without_reasons)),
            ));
        }
        let note = |code, number: u64, what: &str| {
            (number > 0).then(|| Note::new(code, format!("{}{what}", packets(number, false))))
        };
        notes.extend(note(
            "undiagnosed",
            counts.undiagnosed,
            " went missing or got dropped and could not be diagnosed: there were too few, or too many \
             different failures. Watch a narrower target.",
        ));
        notes.extend(note(
            "client-resets",
            counts.resets_by_clients,
            " from clients reset open connections, as health checks often do.",
        ));
        let unparsed = counts
            .unparsed
            .iter()
            .map(|(node, drop_info, number)| format!("{number} on {node} ({drop_info})"))
            .collect_vec();
        notes.extend((!unparsed.is_empty()).then(|| {
            Note::new(
                "other-protocols",
                format!(
                    "Drops of ICMP, later fragments and other protocols are only counted: {}.",
                    list(unparsed)
                ),
            )
        }));
        notes.extend((counts.unfollowed > 0).then(|| {
            Note::new(
                "not-tested",
                format!(
                    "{} of the target's addresses are past the limit, and were not watched.",
                    counts.unfollowed
                ),
            )
        }));
        notes.extend(self.connection_notes());
        self.notes.extend(notes);
        self.doubts = reasons;
    }
}
