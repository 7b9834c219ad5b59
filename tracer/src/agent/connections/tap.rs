//! Packet sockets that get a client's DNS datagrams and the ICMP errors that it draws.
//!
//! For a socket that sees what a device sends, the kernel copies every packet before it filters. So there is one at each
//! end of the client's veth, and each sees only what arrives there.

use std::{io::Read as _, net::IpAddr};

use anyhow::{Context as _, Result};
use nettrace_core::{
    connections::{Datagram, Ledger, LookupLedger},
    model::{DNS_PORT, FilesOf, Lookups, NetnsId},
};
use nix::{
    libc,
    sys::socket::{setsockopt, sockopt::RcvBufForce},
};
use socket2::{Domain, SockFilter, Socket, Type};

use crate::agent::{facts::resolver, inventory::Inventory, socket_options};

/// For some thousands of datagrams.
const BUFFER_BYTES: usize = 2 << 20;
const MAX_PACKET_BYTES: u16 = 4096;
/// In one poll. The kernel refills the buffer while it is read.
const MAX_PACKETS: usize = 8192;

const fn load_byte(offset: u32) -> SockFilter {
    SockFilter::new(0x30, 0, 0, offset)
}

/// Skips so many instructions if the value is equal, and so many if not.
const fn skip_if(value: u32, equal: u8, unequal: u8) -> SockFilter {
    SockFilter::new(0x15, equal, unequal, value)
}

const fn load_port(offset: u32) -> SockFilter {
    SockFilter::new(0x28, 0, 0, offset)
}

const fn keep(bytes: u16) -> SockFilter {
    SockFilter::new(0x06, 0, 0, bytes as u32)
}

/// In classic BPF, which every kernel runs: UDP port 53, and "destination unreachable". IPv4 with options, and IPv6
/// with extension headers, are left out.
const FILTER: [SockFilter; 22] = [
    load_byte(0),
    skip_if(0x45, 0, 9),
    load_byte(9),
    skip_if(17, 0, 4),
    load_port(20),
    skip_if(DNS_PORT as u32, 14, 0),
    load_port(22),
    skip_if(DNS_PORT as u32, 12, 13),
    skip_if(1, 0, 12),
    load_byte(20),
    skip_if(3, 9, 10),
    load_byte(6),
    skip_if(17, 0, 4),
    load_port(40),
    skip_if(DNS_PORT as u32, 5, 0),
    load_port(42),
    skip_if(DNS_PORT as u32, 3, 4),
    skip_if(58, 0, 3),
    load_byte(40),
    skip_if(1, 0, 1),
    keep(MAX_PACKET_BYTES),
    keep(0),
];

pub struct Tap {
    netns: NetnsId,
    inside: Socket,
    /// `None` for a client without a port on its node. The other socket then sees both ways.
    at_port: Option<Socket>,
    addresses: Vec<IpAddr>,
    lookups: LookupLedger,
}

/// On the device with this index, or with 0 on all.
fn open_socket(device: u32, only_incoming: bool) -> Result<Socket> {
    // Without a protocol it gets nothing until it is bound, and by then it has its filter.
    let socket = Socket::new(Domain::PACKET, Type::DGRAM.nonblocking(), None)
        .context("cannot open a packet socket")?;
    socket.attach_filter(&FILTER)?;
    setsockopt(&socket, RcvBufForce, &BUFFER_BYTES)?;
    socket_options::set(&socket, libc::SOL_PACKET, libc::PACKET_IGNORE_OUTGOING, only_incoming.into())?;
    socket_options::bind_to_device(&socket, device).map(|()| socket)
}

fn waiting_packets(mut socket: &Socket) -> Vec<Vec<u8>> {
    let mut buffer = [0; MAX_PACKET_BYTES as usize];
    let next = || socket.read(&mut buffer).ok().map(|length| buffer[..length].to_vec());
    std::iter::from_fn(next).take(MAX_PACKETS).collect()
}

impl Tap {
    pub fn open(inventory: &Inventory, netns: NetnsId) -> Result<Self> {
        let own = inventory.host.netns(netns);
        let devices = own.into_iter().flat_map(|own| &own.links).filter(|link| !link.addresses.is_empty());
        // A program on the port may send packets past its sockets, as netkit's do.
        let has_one_way_out = devices.count() == 1 && inventory.cilium_drops.is_none();
        let port = inventory.host.port_of(netns).filter(|_| has_one_way_out);

        let (inside, search) = inventory.namespace(netns)?.run(|| {
            let search = resolver::read(&FilesOf::Container, &[]).ok().map(|resolver| resolver.search);
            Ok((open_socket(0, port.is_some())?, search))
        })?;
        // This one comes second, so that no query is seen whose answer is not.
        let at_port = port.map(|port| open_socket(port.index, true)).transpose()?;
        let addresses =
            own.into_iter().flat_map(|own| own.addresses().map(|address| address.addr())).collect();
        Ok(Self { netns, inside, at_port, addresses, lookups: LookupLedger::new(netns, search) })
    }

    pub fn drain(&mut self, ledger: &mut Ledger, now_ms: u64) {
        let is_own = |address: IpAddr| address.is_loopback() || self.addresses.contains(&address);
        // The answers are read first, so that each one's query is among those read next.
        let received = waiting_packets(&self.inside);
        let sent = self.at_port.iter().flat_map(waiting_packets);
        for packet in sent.chain(received) {
            match Datagram::parse(&packet) {
                Some(Datagram::Dns { source, destination, message }) => {
                    self.lookups.add((source, destination), message, is_own, now_ms);
                }
                Some(Datagram::Error { client, server, failure })
                    if is_own(client) && server.port() != DNS_PORT =>
                {
                    ledger.add_datagram_error(self.netns, server, failure, now_ms);
                }
                _ => {}
            }
        }
        if socket_options::has_dropped_packets(&self.inside) {
            self.lookups.forget_pending();
        }
        self.lookups.expire(now_ms);
    }

    pub fn lookups(&self) -> Vec<Lookups> {
        self.lookups.lookups()
    }
}
