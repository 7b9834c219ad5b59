//! The table that sets the trace bit on our packets. It gives no verdicts and uses no conntrack.

use anyhow::{Context as _, Result};
use netlink_packet_core::{NLM_F_ACK, NLM_F_APPEND, NLM_F_CREATE};
use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterProtoFamily as Family,
    nftables::{
        Bitwise, ChainAttribute, ChainMessage, Cmp, DataAttribute, Expressions, Hook, HookNumber, Immediate,
        InetHookNumber, Meta, MetaKey, NfTablesMessage, Operator, Payload, Register, RuleAttribute,
        RuleMessage, TableAttribute, TableFlags, TableMessage,
    },
    none::ControlMessage,
};
use netlink_sys::protocols::NETLINK_NETFILTER;
use network_types::{
    ip::{Ipv4Hdr, Ipv6Hdr},
    udp::UdpHdr,
};
use tracer_ebpf::{
    headers::{TCP, UDP, VXLAN_OVERHEAD},
    identity::{LABEL_OFFSET, OUTSIDE_SERIALS, Tag},
};

use crate::agent::netlink::Netlink;

pub const TABLE_PREFIX: &str = "nettrace-";

/// Ahead of `raw`, at -300, and of everything else in common use.
const PRIORITY: i32 = -1000;

/// The kernel removes the table when this socket closes.
pub struct Marker {
    _owner: Netlink,
}

type Match = Vec<Expressions>;

impl Marker {
    pub fn install(tag: &Tag, tunnel_ports: &[u16]) -> Result<Self> {
        let table = format!("{TABLE_PREFIX}{:08x}", fastrand::u32(..));
        let mut changes = vec![NfTablesMessage::NewTable(TableMessage {
            attributes: vec![TableAttribute::Name(table.clone()), TableAttribute::Flags(TableFlags::Owner)],
        })];
        for (chain, hook) in
            [("prerouting", InetHookNumber::PreRouting), ("output", InetHookNumber::LocalOut)]
        {
            let hook = vec![Hook::Number(HookNumber::Inet(hook)), Hook::Priority(PRIORITY.cast_unsigned())];
            let attributes = vec![
                ChainAttribute::Table(table.clone()),
                ChainAttribute::Name(chain.to_owned()),
                ChainAttribute::Type("filter".to_owned()),
                ChainAttribute::Hook(hook),
            ];
            changes.push(NfTablesMessage::NewChain(ChainMessage { attributes }));
            changes.extend(matches(tag, tunnel_ports).into_iter().map(|condition| {
                let expressions = condition.into_iter().chain(set_trace_bit()).map(Into::into).collect();
                let attributes = vec![
                    RuleAttribute::Table(table.clone()),
                    RuleAttribute::Chain(chain.to_owned()),
                    RuleAttribute::Expressions(expressions),
                ];
                NfTablesMessage::NewRule(RuleMessage { attributes })
            }));
        }

        let owner = Netlink::open(NETLINK_NETFILTER)?;
        owner
            .exchange(batch(changes))
            .context("the kernel refuses a tracing table, which needs nftables and Linux 5.12")?;
        Ok(Self { _owner: owner })
    }
}

fn batch(changes: Vec<NfTablesMessage>) -> impl Iterator<Item = (NetfilterMessage, u16)> {
    const NFTABLES_SUBSYSTEM: u16 = 10;
    let control = |message| {
        (NetfilterMessage::new(NetfilterHeader::new(Family::Unspec, 0, NFTABLES_SUBSYSTEM), message), 0)
    };
    let last = changes.len() - 1;
    let changes = changes.into_iter().enumerate().map(move |(index, change)| {
        let flags = NLM_F_CREATE | NLM_F_APPEND | if index == last { NLM_F_ACK } else { 0 };
        (NetfilterMessage::new(NetfilterHeader::new(Family::Inet, 0, 0), change), flags)
    });
    [control(ControlMessage::BatchBegin)]
        .into_iter()
        .chain(changes)
        .chain([control(ControlMessage::BatchEnd)])
}

/// Encapsulation clears the bit, so a probe inside a tunnel needs rules of its own.
fn matches(tag: &Tag, tunnel_ports: &[u16]) -> Vec<Match> {
    let mut all: Vec<Match> =
        marks(tag, 0).into_iter().map(|(protocol, mark)| [is_protocol(protocol), mark].concat()).collect();
    for port in itertools::Itertools::unique(tunnel_ports.iter()) {
        // Each IP version's header length, and where it names the next protocol.
        for (header, protocol_at) in [(Ipv4Hdr::LEN, 9), (Ipv6Hdr::LEN, 6)] {
            all.extend(marks(tag, VXLAN_OVERHEAD + header).into_iter().map(|(protocol, mark)| {
                let outer = [is_protocol(UDP), equals(2, &port.to_be_bytes())].concat();
                [outer, mark, equals(VXLAN_OVERHEAD + protocol_at, &[protocol])].concat()
            }));
        }
    }
    all
}

/// The ways to be ours, for a transport header this far into the outermost one.
fn marks(tag: &Tag, start: usize) -> Vec<(u8, Match)> {
    const SYN: u8 = 0x02;
    const RESET: u8 = 0x04;
    let (sequence, acknowledgement, flags, options) = (start + 4, start + 8, start + 13, start + 20);
    let has_flag = |any_of: u8| {
        let mask = Expressions::Bitwise(vec![
            Bitwise::SourceRegister(Register::Reg1),
            Bitwise::DestinationRegister(Register::Reg1),
            Bitwise::Length(1),
            Bitwise::Mask(DataAttribute::Value(vec![any_of])),
            Bitwise::Xor(DataAttribute::Value(vec![0])),
        ]);
        vec![load(flags, 1), mask, compare(Operator::NotEqual, &[0])]
    };
    let tag_bytes = &tag.value.to_be_bytes()[2..];
    let mut marks = vec![
        (TCP, [equals(sequence, tag_bytes), has_flag(SYN)].concat()),
        (TCP, [equals(acknowledgement, tag_bytes), has_flag(SYN | RESET)].concat()),
        (UDP, equals(start + UdpHdr::LEN + LABEL_OFFSET, &tag.label)),
    ];
    if tag.first_mss != 0 {
        let option = |mss: u32| (0x0204_0000 + mss).to_be_bytes();
        let in_range = vec![
            load(options, 4),
            compare(Operator::GreatherThanEqual, &option(tag.first_mss)),
            compare(Operator::LessThan, &option(tag.first_mss + u32::from(OUTSIDE_SERIALS))),
        ];
        marks.push((TCP, [has_flag(SYN), in_range].concat()));
    }
    marks
}

fn is_protocol(protocol: u8) -> Match {
    let load =
        Expressions::Meta(vec![Meta::Key(MetaKey::L4Proto), Meta::DestinationRegister(Register::Reg1)]);
    vec![load, compare(Operator::Equal, &[protocol])]
}

fn equals(offset: usize, bytes: &[u8]) -> Match {
    vec![load(offset, bytes.len()), compare(Operator::Equal, bytes)]
}

#[expect(clippy::cast_possible_truncation, reason = "header sizes")]
fn load(offset: usize, length: usize) -> Expressions {
    const TRANSPORT_HEADER: u32 = 2;
    Expressions::Payload(vec![
        Payload::DestinationRegister(Register::Reg1),
        Payload::Base(TRANSPORT_HEADER),
        Payload::Offset(offset as u32),
        Payload::Len(length as u32),
    ])
}

fn compare(operator: Operator, bytes: &[u8]) -> Expressions {
    let value = Cmp::Data(DataAttribute::Value(bytes.to_vec()));
    Expressions::Cmp(vec![Cmp::SourceRegister(Register::Reg1), Cmp::Op(operator), value])
}

fn set_trace_bit() -> [Expressions; 2] {
    let one = Immediate::Data(DataAttribute::Value(vec![1]));
    [
        Expressions::Immediate(vec![Immediate::DestinationRegister(Register::Reg1), one]),
        Expressions::Meta(vec![Meta::Key(MetaKey::NftraceBit), Meta::SourceRegister(Register::Reg1)]),
    ]
}
