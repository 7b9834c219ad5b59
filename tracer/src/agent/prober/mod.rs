//! Opens the probes' sockets and closes each as soon as it has an answer.
//!
//! This has a thread to itself. The kernel holds back a handshake's last ACK for 200 ms, and the
//! socket must be reset before then, whatever else the agent is busy with.

mod as_proxy;
mod dns;
mod http;
mod padded;
mod socket;
mod tls;

use std::{
    collections::HashMap,
    io::{Read as _, Write as _},
    net::SocketAddr,
    os::{fd::AsFd as _, unix::net::UnixStream},
    sync::mpsc,
    thread::JoinHandle,
};

use anyhow::{Context as _, Result};
use nettrace_core::{
    model::{Aim, DnsAnswer, HttpRequest, NetnsId, Probe, ProbeId, Protocol, Question, SocketEnd},
    protocol::Report,
};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use tokio::sync::{oneshot, watch};
use tracer_ebpf::identity::Tag;

use self::socket::ProbeSocket;
use super::{
    Outbox,
    facts::listeners::{self, Owner},
    netns::Namespace,
    now_ns,
};

enum Order {
    Launch(Vec<(Probe, Option<Question>)>),
    Fetch(Vec<(Probe, HttpRequest)>),
    SendAsProxy(NetnsId, SocketAddr),
    End(Vec<ProbeId>),
    EndAll(oneshot::Sender<()>),
    Stop,
}

pub struct Prober {
    orders: mpsc::Sender<Order>,
    /// One byte for each order, so that the thread can wait for orders and sockets at once.
    waker: UnixStream,
    thread: Option<JoinHandle<()>>,
}

impl Prober {
    pub fn start(namespaces: HashMap<NetnsId, Namespace>, tag: Tag, outbox: Outbox) -> Result<Self> {
        let (orders, inbox) = mpsc::channel();
        let (waker, wakeups) = UnixStream::pair()?;
        let worker = Worker {
            namespaces,
            tag,
            outbox,
            wakeups,
            open: Vec::new(),
            proxies: HashMap::new(),
            alive: watch::Sender::new(()),
        };
        let thread =
            std::thread::Builder::new().name("prober".to_owned()).spawn(move || worker.run(&inbox))?;
        Ok(Self { orders, waker, thread: Some(thread) })
    }

    pub fn launch(&self, probes: Vec<(Probe, Option<Question>)>) {
        self.order(Order::Launch(probes));
    }

    pub fn fetch(&self, requests: Vec<(Probe, HttpRequest)>) {
        self.order(Order::Fetch(requests));
    }

    pub fn send_as_proxy(&self, netns: NetnsId, proxy: SocketAddr) {
        self.order(Order::SendAsProxy(netns, proxy));
    }

    pub fn end(&self, probes: Vec<ProbeId>) {
        self.order(Order::End(probes));
    }

    pub async fn end_all(&self) {
        let (done, wait) = oneshot::channel();
        self.order(Order::EndAll(done));
        let _ = wait.await;
    }

    /// The thread leaves only on `Stop`, so neither step can fail before that.
    fn order(&self, order: Order) {
        let _ = self.orders.send(order);
        let _ = (&self.waker).write_all(&[0]);
    }
}

impl Drop for Prober {
    fn drop(&mut self) {
        self.order(Order::Stop);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

struct Worker {
    namespaces: HashMap<NetnsId, Namespace>,
    tag: Tag,
    outbox: Outbox,
    wakeups: UnixStream,
    open: Vec<(ProbeId, ProbeSocket)>,
    /// Whose identity the TCP probes of these namespaces take.
    proxies: HashMap<NetnsId, Owner>,
    /// Real requests end when it is dropped.
    alive: watch::Sender<()>,
}

impl Worker {
    fn run(mut self, orders: &mpsc::Receiver<Order>) {
        loop {
            if !self.close_answered(PollTimeout::NONE) {
                continue;
            }
            match self.wakeups.read_exact(&mut [0]).ok().and_then(|()| orders.recv().ok()) {
                Some(Order::Launch(probes)) => {
                    for (probe, question) in probes {
                        self.launch(&probe, question);
                        self.close_answered(PollTimeout::ZERO);
                    }
                }
                Some(Order::Fetch(requests)) => {
                    for (probe, request) in requests {
                        let namespace = self.namespaces.get(&probe.source.netns).cloned();
                        let job = http::Job {
                            probe,
                            request,
                            namespace,
                            tag: self.tag,
                            outbox: self.outbox.clone(),
                        };
                        job.start(self.alive.subscribe());
                    }
                }
                Some(Order::SendAsProxy(netns, proxy)) => {
                    // Without it the probes are redirected as before, and the answer says so.
                    let owner = self
                        .namespaces
                        .get(&netns)
                        .and_then(|namespace| namespace.run(|| listeners::owner(proxy)).ok());
                    self.proxies.extend(owner.map(|owner| (netns, owner)));
                }
                Some(Order::End(probes)) => {
                    self.close(|id, socket| probes.contains(&id).then(|| (socket.abandoned(), None)));
                }
                Some(Order::EndAll(done)) => {
                    self.close(|_, socket| Some((socket.abandoned(), None)));
                    let _ = done.send(());
                }
                Some(Order::Stop) | None => return,
            }
        }
    }

    fn launch(&mut self, probe: &Probe, question: Option<Question>) {
        let namespace = self.namespaces.get(&probe.source.netns).context("its network namespace is gone");
        let proxy = self
            .proxies
            .get(&probe.source.netns)
            .filter(|_| probe.protocol == Protocol::Tcp && question.is_none());
        let entered = namespace.and_then(Namespace::enter);
        let _identity = proxy.map(as_proxy::Identity::take);
        let socket = entered.and_then(|()| {
            let socket = ProbeSocket::prepare(probe, question, &self.tag)?;
            proxy.iter().try_for_each(|proxy| socket.inner().set_mark(proxy.mark))?;
            Ok(socket)
        });
        let at_ns = now_ns();
        let end = match socket {
            Err(error) => SocketEnd::NotSent(format!("{error:#}")),
            Ok(mut socket) => {
                let sent = socket.send(probe, &self.tag);
                let from =
                    if let Aim::Reply(server) = probe.aim { Some(server) } else { socket.local_address() };
                self.outbox.send(Report::Sent { probe: probe.id, from, at_ns });
                match sent {
                    Ok(()) => return self.open.push((probe.id, socket)),
                    Err(error) => socket::end_for(&error),
                }
            }
        };
        self.outbox.send(Report::Closed { probe: probe.id, end, at_ns: now_ns() });
    }

    /// Returns whether an order is waiting.
    fn close_answered(&mut self, timeout: PollTimeout) -> bool {
        let (ids, mut watched): (Vec<ProbeId>, Vec<PollFd>) =
            self.open.iter().filter_map(|(id, socket)| Some((*id, socket.poll_entry()?))).unzip();
        watched.push(PollFd::new(self.wakeups.as_fd(), PollFlags::POLLIN));
        // After an interruption nothing is marked ready, and the caller comes back.
        let _ = poll(&mut watched, timeout);
        let mut ready: Vec<bool> = watched.iter().map(|entry| entry.any().unwrap_or(true)).collect();
        let has_order = ready.pop().unwrap_or_default();
        let answered: Vec<ProbeId> =
            ids.into_iter().zip(ready).filter_map(|(id, ready)| ready.then_some(id)).collect();
        self.close(|id, socket| answered.contains(&id).then(|| socket.answer()).flatten());
        has_order
    }

    fn close(
        &mut self,
        end_of: impl Fn(ProbeId, &mut ProbeSocket) -> Option<(SocketEnd, Option<DnsAnswer>)>,
    ) {
        self.open.retain_mut(|(probe, socket)| {
            let Some((end, answer)) = end_of(*probe, socket) else { return true };
            if let Some(answer) = answer {
                self.outbox.send(Report::Resolved { probe: *probe, answer });
            }
            self.outbox.send(Report::Closed { probe: *probe, end, at_ns: now_ns() });
            false
        });
    }
}
