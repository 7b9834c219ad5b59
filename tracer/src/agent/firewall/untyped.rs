//! The messages of nftables as plain bytes.

use std::io;

use netlink_packet_core::{
    NetlinkDeserializable, NetlinkHeader, NetlinkSerializable, NlasIterator, parse_string,
};

pub const NFTABLES: u16 = 10;

/// The kernel's numbers for messages. Each `GET` is the one after its `NEW`, and each `DEL` the one after that.
pub mod message {
    pub const NEW_TABLE: u16 = 0;
    pub const NEW_CHAIN: u16 = 3;
    pub const NEW_RULE: u16 = 6;
    pub const NEW_SET: u16 = 9;
    pub const NEW_ELEMENTS: u16 = 12;
    /// It ends the notifications of one commit.
    pub const NEW_GENERATION: u16 = 15;
}

/// And for attributes, with the ways to nested ones.
pub mod attribute {
    pub const TABLE: u16 = 1;
    /// A set's name, or a rule's chain.
    pub const NAME: u16 = 2;
    pub const CHAIN_NAME: u16 = 3;
    pub const RULE_HANDLE: u16 = 3;
    pub const EXPRESSIONS: u16 = 4;
    pub const RULE_COMMENT: u16 = 7;
    pub const SET_ID: u16 = 10;
    /// The later ones of a set are the kernel's own.
    pub const LAST_OF_SET: u16 = 15;
    pub const ELEMENTS: u16 = 3;
    pub const PROCESS_ID: u16 = 2;
    pub const PROCESS_NAME: u16 = 3;
    pub const LIST_ITEM: u16 = 1;
    /// From an `immediate` expression's data, or from an element.
    pub const TO_CHAIN: &[u16] = &[2, 2, 2];
    /// From an element.
    pub const TO_VERDICT: &[u16] = &[2, 2];
}

/// Untyped, so that nothing is lost that a library does not know.
#[derive(Clone)]
pub struct Message {
    pub kind: u16,
    pub bytes: Vec<u8>,
}

impl Message {
    pub fn new(kind: u16, family: u8) -> Self {
        Self { kind: NFTABLES << 8 | kind, bytes: vec![family, 0, 0, 0] }
    }

    pub fn with(mut self, kind: u16, value: &[u8]) -> Self {
        self.bytes.extend(encoded(kind, value));
        self
    }

    pub fn with_own(self, other: &Self, is_kept: impl Fn(u16) -> bool) -> Self {
        let kept = attributes(other.body()).filter(|&(kind, _)| is_kept(kind));
        kept.fold(self, |message, (kind, value)| message.with(kind, value))
    }

    pub fn text(&self, kind: u16) -> Option<String> {
        parse_string(nested(self.body(), &[kind])?).ok()
    }

    pub fn body(&self) -> &[u8] {
        self.bytes.get(4..).unwrap_or_default()
    }
}

impl NetlinkSerializable for Message {
    fn message_type(&self) -> u16 {
        self.kind
    }

    fn buffer_len(&self) -> usize {
        self.bytes.len()
    }

    fn serialize(&self, buffer: &mut [u8]) {
        buffer.copy_from_slice(&self.bytes);
    }
}

impl NetlinkDeserializable for Message {
    type Error = io::Error;

    fn deserialize(header: &NetlinkHeader, payload: &[u8]) -> io::Result<Self> {
        Ok(Self { kind: header.message_type, bytes: payload.to_vec() })
    }
}

pub fn encoded(kind: u16, value: &[u8]) -> Vec<u8> {
    let length = u16::try_from(4 + value.len()).unwrap_or(u16::MAX);
    let padding = &[0; 3][..value.len().next_multiple_of(4) - value.len()];
    [&length.to_ne_bytes(), &kind.to_ne_bytes(), value, padding].concat()
}

pub fn attributes(bytes: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    NlasIterator::new(bytes).map_while(Result::ok).map(|each| {
        let (kind, length) = (each.kind(), usize::from(each.length()));
        (kind, &each.into_inner()[4..length])
    })
}

pub fn nested<'a>(bytes: &'a [u8], path: &[u16]) -> Option<&'a [u8]> {
    path.iter().try_fold(bytes, |bytes, &wanted| Some(attributes(bytes).find(|&(kind, _)| kind == wanted)?.1))
}
