//! What real sockets show that no probe does: a client without ports, a server that accepts nothing, a stall.

use std::net::{IpAddr, SocketAddr};

use itertools::Itertools as _;

use super::{Blame, Cause, Conclusion, Mechanism, Standing};
use crate::{
    case::{
        Case,
        dependencies::{self, Client, Dependency, State},
    },
    model::{
        Backlog, CallFailure, Calls, Fact, LookupFailure, Peer, Period, PortUse, Query, ServerProcess,
        SourceChange, TransferLimit,
    },
    path::{Trace, fetches},
    recording::Mode,
};

pub const RECEIVE_BUFFERS: &str = "net/ipv4/tcp_rmem";
/// Enough to tell the odd one from the usual.
const MAX_SIBLINGS: usize = 2;
const MAX_SLOW_CLIENTS: usize = 4;

pub enum ConnectionFault<'a> {
    Calls(Dependency<'a>, CallsFault<'a>),
    /// A server on this node leaves its connections in the accept queue.
    NotAccepting(&'a str, &'a Backlog),
    /// Its transfers are limited by its own window, and its receive buffers are smaller than its siblings'.
    SmallWindow {
        client: Client<'a>,
        window: u32,
        own: &'a str,
        usual: &'a str,
    },
}

pub enum CallsFault<'a> {
    NoPorts(Client<'a>, PortUse),
    /// This node changed the source address of connections that were open.
    SourceChanged(&'a str, SourceChange),
    /// The address is in a node's range of pods, and no pod has it.
    DeletedPod(SocketAddr),
    /// The address is among the ClusterIPs, and no Service has it.
    DeletedService(SocketAddr),
    Stalled,
    /// Only inside the cluster would the loss of its answers have been seen.
    Silent {
        is_inside: bool,
    },
    UnknownName,
    /// They fail or wait, and their sockets do not show why.
    Unexplained,
}

pub fn conclude<'a>(trace: &'a Trace<'a>) -> Vec<Conclusion<'a>> {
    let case = &trace.whole.case;
    let sums = case.recording.real_connections();
    let backlogs = sums.flat_map(|(node, sums)| sums.backlogs.iter().map(move |each| (node, each)));
    let mut faults = backlogs.map(|(node, each)| ConnectionFault::NotAccepting(node, each)).collect_vec();
    let has_server_fault = !faults.is_empty();
    let all = dependencies::all(case);
    for dependency in all.iter().cloned() {
        match check(case, &dependency, &all) {
            // The server's side says more of the same.
            Some(CallsFault::Silent { .. }) if has_server_fault && case.service().is_some() => {}
            fault => faults.extend(fault.map(|fault| ConnectionFault::Calls(dependency, fault))),
        }
    }
    faults.extend(
        slow_clients(trace).into_iter().filter_map(|(client, window)| small_window(case, client, window)),
    );
    let conclusions = faults.into_iter().map(|fault| {
        let journeys = trace.parts().flat_map(|part| &part.case.journeys);
        let unsent = journeys.filter(|journey| match fault {
            ConnectionFault::Calls(_, CallsFault::NoPorts(client, _)) => {
                let source = &journey.probe.source;
                (source.host.as_str(), source.netns) == client && journey.error_without_packet().is_some()
            }
            _ => false,
        });
        let probes = unsent.map(|journey| journey.probe.id).collect();
        Conclusion::new(case, Mechanism::Connections(fault), probes)
    });
    conclusions.collect()
}

fn check<'a>(case: &Case<'a>, dependency: &Dependency<'a>, all: &[Dependency]) -> Option<CallsFault<'a>> {
    if let Some(fault) = dependency.calls.iter().find_map(|&(node, calls)| of_the_clients_node(node, calls)) {
        return Some(fault);
    }
    Some(match dependency.state() {
        State::Working | State::Idle | State::Unconfirmed => return None,
        // One look at a socket cannot tell how long it means to wait.
        State::Waiting if case.setup.mode == Mode::Trace => return None,
        State::Unresolved(LookupFailure::Unknown) => CallsFault::UnknownName,
        State::Failing(failure)
            if failure != CallFailure::Unanswered
                && let Some(fault) =
                    dependency.worst_calls().and_then(|(_, calls)| deleted(case, calls.key.server)) =>
        {
            fault
        }
        State::Failing(CallFailure::Stalled) => CallsFault::Stalled,
        State::Failing(CallFailure::Unanswered)
            if !dependency.still_answers() && !may_wait_for_proxy(dependency, all) =>
        {
            CallsFault::Silent { is_inside: dependency.servers().all(|server| is_inside(case, server.ip())) }
        }
        State::Waiting | State::Failing(_) | State::Unresolved(_) => CallsFault::Unexplained,
    })
}

fn is_inside(case: &Case, address: IpAddr) -> bool {
    let peer = case.recording.connections.peers.get(&address);
    address.is_loopback()
        || case.recording.owners(address).next().is_some()
        || matches!(peer, Some(Peer::Service { .. } | Peer::Pod { .. }))
}

/// Whether another user in the same pod cannot get its own calls through. A sidecar acknowledges a request either way.
fn may_wait_for_proxy(dependency: &Dependency, all: &[Dependency]) -> bool {
    let Some((node, own)) = dependency.worst_calls() else { return false };
    let stuck = all
        .iter()
        .filter(|each| matches!(each.state(), State::Failing(failure) if failure != CallFailure::Unanswered));
    stuck.flat_map(|each| &each.calls).any(|&(host, other)| {
        (host, other.key.netns) == (node, own.key.netns) && other.key.uid != own.key.uid
    })
}

fn of_the_clients_node<'a>(node: &'a str, calls: &Calls) -> Option<CallsFault<'a>> {
    let no_ports = calls.ports.map(|ports| CallsFault::NoPorts((node, calls.key.netns), ports));
    no_ports.or(calls.source_change.map(|change| CallsFault::SourceChanged(node, change)))
}

/// A node keeps some addresses of its range for itself, so that node must have an agent to say that none has it.
fn deleted<'a>(case: &Case, server: SocketAddr) -> Option<CallsFault<'a>> {
    let (address, recording) = (server.ip(), case.recording);
    let mut nodes = case.cluster().nodes.iter();
    let node = nodes.find(|node| node.pod_ranges.iter().any(|range| range.contains(&address)));
    match recording.connections.peers.get(&address).filter(|_| recording.owners(address).next().is_none())? {
        Peer::VacantClusterIp => Some(CallsFault::DeletedService(server)),
        Peer::Other if recording.is_live(&node?.name) => Some(CallsFault::DeletedPod(server)),
        _ => None,
    }
}

/// Those whose real connections or whose requests were limited by their own window, with its size.
fn slow_clients<'a>(trace: &'a Trace<'a>) -> Vec<(Client<'a>, u32)> {
    let sums = trace.whole.case.recording.real_connections();
    let of_calls = sums
        .flat_map(|(node, sums)| sums.calls.iter().map(move |calls| ((node, calls.key.netns), calls.limit)));
    let of_requests = fetches(&trace.steps).map(|fetch| {
        let source = &fetch.journey.probe.source;
        ((source.host.as_str(), source.netns), fetch.result.limit)
    });
    let limited = of_calls.chain(of_requests).filter_map(|(client, limit)| match limit? {
        TransferLimit::ClientWindow(window) => Some((client, window)),
        _ => None,
    });
    limited.unique_by(|(client, _)| *client).take(MAX_SLOW_CLIENTS).collect()
}

/// Other pods for a pod, and other nodes for a node.
fn siblings<'a>(case: &Case<'a>, client: Client<'a>) -> Vec<Client<'a>> {
    let is_node = case.recording.host(client.0).is_some_and(|host| host.netns.id == client.1);
    let hosts = case.recording.known_hosts().sorted_by_key(|&(name, _)| name != client.0);
    let all = hosts.flat_map(|(name, host)| {
        let alike = host.namespaces().filter(move |netns| (netns.id == host.netns.id) == is_node);
        alike.map(move |netns| (name, netns.id))
    });
    all.filter(|&other| other != client).take(MAX_SIBLINGS).collect()
}

/// What must be read before the sockets are diagnosed, with the host to ask.
pub fn queries(trace: &Trace) -> Vec<(String, Query)> {
    let clients = slow_clients(trace).into_iter().map(|(client, _)| client);
    let all = clients.flat_map(|client| siblings(&trace.whole.case, client).into_iter().chain([client]));
    all.map(|(node, netns)| (node.to_owned(), Query::Settings { netns, device: None })).collect()
}

fn small_window<'a>(case: &Case<'a>, client: Client<'a>, window: u32) -> Option<ConnectionFault<'a>> {
    let buffers =
        |(node, netns): Client| match case.recording.fact(node, &Query::Settings { netns, device: None })? {
            Fact::Settings(settings) => settings.get(RECEIVE_BUFFERS).map(String::as_str),
            _ => None,
        };
    let largest = |buffers: &str| buffers.rsplit(' ').next()?.parse::<u64>().ok();
    let own = buffers(client)?;
    let usual = siblings(case, client).into_iter().filter_map(buffers).all_equal_value().ok()?;
    // The window takes at least a quarter of the buffer. If it is smaller, something else holds it down.
    let is_the_limit = largest(own)? < largest(usual)? && largest(own)? <= 4 * u64::from(window);
    is_the_limit.then_some(ConnectionFault::SmallWindow { client, window, own, usual })
}

impl ServerProcess {
    pub(crate) const fn is_out_of_files(&self) -> bool {
        self.open_files >= self.file_limit
    }
}

impl<'a> ConnectionFault<'a> {
    pub fn blame(&self) -> Blame<'a> {
        match self {
            Self::NotAccepting(node, backlog) => {
                let is_out_of_files = backlog.holder.as_ref().is_some_and(ServerProcess::is_out_of_files);
                let cause = if is_out_of_files { Cause::FileLimit } else { Cause::SilentBackend };
                Blame::on(node, cause).key(backlog.server).of_server(backlog.server)
            }
            Self::SmallWindow { client, own, .. } => {
                Blame::on(client.0, Cause::Slow).key((RECEIVE_BUFFERS, own))
            }
            Self::Calls(dependency, fault) => {
                let of_server = |cause: Cause| Blame::elsewhere(cause).key(&dependency.to);
                let clients_nodes = dependency.troubled_clients().into_iter().map(|(node, _)| node);
                match *fault {
                    CallsFault::NoPorts(client, _) => Blame::on(client.0, Cause::PortsExhausted).key(client),
                    CallsFault::SourceChanged(node, change) => {
                        Blame::on(node, Cause::SourceChanged).key(change.before)
                    }
                    CallsFault::DeletedPod(_) => of_server(Cause::DeletedPod),
                    CallsFault::DeletedService(_) => of_server(Cause::NoSuchService),
                    CallsFault::Stalled => {
                        of_server(Cause::ConnectionStalled).involving(clients_nodes).located()
                    }
                    CallsFault::Silent { is_inside } => of_server(Cause::SilentBackend).proven_if(is_inside),
                    CallsFault::UnknownName => of_server(Cause::DnsNameUnknown),
                    CallsFault::Unexplained => {
                        of_server(Cause::ConnectionStalled).standing(Standing::Unclear)
                    }
                }
            }
        }
    }

    /// Whether it names a mechanism that no packet shows. The others only say what became of the connections, and
    /// yield to whatever the packets show.
    pub const fn outweighs_packets(&self) -> bool {
        match self {
            Self::Calls(_, fault) => {
                matches!(
                    fault,
                    CallsFault::NoPorts(..)
                        | CallsFault::SourceChanged(..)
                        | CallsFault::DeletedPod(_)
                        | CallsFault::DeletedService(_)
                )
            }
            Self::NotAccepting(_, backlog) => {
                matches!(&backlog.holder, Some(holder) if holder.is_out_of_files())
            }
            Self::SmallWindow { .. } => true,
        }
    }

    /// The addresses whose clients it affects.
    pub fn servers(&self) -> Vec<SocketAddr> {
        match self {
            Self::Calls(dependency, _) => dependency.servers().collect(),
            Self::NotAccepting(_, backlog) => vec![backlog.server],
            Self::SmallWindow { .. } => Vec::new(),
        }
    }

    pub fn period(&self) -> Option<Period> {
        if let Self::Calls(dependency, _) = self { dependency.period() } else { None }
    }
}
