//! The legacy engine's trace. It goes to the namespace's default logger, which is the kernel log
//! unless we point it at our socket for a while.

use std::{
    fs,
    os::fd::{AsFd, BorrowedFd},
    path::PathBuf,
};

use anyhow::{Context as _, Result};
use itertools::Itertools as _;
use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily as Family,
    nflog::{ConfigCmd, ConfigMode, ConfigNla, PacketNla, ULogMessage},
};
use netlink_sys::protocols::NETLINK_NETFILTER;
use nettrace_core::{
    model::{Attachment, Engine, NetnsId, Position, RuleHit, Table},
    packets,
};

use super::tables;
use crate::agent::{
    leftovers::Claim,
    netlink::{Netlink, attribute},
    netns::Namespace,
    node_files,
};

const OUR_LOGGER: &str = "nfnetlink_log";
const CLAIM: &str = "nettrace-nf_log";

/// Only one socket can hold the log's group, so only one trace at a time changes the setting.
pub struct LegacyLog {
    socket: Netlink,
    namespace: Namespace,
    /// Each setting that we changed, with the value to put back.
    changed: Vec<(u8, String)>,
    _claim: Claim,
}

impl LegacyLog {
    /// Call it inside `namespace`. `None` where no legacy table is loaded.
    pub fn start(namespace: &Namespace) -> Result<Option<Self>> {
        let families = families();
        if families.is_empty() {
            return Ok(None);
        }
        let claim = Claim::take(CLAIM).ok().context(Attachment::TAKEN)?;
        let socket = Netlink::open(NETLINK_NETFILTER)?;
        socket.subscribe(None)?;
        let settings = vec![
            ConfigNla::Cmd(ConfigCmd::Bind),
            ConfigNla::Mode(ConfigMode::new_packet(96)),
            ConfigNla::QThresh(1),
        ];
        let bind =
            NetfilterMessage::new(NetfilterHeader::new(Family::Unspec, 0, 0), ULogMessage::Config(settings));
        socket.request(bind).context("cannot take NFLOG group 0, which ulogd may hold")?;

        let mut log = Self { socket, namespace: namespace.clone(), changed: Vec::new(), _claim: claim };
        for family in families {
            let path = setting(family);
            let before = fs::read_to_string(&path).with_context(|| format!("cannot read {path}"))?;
            // Without it the trace is as good, and only a killed run is not undone.
            let _ = fs::write(reminder(namespace, family), &before);
            fs::write(&path, OUR_LOGGER).with_context(|| format!("cannot write {path}"))?;
            log.changed.push((family, before));
        }
        Ok(Some(log))
    }

    pub fn pending(&self, netns: NetnsId) -> (Vec<RuleHit>, u64) {
        let (messages, lost) = self.socket.pending::<NetfilterMessage>();
        (messages.iter().filter_map(|message| hit(netns, message)).collect(), lost)
    }
}

impl AsFd for LegacyLog {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Drop for LegacyLog {
    fn drop(&mut self) {
        for (family, before) in &self.changed {
            match self.namespace.run(|| Ok(fs::write(setting(*family), before)?)) {
                Ok(()) => drop(fs::remove_file(reminder(&self.namespace, *family))),
                Err(error) => {
                    log::warn!("cannot set {} back to {}: {error:#}", setting(*family), before.trim());
                }
            }
        }
    }
}

fn families() -> Vec<u8> {
    tables::legacy().iter().filter_map(|table| tables::family(&table.family)).map(u8::from).unique().collect()
}

/// Whether a traced packet would put a line in the kernel's log for each legacy rule that it matches.
pub fn goes_to_the_kernel() -> bool {
    let mut loggers = families().into_iter().filter_map(|family| fs::read_to_string(setting(family)).ok());
    loggers.any(|logger| logger.starts_with("nf_log_"))
}

fn setting(family: u8) -> String {
    format!("/proc/sys/net/netfilter/nf_log/{family}")
}

/// A file that holds the setting's value from before, for as long as it is changed.
fn reminder(namespace: &Namespace, family: u8) -> PathBuf {
    node_files::path(&format!("/run/nettrace-nf_log-{}-{family}", namespace.id.0))
}

/// Puts back the settings that a killed agent had changed, and names them. Call it inside `namespace`.
pub fn sweep(namespace: &Namespace) -> Result<Vec<String>> {
    let mut restored = Vec::new();
    for family in [Family::IPv4, Family::IPv6].map(u8::from) {
        let reminder = reminder(namespace, family);
        if let Ok(before) = fs::read_to_string(&reminder)
            && let Ok(_claim) = Claim::take(CLAIM)
        {
            if fs::read_to_string(setting(family))?.trim() == OUR_LOGGER {
                fs::write(setting(family), before)?;
                restored.push(format!("the change to net.netfilter.nf_log.{family}"));
            }
            fs::remove_file(reminder)?;
        }
    }
    Ok(restored)
}

/// From a packet logged as `TRACE: filter:FORWARD:rule:2`.
fn hit(netns: NetnsId, message: &NetfilterMessage) -> Option<RuleHit> {
    let NetfilterMessageInner::ULog(ULogMessage::Packet(attributes)) = &message.inner else { return None };
    let prefix = attribute!(attributes, PacketNla::Prefix(prefix) => prefix.to_string_lossy())?;
    let (table, rest) = prefix.trim().strip_prefix("TRACE: ")?.split_once(':')?;
    // A chain's name may hold colons.
    let (number, kind, chain) = rest.rsplitn(3, ':').collect_tuple()?;
    Some(RuleHit {
        netns,
        flow: packets::outermost_flow(attribute!(attributes, PacketNla::Payload(packet) => packet)?)?,
        table: Table {
            engine: Engine::Legacy,
            family: tables::family_name(message.header.family)?.to_owned(),
            name: table.to_owned(),
        },
        chain: chain.to_owned(),
        position: match kind {
            // Outside the built-in chains, a rule without conditions is logged as a return.
            "rule" | "return" => Position::Number(number.parse().ok()?),
            "policy" => Position::Policy,
            _ => return None,
        },
        number: number.parse().ok().filter(|_| kind == "policy"),
        verdict: None,
    })
}
