//! Which firewall tables exist in the calling thread's namespace, asked in ways that create none.

use anyhow::Result;
use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily as Family,
    nftables::{
        DataAttribute, ExpressionAttribute, Expressions, GenAttribute, GenMessage, Immediate, ListAttribute,
        NfTablesMessage, RuleAttribute, RuleMessage, TableAttribute, TableMessage, Verdict, VerdictAttribute,
    },
};
use netlink_sys::protocols::NETLINK_NETFILTER;
use nettrace_core::model::{Engine, Table};

use super::{marker, untyped};
use crate::agent::netlink::{Netlink, attribute};

const NF_DROP: u32 = 0;

const FAMILIES: [(Family, &str); 6] = [
    (Family::ARP, "arp"),
    (Family::IPv4, "ip"),
    (Family::IPv6, "ip6"),
    (Family::Inet, "inet"),
    (Family::Bridge, "bridge"),
    (Family::NetDev, "netdev"),
];

pub fn family_name(family: Family) -> Option<&'static str> {
    FAMILIES.iter().find(|(each, _)| *each == family).map(|(_, name)| *name)
}

pub fn family(name: &str) -> Option<Family> {
    FAMILIES.iter().find(|(_, each)| *each == name).map(|(family, _)| *family)
}

/// Without nettrace's own.
pub fn all() -> Vec<Table> {
    nft().into_iter().filter(|table| !marker::is_ours(&table.name)).chain(legacy()).collect()
}

/// A kernel without nftables has no such tables, so that failure is an empty list.
pub fn nft() -> Vec<Table> {
    let tables = dump(Family::Unspec, NfTablesMessage::GetTable(TableMessage { attributes: Vec::new() }));
    let nft = tables.into_iter().flatten().filter_map(|(family, message)| {
        let NfTablesMessage::NewTable(table) = message else { return None };
        let name = attribute!(table.attributes, TableAttribute::Name(name) => name.clone())?;
        Some(Table { engine: Engine::Nft, family: family_name(family)?.to_owned(), name })
    });
    nft.collect()
}

/// It changes with every change to nftables.
pub fn generation() -> Option<u32> {
    let request = NfTablesMessage::GetGen(GenMessage { attributes: Vec::new() });
    let request = NetfilterMessage::new(NetfilterHeader::new(Family::Unspec, 0, 0), request);
    let answer = Netlink::open(NETLINK_NETFILTER).ok()?.request(request).ok()?.pop()?;
    let NetfilterMessageInner::NfTables(NfTablesMessage::NewGen(answer)) = answer.inner else { return None };
    attribute!(answer.attributes, GenAttribute::Id(id) => *id)
}

pub fn chain_count(table: &Table) -> Option<u32> {
    let all =
        dump(family(&table.family)?, NfTablesMessage::GetTable(TableMessage { attributes: Vec::new() }))
            .ok()?;
    all.into_iter().find_map(|(_, message)| {
        let NfTablesMessage::NewTable(found) = message else { return None };
        attribute!(found.attributes, TableAttribute::Name(name) => name)
            .filter(|&name| *name == table.name)?;
        attribute!(found.attributes, TableAttribute::Use(chains) => *chains)
    })
}

/// The table and the name of each chain that is wanted.
pub fn chains(is_wanted: impl Fn(&Table, &str) -> bool) -> Result<Vec<(Table, String)>> {
    let request = untyped::Message::new(untyped::message::NEW_CHAIN + 1, 0);
    let chain = |message: untyped::Message| {
        of_message(&message)
            .zip(message.text(untyped::attribute::CHAIN_NAME))
            .filter(|(table, name)| is_wanted(table, name))
    };
    Ok(Netlink::open(NETLINK_NETFILTER)?.dump_some(request, chain)?)
}

/// The table that it is about. `None` for nettrace's own.
pub fn of_message(message: &untyped::Message) -> Option<Table> {
    let name = message.text(untyped::attribute::TABLE).filter(|name| !marker::is_ours(name))?;
    Some(Table {
        engine: Engine::Nft,
        family: family_name((*message.bytes.first()?).into())?.to_owned(),
        name,
    })
}

pub fn legacy() -> Vec<Table> {
    let of_family = |family: &str| {
        let names = std::fs::read_to_string(format!("/proc/thread-self/net/{family}_tables_names"))
            .unwrap_or_default();
        let table =
            |name: &str| Table { engine: Engine::Legacy, family: family.to_owned(), name: name.to_owned() };
        names.lines().map(table).collect::<Vec<_>>()
    };
    [of_family("ip"), of_family("ip6")].concat()
}

/// Each rule's chain and handle, in the order in which the rules are printed.
pub fn handles(table: &Table, chain: Option<&str>) -> Result<Vec<(String, u64)>> {
    let handles = rules(table, chain)?.filter_map(|rule| {
        let chain = attribute!(rule.attributes, RuleAttribute::Chain(chain) => chain.clone())?;
        Some((chain, attribute!(rule.attributes, RuleAttribute::Handle(handle) => *handle)?))
    });
    Ok(handles.collect())
}

/// Whether a rule has an expression of one of these kinds. Not if the table cannot be read.
pub fn uses(table: &Table, kinds: &[&str]) -> bool {
    let is_wanted = |part: &ExpressionAttribute| match part {
        ExpressionAttribute::Name(name) => kinds.contains(&name.as_str()),
        _ => false,
    };
    rules(table, None).into_iter().flatten().any(|rule| expressions(&rule).any(is_wanted))
}

/// The chain of each rule that may drop or reject. To iptables, REJECT is one target among others.
pub fn refusing_chains(table: &Table) -> impl Iterator<Item = String> {
    let drop = Immediate::Data(DataAttribute::Verdict(vec![VerdictAttribute::Code(Verdict::Other(NF_DROP))]));
    let refuses = move |part: &ExpressionAttribute| match part {
        ExpressionAttribute::Name(name) => name == "reject" || name == "target",
        ExpressionAttribute::Data(Expressions::Immediate(operands)) => operands.contains(&drop),
        _ => false,
    };
    let refusing =
        rules(table, None).into_iter().flatten().filter(move |rule| expressions(rule).any(&refuses));
    refusing.filter_map(|rule| attribute!(rule.attributes, RuleAttribute::Chain(chain) => chain.clone()))
}

/// The names and the operands of them all.
fn expressions(rule: &RuleMessage) -> impl Iterator<Item = &ExpressionAttribute> {
    let all = attribute!(rule.attributes, RuleAttribute::Expressions(all) => all).into_iter().flatten();
    all.filter_map(|each| if let ListAttribute::Element(parts) = each { Some(parts) } else { None }).flatten()
}

fn rules(table: &Table, chain: Option<&str>) -> Result<impl Iterator<Item = RuleMessage>> {
    let mut attributes = vec![RuleAttribute::Table(table.name.clone())];
    attributes.extend(chain.map(|chain| RuleAttribute::Chain(chain.to_owned())));
    let request = NfTablesMessage::GetRule(RuleMessage { attributes });
    let answers = dump(family(&table.family).unwrap_or(Family::Unspec), request)?.into_iter();
    Ok(answers.filter_map(
        |(_, message)| if let NfTablesMessage::NewRule(rule) = message { Some(rule) } else { None },
    ))
}

fn dump(family: Family, request: NfTablesMessage) -> Result<Vec<(Family, NfTablesMessage)>> {
    let answers = Netlink::open(NETLINK_NETFILTER)?
        .dump(NetfilterMessage::new(NetfilterHeader::new(family, 0, 0), request))?;
    let answers = answers.into_iter().filter_map(|answer| match answer.inner {
        NetfilterMessageInner::NfTables(message) => Some((answer.header.family, message)),
        _ => None,
    });
    Ok(answers.collect())
}
