//! Remembers what the node translates the source of some open connections to. If one of them fails, that shows
//! whether its address has changed.

use std::{
    collections::{HashMap, HashSet},
    net::{IpAddr, SocketAddr},
};

use nettrace_core::{
    connections::{Ledger, Phase, Socket},
    model::{CallFailure, CallKey, Flow, Host, Protocol, SourceChange},
};

use crate::agent::{facts::conntrack, links};

/// Each takes one question to conntrack.
const MAX_CONNECTIONS: usize = 512;
const MAX_FOR_ONE_SERVER: usize = 32;

type Connection = (CallKey, SocketAddr);

#[derive(Default)]
pub struct SourceAddresses {
    /// `None` for a connection whose source is not translated.
    known: HashMap<Connection, Option<Translated>>,
    /// The clients' addresses that the sweep under way has met.
    open: HashMap<CallKey, HashSet<SocketAddr>>,
    open_count: usize,
    failed: HashSet<Connection>,
}

#[derive(Clone, Copy)]
struct Translated {
    address: IpAddr,
    /// As with masquerading.
    is_nodes_own: bool,
}

impl SourceAddresses {
    pub fn note_open(&mut self, socket: &Socket) {
        if socket.phase != Phase::Open
            || socket.key.server.ip().is_loopback()
            || self.open_count >= MAX_CONNECTIONS
        {
            return;
        }
        let clients = self.open.entry(socket.key).or_default();
        if clients.len() < MAX_FOR_ONE_SERVER && clients.insert(socket.client) {
            self.open_count += 1;
        }
    }

    pub fn note_failure(&mut self, socket: &Socket, failure: CallFailure) {
        let connection = (socket.key, socket.client);
        if matches!(failure, CallFailure::Reset | CallFailure::Stalled)
            && self.known.contains_key(&connection)
        {
            self.failed.insert(connection);
        }
    }

    /// Call it after each sweep, in the node's own namespace.
    pub fn settle(&mut self, host: &Host, ledger: &mut Ledger) {
        for connection in self.failed.drain() {
            let change = self.known[&connection].and_then(|before| change_since(before, connection));
            if let Some((change, calls)) = change.zip(ledger.get_mut(connection.0)) {
                calls.source_change = Some(change);
            }
        }
        let mut earlier = std::mem::take(&mut self.known);
        for (key, clients) in self.open.drain() {
            for connection in clients.into_iter().map(|client| (key, client)) {
                let translated = earlier.remove(&connection).unwrap_or_else(|| {
                    let address = source_of(connection).filter(|&address| address != connection.1.ip())?;
                    Some(Translated { address, is_nodes_own: host.netns.has(address) })
                });
                self.known.insert(connection, translated);
            }
        }
        self.open_count = 0;
    }
}

fn source_of((key, client): Connection) -> Option<IpAddr> {
    let flow = Flow { protocol: Protocol::Tcp, source: client, destination: key.server };
    conntrack::translated(flow).ok().map(|flow| flow.source.ip())
}

/// If the server's first word on the new address is a reset, conntrack forgets the connection at once.
fn change_since(before: Translated, connection: Connection) -> Option<SourceChange> {
    let after = source_of(connection);
    let has_changed = if let Some(after) = after {
        after != before.address
    } else {
        let links = links::read().ok()?;
        before.is_nodes_own
            && links.iter().flat_map(|(link, _)| &link.addresses).all(|own| own.addr() != before.address)
    };
    has_changed.then_some(SourceChange { before: before.address, after })
}
