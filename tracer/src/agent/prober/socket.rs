//! One probe's socket: an ordinary one, made to carry the probe's identity.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    os::fd::{AsFd as _, AsRawFd as _},
    time::Duration,
};

use anyhow::{Context as _, Result};
use nettrace_core::{
    model::{DnsAnswer, Probe, Protocol, Question, SocketEnd, SourceKind, Style},
    packets::dns_query,
};
use nix::{
    errno::Errno,
    libc,
    poll::{PollFd, PollFlags},
};
use socket2::{Domain, Socket, Type};
use tracer_ebpf::identity::Tag;

use super::{dns::DnsExchange, padded};
use crate::agent::socket_options;

pub struct ProbeSocket {
    socket: Socket,
    style: Style,
    dns: Option<DnsExchange>,
}

impl ProbeSocket {
    /// Does everything that can fail for reasons of our own.
    pub fn prepare(probe: &Probe, question: Option<Question>, tag: &Tag) -> Result<Self> {
        let kind = if probe.protocol == Protocol::Tcp { Type::STREAM } else { Type::DGRAM };
        let socket = Socket::new(Domain::for_address(probe.to), kind.nonblocking(), None)
            .context("cannot open a socket")?;
        if probe.protocol == Protocol::Tcp && !matches!(probe.style, Style::Padded(_) | Style::RawSyn) {
            match tag.mss_of(probe.id.0) {
                Some(mss) => socket.set_tcp_mss(mss).context("cannot set the segment size")?,
                // An outside client may not, and its query is worth sending unmarked.
                None if probe.source.kind == SourceKind::Here => {}
                None => choose_sequence(&socket, probe.id.0).context("cannot choose the sequence number")?,
            }
            // Left to choose, `connect()` may take over a port in TIME_WAIT, and with it that connection's
            // sequence numbers. If no port is free, it is still worth a try.
            let any = if probe.to.is_ipv6() { IpAddr::from([0_u8; 16]) } else { IpAddr::from([0_u8; 4]) };
            let _ = socket.bind(&SocketAddr::new(any, probe.source_port.unwrap_or(0)).into());
        }
        if let Style::Ttl(ttl) = probe.style {
            if probe.to.is_ipv6() {
                socket.set_unicast_hops_v6(ttl.into())
            } else {
                socket.set_ttl_v4(ttl.into())
            }?;
        }
        if matches!(probe.style, Style::Syn | Style::Ttl(_)) && probe.protocol == Protocol::Tcp {
            // The last ACK is delayed, and closing sends a reset in its place.
            socket.set_tcp_quickack(false)?;
            socket.set_linger(Some(Duration::ZERO))?;
        }
        let dns = (probe.style == Style::DnsQuery).then(|| DnsExchange::new(probe, question, tag));
        Ok(Self { socket, style: probe.style, dns })
    }

    pub fn send(&mut self, probe: &Probe, tag: &Tag) -> io::Result<()> {
        match self.style {
            Style::Observed(_) => Err(io::Error::other("a real packet is not sent again")),
            Style::Padded(size) => padded::send(&self.socket, probe, size),
            Style::RawSyn => padded::send(&self.socket, probe, 0),
            _ if probe.protocol == Protocol::Tcp => match self.socket.connect(&probe.to.into()) {
                Err(error) if error.raw_os_error() == Some(libc::EINPROGRESS) => Ok(()),
                result => result,
            },
            _ => {
                self.socket.connect(&probe.to.into())?;
                match &mut self.dns {
                    Some(dns) => dns.send(&self.socket),
                    None => {
                        self.socket.send(&dns_query(tag, probe.id.0).map_err(io::Error::other)?).map(drop)
                    }
                }
            }
        }
    }

    pub const fn inner(&self) -> &Socket {
        &self.socket
    }

    pub fn into_inner(self) -> Socket {
        self.socket
    }

    /// `None` if the kernel gave up before it picked one.
    pub fn local_address(&self) -> Option<SocketAddr> {
        self.socket.local_addr().ok()?.as_socket().filter(|own| !own.ip().is_unspecified())
    }

    /// `None` if no answer can come to the socket itself.
    pub fn poll_entry(&self) -> Option<PollFd<'_>> {
        let events = match self.style {
            Style::Ttl(_) if self.socket.r#type().is_ok_and(|kind| kind == Type::DGRAM) => PollFlags::POLLIN,
            Style::Syn | Style::Connect | Style::Ttl(_) | Style::Http => PollFlags::POLLOUT,
            Style::DnsQuery if self.dns.as_ref().is_some_and(|dns| !dns.is_sent) => PollFlags::POLLOUT,
            Style::DnsQuery | Style::Datagram => PollFlags::POLLIN,
            Style::Padded(_) | Style::RawSyn | Style::Observed(_) => return None,
        };
        Some(PollFd::new(self.socket.as_fd(), events))
    }

    /// For a socket that has polled ready. `None` while a DNS answer is still to come.
    pub fn answer(&mut self) -> Option<(SocketEnd, Option<DnsAnswer>)> {
        match (self.socket.take_error(), &mut self.dns) {
            (Ok(Some(error)) | Err(error), _) => Some((end_for(&error), None)),
            (Ok(None), None) => Some((SocketEnd::Answered { full_size: self.full_size() }, None)),
            (Ok(None), Some(dns)) => match dns.advance(&self.socket) {
                Ok(answer) => Some((SocketEnd::Answered { full_size: None }, Some(answer?))),
                Err(error) => Some((end_for(&error), None)),
            },
        }
    }

    /// A DNS server that took the connection was reached, though it has not answered the query.
    pub fn abandoned(&self) -> SocketEnd {
        let is_connected = self.socket.r#type().is_ok_and(|kind| kind == Type::STREAM)
            && self.dns.as_ref().is_some_and(|dns| dns.is_sent);
        if is_connected { SocketEnd::Answered { full_size: None } } else { SocketEnd::Abandoned }
    }

    /// From the agreed segment size, so that both ends' MTUs and any clamp on the way count.
    fn full_size(&self) -> Option<u32> {
        const HAS_TIMESTAMPS: u8 = 1;
        const OPTIONS_FIELD: usize = 5;
        let mut info = [0_u8; 8];
        let mut length: libc::socklen_t = 8;
        // SAFETY: the kernel writes at most `length` bytes of `struct tcp_info` to `info`.
        unsafe {
            libc::getsockopt(
                self.socket.as_raw_fd(),
                libc::IPPROTO_TCP,
                libc::TCP_INFO,
                info.as_mut_ptr().cast(),
                &raw mut length,
            )
        };
        let ip_header = if self.local_address()?.is_ipv6() { 40 } else { 20 };
        let tcp_header = if info[OPTIONS_FIELD] & HAS_TIMESTAMPS == 0 { 20 } else { 32 };
        Some(ip_header + tcp_header + self.socket.tcp_mss().ok()?)
    }
}

pub fn end_for(error: &io::Error) -> SocketEnd {
    match error.raw_os_error().map(Errno::from_raw) {
        Some(Errno::ECONNREFUSED) => SocketEnd::Refused,
        // The server took the connection and reset it before we looked.
        Some(Errno::ECONNRESET | Errno::EPIPE) => SocketEnd::Answered { full_size: None },
        Some(errno) => SocketEnd::Failed(errno.desc().to_owned()),
        None => SocketEnd::NotSent(error.to_string()),
    }
}

fn choose_sequence(socket: &Socket, sequence: u32) -> io::Result<()> {
    const SEND_QUEUE: i32 = 2;
    const OFF_WITHOUT_WINDOW_PROBE: i32 = -1;
    let steps = [
        (libc::TCP_REPAIR, 1),
        (libc::TCP_REPAIR_QUEUE, SEND_QUEUE),
        (libc::TCP_QUEUE_SEQ, sequence.cast_signed()),
        (libc::TCP_REPAIR, OFF_WITHOUT_WINDOW_PROBE),
    ];
    steps
        .into_iter()
        .try_for_each(|(option, value)| socket_options::set(socket, libc::IPPROTO_TCP, option, value))
}
