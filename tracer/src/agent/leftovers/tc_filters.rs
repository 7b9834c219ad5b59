//! Release 0.1 attached TC filters before Linux 6.6, and those outlive a killed process. A filter's
//! handle says whose it is, and whether nettrace added the qdisc that holds it.

use anyhow::Result;
use netlink_packet_route::{
    RouteNetlinkMessage as Message,
    tc::{TcAttribute, TcMessage},
};
use netlink_sys::protocols::NETLINK_ROUTE;
use nettrace_core::model::Netns;

use super::Claim;
use crate::agent::{facts::device, netlink::Netlink};

/// The upper half of the handles.
const ON_THEIR_QDISC: u16 = 0x6e74;
const ON_OUR_QDISC: u16 = 0x6e75;

/// Removes the filters whose agents are gone, with the qdiscs that those added, and names them.
pub fn sweep(host_netns: &Netns) -> Result<Vec<String>> {
    let netlink = Netlink::open(NETLINK_ROUTE)?;
    let mut removed = Vec::new();
    let with_filters = device::qdiscs(&netlink, device::INGRESS)?;
    for link in host_netns.links.iter().filter(|link| with_filters.contains_key(&link.index)) {
        let mut orphans = filters(&netlink, link.index)?;
        orphans.retain(|filter| {
            [ON_THEIR_QDISC, ON_OUR_QDISC].contains(&filter.header.handle.major)
                && device::is_ours(filter)
                && Claim::take(&format!("nettrace-tc-{:04x}", filter.header.handle.minor)).is_ok()
        });
        for orphan in &orphans {
            let mut message = TcMessage::default();
            message.header = orphan.header.clone();
            netlink.request(Message::DelTrafficFilter(message))?;
        }
        removed.extend((!orphans.is_empty()).then(|| format!("the TC filters on {}", link.name)));
        if orphans.iter().any(|orphan| orphan.header.handle.major == ON_OUR_QDISC)
            && remove_qdisc_if_empty(&netlink, link.index)?
        {
            removed.push(format!("the clsact qdisc on {}", link.name));
        }
    }
    Ok(removed)
}

fn filters(netlink: &Netlink, device: u32) -> Result<Vec<TcMessage>> {
    Ok([device::filters(netlink, device, false)?, device::filters(netlink, device, true)?].concat())
}

/// Someone else may have put a filter on it since it was added.
fn remove_qdisc_if_empty(netlink: &Netlink, device: u32) -> Result<bool> {
    if !filters(netlink, device)?.is_empty() {
        return Ok(false);
    }
    let mut message = TcMessage::with_index(device.cast_signed());
    message.header.parent = device::INGRESS;
    message.attributes.push(TcAttribute::Kind("clsact".to_owned()));
    netlink.request(Message::DelQueueDiscipline(message))?;
    Ok(true)
}
