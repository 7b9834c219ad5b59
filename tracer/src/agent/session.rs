//! One collector's requests, from the greeting to the clean-up.

use std::{collections::VecDeque, time::Duration};

use anyhow::{Result, bail};
use futures_util::future::OptionFuture;
use nettrace_core::{
    model::{ConnectionScope, Poll, Query, Rates},
    protocol::{Reader, Report, Request},
};
use tokio::{
    io::AsyncRead,
    sync::oneshot,
    time::{Instant, sleep_until},
};

use super::{
    Outbox, Station,
    armed::Armed,
    connections::Observer,
    facts::{self, KnownChains},
    inventory::Inventory,
    kernel::Tracer,
    leftovers,
    netns::Namespace,
    privileges,
};

/// Until the collector names its own, which it does at once.
const FIRST_LEASE: Duration = Duration::from_mins(2);
/// Longer than the longest time-outs add up to.
const MAX_LEASE: Duration = Duration::from_hours(4);

struct Session<'a> {
    armed: Option<Armed>,
    observer: Option<Observer>,
    inventory: Inventory,
    outbox: &'a Outbox,
    watches: bool,
    lease: Duration,
    renewed: Instant,
    known_chains: KnownChains,
    /// Facts are read on another thread, so that a program that hangs cannot keep the agent from leaving.
    reading: Option<oneshot::Receiver<(Report, KnownChains)>>,
}

pub async fn run(station: Station, mut input: Reader<impl AsyncRead + Unpin>, outbox: &Outbox) -> Result<()> {
    let mut session = Session::begin(&station, outbox)?;
    let mut backlog: VecDeque<Request> = VecDeque::new();
    loop {
        // Answers go out in order.
        if let Some(request) = backlog.pop_front_if(|_| session.reading.is_none()) {
            session.obey(request).await?;
            continue;
        }
        tokio::select! {
            request = input.next() => match request? {
                None | Some(Request::Leave) => return Ok(()),
                Some(request) => backlog.push_back(request),
            },
            Some(read) = OptionFuture::from(session.reading.as_mut()) => {
                let (report, known_chains) = read?;
                (session.reading, session.known_chains) = (None, known_chains);
                outbox.send(report);
            }
            Some(news) = OptionFuture::from(session.armed.as_ref().map(Armed::has_events)) => {
                news?;
                session.armed.iter_mut().for_each(|armed| armed.drain(outbox));
            }
            () = sleep_until(session.renewed + session.lease) => bail!("the agent heard nothing from nettrace within its time limit, and left"),
        }
    }
}

impl<'a> Session<'a> {
    fn begin(station: &Station, outbox: &'a Outbox) -> Result<Self> {
        let watches = !matches!(station, Station::Outside);
        if watches {
            privileges::require()?;
        }
        if let Station::Netns(path) = station {
            Namespace::open(path)?.enter()?;
        }
        let inventory = Inventory::take(matches!(station, Station::Node))?;
        outbox.send(Report::Hello(Box::new(inventory.host.clone())));
        let (lease, renewed, known_chains) = (FIRST_LEASE, Instant::now(), KnownChains::default());
        Ok(Self {
            armed: None,
            observer: None,
            inventory,
            outbox,
            watches,
            lease,
            renewed,
            known_chains,
            reading: None,
        })
    }

    async fn obey(&mut self, request: Request) -> Result<()> {
        if matches!(request, Request::Lease(_) | Request::Arm(_) | Request::Poll(_)) {
            self.renewed = Instant::now();
        }
        let (inventory, outbox) = (&mut self.inventory, self.outbox);
        match (request, &mut self.armed) {
            (Request::Lease(seconds), _) => self.lease = Duration::from_secs(seconds).min(MAX_LEASE),
            (Request::Ask(queries), _) => self.start_reading(queries),
            (Request::Clean, _) => outbox.send(Report::Cleaned(leftovers::sweep(inventory, true)?)),
            (Request::Arm(arming), None) => {
                self.armed = Some(Armed::new(inventory, arming, self.watches, outbox)?);
            }
            (Request::TraceRules(netns), Some(armed)) => {
                outbox.send(Report::Attached(armed.trace_rules(inventory, netns)));
            }
            (Request::WatchPods(pods), Some(Armed { tracer: Some(tracer), .. })) => {
                let ports = pods.iter().filter_map(|&pod| inventory.host.port_of(pod));
                outbox.send(Report::Attached(tracer.watch(ports)));
            }
            (Request::AttachKprobes, Some(Armed { tracer, .. })) => {
                outbox.send(Report::Attached(tracer.iter_mut().flat_map(Tracer::attach_kprobes).collect()));
            }
            (Request::Probe(probes), Some(Armed { prober: Some(prober), .. })) => {
                prober.launch(probes.into_iter().map(|probe| (probe, None)).collect());
            }
            (Request::Resolve(queries), Some(Armed { prober: Some(prober), .. })) => {
                prober.launch(queries.into_iter().map(|(probe, question)| (probe, Some(question))).collect());
            }
            (Request::Fetch(requests), Some(Armed { prober: Some(prober), .. })) => prober.fetch(requests),
            (Request::SendAsProxy(netns, proxy), Some(Armed { prober: Some(prober), .. })) => {
                prober.send_as_proxy(netns, proxy);
            }
            (Request::Follow(targets), Some(Armed { tracer, watch: None, .. })) => {
                tracer.iter_mut().try_for_each(|tracer| tracer.follow_connections(&targets))?;
            }
            (Request::FollowNewFlows(namespaces), Some(armed)) => {
                armed.tracer.iter_mut().try_for_each(|tracer| tracer.follow_new_flows(&namespaces))?;
                outbox.send(Report::Attached(Vec::new()));
            }
            (Request::End(probes), Some(Armed { prober: Some(prober), .. })) => prober.end(probes),
            (Request::Follow(targets), Some(Armed { tracer: Some(tracer), watch: Some(watch), .. })) => {
                watch.expect_new_pods();
                tracer.follow(&targets)?;
            }
            (Request::Observe(scope, now_ms), _) => self.observe(scope, now_ms)?,
            (Request::Sweep, _) => self.observer.iter_mut().for_each(Observer::sweep_soon),
            (Request::CloseInterval(now_ms), _) => {
                self.observer.iter_mut().for_each(|observer| observer.close_interval(now_ms));
            }
            (Request::Poll(rates), _) => outbox.send(Report::Polled(Box::new(self.poll(rates)?))),
            (Request::FollowPackets(is_wanted), Some(Armed { tracer: Some(tracer), .. })) => {
                tracer.follow_packets(&inventory.host, is_wanted)?;
            }
            (Request::Recall(fingerprints), Some(Armed { tracer: Some(tracer), .. })) => {
                tracer.recall(fingerprints);
            }
            (Request::TraceStreams(streams), Some(armed)) => {
                armed.drain(outbox);
                outbox.send(Report::Attached(armed.trace_streams(inventory, streams)));
            }
            (Request::Flush, Some(armed)) => {
                if let Some(prober) = &armed.prober {
                    prober.end_all().await;
                }
                armed.drain(outbox);
                outbox.send(Report::Flushed { lost: armed.lost()? });
            }
            (request, _) => bail!("the collector sent a request out of turn: {request:?}"),
        }
        Ok(())
    }

    fn observe(&mut self, scope: ConnectionScope, now_ms: u64) -> Result<()> {
        match &mut self.observer {
            _ if scope == ConnectionScope::default() => self.observer = None,
            Some(observer) => observer.observe(&self.inventory, scope)?,
            None => self.observer = Some(Observer::start(&self.inventory, scope, now_ms)?),
        }
        Ok(())
    }

    fn poll(&mut self, rates: Rates) -> Result<Poll> {
        let mut poll = match &mut self.armed {
            Some(Armed { tracer: Some(tracer), watch: Some(watch), .. }) => {
                watch.poll(tracer, &mut self.inventory, rates)?
            }
            _ => Poll::default(),
        };
        if let Some(observer) = &mut self.observer {
            if poll.host.is_some() {
                observer.admit(&self.inventory)?;
            }
            observer.poll(&self.inventory, &mut poll)?;
        }
        Ok(poll)
    }

    fn start_reading(&mut self, queries: Vec<Query>) {
        let (inventory, mut known) = (self.inventory.clone(), std::mem::take(&mut self.known_chains));
        let (done, reading) = oneshot::channel();
        std::thread::spawn(move || {
            let facts = facts::answer(&inventory, &mut known, queries);
            let _ = done.send((Report::Facts(facts), known));
        });
        self.reading = Some(reading);
    }
}
