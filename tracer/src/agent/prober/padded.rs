//! A SYN from a raw socket, as a rule as large as a full data packet. The server's kernel ignores the padding and answers, and
//! ours resets that answer, so the application sees nothing. For the way back it is a SYN-ACK, which the client's kernel resets.

use std::{
    io,
    net::{IpAddr, SocketAddr},
};

use etherparse::PacketBuilder;
use nettrace_core::model::{Aim, Probe, Style};
use nix::libc;
use socket2::{Domain, Socket, Type};

/// `holder` is a TCP socket that keeps the source port from being given to anyone else.
pub fn send(holder: &Socket, probe: &Probe, size: u32) -> io::Result<()> {
    const TTL: u8 = 64;
    let domain = Domain::for_address(probe.to);
    let from = match probe.aim {
        Aim::Reply(server) => server,
        _ => reserve_source(holder, probe)?,
    };

    let ip = match (from.ip(), probe.to.ip()) {
        (IpAddr::V4(from), IpAddr::V4(to)) => PacketBuilder::ipv4(from.octets(), to.octets(), TTL),
        (IpAddr::V6(from), IpAddr::V6(to)) => PacketBuilder::ipv6(from.octets(), to.octets(), TTL),
        _ => return Err(io::Error::other("the addresses are of different families")),
    };
    let syn = ip.tcp(from.port(), probe.to.port(), probe.id.0, u16::MAX).syn();
    // What it acknowledges must be no probe's identity.
    let syn = if matches!(probe.aim, Aim::Reply(_)) { syn.ack(!probe.id.0) } else { syn };
    let padding = vec![0; (size as usize).saturating_sub(syn.size(0))];
    let mut packet = Vec::new();
    syn.write(&mut packet, &padding).map_err(io::Error::other)?;

    // With its own header, a packet is neither fragmented nor held to a cached path MTU.
    let raw = Socket::new(domain, Type::RAW.nonblocking(), Some(libc::IPPROTO_RAW.into()))?;
    if let mark @ 1.. = holder.mark()? {
        raw.set_mark(mark)?;
    }
    raw.bind(&SocketAddr::new(from.ip(), 0).into())?;
    raw.send_to(&packet, &SocketAddr::new(probe.to.ip(), 0).into()).map(drop)
}

fn reserve_source(holder: &Socket, probe: &Probe) -> io::Result<SocketAddr> {
    // Connecting a datagram socket sends nothing, but makes the kernel choose the source address.
    let chooser = Socket::new(Domain::for_address(probe.to), Type::DGRAM, None)?;
    // A socket load balancer would rewrite the real port's address.
    chooser
        .connect(&if probe.style == Style::RawSyn { (probe.to.ip(), 1).into() } else { probe.to }.into())?;
    let address_of =
        |socket: &Socket| socket.local_addr()?.as_socket().ok_or_else(|| io::Error::other("not IP"));
    holder.bind(&SocketAddr::new(address_of(&chooser)?.ip(), 0).into())?;
    address_of(holder)
}
