//! Lists a part of a large nftables table.
//!
//! `nft` fetches every set of a table to print one chain, and kube-proxy makes one for each Service. So the part
//! is copied, as the kernel gives it, into an empty network namespace, and `nft` prints that.

use std::collections::HashMap;

use anyhow::{Context as _, Result, ensure};
use netlink_packet_core::{NLM_F_ACK, NLM_F_APPEND, NLM_F_CREATE};
use netlink_sys::protocols::NETLINK_NETFILTER;
use nettrace_core::model::Table;
use nix::sched::{CloneFlags, unshare};

use super::{
    listing, tables,
    untyped::{Message, NFTABLES, attribute, attributes, encoded, message, nested},
};
use crate::agent::netlink::Netlink;

const MAX_CHAINS: usize = 1000;

/// What has been fetched so far. Names are as the kernel has them, with a zero at the end.
struct Excerpt<'a> {
    socket: Netlink,
    family: u8,
    table: Vec<u8>,
    mention: &'a str,
    chains: Vec<Vec<u8>>,
    sets: Vec<Vec<u8>>,
    /// Sets with their elements, each before the first rule that uses it.
    contents: Vec<Message>,
    handles: HashMap<String, Vec<u64>>,
}

/// The text of these chains and of all that they lead to, and the handles that their rules have in the real table. Of a
/// named map of verdicts, only the elements are kept whose chain or comment holds `mention`.
pub fn read(table: &Table, chains: &[&str], mention: &str) -> Result<(String, HashMap<String, Vec<u64>>)> {
    let with_zero = |name: &str| [name.as_bytes(), &[0]].concat();
    let mut excerpt = Excerpt {
        socket: Netlink::open(NETLINK_NETFILTER)?,
        family: tables::family(&table.family).context("no such family")?.into(),
        table: with_zero(&table.name),
        mention,
        chains: chains.iter().map(|name| with_zero(name)).collect(),
        sets: Vec::new(),
        contents: Vec::new(),
        handles: HashMap::new(),
    };
    for next in 0.. {
        let Some(chain) = excerpt.chains.get(next).cloned() else { break };
        ensure!(next < MAX_CHAINS, "the part has more than {MAX_CHAINS} chains");
        excerpt.add_rules(&chain)?;
    }
    let list = || {
        unshare(CloneFlags::CLONE_NEWNET)?;
        Netlink::open(NETLINK_NETFILTER)?.exchange(excerpt.batch())?;
        listing::nft_text(table, None)
    };
    let text = std::thread::scope(|scope| scope.spawn(list).join())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
    Ok((text, excerpt.handles))
}

impl Excerpt<'_> {
    fn message(&self, kind: u16) -> Message {
        Message::new(kind, self.family).with(attribute::TABLE, &self.table)
    }

    fn add_chain(&mut self, name: Option<&[u8]>) {
        self.chains.extend(name.map(<[u8]>::to_vec).filter(|name| !self.chains.contains(name)));
    }

    fn add_rules(&mut self, chain: &[u8]) -> Result<()> {
        let request = self.message(message::NEW_RULE + 1).with(attribute::NAME, chain);
        for rule in self.socket.dump(request)? {
            let expressions = nested(rule.body(), &[attribute::EXPRESSIONS]).unwrap_or_default();
            for (_, expression) in attributes(expressions) {
                match nested(expression, &[1]).zip(nested(expression, &[2])) {
                    Some((b"immediate\0", data)) => self.add_chain(nested(data, attribute::TO_CHAIN)),
                    Some((b"lookup\0" | b"dynset\0", data)) => {
                        self.add_set(nested(data, &[1]).context("a rule names no set")?)?;
                    }
                    _ => {}
                }
            }
            let handle = nested(rule.body(), &[attribute::RULE_HANDLE]).context("a rule has no handle")?;
            let name = String::from_utf8_lossy(&chain[..chain.len() - 1]).into_owned();
            self.handles.entry(name).or_default().push(u64::from_be_bytes(handle.try_into()?));
            let parts = [attribute::NAME, attribute::EXPRESSIONS, attribute::RULE_COMMENT];
            self.contents.push(self.message(message::NEW_RULE).with_own(&rule, |kind| parts.contains(&kind)));
        }
        Ok(())
    }

    fn add_set(&mut self, name: &[u8]) -> Result<()> {
        if self.sets.iter().any(|known| known == name) {
            return Ok(());
        }
        self.sets.push(name.to_vec());
        let named = |excerpt: &Self, kind: u16| excerpt.message(kind).with(attribute::NAME, name);
        let set = self.socket.request(named(self, message::NEW_SET + 1))?.pop().context("a set is gone")?;
        let copy =
            Message::new(message::NEW_SET, self.family).with_own(&set, |kind| kind <= attribute::LAST_OF_SET);
        self.contents.push(copy.with(attribute::SET_ID, &u32::try_from(self.sets.len())?.to_be_bytes()));
        let is_part_of_rule = name.starts_with(b"__");
        for page in self.socket.dump(named(self, message::NEW_ELEMENTS + 1))? {
            for (_, element) in attributes(nested(page.body(), &[attribute::ELEMENTS]).unwrap_or_default()) {
                let is_mentioned = || String::from_utf8_lossy(element).contains(self.mention);
                if is_part_of_rule || (nested(element, attribute::TO_VERDICT).is_some() && is_mentioned()) {
                    self.add_chain(nested(element, attribute::TO_CHAIN));
                    let list = encoded(attribute::LIST_ITEM, element);
                    self.contents.push(named(self, message::NEW_ELEMENTS).with(attribute::ELEMENTS, &list));
                }
            }
        }
        Ok(())
    }

    /// No chain gets a hook, so none sees a packet.
    fn batch(&self) -> Vec<(Message, u16)> {
        const BEGIN: u16 = 0x10;
        const END: u16 = 0x11;
        let control = |kind: u16| (Message { kind, bytes: [[0; 2], NFTABLES.to_be_bytes()].concat() }, 0);
        let chains =
            self.chains.iter().map(|name| self.message(message::NEW_CHAIN).with(attribute::CHAIN_NAME, name));
        let changes =
            chains.chain(self.contents.iter().cloned()).map(|each| (each, NLM_F_CREATE | NLM_F_APPEND));
        let table = |flags: u16| (self.message(message::NEW_TABLE), NLM_F_CREATE | flags);
        // The table again, which changes nothing, is the one message that is answered.
        [control(BEGIN), table(0)]
            .into_iter()
            .chain(changes)
            .chain([table(NLM_F_ACK), control(END)])
            .collect()
    }
}
