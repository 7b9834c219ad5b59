//! The nftables engine's trace, which covers iptables-nft too.

use std::{
    collections::HashMap,
    os::fd::{AsFd, BorrowedFd},
};

use anyhow::Result;
use netlink_packet_core::{DefaultNla, Nla as _, NlasIterator, parse_string, parse_u32_be, parse_u64_be};
use netlink_packet_netfilter::{NetfilterMessage, NetfilterMessageInner, nftables::NfTablesMessage};
use netlink_sys::protocols::NETLINK_NETFILTER;
use nettrace_core::{
    model::{Engine, Flow, NetnsId, Position, RuleHit, RuleVerdict, Table},
    packets,
};
use nix::libc;

use super::{marker, tables};
use crate::agent::netlink::Netlink;

// `enum nft_trace_attributes`
const TABLE: u16 = 1;
const CHAIN: u16 = 2;
const RULE_HANDLE: u16 = 3;
const TYPE: u16 = 4;
const VERDICT: u16 = 5;
const ID: u16 = 6;
const NETWORK_HEADER: u16 = 8;
const TRANSPORT_HEADER: u16 = 9;
const POLICY: u16 = 16;

const MAX_REMEMBERED: usize = 65_536;

pub struct NftEvents {
    socket: Netlink,
    /// Only the first message of a packet's way through a base chain has its headers.
    flows: HashMap<u32, Option<Flow>>,
}

impl NftEvents {
    pub fn subscribe() -> Result<Self> {
        let socket = Netlink::open(NETLINK_NETFILTER)?;
        socket.subscribe(Some(libc::NFNLGRP_NFTRACE.cast_unsigned()))?;
        Ok(Self { socket, flows: HashMap::new() })
    }

    pub fn pending(&mut self, netns: NetnsId) -> (Vec<RuleHit>, u64) {
        if self.flows.len() > MAX_REMEMBERED {
            self.flows.clear();
        }
        let (messages, lost) = self.socket.pending::<NetfilterMessage>();
        (messages.iter().filter_map(|message| self.hit(netns, message)).collect(), lost)
    }

    fn hit(&mut self, netns: NetnsId, message: &NetfilterMessage) -> Option<RuleHit> {
        let NetfilterMessageInner::NfTables(NfTablesMessage::Trace(attributes)) = &message.inner else {
            return None;
        };
        let bytes = |kind| value(attributes, kind);
        let number = |kind| Some(parse_u32_be(&bytes(kind)?).ok()?.cast_signed());
        let text = |kind| parse_string(&bytes(kind)?).ok();

        let id = number(ID)?.cast_unsigned();
        if let Some(network) = bytes(NETWORK_HEADER) {
            self.flows.insert(
                id,
                packets::outermost_flow(&[network, bytes(TRANSPORT_HEADER).unwrap_or_default()].concat()),
            );
        }
        let (position, verdict) = match number(TYPE)? {
            libc::NFT_TRACETYPE_POLICY => {
                (Position::Policy, number(POLICY).filter(|&policy| policy == libc::NF_DROP)?)
            }
            libc::NFT_TRACETYPE_RULE => {
                let verdict = bytes(VERDICT)?;
                let code =
                    parse_u32_be(NlasIterator::new(&verdict).next()?.ok()?.value()).ok()?.cast_signed();
                let handle = Position::Handle(parse_u64_be(&bytes(RULE_HANDLE)?).ok()?);
                (handle, Some(code).filter(|&code| code != libc::NFT_CONTINUE)?)
            }
            _ => return None,
        };
        let verdict = match verdict {
            libc::NF_ACCEPT => RuleVerdict::Accept,
            libc::NF_DROP => RuleVerdict::Drop,
            _ => RuleVerdict::Other,
        };
        let name = text(TABLE).filter(|name| !marker::is_ours(name))?;
        let table = Table {
            engine: Engine::Nft,
            family: tables::family_name(message.header.family)?.to_owned(),
            name,
        };
        let flow = (*self.flows.get(&id)?)?;
        Some(RuleHit {
            netns,
            flow,
            table,
            chain: text(CHAIN)?,
            position,
            number: None,
            verdict: Some(verdict),
        })
    }
}

impl AsFd for NftEvents {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

fn value(attributes: &[DefaultNla], kind: u16) -> Option<Vec<u8>> {
    let attribute =
        attributes.iter().find(|each| each.kind() & netlink_packet_core::NLA_TYPE_MASK == kind)?;
    let mut bytes = vec![0; attribute.value_len()];
    attribute.emit_value(&mut bytes);
    Some(bytes)
}
