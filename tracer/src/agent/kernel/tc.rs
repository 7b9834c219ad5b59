//! Attaches the TC programs to devices, ahead of any others and without displacing them.
//!
//! Before Linux 6.6 they are filters, which outlive a killed process. So a filter's handle says
//! whose it is, and whether nettrace added the qdisc that holds it.

use anyhow::{Context as _, Result, bail};
use aya::{
    Ebpf,
    programs::{
        LinkOrder, SchedClassifier, TcAttachType,
        tc::{NlOptions, TcAttachOptions, TcHandle, qdisc_add_clsact},
    },
};
use netlink_packet_route::{
    RouteNetlinkMessage as Message,
    tc::{TcAttribute, TcMessage},
};
use netlink_sys::protocols::NETLINK_ROUTE;

use super::hooks::program;
use crate::{
    agent::{facts::device, leftovers::Claim, netlink::Netlink},
    model::{Attachment, Hook, Link, LinkRole, Netns},
};

/// For Ethernet devices, then for those that carry bare IP.
const PROGRAMS: [(&str, &str, TcAttachType, &str); 2] = [
    ("nt_tc_ingress", "nt_tc_ip_in", TcAttachType::Ingress, "ingress"),
    ("nt_tc_egress", "nt_tc_ip_out", TcAttachType::Egress, "egress"),
];

/// The upper half of our handles. CNIs replace their filter by its handle, which is 1 or thereabouts.
const ON_THEIR_QDISC: u16 = 0x6e74;
const ON_OUR_QDISC: u16 = 0x6e75;

/// Each detach waits for a grace period, and a host can have hundreds of virtual functions.
const MAX_DEVICES: usize = 8;
const LOOPBACK_INDEX: u32 = 1;

/// Uplinks and tunnels. Without tracepoints, also those that only tracepoints would see.
pub fn edges(home: &Netns, is_reduced: bool) -> impl Iterator<Item = &Link> {
    let matters = move |link: &&Link| match link.role {
        LinkRole::Uplink | LinkRole::Tunnel => link.mac.is_some() || is_reduced,
        _ => link.index == LOOPBACK_INDEX && is_reduced,
    };
    home.links.iter().filter(|link| link.carrier).filter(matters).take(MAX_DEVICES)
}

/// One agent's filters. Drop it after the programs.
pub struct Filters {
    token: u16,
    _claim: Claim,
    /// The devices whose clsact qdisc this agent or another has added.
    our_qdiscs: Vec<u32>,
}

impl Filters {
    pub fn new() -> Result<Self> {
        let mut tokens = std::iter::repeat_with(|| fastrand::u16(1..)).take(8);
        let (token, claim) = tokens
            .find_map(|token| Some((token, claim(token)?)))
            .context("cannot claim a name for the TC filters")?;
        Ok(Self { token, _claim: claim, our_qdiscs: Vec::new() })
    }

    pub fn attach<'a>(
        &mut self,
        programs: &mut Ebpf,
        links: impl Iterator<Item = &'a Link>,
        with_egress: bool,
    ) -> Vec<Attachment> {
        let attach = |(link, (for_ethernet, for_ip, direction, word)): (&Link, _)| {
            let name = if link.mac.is_some() || link.index == LOOPBACK_INDEX { for_ethernet } else { for_ip };
            let result =
                program(programs, name).and_then(|program| self.attach_one(program, link, direction));
            Attachment::new(Hook::Tc, format!("{} {word}", link.name), &result)
        };
        let directions = PROGRAMS
            .into_iter()
            .filter(|(.., direction, _)| with_egress || *direction == TcAttachType::Ingress);
        itertools::iproduct!(links, directions).map(attach).collect()
    }

    fn attach_one(
        &mut self,
        program: &mut SchedClassifier,
        link: &Link,
        direction: TcAttachType,
    ) -> Result<()> {
        if program.fd().is_err() {
            program.load()?;
        }
        if program
            .attach_with_options(&link.name, direction, TcAttachOptions::TcxOrder(LinkOrder::first()))
            .is_ok()
        {
            return Ok(());
        }
        let netlink = Netlink::open(NETLINK_ROUTE)?;
        let is_ours = match device::qdisc(&netlink, link.index, device::INGRESS)?.as_deref() {
            Some("clsact") => {
                filters(&netlink, link.index)?.iter().any(|each| each.header.handle.major == ON_OUR_QDISC)
            }
            Some(_) if direction == TcAttachType::Ingress => false,
            Some(other) => bail!("the device's {other} qdisc has no egress side"),
            // Another trace may be a moment ahead.
            None => qdisc_add_clsact(&link.name).is_ok(),
        };
        if is_ours && !self.our_qdiscs.contains(&link.index) {
            self.our_qdiscs.push(link.index);
        }
        let handle = TcHandle::new(if is_ours { ON_OUR_QDISC } else { ON_THEIR_QDISC }, self.token);
        program.attach_with_options(
            &link.name,
            direction,
            TcAttachOptions::Netlink(NlOptions { priority: 1, handle, classid: None }),
        )?;
        Ok(())
    }
}

impl Drop for Filters {
    fn drop(&mut self) {
        for &device in &self.our_qdiscs {
            if let Err(error) = remove_qdisc_if_empty(device) {
                log::warn!("an empty clsact qdisc stays on device {device}: {error:#}");
            }
        }
    }
}

fn claim(token: u16) -> Option<Claim> {
    Claim::take(&format!("nettrace-tc-{token:04x}")).ok()
}

fn filters(netlink: &Netlink, device: u32) -> Result<Vec<TcMessage>> {
    Ok([device::filters(netlink, device, false)?, device::filters(netlink, device, true)?].concat())
}

/// Someone else may have put a filter on it since it was added.
fn remove_qdisc_if_empty(device: u32) -> Result<bool> {
    let netlink = Netlink::open(NETLINK_ROUTE)?;
    let is_there = device::qdisc(&netlink, device, device::INGRESS)?.is_some();
    if !is_there || !filters(&netlink, device)?.is_empty() {
        return Ok(false);
    }
    let mut message = TcMessage::with_index(device.cast_signed());
    message.header.parent = device::INGRESS;
    message.attributes.push(TcAttribute::Kind("clsact".to_owned()));
    netlink.request(Message::DelQueueDiscipline(message))?;
    Ok(true)
}

/// Removes the filters whose agents are gone, with the qdiscs that those added, and names them.
pub fn sweep(home: &Netns) -> Result<Vec<String>> {
    let netlink = Netlink::open(NETLINK_ROUTE)?;
    let mut removed = Vec::new();
    let with_filters = device::qdiscs(&netlink, device::INGRESS)?;
    for link in home.links.iter().filter(|link| with_filters.contains_key(&link.index)) {
        let mut orphans = filters(&netlink, link.index)?;
        orphans.retain(|filter| {
            [ON_THEIR_QDISC, ON_OUR_QDISC].contains(&filter.header.handle.major)
                && device::is_ours(filter)
                && claim(filter.header.handle.minor).is_some()
        });
        for orphan in &orphans {
            let mut message = TcMessage::default();
            message.header = orphan.header.clone();
            netlink.request(Message::DelTrafficFilter(message))?;
        }
        removed.extend((!orphans.is_empty()).then(|| format!("the TC filters on {}", link.name)));
        if orphans.iter().any(|orphan| orphan.header.handle.major == ON_OUR_QDISC)
            && remove_qdisc_if_empty(link.index)?
        {
            removed.push(format!("the clsact qdisc on {}", link.name));
        }
    }
    Ok(removed)
}
