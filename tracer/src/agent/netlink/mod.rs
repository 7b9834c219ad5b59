//! Blocking netlink requests, in the namespace where the socket was opened.

mod generic;

use std::{
    io,
    os::fd::{AsFd, BorrowedFd},
};

use netlink_packet_core::{
    NLM_F_ACK, NLM_F_DUMP, NLM_F_REQUEST, NetlinkBuffer, NetlinkDeserializable, NetlinkHeader,
    NetlinkMessage, NetlinkPayload, NetlinkSerializable,
};
use netlink_sys::{Socket, SocketAddr};
use nix::{
    libc,
    sys::socket::{setsockopt, sockopt::RcvBufForce},
};

pub use self::generic::Family;

/// A router with full BGP tables is refused quickly instead of read slowly.
const MAX_DUMP: usize = 100_000;
const DATAGRAM_BYTES: usize = 64 << 10;
const SUBSCRIPTION_BYTES: usize = 32 << 20;

pub struct Netlink(Socket);

impl Netlink {
    pub fn open(protocol: isize) -> io::Result<Self> {
        let mut socket = Socket::new(protocol)?;
        socket.bind_auto()?;
        socket.connect(&SocketAddr::new(0, 0))?;
        Ok(Self(socket))
    }

    /// Makes room for bursts of notifications, and joins their multicast group if they have one.
    pub fn subscribe(&self, group: Option<u32>) -> io::Result<()> {
        setsockopt(&self.0, RcvBufForce, &SUBSCRIPTION_BYTES)?;
        group.map_or(Ok(()), |group| self.0.add_membership(group))
    }

    pub fn dump<M: NetlinkSerializable + NetlinkDeserializable>(&self, message: M) -> io::Result<Vec<M>> {
        self.exchange([(message, NLM_F_DUMP)])
    }

    /// For tables that can be too large to hold. The limit is on what is kept.
    pub fn dump_some<M: NetlinkSerializable + NetlinkDeserializable, T>(
        &self,
        message: M,
        keep: impl FnMut(M) -> Option<T>,
    ) -> io::Result<Vec<T>> {
        self.send([(message, NLM_F_DUMP)])?;
        self.answers(keep)
    }

    pub fn request<M: NetlinkSerializable + NetlinkDeserializable>(&self, message: M) -> io::Result<Vec<M>> {
        self.exchange([(message, NLM_F_ACK)])
    }

    /// Sends messages with their flags as one datagram. Exactly one must ask for an ack or a dump.
    pub fn exchange<M: NetlinkSerializable + NetlinkDeserializable>(
        &self,
        messages: impl IntoIterator<Item = (M, u16)>,
    ) -> io::Result<Vec<M>> {
        self.send(messages)?;
        self.answers(Some)
    }

    fn send<M: NetlinkSerializable>(&self, messages: impl IntoIterator<Item = (M, u16)>) -> io::Result<()> {
        let mut datagram = Vec::new();
        for (message, flags) in messages {
            let mut message =
                NetlinkMessage::new(NetlinkHeader::default(), NetlinkPayload::InnerMessage(message));
            message.header.flags = NLM_F_REQUEST | flags;
            message.finalize();
            let start = datagram.len();
            datagram.resize(start + message.buffer_len(), 0);
            message.serialize(&mut datagram[start..]);
        }
        self.0.send(&datagram, 0).map(drop)
    }

    fn answers<M: NetlinkDeserializable, T>(
        &self,
        mut keep: impl FnMut(M) -> Option<T>,
    ) -> io::Result<Vec<T>> {
        let mut answers = Vec::new();
        loop {
            for message in self.receive(0)? {
                match message?.payload {
                    NetlinkPayload::InnerMessage(answer) => answers.extend(keep(answer)),
                    NetlinkPayload::Error(error) if error.code.is_some() => return Err(error.to_io()),
                    NetlinkPayload::Done(done) if done.code < 0 => {
                        return Err(io::Error::from_raw_os_error(-done.code));
                    }
                    _ => return Ok(answers),
                }
            }
            if answers.len() > MAX_DUMP {
                return Err(io::Error::other(format!("the table has more than {MAX_DUMP} entries")));
            }
        }
    }

    /// The notifications that are waiting, and how many times some were lost.
    pub fn pending<M: NetlinkDeserializable>(&self) -> (Vec<M>, u64) {
        let mut messages = Vec::new();
        let lost = self.for_each_pending(|_, message| messages.push(message));
        (messages, lost)
    }

    /// The same one at a time, each with the port of the socket whose request has caused it, or zero.
    pub fn for_each_pending<M: NetlinkDeserializable>(&self, mut take: impl FnMut(u32, M)) -> u64 {
        let (mut taken, mut lost) = (0, 0);
        while taken < MAX_DUMP {
            match self.receive(libc::MSG_DONTWAIT) {
                Ok(messages) => {
                    for message in messages {
                        taken += 1;
                        match message.map(NetlinkMessage::into_parts) {
                            Ok((header, NetlinkPayload::InnerMessage(message))) => {
                                take(header.port_number, message);
                            }
                            Ok(_) => {}
                            Err(_) => lost += 1,
                        }
                    }
                }
                Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => lost += 1,
                Err(_) => break,
            }
        }
        lost
    }

    fn receive<M: NetlinkDeserializable>(
        &self,
        flags: i32,
    ) -> io::Result<Vec<io::Result<NetlinkMessage<M>>>> {
        let mut datagram = Vec::with_capacity(DATAGRAM_BYTES);
        self.0.recv(&mut datagram, flags)?;
        let mut rest = datagram.as_slice();
        let mut messages = Vec::new();
        while let Ok(length) = NetlinkBuffer::new_checked(rest).map(|buffer| buffer.length() as usize) {
            messages.push(NetlinkMessage::deserialize(&rest[..length]).map_err(io::Error::other));
            rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
        }
        Ok(messages)
    }
}

impl AsFd for Netlink {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// The value of the first attribute that matches a pattern.
macro_rules! attribute {
    ($attributes:expr, $pattern:pat => $value:expr) => {
        $attributes.iter().find_map(|attribute| if let $pattern = attribute { Some($value) } else { None })
    };
}
pub(super) use attribute;
