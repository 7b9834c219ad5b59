//! The tests for an id and its qualifiers: a host, a network, a port or a protocol.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use anyhow::{Context as _, Result, bail, ensure};
use itertools::Itertools as _;

use super::{
    Names, constants,
    expression::{Comparison, Test, Value},
    headers::{ARP, Headers, IPV4, IPV6, RARP},
    link,
    syntax::{Direction, Id, Kind, Mask, Qualifiers, number},
};

pub fn test(headers: &Headers, names: &dyn Names, qualifiers: &Qualifiers, id: &Id) -> Result<Test> {
    let (protocol, text) = (qualifiers.protocol.as_deref(), id.text.as_str());
    ensure!(
        id.mask.is_none() || qualifiers.kind == Kind::Net,
        "only a net has a mask, as in \"net 10.0.0.0/8\""
    );
    match (qualifiers.kind, protocol) {
        (Kind::Host, Some("ether")) => {
            let mac = mac(text).with_context(|| format!("\"{text}\" is not an Ethernet address"))?;
            Ok(toward(qualifiers.direction, |is_source| {
                has_bytes(&headers.link, if is_source { 6 } else { 0 }, &mac, &[0xff; 6])
            }))
        }
        (Kind::Host | Kind::Net, _) => {
            let networks = networks(names, qualifiers.kind, id)?;
            let tests =
                networks.iter().filter_map(|network| in_network(headers, qualifiers, network)).collect_vec();
            ensure!(
                !tests.is_empty(),
                "\"{}\" does not go with the address {text}: put \"and\" between them",
                protocol.unwrap_or_default()
            );
            Ok(Test::any(tests))
        }
        (Kind::Port | Kind::PortRange, _) => ports(headers, names, qualifiers, text),
        (Kind::Protocol, Some("ether")) => {
            let ethertype = number(text).or(constants::ethertype(text));
            Ok(link::has_type(headers, ethertype.with_context(|| format!("unknown ether proto \"{text}\""))?))
        }
        (Kind::Protocol, Some("iso")) => {
            let wanted = number(text).or(link::iso_protocol(text));
            Ok(link::in_iso(headers, wanted.with_context(|| format!("unknown iso proto \"{text}\""))?))
        }
        (Kind::Protocol | Kind::ProtocolChain, _) => {
            let wanted = number(text)
                .or(constants::ip_protocol(text))
                .with_context(|| format!("unknown ip proto \"{text}\""))?;
            let versions: &[bool] = match protocol {
                None => &[false, true],
                Some("ip") => &[false],
                Some("ip6") => &[true],
                Some(other) => bail!("\"{other}\" carries no protocol"),
            };
            Ok(Test::any(versions.iter().map(|&is_ipv6| match qualifiers.kind {
                Kind::ProtocolChain => headers.has_in_chain(is_ipv6, wanted),
                _ if is_ipv6 => headers.in_ipv6(wanted),
                _ => headers.in_ipv4(wanted),
            })))
        }
    }
}

/// `of` is told whether to test the source.
fn toward(direction: Direction, of: impl Fn(bool) -> Test) -> Test {
    match direction {
        Direction::Source => of(true),
        Direction::Destination => of(false),
        Direction::Either => of(true) | of(false),
        Direction::Both => of(true) & of(false),
    }
}

pub fn has_bytes(header: &Value, offset: u32, bytes: &[u8], mask: &[u8]) -> Test {
    let word = |bytes: &[u8]| bytes.iter().fold(0, |word, &byte| word << 8 | u32::from(byte));
    let words = (offset..).step_by(4).zip(bytes.chunks(4).zip(mask.chunks(4)));
    Test::all(words.filter(|(_, (_, mask))| word(mask) != 0).map(|(offset, (bytes, mask))| {
        (header.load(offset, if bytes.len() == 4 { 4 } else { 2 }) & word(mask)).is(word(bytes))
    }))
}

fn mac(text: &str) -> Option<Vec<u8>> {
    let parts = text.split([':', '-', '.']).collect_vec();
    let digits = match parts.len() {
        6 => parts.iter().map(|part| format!("{part:0>2}")).join(""),
        _ => parts.concat(),
    };
    let address = u64::from_str_radix(&digits, 16).ok().filter(|_| digits.len() == 12)?;
    Some(address.to_be_bytes()[2..].to_vec())
}

/// An address and its mask, of 4 or 16 bytes each.
type Network = (Vec<u8>, Vec<u8>);

/// With how many bits were written. `10.1` is short for 10.1.0.0/16.
fn dotted(text: &str) -> Option<(Vec<u8>, u32)> {
    let mut octets: Vec<u8> = text.split('.').map(|part| part.parse().ok()).collect::<Option<_>>()?;
    let bits = 8 * u32::try_from(octets.len()).ok().filter(|&count| count <= 4)?;
    octets.resize(4, 0);
    Some((octets, bits))
}

fn networks(names: &dyn Names, kind: Kind, Id { text, mask }: &Id) -> Result<Vec<Network>> {
    let of = |address: IpAddr| match address {
        IpAddr::V4(address) => (address.octets().to_vec(), 32),
        IpAddr::V6(address) => (address.octets().to_vec(), 128),
    };
    let addresses = match (number(text), dotted(text), text.parse::<Ipv6Addr>()) {
        // A net's number leaves out the zeros at its end.
        (Some(short @ 1..), ..) if kind == Kind::Net => {
            let missing = short.leading_zeros() / 8 * 8;
            vec![((short << missing).to_be_bytes().to_vec(), 32 - missing)]
        }
        (Some(whole), ..) if kind == Kind::Host => vec![of(Ipv4Addr::from(whole).into())],
        (_, Some(address), _) => vec![address],
        (.., Ok(address)) => vec![of(address.into())],
        _ if mac(text).is_some() && text.contains(':') => {
            bail!("an Ethernet address needs \"ether\" before it")
        }
        _ if text.contains(':') || !text.contains(char::is_alphabetic) => {
            bail!("\"{text}\" is not an address. Give a port separately, as in \"host 10.0.0.1 and port 80\"")
        }
        _ => names.host(text).into_iter().unique().map(of).collect(),
    };
    ensure!(!addresses.is_empty(), "unknown host \"{text}\"");
    let masked = |(address, written): (Vec<u8>, u32)| {
        let mask = match mask {
            Some(Mask::Address(mask)) => {
                dotted(mask)
                    .filter(|_| address.len() == 4)
                    .with_context(|| format!("\"{mask}\" is no mask for {text}"))?
                    .0
            }
            length => {
                let bits = if let Some(Mask::Length(bits)) = length { *bits } else { written };
                ensure!(
                    bits as usize <= 8 * address.len(),
                    "the mask of {text} can have at most {} bits",
                    8 * address.len()
                );
                (!u128::MAX.unbounded_shr(bits)).to_be_bytes()[..address.len()].to_vec()
            }
        };
        ensure!(
            address.iter().zip(&mask).all(|(byte, mask)| byte & !mask == 0),
            "{text} has bits set outside its mask"
        );
        Ok((address, mask))
    };
    addresses.into_iter().map(masked).collect()
}

/// `None` if the protocol has no such addresses.
fn in_network(headers: &Headers, qualifiers: &Qualifiers, (address, mask): &Network) -> Option<Test> {
    let (ethertypes, offsets): (&[&[u32]], &[(u32, u32)]) =
        match (qualifiers.protocol.as_deref(), address.len()) {
            (None | Some("ip6"), 16) => (&[&[IPV6]], &[(8, 24)]),
            (None, 4) => (&[&[IPV4], &[ARP, RARP]], &[(12, 16), (14, 24)]),
            (Some("ip"), 4) => (&[&[IPV4]], &[(12, 16)]),
            (Some("arp"), 4) => (&[&[ARP]], &[(14, 24)]),
            (Some("rarp"), 4) => (&[&[RARP]], &[(14, 24)]),
            _ => return None,
        };
    Some(Test::any(ethertypes.iter().zip(offsets).map(|(ethertypes, &(source, destination))| {
        let has_it = |is_source: bool| {
            has_bytes(&headers.network, if is_source { source } else { destination }, address, mask)
        };
        Test::any(ethertypes.iter().map(|&each| headers.is(each))) & toward(qualifiers.direction, has_it)
    })))
}

fn ports(headers: &Headers, names: &dyn Names, qualifiers: &Qualifiers, text: &str) -> Result<Test> {
    let mut protocols = vec!["tcp", "udp", "sctp"];
    if let Some(only) = &qualifiers.protocol {
        protocols.retain(|each| each == only);
        ensure!(!protocols.is_empty(), "\"{only}\" has no ports: put \"and\" between them");
    }
    let ends = text.split_once('-').filter(|_| qualifiers.kind == Kind::PortRange).unwrap_or((text, text));
    let mut port = |text: &str| -> Result<u32> {
        if let Some(port) = number(text) {
            ensure!(port <= u16::MAX.into(), "{port} is not a port: the highest is 65535");
            return Ok(port);
        }
        let known = names.ports(text);
        // A name that two protocols have stands for its number in all.
        protocols.retain(|protocol| known.len() > 1 || known.iter().any(|(own, _)| own == protocol));
        let first = known.first().filter(|_| !protocols.is_empty());
        Ok(first.with_context(|| format!("unknown port \"{text}\""))?.1.into())
    };
    let (one, other) = (port(ends.0)?, port(ends.1)?);
    let protocols = protocols.into_iter().filter_map(constants::ip_protocol).collect_vec();
    Ok(Test::any([false, true].map(|is_ipv6| {
        let has_it = |is_source: bool| {
            let port = headers.transport(is_ipv6).load(if is_source { 0 } else { 2 }, 2);
            if one == other {
                port.is(one)
            } else {
                port.clone().compared(Comparison::AtLeast, one.min(other))
                    & port.compared(Comparison::AtMost, one.max(other))
            }
        };
        headers.has_transport(is_ipv6, &protocols) & toward(qualifiers.direction, has_it)
    })))
}
