//! The table that sets the trace bit on our packets. It gives no verdicts and uses no conntrack.

use std::io;

use anyhow::{Context as _, Result};
use netlink_packet_core::{NLM_F_ACK, NLM_F_APPEND, NLM_F_CREATE};
use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterProtoFamily as Family,
    nftables::{
        ChainAttribute, ChainMessage, DataAttribute, Expressions, Hook, HookNumber, Immediate, Meta, MetaKey,
        NfTablesMessage, Register, RuleAttribute, RuleMessage, TableAttribute, TableFlags, TableMessage,
    },
    none::ControlMessage,
};
use netlink_sys::protocols::NETLINK_NETFILTER;

use super::{matches::Marking, tables};
use crate::agent::{leftovers::Claim, netlink::Netlink, netns::Namespace};

const TABLE_PREFIX: &str = "nettrace-";

/// The kernel removes the table when its owner's socket closes. Before Linux 5.12 we must.
pub struct Marker {
    socket: Netlink,
    unowned_table: Option<String>,
    _claim: Claim,
}

impl Marker {
    pub fn install(marking: &Marking) -> Result<Self> {
        let table = format!("{TABLE_PREFIX}{:08x}", fastrand::u32(..));
        let claim = Claim::take(&table).context("cannot claim a name for the tracing table")?;
        let create = |flags| Self::create(&table, flags, marking);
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

    /// `nft flush ruleset` spares only a table that has an owner.
    pub fn was_flushed(&self, namespace: &Namespace) -> bool {
        let is_gone = |name: &String| Ok(!tables::nft().iter().any(|table| table.name == *name));
        self.unowned_table.as_ref().is_some_and(|name| namespace.run(|| is_gone(name)).unwrap_or(false))
    }

    fn create(table: &str, flags: TableFlags, marking: &Marking) -> Result<Netlink> {
        let table = table.to_owned();
        let mut changes = vec![NfTablesMessage::NewTable(TableMessage {
            attributes: vec![TableAttribute::Name(table.clone()), TableAttribute::Flags(flags)],
        })];
        for &(chain, hook, priority) in marking.hooks {
            let conditions = marking.at(hook);
            let hook = vec![Hook::Number(HookNumber::Inet(hook)), Hook::Priority(priority.cast_unsigned())];
            let attributes = vec![
                ChainAttribute::Table(table.clone()),
                ChainAttribute::Name(chain.to_owned()),
                ChainAttribute::Type("filter".to_owned()),
                ChainAttribute::Hook(hook),
            ];
            changes.push(NfTablesMessage::NewChain(ChainMessage { attributes }));
            changes.extend(conditions.map(|condition| {
                let expressions = condition.into_iter().chain(set_trace_bit()).map(Into::into).collect();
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
            && error.kind() != io::ErrorKind::NotFound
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

fn delete(socket: &Netlink, table: &str) -> io::Result<()> {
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

fn set_trace_bit() -> [Expressions; 2] {
    let one = Immediate::Data(DataAttribute::Value(vec![1]));
    [
        Expressions::Immediate(vec![Immediate::DestinationRegister(Register::Reg1), one]),
        Expressions::Meta(vec![Meta::Key(MetaKey::NftraceBit), Meta::SourceRegister(Register::Reg1)]),
    ]
}
