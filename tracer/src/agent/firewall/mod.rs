//! Asks the kernel which rules our packets meet.
//!
//! A table of our own sets the trace bit on the probes, or on a few packets of a stream that is
//! being dropped, and on nothing else. Both rule engines then report each rule
//! that such a packet matches.

pub mod excerpt;
mod legacy_log;
pub mod listing;
mod marker;
mod matches;
mod nft_events;
pub mod tables;
pub mod untyped;

use std::os::fd::{AsFd as _, BorrowedFd};

use anyhow::{Result, ensure};
use nettrace_core::{
    model::{Attachment, Hook, NetnsId},
    protocol::Report,
};

pub use self::matches::Marking;
use self::{legacy_log::LegacyLog, marker::Marker, nft_events::NftEvents};
use super::{Outbox, netns::Namespace};

/// Someone else's trace rule can make the kernel report all traffic.
const MAX_HITS: usize = 200_000;

/// Fields drop in this order: nothing is traced any more when the legacy log is handed back.
pub struct RuleTrace {
    marker: Marker,
    nft: NftEvents,
    legacy: Option<LegacyLog>,
    namespace: Namespace,
    reported: usize,
    lost: u64,
}

impl RuleTrace {
    pub fn start(namespace: Result<&Namespace>, marking: &Marking) -> (Option<Self>, Vec<Attachment>) {
        let mut attachments = Vec::new();
        let trace = namespace.and_then(|namespace| {
            namespace.run(|| {
                require_no_queue()?;
                let legacy = LegacyLog::start(namespace).transpose();
                attachments.extend(
                    legacy.as_ref().map(|result| Attachment::new(Hook::RuleTrace, "iptables-legacy", result)),
                );
                let (nft, legacy) = (NftEvents::subscribe()?, legacy.and_then(Result::ok));
                ensure!(
                    legacy.is_some()
                        || attachments.iter().any(Attachment::awaits_its_turn)
                        || !legacy_log::goes_to_the_kernel(),
                    "the trace of legacy rules would flood the kernel's log"
                );
                let marker = Marker::install(marking)?;
                Ok(Self { marker, nft, legacy, namespace: namespace.clone(), reported: 0, lost: 0 })
            })
        });
        attachments.push(Attachment::new(Hook::RuleTrace, "nftables", &trace));
        (trace.ok(), attachments)
    }

    pub const fn netns(&self) -> NetnsId {
        self.namespace.id
    }

    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        std::iter::once(self.nft.as_fd()).chain(self.legacy.as_ref().map(LegacyLog::as_fd))
    }

    pub fn drain(&mut self, outbox: &Outbox) {
        let legacy = self.legacy.as_ref().map(|log| log.pending(self.namespace.id));
        for (hits, lost) in std::iter::once(self.nft.pending(self.namespace.id)).chain(legacy) {
            self.lost += lost;
            for hit in hits {
                self.reported += 1;
                if self.reported <= MAX_HITS {
                    outbox.send(Report::Matched(Box::new(hit)));
                } else {
                    self.lost += 1;
                }
            }
        }
    }

    /// A reload that took the table away has cost an unknown number.
    pub fn lost(&self) -> u64 {
        self.lost + u64::from(self.marker.was_flushed(&self.namespace))
    }
}

fn require_no_queue() -> Result<()> {
    let queues = std::fs::read_to_string("/proc/thread-self/net/netfilter/nfnetlink_queue");
    ensure!(
        queues.unwrap_or_default().is_empty(),
        "a program uses NFQUEUE here, and removing a tracing table would drop its queued packets"
    );
    Ok(())
}

/// Undoes what killed agents did to this namespace's firewall, and says what that was. Call it inside.
pub fn sweep(namespace: &Namespace) -> Result<Vec<String>> {
    Ok([marker::sweep()?, legacy_log::sweep(namespace)?].concat())
}
