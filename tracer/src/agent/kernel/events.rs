//! From the kernel programs' events to sightings.

use std::{collections::HashMap, ffi::CStr, num::NonZeroU32};

use anyhow::Result;
use aya::{
    Ebpf,
    maps::{self, MapData},
};
use nettrace_core::{
    dataplane::cilium,
    dns::message,
    follow::frames::{self, Parsed},
    model::{
        Capture, DNS_PORT, DropInfo, Engine, Hook, KernelCheck, Leg, Netns, NetnsId, NewFlow, Packet, Point,
        ProbeId, Protocol, Sample, Sighting, Table,
    },
    packets,
    protocol::Arming,
};
use tracer_ebpf::{
    config::{CANDIDATES, MATCHES, NEW_FLOWS, PROBES, QUESTIONS},
    event::{self, ChainName, Check, Event},
    identity::Tag,
};

use super::{symbols::Symbols, take_map};
use crate::agent::firewall::tables;

/// One packet can be both.
pub struct Decoded {
    pub sighting: Option<Sighting>,
    pub new_flow: Option<NewFlow>,
}

pub struct Decoder {
    tag: Tag,
    payload: bool,
    host_devices: HashMap<u32, String>,
    drop_reasons: HashMap<u32, String>,
    pub symbols: Symbols,
    chains: maps::HashMap<MapData, u64, [u8; size_of::<ChainName>()]>,
}

pub fn head(bytes: &[u8]) -> Option<Event> {
    bytemuck::checked::try_pod_read_unaligned(bytes.get(..size_of::<Event>())?).ok()
}

fn device_names(netns: &Netns) -> HashMap<u32, String> {
    netns.links.iter().map(|link| (link.index, link.name.clone())).collect()
}

impl Decoder {
    pub fn new(
        programs: &mut Ebpf,
        arming: &Arming,
        host_netns: &Netns,
        drop_reasons: HashMap<u32, String>,
    ) -> Result<Self> {
        Ok(Self {
            tag: arming.tag(),
            payload: arming.payload,
            host_devices: device_names(host_netns),
            drop_reasons,
            symbols: Symbols::new(programs),
            chains: take_map(programs, "CHAINS")?,
        })
    }

    pub fn learn_devices(&mut self, host_netns: &Netns) {
        self.host_devices = device_names(host_netns);
    }

    pub fn drop_info(&mut self, reason: u32, caller: u64) -> DropInfo {
        DropInfo {
            reason: self.drop_reasons.get(&reason).cloned(),
            function: self.symbols.function_at(caller),
            program_reason: None,
        }
    }

    /// `None` if the event cannot be read.
    pub fn decode(&mut self, bytes: &[u8]) -> Option<Decoded> {
        let event = head(bytes)?;
        let bytes = bytes[size_of::<Event>()..].get(..event.header_len as usize)?;
        if event.selectors & (MATCHES | CANDIDATES) != 0 {
            let Parsed { packet, kind, capture, frame } =
                frames::parse(bytes, event.selectors == MATCHES, self.payload)?;
            let (sample, frame) = (Some(Sample { kind, tally: None }), Some(Box::new(frame)));
            return Some(Decoded {
                sighting: Some(Sighting { sample, frame, ..self.placed(&event, packet, capture) }),
                new_flow: None,
            });
        }
        let new_flow = packets::dns_packet(bytes, false).filter(|_| event.selectors & NEW_FLOWS != 0).map(
            |(packet, body)| NewFlow {
                netns: NetnsId(event.netns),
                flow: packet.flow,
                name: message::asked_name(body),
            },
        );
        let sighting = if event.selectors == NEW_FLOWS { None } else { Some(self.sighting(&event, bytes)?) };
        Some(Decoded { sighting, new_flow })
    }

    fn sighting(&mut self, event: &Event, bytes: &[u8]) -> Option<Sighting> {
        let reply = event.reply != 0;
        let (packet, sample) = if event.selectors & PROBES != 0 {
            (packets::packet(bytes, &self.tag, reply)?, None)
        } else if event.selectors & QUESTIONS != 0 {
            (packets::dns_packet(bytes, reply)?.0, None)
        } else {
            let (packet, kind) = packets::real_packet(bytes, reply)?;
            (packet, Some(Sample { kind, tally: Some(event.tally).filter(|&id| id != 0) }))
        };
        let is_real_dns_answer = sample.is_some() && packet.flow.source.port() == DNS_PORT;
        let dns_failure = packets::dns_packet(bytes, reply)
            .filter(|_| is_real_dns_answer)
            .and_then(|(_, body)| message::failure(body));
        let capture = packets::capture(bytes, self.payload).unwrap_or_default();
        Some(Sighting {
            sample,
            dns_failure: dns_failure.map(Box::new),
            ..self.placed(event, packet, capture)
        })
    }

    fn placed(&mut self, event: &Event, packet: Packet, capture: Capture) -> Sighting {
        let device = match event.hook {
            event::Hook::Tc => self.host_devices.get(&event.ifindex).cloned(),
            _ => {
                CStr::from_bytes_until_nul(&event.device).ok().map(|name| name.to_string_lossy().into_owned())
            }
        };
        Sighting {
            probe: ProbeId(event.probe),
            at_ns: event.at_ns,
            netns: NetnsId(event.netns),
            device: device.filter(|name| !name.is_empty()),
            hook: match event.hook {
                event::Hook::Tracepoint => Hook::Tracepoint,
                event::Hook::Tc => Hook::Tc,
                event::Hook::Kprobe => Hook::Kprobe,
                event::Hook::Cgroup => Hook::Cgroup,
            },
            point: self.point(event, &packet, capture.length),
            packet,
            capture,
            sample: None,
            mark: NonZeroU32::new(event.mark),
            ingress: NonZeroU32::new(event.ingress_ifindex),
            dns_failure: None,
            frame: None,
            stopped_by: self.check(event).map(Box::new),
        }
    }

    fn check(&self, event: &Event) -> Option<KernelCheck> {
        let hook = u32::try_from(event.check_detail).unwrap_or_default();
        Some(match event.check {
            Check::Unknown => return None,
            Check::Nftables => KernelCheck::Nftables(self.chain(event.check_detail)),
            Check::Iptables => KernelCheck::IptablesLegacy { hook },
            Check::Ebtables => KernelCheck::EbtablesLegacy { hook },
            Check::Conntrack => KernelCheck::Conntrack,
            Check::ConntrackInsert => KernelCheck::ConntrackInsert,
            Check::AcceptQueue => KernelCheck::AcceptQueue,
        })
    }

    /// `None` where a name may have been cut short.
    fn chain(&self, address: u64) -> Option<(Table, String)> {
        let ChainName { table, chain, family } = bytemuck::cast(self.chains.get(&address, 0).ok()?);
        let text = |bytes: &[u8]| {
            Some(CStr::from_bytes_until_nul(bytes.split_last()?.1).ok()?.to_string_lossy().into_owned())
        };
        let family = tables::family_name(u8::try_from(family).ok()?.into())?.to_owned();
        Some((Table { engine: Engine::Nft, family, name: text(&table)? }, text(&chain)?))
    }

    /// A healthy trace's resets and padded SYNs end in frees whose reason says all, and spare it the symbols.
    fn dropped(&mut self, event: &Event, packet: &Packet, length: u32) -> DropInfo {
        const LONGEST_SYN: u32 = 200;
        let reason = self.drop_reasons.get(&event.detail);
        let is_unasked_for = packet.reset
            || packet.leg == Leg::Reply
            || (packet.flow.protocol == Protocol::Tcp && length > LONGEST_SYN);
        match reason {
            Some(reason)
                if is_unasked_for
                    && (reason == "NO_SOCKET" || (packet.reset && reason.starts_with("TCP_"))) =>
            {
                DropInfo { reason: Some(reason.clone()), ..DropInfo::default() }
            }
            _ => {
                let drop_info = self.drop_info(event.detail, event.caller);
                let is_by_program = drop_info.at_tc_ingress() || drop_info.at_tc_egress();
                let program_reason = cilium::noted_reason(event.program_notes).filter(|_| is_by_program);
                DropInfo { program_reason, ..drop_info }
            }
        }
    }

    fn point(&mut self, event: &Event, packet: &Packet, length: u32) -> Point {
        match event.point {
            event::Point::Receive => Point::Receive,
            event::Point::Transmit => Point::Transmit,
            event::Point::Drop => Point::Drop(self.dropped(event, packet, length)),
            event::Point::Deliver => Point::Deliver,
            event::Point::Netfilter => Point::Netfilter(event.detail),
            event::Point::Nat => Point::Nat,
            event::Point::Confirm => Point::Confirm,
            event::Point::Forward => Point::Forward,
            event::Point::NoRoute => Point::NoRoute,
            event::Point::NeighbourWait => Point::NeighbourWait,
            event::Point::NeighbourFailed => Point::NeighbourFailed,
            event::Point::Function => {
                Point::Function(self.symbols.function_at(event.caller).unwrap_or_default())
            }
        }
    }
}
