//! How a DNS query for a real name is recognised, though it has no room for a mark of ours.
//!
//! The agents are told how the names begin, which no search domain changes. A query is one of the
//! trace's if it asks such a name and its id is one of the trace's: see [`crate::identity::Tag::dns_id`].
#![expect(clippy::inline_always, reason = "the verifier cannot follow structs returned by calls")]

use bytemuck::{Pod, Zeroable};
use network_types::udp::UdpHdr;

use crate::{
    headers::{Bytes, Layer, UDP},
    identity::LABEL_OFFSET,
};

/// How many names one trace can ask.
pub const MAX_NAMES: usize = 6;
pub const PORT: u16 = 53;
pub const TLS_PORT: u16 = 853;
pub const PREFIX_BYTES: usize = 8;

/// The first bytes of a name, as they are on the wire.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct NamePrefix {
    pub bytes: u64,
    /// Zero for one that is not in use.
    pub mask: u64,
}

impl NamePrefix {
    pub fn of(name: &str) -> Self {
        let labels = name.split('.').filter(|label| !label.is_empty());
        let wire = labels.flat_map(|label| [label.len().to_le_bytes()[0]].into_iter().chain(label.bytes()));
        // The root is one zero byte, which too many datagrams have. So its type and class count too: NS and IN.
        let root: &[u8] = if name == "." { &[0, 0, 2, 0, 1] } else { &[] };
        let wire = wire.chain(root.iter().copied());
        let (mut bytes, mut mask) = ([0; PREFIX_BYTES], [0; PREFIX_BYTES]);
        for (index, byte) in wire.take(PREFIX_BYTES).enumerate() {
            (bytes[index], mask[index]) = (byte, u8::MAX);
        }
        Self { bytes: u64::from_ne_bytes(bytes), mask: u64::from_ne_bytes(mask) }
    }

    pub const fn length(self) -> usize {
        self.mask.count_ones() as usize / 8
    }

    #[inline(always)]
    pub const fn begins(self, message: &Message) -> bool {
        self.mask != 0 && message.name_start & self.mask == self.bytes
    }
}

/// The start of a datagram, read as DNS.
#[derive(Clone, Copy, Debug)]
pub struct Message {
    pub id: u16,
    pub is_response: bool,
    name_start: u64,
}

impl Message {
    /// A header and the shortest question.
    pub const SHORTEST: usize = UdpHdr::LEN + LABEL_OFFSET + 7;

    #[inline(always)]
    pub fn at(bytes: &(impl Bytes + ?Sized), layer: &Layer) -> Option<Self> {
        if layer.protocol != UDP {
            return None;
        }
        let [high, low, flags] = bytes.read(layer.payload + UdpHdr::LEN)?;
        let name_start = u64::from_ne_bytes(bytes.read(layer.payload + UdpHdr::LEN + LABEL_OFFSET)?);
        Some(Self { id: u16::from_be_bytes([high, low]), is_response: flags & 0x80 != 0, name_start })
    }
}

/// By a datagram's source port and the two bytes of flags.
#[inline(always)]
pub const fn is_error(source_port: u16, [first, second]: [u8; 2]) -> bool {
    source_port == PORT && first & 0x80 != 0 && second.trailing_zeros() < 4
}
