//! IPVS's virtual and real servers, over netlink. `/proc/net/ip_vs` skips some of them where several
//! namespaces use IPVS, as in kind.

use std::net::{IpAddr, SocketAddr};

use anyhow::Result;
use netlink_packet_core::{
    DecodeError, DefaultNla, Emitable, NlasIterator, ParseableParametrized, parse_string, parse_u16,
    parse_u16_be, parse_u32,
};
use netlink_packet_generic::{GenlFamily, GenlHeader};
use nettrace_core::model::{Protocol, RealServer, VirtualServer};
use nix::libc;

use crate::agent::netlink::Family;

// From `linux/ip_vs.h`: two commands, the attribute that holds a virtual server, and what is in it.
const GET_SERVICE: u8 = 4;
const GET_DEST: u8 = 8;
const SERVICE: u16 = 1;
const FAMILY: u16 = 1;
const PROTOCOL: u16 = 2;
const ADDRESS: u16 = 3;
const PORT: u16 = 4;
const SCHEDULER: u16 = 6;
const FLAGS: u16 = 7;
const PERSISTENT: u32 = 1;
// And in a real server.
const REAL_ADDRESS: u16 = 1;
const REAL_PORT: u16 = 2;
const WEIGHT: u16 = 4;
const ACTIVE: u16 = 7;
const INACTIVE: u16 = 8;

/// Either way it has one server, whose attributes are nested in one.
#[derive(Debug)]
struct Message {
    command: u8,
    server: Vec<u8>,
}

impl Message {
    fn field(&self, kind: u16) -> Option<Vec<u8>> {
        let mut fields = NlasIterator::new(&self.server).map_while(Result::ok);
        fields.find(|field| field.kind() == kind).map(|field| field.value().to_vec())
    }

    fn number(&self, kind: u16) -> Option<u32> {
        parse_u32(self.field(kind)?.get(..4)?).ok()
    }

    fn address(&self, ipv6: bool, address: u16, port: u16) -> Option<SocketAddr> {
        let bytes @ [a, b, c, d, ..]: [u8; 16] = self.field(address)?.try_into().ok()?;
        let ip = if ipv6 { IpAddr::from(bytes) } else { IpAddr::from([a, b, c, d]) };
        Some(SocketAddr::new(ip, parse_u16_be(&self.field(port)?).ok()?))
    }

    /// `None` for SCTP and firewall marks.
    fn virtual_server(&self) -> Option<VirtualServer> {
        let short = |kind: u16| Some(i32::from(parse_u16(&self.field(kind)?).ok()?));
        Some(VirtualServer {
            protocol: match short(PROTOCOL)? {
                libc::IPPROTO_TCP => Protocol::Tcp,
                libc::IPPROTO_UDP => Protocol::Udp,
                _ => return None,
            },
            address: self.address(short(FAMILY)? == libc::AF_INET6, ADDRESS, PORT)?,
            scheduler: parse_string(&self.field(SCHEDULER)?).ok()?,
            persistent: self.number(FLAGS)? & PERSISTENT != 0,
            real_servers: Vec::new(),
        })
    }

    fn real_server(&self, ipv6: bool) -> Option<RealServer> {
        Some(RealServer {
            address: self.address(ipv6, REAL_ADDRESS, REAL_PORT)?,
            weight: self.number(WEIGHT)?,
            connections: self.number(ACTIVE)?.saturating_add(self.number(INACTIVE)?),
            gets_reused_ports: false,
        })
    }

    fn attribute(&self) -> DefaultNla {
        DefaultNla::new(SERVICE, self.server.clone())
    }
}

impl GenlFamily for Message {
    fn family_name() -> &'static str {
        "IPVS"
    }

    fn command(&self) -> u8 {
        self.command
    }

    fn version(&self) -> u8 {
        1
    }
}

impl Emitable for Message {
    fn buffer_len(&self) -> usize {
        self.attribute().buffer_len()
    }

    fn emit(&self, buffer: &mut [u8]) {
        self.attribute().emit(buffer);
    }
}

impl ParseableParametrized<[u8], GenlHeader> for Message {
    fn parse_with_param(bytes: &[u8], header: GenlHeader) -> Result<Self, DecodeError> {
        let server = NlasIterator::new(bytes).next().transpose()?.map(|server| server.value().to_vec());
        Ok(Self { command: header.cmd, server: server.unwrap_or_default() })
    }
}

/// Each virtual server, with its real servers if `is_wanted`.
pub fn read(is_wanted: impl Fn(IpAddr) -> bool) -> Result<Vec<VirtualServer>> {
    let ipvs: Family<Message> = Family::open()?;
    let mut servers = Vec::new();
    for answer in ipvs.dump(Message { command: GET_SERVICE, server: Vec::new() })? {
        let Some(mut server) = answer.virtual_server() else { continue };
        if is_wanted(server.address.ip()) {
            let name = [FAMILY, PROTOCOL, ADDRESS, PORT]
                .map(|kind| DefaultNla::new(kind, answer.field(kind).unwrap_or_default()));
            let mut request = Message { command: GET_DEST, server: vec![0; name.as_slice().buffer_len()] };
            name.as_slice().emit(&mut request.server);
            let is_ipv6 = server.address.is_ipv6();
            server.real_servers =
                ipvs.dump(request)?.iter().filter_map(|real| real.real_server(is_ipv6)).collect();
        }
        servers.push(server);
    }
    Ok(servers)
}
