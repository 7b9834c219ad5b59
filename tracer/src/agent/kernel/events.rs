//! From the kernel programs' events to sightings.

use std::{cell::OnceCell, collections::HashMap, ffi::CStr};

use tracer_ebpf::{
    event::{self, Event},
    identity::Tag,
};

use super::symbols::Symbols;
use crate::{
    agent::decode,
    model::{Freed, Hook, Netns, NetnsId, Point, ProbeId, Sighting},
};

pub struct Decoder {
    tag: Tag,
    home_devices: HashMap<u32, String>,
    drop_reasons: HashMap<u32, String>,
    /// Read at the first drop, so that a healthy trace does not pay for it.
    symbols: OnceCell<Symbols>,
}

impl Decoder {
    pub fn new(tag: Tag, home: &Netns, drop_reasons: HashMap<u32, String>) -> Self {
        let home_devices = home.links.iter().map(|link| (link.index, link.name.clone())).collect();
        Self { tag, home_devices, drop_reasons, symbols: OnceCell::new() }
    }

    pub fn sighting(&self, bytes: &[u8]) -> Option<Sighting> {
        let event: Event = bytemuck::checked::try_pod_read_unaligned(bytes).ok()?;
        let device = match event.hook {
            event::Hook::Tc => self.home_devices.get(&event.ifindex).cloned(),
            _ => {
                CStr::from_bytes_until_nul(&event.device).ok().map(|name| name.to_string_lossy().into_owned())
            }
        };
        Some(Sighting {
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
            point: self.point(&event),
            packet: decode::packet(
                event.headers.get(..event.header_len as usize)?,
                &self.tag,
                event.reply != 0,
            )?,
        })
    }

    fn point(&self, event: &Event) -> Point {
        match event.point {
            event::Point::Receive => Point::Receive,
            event::Point::Transmit => Point::Transmit,
            event::Point::Drop => Point::Drop(Freed {
                reason: self.drop_reasons.get(&event.detail).cloned(),
                function: self
                    .symbols
                    .get_or_init(Symbols::read)
                    .function_at(event.caller)
                    .map(str::to_owned),
            }),
            event::Point::Deliver => Point::Deliver,
            event::Point::Netfilter => Point::Netfilter(event.detail),
            event::Point::Nat => Point::Nat,
            event::Point::Confirm => Point::Confirm,
            event::Point::Forward => Point::Forward,
            event::Point::NoRoute => Point::NoRoute,
            event::Point::NeighbourWait => Point::NeighbourWait,
            event::Point::NeighbourFailed => Point::NeighbourFailed,
        }
    }
}
