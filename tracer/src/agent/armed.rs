//! All that an agent has attached to its node. Dropping it removes that.

use std::os::fd::BorrowedFd;

use anyhow::Result;
use futures_util::future::select_all;
use itertools::Itertools as _;
use nettrace_core::{
    model::{Attachment, NetnsId, Stream},
    protocol::{Arming, Report},
};
use tokio::io::{Interest, unix::AsyncFd};

use super::{
    Outbox,
    firewall::{Marking, RuleTrace},
    inventory::Inventory,
    kernel::Tracer,
    leftovers,
    prober::Prober,
    watch::Watch,
};

pub struct Armed {
    /// A watch sends nothing.
    pub prober: Option<Prober>,
    pub watch: Option<Watch>,
    arming: Arming,
    rule_traces: Vec<RuleTrace>,
    pub tracer: Option<Tracer>,
}

impl Armed {
    pub fn new(inventory: &Inventory, arming: Arming, watches: bool, outbox: &Outbox) -> Result<Self> {
        let start_prober = || Prober::start(inventory.namespaces.clone(), arming.tag(), outbox.clone());
        let prober = arming.watch.is_none().then(start_prober).transpose()?;
        let watch = arming.watch.map(|_| Watch::start(arming.is_monitor)).transpose()?;
        let mut armed = Self { prober, watch, arming, rule_traces: Vec::new(), tracer: None };
        let mut attachments = Vec::new();
        if watches {
            if let Err(error) = leftovers::sweep(inventory, false) {
                log::warn!("cannot remove what a killed run has left: {error:#}");
            }
            armed.tracer = Some(Tracer::attach(&inventory.host, &armed.arming, outbox, &mut attachments)?);
            if armed.arming.rule_trace {
                attachments.extend(armed.trace_rules(inventory, inventory.host.netns.id));
            }
        }
        outbox.send(Report::Attached(attachments));
        Ok(armed)
    }

    pub fn trace_rules(&mut self, inventory: &Inventory, netns: NetnsId) -> Vec<Attachment> {
        // One for streams may be running there.
        self.rule_traces.retain(|trace| trace.netns() != netns);
        let links = inventory.host.netns(netns).map_or(&[][..], |netns| &netns.links);
        self.start_rule_trace(inventory, netns, &Marking::of_probes(&self.arming, links))
    }

    pub fn trace_streams(
        &mut self,
        inventory: &Inventory,
        streams: Vec<(NetnsId, Stream)>,
    ) -> Vec<Attachment> {
        let mut watch = self.watch.take();
        let restart = || {
            self.rule_traces.clear();
            let by_netns = streams.into_iter().into_group_map().into_iter();
            by_netns
                .flat_map(|(netns, streams)| {
                    self.start_rule_trace(inventory, netns, &Marking::of_streams(&streams))
                })
                .collect()
        };
        let attachments = match &mut watch {
            Some(watch) => watch.with_own_change(restart),
            None => restart(),
        };
        self.watch = watch;
        attachments
    }

    fn start_rule_trace(
        &mut self,
        inventory: &Inventory,
        netns: NetnsId,
        marking: &Marking,
    ) -> Vec<Attachment> {
        let (trace, attachments) = RuleTrace::start(inventory.namespace(netns), marking);
        self.rule_traces.extend(trace);
        attachments
    }

    /// Waits until there is something to drain.
    pub async fn has_events(&self) -> std::io::Result<()> {
        readable(self.descriptors().collect()).await
    }

    fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let tracer = self.tracer.iter().filter(|_| self.watch.is_none());
        tracer.flat_map(Tracer::descriptors).chain(self.rule_traces.iter().flat_map(RuleTrace::descriptors))
    }

    /// Rule hits first: they precede the drop that they explain.
    pub fn drain(&mut self, outbox: &Outbox) {
        self.rule_traces.iter_mut().for_each(|trace| trace.drain(outbox));
        self.tracer.iter_mut().filter(|_| self.watch.is_none()).for_each(|tracer| tracer.drain(outbox));
    }

    pub fn lost(&self) -> Result<u64> {
        let in_kernel = self.tracer.as_ref().map_or(Ok(0), Tracer::lost)?;
        Ok(in_kernel + self.rule_traces.iter().map(RuleTrace::lost).sum::<u64>())
    }
}

impl Drop for Armed {
    /// Sockets close before the hooks that watch them go. The hooks then wait for the kernel side by side.
    fn drop(&mut self) {
        self.prober = None;
        let rule_traces = std::mem::take(&mut self.rule_traces);
        std::thread::scope(|scope| {
            scope.spawn(|| drop(rule_traces));
            self.tracer.take().into_iter().for_each(Tracer::detach);
        });
    }
}

async fn readable(descriptors: Vec<BorrowedFd<'_>>) -> std::io::Result<()> {
    if descriptors.is_empty() {
        return std::future::pending().await;
    }
    // SAFETY: the borrow keeps each descriptor open for as long as it is registered.
    let register = |descriptor| unsafe { AsyncFd::register_with_interest(descriptor, Interest::READABLE) };
    let registered = descriptors.into_iter().map(register).collect::<Result<Vec<_>, _>>()?;
    select_all(registered.iter().map(|descriptor| Box::pin(descriptor.readable()))).await.0.map(drop)
}
