//! One DNS query and its answer, over a socket that never blocks.

use std::io::{self, ErrorKind, Read as _};

use nettrace_core::{
    dns::message,
    model::{DnsAnswer, Probe, Protocol, Question},
    packets::tagged_question,
};
use nix::libc::MSG_NOSIGNAL;
use socket2::Socket;
use tracer_ebpf::identity::Tag;

pub struct DnsExchange {
    id: u16,
    question: Question,
    protocol: Protocol,
    pub is_sent: bool,
    /// Over TCP, the answer's length and as much of it as has come.
    received: Vec<u8>,
}

impl DnsExchange {
    /// Without a question it asks for a name that holds the tag.
    pub fn new(probe: &Probe, question: Option<Question>, tag: &Tag) -> Self {
        let [.., high, low] = probe.id.0.to_be_bytes();
        let (id, question) = match question {
            Some(question) => (tag.dns_id(probe.id.0), question),
            None => (u16::from_be_bytes([high, low]), tagged_question(tag)),
        };
        Self { id, question, protocol: probe.protocol, is_sent: false, received: Vec::new() }
    }

    pub fn send(&mut self, socket: &Socket) -> io::Result<()> {
        let mut query = message::query(self.id, &self.question).map_err(io::Error::other)?;
        if self.protocol == Protocol::Tcp {
            query.splice(..0, u16::try_from(query.len()).map_err(io::Error::other)?.to_be_bytes());
        }
        self.is_sent = true;
        socket.send_with_flags(&query, MSG_NOSIGNAL).map(drop)
    }

    /// For a socket that has polled ready. `None` while more is to come.
    pub fn advance(&mut self, mut socket: &Socket) -> io::Result<Option<DnsAnswer>> {
        if !self.is_sent {
            return self.send(socket).map(|()| None);
        }
        let mut buffer = vec![0; u16::MAX.into()];
        let length = match socket.read(&mut buffer) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(None),
            result => result?,
        };
        let read = |bytes: &[u8]| message::answer(bytes, self.id, &self.question, self.protocol);
        if self.protocol == Protocol::Udp {
            return Ok(Some(read(&buffer[..length])));
        }
        self.received.extend(&buffer[..length]);
        let whole = self
            .received
            .split_first_chunk()
            .and_then(|(&size, rest)| rest.get(..u16::from_be_bytes(size).into()));
        let cut_off = || {
            DnsAnswer::Malformed(format!("the connection ended after {} bytes of it", self.received.len()))
        };
        Ok(whole.map(read).or_else(|| (length == 0).then(cut_off)))
    }
}
