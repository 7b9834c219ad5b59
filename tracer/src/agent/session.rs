//! One collector's requests, from the greeting to the clean-up.

use std::{os::fd::BorrowedFd, time::Duration};

use anyhow::Result;
use futures_util::future::select_all;
use itertools::Itertools as _;
use tokio::{
    io::{AsyncRead, Interest, unix::AsyncFd},
    time::{Instant, sleep_until},
};

use super::{
    Outbox, Station, facts,
    firewall::{Marking, RuleTrace},
    inventory::Inventory,
    kernel::Tracer,
    leftovers,
    netns::Namespace,
    privileges,
    prober::Prober,
    watch::Watch,
};
use crate::{
    model::{Attachment, NetnsId, Stream},
    protocol::{Arming, Reader, Report, Request},
};

/// Longer than the longest time-outs add up to.
const MAX_LIFETIME: Duration = Duration::from_hours(4);

/// Fields drop in this order: sockets close before the hooks that watch them go.
struct Armed {
    /// A watch sends nothing.
    prober: Option<Prober>,
    watch: Option<Watch>,
    arming: Arming,
    rule_traces: Vec<RuleTrace>,
    tracer: Option<Tracer>,
}

pub async fn run(station: Station, mut input: Reader<impl AsyncRead + Unpin>, outbox: &Outbox) -> Result<()> {
    let watches = !matches!(station, Station::Outside);
    if watches {
        privileges::require()?;
    }
    if let Station::Netns(path) = &station {
        Namespace::open(path)?.enter()?;
    }
    let mut inventory = Inventory::take(matches!(station, Station::Node))?;
    outbox.send(Report::Hello(Box::new(inventory.host.clone())));

    let mut known_chains = facts::KnownChains::default();
    let mut armed: Option<Armed> = None;
    let mut deadline = Instant::now() + MAX_LIFETIME;
    loop {
        let request = tokio::select! {
            request = input.next() => request?,
            () = sleep_until(deadline) => anyhow::bail!("the collector has outstayed its time-outs"),
            ready = readable(armed.iter().flat_map(Armed::descriptors).collect()) => {
                ready?;
                if let Some(armed) = &mut armed { armed.drain(outbox); }
                continue;
            }
        };
        match (request, &mut armed) {
            (None | Some(Request::Leave), _) => return Ok(()),
            (Some(Request::Ask(queries)), _) => {
                outbox.send(Report::Facts(facts::answer(&inventory, &mut known_chains, queries)));
            }
            (Some(Request::Clean), _) => outbox.send(Report::Cleaned(leftovers::sweep(&inventory, true)?)),
            (Some(Request::Arm(arming)), None) => {
                deadline = lease(&arming);
                armed = Some(Armed::new(&inventory, arming, watches, outbox)?);
            }
            (Some(Request::TraceRules(netns)), Some(armed)) => {
                outbox.send(Report::Attached(armed.trace_rules(&inventory, netns)));
            }
            (Some(Request::WatchPods(pods)), Some(Armed { tracer: Some(tracer), .. })) => {
                outbox.send(Report::Attached(
                    tracer.watch(pods.iter().filter_map(|&pod| inventory.host.port_of(pod))),
                ));
            }
            (Some(Request::Probe(probes)), Some(Armed { prober: Some(prober), .. })) => prober.launch(probes),
            (Some(Request::End(probes)), Some(Armed { prober: Some(prober), .. })) => prober.end(probes),
            (
                Some(Request::Follow(targets)),
                Some(Armed { tracer: Some(tracer), watch: Some(watch), .. }),
            ) => {
                watch.expect_new_pods();
                tracer.follow(&targets)?;
            }
            (
                Some(Request::Poll(rates)),
                Some(Armed { tracer: Some(tracer), watch: Some(watch), arming, .. }),
            ) => {
                deadline = lease(arming);
                outbox.send(Report::Polled(Box::new(watch.poll(tracer, &mut inventory, rates)?)));
            }
            (Some(Request::TraceStreams(streams)), Some(armed)) => {
                armed.drain(outbox);
                outbox.send(Report::Attached(armed.trace_streams(&inventory, streams)));
            }
            (Some(Request::Flush), Some(armed)) => {
                if let Some(prober) = &armed.prober {
                    prober.end_all().await;
                }
                armed.drain(outbox);
                outbox.send(Report::Flushed { lost: armed.lost()? });
            }
            (Some(request), _) => anyhow::bail!("the collector sent a request out of turn: {request:?}"),
        }
    }
}

fn lease(arming: &Arming) -> Instant {
    Instant::now() + Duration::from_secs(arming.lifetime_seconds).min(MAX_LIFETIME)
}

impl Armed {
    fn new(inventory: &Inventory, arming: Arming, watches: bool, outbox: &Outbox) -> Result<Self> {
        let _burst = super::heap::Burst::begin();
        let start_prober = || Prober::start(inventory.namespaces.clone(), arming.tag(), outbox.clone());
        let prober = arming.watch.is_none().then(start_prober).transpose()?;
        let watch = arming.watch.map(|_| Watch::start()).transpose()?;
        let mut armed = Self { prober, watch, arming, rule_traces: Vec::new(), tracer: None };
        let mut attachments = Vec::new();
        if watches {
            if let Err(error) = leftovers::sweep(inventory, false) {
                log::warn!("cannot remove what a killed run has left: {error:#}");
            }
            armed.tracer = Some(Tracer::attach(&inventory.host, &armed.arming, outbox, &mut attachments)?);
            if armed.arming.rule_trace {
                attachments.extend(armed.trace_rules(inventory, inventory.host.home.id));
            }
        }
        outbox.send(Report::Attached(attachments));
        Ok(armed)
    }

    fn trace_rules(&mut self, inventory: &Inventory, netns: NetnsId) -> Vec<Attachment> {
        let links = inventory.host.netns(netns).map_or(&[][..], |netns| &netns.links);
        self.start_rule_trace(inventory, netns, &Marking::of_probes(&self.arming, links))
    }

    fn trace_streams(&mut self, inventory: &Inventory, streams: Vec<(NetnsId, Stream)>) -> Vec<Attachment> {
        self.rule_traces.clear();
        let by_netns = streams.into_iter().into_group_map().into_iter();
        by_netns
            .flat_map(|(netns, streams)| {
                self.start_rule_trace(inventory, netns, &Marking::of_streams(&streams))
            })
            .collect()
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

    fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let tracer = self.tracer.iter().filter(|_| self.watch.is_none());
        tracer.flat_map(Tracer::descriptors).chain(self.rule_traces.iter().flat_map(RuleTrace::descriptors))
    }

    /// Rule hits first: they precede the drop that they explain.
    fn drain(&mut self, outbox: &Outbox) {
        self.rule_traces.iter_mut().for_each(|trace| trace.drain(outbox));
        self.tracer.iter_mut().filter(|_| self.watch.is_none()).for_each(|tracer| tracer.drain(outbox));
    }

    fn lost(&self) -> Result<u64> {
        let in_kernel = self.tracer.as_ref().map_or(Ok(0), Tracer::lost)?;
        Ok(in_kernel + self.rule_traces.iter().map(RuleTrace::lost).sum::<u64>())
    }
}

/// Waits until any of these has something to read.
async fn readable(descriptors: Vec<BorrowedFd<'_>>) -> std::io::Result<()> {
    if descriptors.is_empty() {
        return std::future::pending().await;
    }
    // SAFETY: the borrow keeps each descriptor open for as long as it is registered.
    let register = |descriptor| unsafe { AsyncFd::register_with_interest(descriptor, Interest::READABLE) };
    let registered = descriptors.into_iter().map(register).collect::<Result<Vec<_>, _>>()?;
    select_all(registered.iter().map(|descriptor| Box::pin(descriptor.readable()))).await.0.map(drop)
}
