//! Reads the sockets of the calling thread's namespace, and keeps nothing of one that works.

use std::{collections::HashMap, fs, net::SocketAddr, time::Duration};

use anyhow::Result;
use itertools::Itertools as _;
use netlink_packet_sock_diag::{
    IPPROTO_TCP, IPPROTO_UDP, TCP_CLOSE_WAIT, TCP_ESTABLISHED, TCP_FIN_WAIT1, TCP_SYN_SENT, TCP_TIME_WAIT,
    inet::{ExtensionFlags, InetResponse, StateFlags},
};
use nettrace_core::{
    connections::{Ledger, Phase, Socket},
    model::{Backlog, CallFailure, CallKey, ConnectionScope, DNS_PORT, NetnsId, PortUse, Protocol},
};

use super::{backlogs::Backlogs, intervals::Intervals, source_addresses::SourceAddresses};
use crate::agent::{facts::sockets, process_files};

/// More servers than this have few connections each.
const MAX_SERVERS: usize = 2048;

pub struct Sweep<'a> {
    pub netns: NetnsId,
    pub scope: &'a ConnectionScope,
    pub ledger: &'a mut Ledger,
    pub source_addresses: &'a mut SourceAddresses,
    pub intervals: Option<&'a mut Intervals>,
    pub now_ms: u64,
}

/// The source ports that are taken toward one server.
#[derive(Clone, Copy, Default)]
struct HeldPorts {
    open: u32,
    time_wait: u32,
}

#[derive(Default)]
struct Findings {
    backlogs: Backlogs,
    held_ports: HashMap<SocketAddr, HeldPorts>,
    /// The inode of one socket of each kind of call whose process is not known.
    unnamed: HashMap<CallKey, u32>,
}

impl Sweep<'_> {
    pub fn run(mut self) -> Result<Vec<Backlog>> {
        let mut listeners = Vec::new();
        sockets::for_each(IPPROTO_TCP, &StateFlags::LISTEN, &ExtensionFlags::empty(), |socket| {
            listeners.push(sockets::ends(&socket).0);
        })?;

        let lacks_ports =
            self.ledger.of_client(self.netns).any(|calls| calls.failures.contains_key(&CallFailure::NoPort));
        // Listing the others walks the sockets of all namespaces.
        if self.intervals.is_some() && !lacks_ports && tcp_sockets_in_use() == Some(listeners.len()) {
            return Ok(Vec::new());
        }
        let is_accepted = |own: SocketAddr| {
            listeners.iter().any(|each| {
                each.port() == own.port() && (each.ip().is_unspecified() || each.ip() == own.ip())
            })
        };
        let mut findings = Findings::default();
        let states = StateFlags::all() - StateFlags::LISTEN - StateFlags::SYN_RECV - StateFlags::CLOSE;
        sockets::for_each(IPPROTO_TCP, &states, &ExtensionFlags::INFO, |socket| {
            let (own, peer) = sockets::ends(&socket);
            if is_accepted(own) {
                self.take_servers(&socket, own, &mut findings);
            } else if self.scope.has_call(self.netns, peer) {
                self.take_clients(&socket, &mut findings);
            }
            if let Some(intervals) = &mut self.intervals {
                intervals.make_room(self.ledger);
            }
        })?;
        if self.scope.clients.contains(&self.netns) {
            self.take_datagram_sockets(&mut findings);
        }
        self.note_port_use(&findings.held_ports);
        // That reads every descriptor of every process.
        if self.intervals.is_none() {
            self.name_processes(findings.unnamed);
        }
        findings.backlogs.of(self.netns)
    }

    /// A socket has no inode until it is accepted.
    fn take_servers(&mut self, socket: &InetResponse, own: SocketAddr, findings: &mut Findings) {
        if let Some(intervals) = self.intervals.as_mut().filter(|_| socket.header.inode != 0) {
            intervals.add_open(sockets::ends(socket).1, own);
        }
        let is_queued =
            socket.header.inode == 0 && matches!(socket.header.state, TCP_ESTABLISHED | TCP_CLOSE_WAIT);
        if is_queued && self.scope.has_server(own) {
            findings
                .backlogs
                .add(own, sockets::tcp_info(socket).map_or(Duration::ZERO, |info| info.since_sent));
        }
    }

    fn take_clients(&mut self, response: &InetResponse, findings: &mut Findings) {
        let (header, (client, server)) = (&response.header, sockets::ends(response));
        if findings.held_ports.len() < MAX_SERVERS || findings.held_ports.contains_key(&server) {
            let held = findings.held_ports.entry(server).or_default();
            *(if header.state == TCP_TIME_WAIT { &mut held.time_wait } else { &mut held.open }) += 1;
        }
        let phase = match header.state {
            TCP_SYN_SENT => Phase::Connecting,
            TCP_ESTABLISHED => Phase::Open,
            // A FIN counts as one byte.
            TCP_FIN_WAIT1 if header.send_queue > 1 => Phase::Orphaned,
            _ => return,
        };
        let Some(info) = sockets::tcp_info(response) else { return };
        let key = CallKey { netns: self.netns, protocol: Protocol::Tcp, server, uid: header.uid };
        let socket = Socket { key, client, phase, info };
        if let Some(failure) = self.ledger.add(&socket, self.now_ms) {
            self.source_addresses.note_failure(&socket, failure);
        }
        self.source_addresses.note_open(&socket);
        self.note_if_unnamed(key, header.inode, findings);
    }

    /// Not every kernel can list them. Lookups have a ledger of their own.
    fn take_datagram_sockets(&mut self, findings: &mut Findings) {
        let _ =
            sockets::for_each(IPPROTO_UDP, &StateFlags::ESTABLISHED, &ExtensionFlags::empty(), |socket| {
                let server = sockets::ends(&socket).1;
                if ![0, DNS_PORT].contains(&server.port()) {
                    let key = CallKey {
                        netns: self.netns,
                        protocol: Protocol::Udp,
                        server,
                        uid: socket.header.uid,
                    };
                    self.ledger.add_datagram_socket(key);
                    self.note_if_unnamed(key, socket.header.inode, findings);
                }
            });
    }

    fn note_if_unnamed(&mut self, key: CallKey, inode: u32, findings: &mut Findings) {
        if inode != 0 && self.ledger.get_mut(key).is_some_and(|calls| calls.processes.is_empty()) {
            findings.unnamed.insert(key, inode);
        }
    }

    fn name_processes(&mut self, unnamed: HashMap<CallKey, u32>) {
        let holders = process_files::holders(unnamed.values().copied().collect());
        for (key, inode) in unnamed {
            if let Some(process) = holders.get(&inode) {
                self.ledger.name_process(key, &process.name);
            }
        }
    }

    /// Of the calls that have found no port, and of those that would not now.
    fn note_port_use(&mut self, held_ports: &HashMap<SocketAddr, HeldPorts>) {
        let setting =
            |name: &str| fs::read_to_string(format!("/proc/sys/net/ipv4/{name}")).unwrap_or_default();
        let range = setting("ip_local_port_range");
        let Some((first, last)) =
            range.split_whitespace().filter_map(|port| port.parse::<u16>().ok()).collect_tuple()
        else {
            return;
        };
        let reuses_time_wait = setting("tcp_tw_reuse").trim() == "1";
        let is_full = |held: &HeldPorts| {
            held.open + if reuses_time_wait { 0 } else { held.time_wait } > u32::from(last - first)
        };
        let netns = self.netns;
        let full = held_ports.iter().filter(|(server, held)| is_full(held) && !server.ip().is_loopback());
        let full = full.map(|(&server, _)| server).collect_vec();
        for &server in &full {
            self.ledger.add_client(netns, server);
        }
        for calls in self.ledger.of_client(netns) {
            let server = calls.key.server;
            if full.contains(&server)
                || (calls.ports.is_none() && calls.failures.contains_key(&CallFailure::NoPort))
            {
                let HeldPorts { open, time_wait } = held_ports.get(&server).copied().unwrap_or_default();
                calls.ports = Some(PortUse { first, last, open, time_wait });
            }
        }
    }
}

/// Of both families, without those in `TIME_WAIT`.
fn tcp_sockets_in_use() -> Option<usize> {
    let of_family = |suffix: &str| {
        let text = fs::read_to_string(format!("/proc/thread-self/net/sockstat{suffix}")).ok()?;
        let counts = text.lines().find_map(|line| line.strip_prefix(&format!("TCP{suffix}: inuse ")))?;
        counts.split(' ').next()?.parse::<usize>().ok()
    };
    Some(of_family("")? + of_family("6").unwrap_or(0))
}
