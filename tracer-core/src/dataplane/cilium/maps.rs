//! The layouts of Cilium's pinned maps. A map is read only if its name and its sizes are known, and its
//! entries only if they make sense. Integers are in the host's order, and addresses and ports in the network's.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use anyhow::{Context as _, Result, ensure};

use crate::model::{FrontendKind, Protocol, ProxiedFrontend};

pub const DIRECTORY: &str = "/sys/fs/bpf/tc/globals";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    pub name: &'static str,
    pub key: usize,
    pub value: usize,
}

/// For IPv4 and for IPv6.
pub const SERVICES: [Layout; 2] = [
    Layout { name: "cilium_lb4_services_v2", key: 12, value: 12 },
    Layout { name: "cilium_lb6_services_v2", key: 24, value: 12 },
];
pub const BACKENDS: [Layout; 2] = [
    Layout { name: "cilium_lb4_backends_v3", key: 4, value: 12 },
    Layout { name: "cilium_lb6_backends_v3", key: 4, value: 24 },
];
/// A hash with a value for each processor.
pub const METRICS: Layout = Layout { name: "cilium_metrics", key: 8, value: 16 };

const NODE_PORT: u16 = 1 << 1;
const EXTERNAL: u16 = 1 | 1 << 5;
const LOCAL_POLICY: u16 = 1 << 2 | 1 << 12;
const STICKY: u16 = 1 << 4;
const TO_ENVOY: u16 = 1 << 10;
const MAX_BACKENDS: u16 = 4096;
const LAST_BACKEND_STATE: u8 = 3;

/// Gives the value of a key, which has the layout's size. It fails if the map's sizes are not the layout's.
pub type Lookup<'l> = &'l dyn Fn(Layout, &[u8]) -> Result<Option<Vec<u8>>>;

/// The reason and the packets of one processor's entry, if it counts drops.
pub fn drop_count(key: [u8; METRICS.key], value: [u8; METRICS.value]) -> Option<(u8, u64)> {
    let packets = u64::from_ne_bytes(*value.first_chunk()?);
    super::drops::is_drop_reason(key[0]).then_some((key[0], packets))
}

/// `None` if Cilium does not have it.
pub fn frontend(lookup: Lookup, protocol: Protocol, address: SocketAddr) -> Result<Option<ProxiedFrontend>> {
    let family = usize::from(address.is_ipv6());
    let key = |protocol: u8, slot: u16| {
        let octets = match address.ip() {
            IpAddr::V4(ip) => ip.octets().to_vec(),
            IpAddr::V6(ip) => ip.octets().to_vec(),
        };
        [&octets[..], &address.port().to_be_bytes(), &slot.to_ne_bytes(), &[protocol, 0, 0, 0]].concat()
    };
    // Older releases leave the protocol out.
    let numbers = [if protocol == Protocol::Tcp { 6 } else { 17 }, 0];
    let first = |number: u8| {
        lookup(SERVICES[family], &key(number, 0)).map(|entry| Some((number, entry?))).transpose()
    };
    let Some((number, entry)) = numbers.into_iter().find_map(first).transpose()? else { return Ok(None) };
    let (count, flags) = (u16::from_ne_bytes([entry[4], entry[5]]), u16::from_le_bytes([entry[8], entry[9]]));
    ensure!(flags & TO_ENVOY == 0, "it hands {address} to Envoy, whose backends are in no map");
    ensure!(
        count <= MAX_BACKENDS,
        "it counts {count} backends for {address}, and the limit is {MAX_BACKENDS}"
    );
    let backend = |slot: u16| {
        let entry = lookup(SERVICES[family], &key(number, slot))?;
        let found = entry.map(|entry| lookup(BACKENDS[family], &entry[..4])).transpose()?.flatten();
        found.as_deref().and_then(backend).with_context(|| {
            format!("backend {slot} of {address} is changing, or has a layout that is not known")
        })
    };
    Ok(Some(ProxiedFrontend {
        namespace: String::new(),
        name: String::new(),
        port_name: String::new(),
        kind: match (flags & NODE_PORT, flags & EXTERNAL) {
            (0, 0) => FrontendKind::ClusterIp,
            (0, _) => FrontendKind::External,
            _ => FrontendKind::NodePort,
        },
        protocol,
        address,
        backends: (1..=count).map(backend).collect::<Result<_>>()?,
        local_only: flags & LOCAL_POLICY != 0,
        sticky: flags & STICKY != 0,
        ipvs: None,
    }))
}

fn backend(value: &[u8]) -> Option<SocketAddr> {
    let (octets, &[high, low, protocol, state, ..]) = value.split_last_chunk::<8>()?;
    let ip = match octets.len() {
        4 => IpAddr::from(Ipv4Addr::from(*octets.first_chunk::<4>()?)),
        _ => Ipv6Addr::from(*octets.first_chunk::<16>()?).into(),
    };
    let is_plausible =
        [0, 6, 17, 132].contains(&protocol) && state <= LAST_BACKEND_STATE && !ip.is_unspecified();
    is_plausible.then(|| SocketAddr::new(ip, u16::from_be_bytes([high, low])))
}
