//! How a packet says which trace and which probe it belongs to.
//!
//! A probe's identity is 32 bits: the trace's [`Tag`], then a serial number. TCP carries it as the
//! initial sequence number. UDP carries it in a DNS query: the serial is the query's id, and the
//! name's first label spells the tag. Choosing a sequence number takes privileges, so a SYN from an
//! outside client carries its serial as an unusual maximum segment size.

use bytemuck::{Pod, Zeroable};

/// Where the name starts in a DNS message.
pub const LABEL_OFFSET: usize = 12;

/// Serials from here up belong to outside clients.
pub const FIRST_OUTSIDE_SERIAL: u16 = 0xff00;
pub const OUTSIDE_SERIALS: u16 = 200;

/// Serials from here up to those of outside clients belong to queries for real names.
pub const FIRST_QUESTION_SERIAL: u16 = FIRST_OUTSIDE_SERIAL - QUESTION_SERIALS;
/// A power of two.
pub const QUESTION_SERIALS: u16 = 1024;

/// The half of a probe's identity that all probes of one trace share.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Tag {
    /// The first label of a UDP probe's name as it is on the wire, length byte included.
    pub label: [u8; 8],
    pub value: u32,
    /// The segment size that stands for [`FIRST_OUTSIDE_SERIAL`]. Zero without outside clients.
    pub first_mss: u32,
}

impl Tag {
    pub const fn new(value: u16) -> Self {
        const fn digit(nibble: u16) -> u8 {
            b"0123456789abcdef"[(nibble & 0xf) as usize]
        }
        let (a, b, c, d) = (digit(value >> 12), digit(value >> 8), digit(value >> 4), digit(value));
        Self { label: [7, b'n', b't', b'-', a, b, c, d], value: value as u32, first_mss: 0 }
    }

    /// Takes sizes above IPv4's minimum and below any that a real link or a clamp produces.
    pub const fn with_outside_clients(self) -> Self {
        Self { first_mss: 600 + self.value % 300, ..self }
    }

    /// The segment size by which a SYN names this probe, if it is an outside client's.
    pub const fn mss_of(&self, probe: u32) -> Option<u32> {
        match (probe & 0xffff).checked_sub(FIRST_OUTSIDE_SERIAL as u32) {
            Some(index) => Some(self.first_mss + index),
            None => None,
        }
    }

    pub const fn probe_of_mss(&self, mss: u16) -> Option<u32> {
        let index = (mss as u32).wrapping_sub(self.first_mss);
        if index < OUTSIDE_SERIALS as u32 { Some(self.probe(FIRST_OUTSIDE_SERIAL) + index) } else { None }
    }

    /// The id of a query for a real name. The tag sets it apart from those of other traces.
    pub const fn dns_id(&self, probe: u32) -> u16 {
        let [.., high, low] = (probe.wrapping_sub(FIRST_QUESTION_SERIAL as u32) ^ self.value).to_be_bytes();
        u16::from_be_bytes([high, low])
    }

    pub const fn probe_of_dns_id(&self, id: u16) -> Option<u32> {
        let index = id as u32 ^ self.value;
        if index < QUESTION_SERIALS as u32 { Some(self.probe(FIRST_QUESTION_SERIAL) + index) } else { None }
    }

    pub const fn owns(&self, probe: u32) -> bool {
        probe >> 16 == self.value
    }

    pub const fn probe(&self, serial: u16) -> u32 {
        self.value << 16 | serial as u32
    }
}
