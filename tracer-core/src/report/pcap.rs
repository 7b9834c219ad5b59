//! The packets as pcapng: an interface for each node and device, and each hop as a comment.
//!
//! Every interface is Ethernet, since libpcap stops reading at the second one whose link type is raw IP.

use std::{collections::HashMap, time::Duration};

use anyhow::{Context as _, Result};
use base64::{Engine as _, prelude::BASE64_STANDARD};
use itertools::Itertools as _;
use pcap_file::{
    DataLink,
    pcapng::{
        PcapNgWriter,
        blocks::{
            enhanced_packet::{EnhancedPacketBlock, EnhancedPacketOption},
            interface_description::{InterfaceDescriptionBlock, InterfaceDescriptionOption},
            opt_common::CommonOption,
        },
    },
};
use tracer_ebpf::frame::{ETHERNET, IPV4, IPV6};

use super::{Answer, hop};
use crate::{
    case::Case,
    journey::{Hop, Journey},
    model::Sighting,
    words::printable,
};

/// An option's length has 16 bits.
const MAX_TEXT_CHARS: usize = 2000;

/// A file in the making. What has been added can be taken out at any time.
pub struct Capture {
    file: PcapNgWriter<Vec<u8>>,
    interfaces: HashMap<String, u32>,
}

/// Each probe's packets are in the order of its hops, with the times of the nodes' own clocks.
/// `write` gets the file piece by piece.
pub fn write(answer: &Answer, mut write: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
    let mut capture = Capture::new()?;
    answer.try_for_each_case(|case| {
        for journey in &case.journeys {
            let probe = journey.probe;
            capture.add(
                case,
                journey,
                &format!("#{} {} -> {}", probe.id.0 & 0xffff, probe.source.short_label(), probe.to),
            )?;
        }
        write(&capture.take()?)
    })?;
    write(&capture.take()?)
}

impl Capture {
    pub fn new() -> Result<Self> {
        Ok(Self { file: PcapNgWriter::new(Vec::new())?, interfaces: HashMap::new() })
    }

    fn interface(&mut self, name: String) -> Result<u32> {
        if let Some(&id) = self.interfaces.get(&name) {
            return Ok(id);
        }
        let options = Some(name.clone())
            .filter(|name| !name.is_empty())
            .map(|name| InterfaceDescriptionOption::IfName(name.into()));
        let id = u32::try_from(self.interfaces.len())?;
        self.file.write_pcapng_block(InterfaceDescriptionBlock {
            linktype: DataLink::ETHERNET,
            snaplen: 0,
            options: options.into_iter().collect(),
        })?;
        self.interfaces.insert(name, id);
        Ok(id)
    }

    pub fn add(&mut self, case: &Case, journey: &Journey, label: &str) -> Result<()> {
        let seen = journey.hops.iter().filter_map(|hop| Some((hop, hop.sighting?)));
        for (_, hops) in &seen.chunk_by(|(_, sighting)| std::ptr::from_ref(*sighting)) {
            let (hops, sightings): (Vec<&Hop>, Vec<&Sighting>) = hops.unzip();
            let (node, sighting) = (hops[0].node, sightings[0]);
            let packet = BASE64_STANDARD.decode(&sighting.capture.bytes)?;
            let ethernet = match &sighting.frame {
                Some(frame) => frame.ethernet,
                None => blank_ethernet(&packet)?,
            };
            let data = [&ethernet[..], &packet].concat();
            let place = [Some(node.to_owned()), case.pod_at(node, sighting.netns), sighting.device.clone()];
            let interface_id = self.interface(text(&place.into_iter().flatten().join("/")))?;
            let epoch_ns = case.recording.host(node).map_or(0, |host| host.epoch_ns);
            self.file.write_pcapng_block(EnhancedPacketBlock {
                interface_id,
                timestamp: Duration::from_nanos(epoch_ns.saturating_add(sighting.at_ns)),
                original_len: u32::try_from(
                    data.len().max((sighting.capture.length as usize).saturating_add(ethernet.len())),
                )
                .unwrap_or(u32::MAX),
                data: data.into(),
                options: vec![EnhancedPacketOption::Common(CommonOption::Comment(
                    text(&format!("{label}: {}", steps(case, journey, &hops))).into(),
                ))],
            })?;
        }
        Ok(())
    }

    /// The bytes that follow those of the last call.
    pub fn take(&mut self) -> Result<Vec<u8>> {
        // libpcap takes the link type from the first interface, and refuses a file that has none.
        if self.interfaces.is_empty() {
            self.interface(String::new())?;
        }
        Ok(std::mem::take(self.file.get_mut()))
    }
}

/// An Ethernet header without addresses, for an IP packet.
fn blank_ethernet(packet: &[u8]) -> Result<[u8; ETHERNET]> {
    let first =
        packet.first().context("the recording holds no packets, since an earlier release wrote it")?;
    let ethertype = if first >> 4 == 6 { IPV6 } else { IPV4 };
    let mut header = [0; ETHERNET];
    header[ETHERNET - 2..].copy_from_slice(&ethertype.to_be_bytes());
    Ok(header)
}

fn text(text: &str) -> String {
    printable(text).chars().take(MAX_TEXT_CHARS).collect()
}

fn steps(case: &Case, journey: &Journey, hops: &[&Hop]) -> String {
    let step = |each: &&Hop| {
        format!("{} {}", hop::names(journey, each).1, hop::detail(case, journey, each)).trim().to_owned()
    };
    hops.iter().map(step).join("; ")
}
