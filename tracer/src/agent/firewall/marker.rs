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
    headers::{IPIP, TCP, UDP, VXLAN_OVERHEAD},
    identity::{LABEL_OFFSET, OUTSIDE_SERIALS, Tag},
};

use super::tables;
use crate::{
    agent::{leftovers::Claim, netlink::Netlink},
    model::{Encapsulation, Link},
};

const TABLE_PREFIX: &str = "nettrace-";

/// Ahead of `raw`, at -300, and of everything else in common use.
const PRIORITY: i32 = -1000;

/// The kernel removes the table when its owner's socket closes. Before Linux 5.12 we must.
pub struct Marker {
    socket: Netlink,
    unowned_table: Option<String>,
    _claim: Claim,
}

type Match = Vec<Expressions>;

impl Marker {
    pub fn install(tag: &Tag, tunnels: &[Inside]) -> Result<Self> {
        let table = format!("{TABLE_PREFIX}{:08x}", fastrand::u32(..));
        let claim = Claim::take(&table).context("cannot claim a name for the tracing table")?;
        let create = |flags| Self::create(&table, flags, &matches(tag, tunnels));
        let (socket, unowned_table) = match create(TableFlags::Owner) {
            Ok(owner) => (owner, None),
            Err(_) => (
                create(TableFlags::empty())
                    .context("the kernel refuses a tracing table, which needs nftables")?,
                Some(table),
            ),
        };
        Ok(Self { socket, unowned_table, _claim: claim })
    }

    fn create(table: &str, flags: TableFlags, conditions: &[Match]) -> Result<Netlink> {
        let table = table.to_owned();
        let mut changes = vec![NfTablesMessage::NewTable(TableMessage {
            attributes: vec![TableAttribute::Name(table.clone()), TableAttribute::Flags(flags)],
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
            changes.extend(conditions.iter().map(|condition| {
                let expressions = condition.iter().cloned().chain(set_trace_bit()).map(Into::into).collect();
                let attributes = vec![
                    RuleAttribute::Table(table.clone()),
                    RuleAttribute::Chain(chain.to_owned()),
                    RuleAttribute::Expressions(expressions),
                ];
                NfTablesMessage::NewRule(RuleMessage { attributes })
            }));
        }

        let socket = Netlink::open(NETLINK_NETFILTER)?;
        socket.exchange(batch(changes))?;
        Ok(socket)
    }
}

impl Drop for Marker {
    fn drop(&mut self) {
        if let Some(table) = &self.unowned_table
            && let Err(error) = delete(&self.socket, table)
        {
            log::warn!("the table inet {table} stays until `nettrace cleanup`: {error:#}");
        }
    }
}

/// Removes the calling thread's namespace's tracing tables whose agents are gone, and names them.
pub fn sweep() -> Result<Vec<String>> {
    let mut removed = Vec::new();
    for table in tables::nft().into_iter().filter(|table| table.family == "inet" && is_ours(&table.name)) {
        if Claim::take(&table.name).is_ok() && super::require_no_queue().is_ok() {
            delete(&Netlink::open(NETLINK_NETFILTER)?, &table.name)?;
            removed.push(format!("the table inet {}", table.name));
        }
    }
    Ok(removed)
}

pub fn is_ours(table: &str) -> bool {
    table
        .strip_prefix(TABLE_PREFIX)
        .is_some_and(|token| token.len() == 8 && u32::from_str_radix(token, 16).is_ok())
}

fn delete(socket: &Netlink, table: &str) -> Result<()> {
    let attributes = vec![TableAttribute::Name(table.to_owned())];
    socket.exchange(batch(vec![NfTablesMessage::DeleteTable(TableMessage { attributes })]))?;
    Ok(())
}

fn batch(changes: Vec<NfTablesMessage>) -> impl Iterator<Item = (NetfilterMessage, u16)> {
    const NFTABLES_SUBSYSTEM: u16 = 10;
    let control = |message| {
        (NetfilterMessage::new(NetfilterHeader::new(Family::Unspec, 0, NFTABLES_SUBSYSTEM), message), 0)
    };
    let last = changes.len() - 1;
    let changes = changes.into_iter().enumerate().map(move |(index, change)| {
        let is_deletion = matches!(change, NfTablesMessage::DeleteTable(_));
        let flags = if is_deletion { 0 } else { NLM_F_CREATE | NLM_F_APPEND }
            | if index == last { NLM_F_ACK } else { 0 };
        (NetfilterMessage::new(NetfilterHeader::new(Family::Inet, 0, 0), change), flags)
    });
    [control(ControlMessage::BatchBegin)]
        .into_iter()
        .chain(changes)
        .chain([control(ControlMessage::BatchEnd)])
}

/// Where one kind of tunnel keeps the packet that it carries.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Inside {
    /// `None` for IPIP.
    udp_port: Option<u16>,
    /// Counted from the end of the outer IP header.
    start: usize,
}

impl Inside {
    pub fn of(link: &Link) -> Vec<Self> {
        let udp = |port, options| Self { udp_port: Some(port), start: VXLAN_OVERHEAD + options };
        match (&link.vxlan, link.geneve_port) {
            (Some(vxlan), _) => vec![udp(vxlan.port, 0)],
            // OVN and Antrea add one option of eight bytes.
            (_, Some(port)) => vec![udp(port, 0), udp(port, 8)],
            _ if link.encapsulation == Some(Encapsulation::Ipip) && !link.addresses.is_empty() => {
                vec![Self { udp_port: None, start: 0 }]
            }
            _ => Vec::new(),
        }
    }
}

/// Encapsulation clears the bit, so a probe inside a tunnel needs rules of its own.
fn matches(tag: &Tag, tunnels: &[Inside]) -> Vec<Match> {
    let mut all: Vec<Match> =
        marks(tag, 0).into_iter().map(|(protocol, mark)| [is_protocol(protocol), mark].concat()).collect();
    for &Inside { udp_port, start } in itertools::Itertools::unique(tunnels.iter()) {
        let outer = udp_port
            .map_or(is_protocol(IPIP), |port| [is_protocol(UDP), equals(2, &port.to_be_bytes())].concat());
        // Each IP version's header length, and where it names the next protocol.
        for (header, protocol_at) in [(Ipv4Hdr::LEN, 9), (Ipv6Hdr::LEN, 6)] {
            all.extend(marks(tag, start + header).into_iter().map(|(protocol, mark)| {
                [outer.clone(), mark, equals(start + protocol_at, &[protocol])].concat()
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
