//! From a filter's syntax to its tests, from left to right: a primitive can change what the next one means.

use anyhow::{Context as _, Result, bail, ensure};
use tracer_ebpf::frame::TAGGED;

use super::{
    Names, constants,
    expression::{Comparison, Input, Operator, Test, Value},
    headers::{Headers, IPV4, IPV6, IPV6_HEADER, PPPOE_DISCOVERY},
    ids, link,
    syntax::{Arithmetic, Cast, Kind, Qualifiers, Syntax},
};

/// Each makes every later offset longer to work out.
const MAX_ENCAPSULATIONS: u32 = 3;

pub struct Lowering<'a> {
    names: &'a dyn Names,
    headers: Headers,
    qualifiers: Option<Qualifiers>,
    encapsulations: u32,
    /// Whether it reads anything but the fixed headers.
    pub is_deep: bool,
    /// Whether it reads anything but addresses, ports, protocols and the transport header.
    pub is_local: bool,
}

impl<'a> Lowering<'a> {
    pub fn new(names: &'a dyn Names) -> Self {
        Self {
            names,
            headers: Headers::default(),
            qualifiers: None,
            encapsulations: 0,
            is_deep: false,
            is_local: false,
        }
    }

    pub fn test(&mut self, syntax: &Syntax) -> Result<Test> {
        self.is_local |= matches!(syntax, Syntax::Keyword(..));
        let test = match syntax {
            Syntax::And(left, right) => return Ok(self.test(left)? & self.test(right)?),
            Syntax::Or(left, right) => return Ok(self.test(left)? | self.test(right)?),
            Syntax::Not(inner) => return Ok(!self.test(inner)?),
            Syntax::Group(inner) => {
                let before = self.qualifiers.clone();
                return self.test(inner).inspect(|_| self.qualifiers = before);
            }
            Syntax::Qualified(qualifiers, ids) => {
                self.qualifiers = Some(qualifiers.clone());
                self.is_deep |= qualifiers.kind == Kind::ProtocolChain;
                self.is_local |=
                    qualifiers.kind == Kind::Host && qualifiers.protocol.as_deref() == Some("ether");
                return self.test(ids);
            }
            Syntax::Id(id) => {
                let unqualified = || {
                    format!("syntax error: \"{}\" needs a word such as host, net or port before it", id.text)
                };
                return ids::test(
                    &self.headers,
                    self.names,
                    self.qualifiers.as_ref().with_context(unqualified)?,
                    id,
                );
            }
            Syntax::Everything => Test::always(),
            Syntax::Protocol(name) => self.protocol(name)?,
            Syntax::Keyword(word, number) => self.keyword(word, *number)?,
            Syntax::Llc(kind) => link::llc(&self.headers, kind.as_deref())
                .with_context(|| format!("unknown LLC type \"{}\"", kind.as_deref().unwrap_or_default()))?,
            Syntax::Cast(protocol, cast) => self.cast(protocol.as_deref(), *cast)?,
            Syntax::Relation(comparison, left, right) => {
                let mut tests = Vec::new();
                let relation =
                    Test::Compare(*comparison, self.value(left, &mut tests)?, self.value(right, &mut tests)?);
                Test::all(tests.into_iter().chain([relation]))
            }
        };
        self.qualifiers = None;
        Ok(test)
    }

    fn protocol(&self, name: &str) -> Result<Test> {
        let headers = &self.headers;
        if let Some(test) = link::osi(headers, name) {
            return Ok(test);
        }
        Ok(match (constants::ethertype(name), constants::ip_protocol(name), name) {
            (Some(ethertype), ..) => link::has_type(headers, ethertype),
            (_, Some(number), "icmp6") => headers.in_ipv6(number),
            (_, Some(number), "icmp" | "igmp" | "igrp" | "vrrp" | "carp") => headers.in_ipv4(number),
            (_, Some(number), _) => headers.in_ipv4(number) | headers.in_ipv6(number),
            _ => bail!("syntax error: \"{name}\" needs more, as in \"{name} host ADDRESS\""),
        })
    }

    fn keyword(&mut self, word: &str, number: Option<u32>) -> Result<Test> {
        let (length, outbound) = (Value::Input(Input::Length), Value::Input(Input::Outbound));
        let require_below = |bits: u32| {
            ensure!(
                number.is_none_or(|number| number >> bits == 0),
                "the number of a {word} is at most {}",
                (1 << bits) - 1
            );
            Ok(())
        };
        Ok(match word {
            "less" => length.compared(Comparison::AtMost, number.unwrap_or(0)),
            "greater" => length.compared(Comparison::AtLeast, number.unwrap_or(0)),
            "inbound" => outbound.is(0),
            "outbound" => outbound.is(1),
            "pppoed" => self.headers.is(PPPOE_DISCOVERY),
            "ifindex" => {
                self.is_deep = true;
                Value::Input(Input::Device).is(number.unwrap_or(0))
            }
            // The kernel takes the tag out of the frame, so no offset moves.
            "vlan" => {
                require_below(12)?;
                self.is_deep = true;
                (Value::Input(Input::Vlan) & (TAGGED | number.map_or(0, |_| 0xfff)))
                    .is(TAGGED | number.unwrap_or(0))
            }
            _ => {
                self.encapsulations += 1;
                ensure!(
                    self.encapsulations <= MAX_ENCAPSULATIONS,
                    "it names more than {MAX_ENCAPSULATIONS} encapsulations"
                );
                self.is_deep = true;
                match word {
                    "mpls" => require_below(20).map(|()| self.headers.enter_mpls(number))?,
                    "pppoes" => require_below(16).map(|()| self.headers.enter_pppoe(number))?,
                    _ => require_below(24).map(|()| self.headers.enter_overlay(word == "geneve", number))?,
                }
            }
        })
    }

    fn cast(&self, protocol: Option<&str>, cast: Cast) -> Result<Test> {
        let Headers { link, network, .. } = &self.headers;
        Ok(match (protocol, cast) {
            (None | Some("ether"), Cast::Broadcast) => ids::has_bytes(link, 0, &[0xff; 6], &[0xff; 6]),
            (None | Some("ether"), Cast::Multicast) => (link.load(0, 1) & 1).is(1),
            (Some("ip"), Cast::Broadcast) => {
                self.headers.is(IPV4) & network.load(16, 4).is_any(&[0, u32::MAX])
            }
            (Some("ip"), Cast::Multicast) => {
                self.headers.is(IPV4) & network.load(16, 1).compared(Comparison::AtLeast, 224)
            }
            (Some("ip6"), Cast::Multicast) => self.headers.is(IPV6) & network.load(24, 1).is(0xff),
            (Some(other), _) => bail!("\"{other}\" has no such addresses"),
        })
    }

    /// Adds the tests that the packet has each header that is read.
    fn value(&mut self, arithmetic: &Arithmetic, tests: &mut Vec<Test>) -> Result<Value> {
        Ok(match arithmetic {
            Arithmetic::Number(number) => Value::Number(*number),
            Arithmetic::Length => {
                self.is_local = true;
                Value::Input(Input::Length)
            }
            Arithmetic::Binary(operator, left, right) => {
                let (left, right) = (self.value(left, tests)?, self.value(right, tests)?);
                match (operator, &right) {
                    (Operator::Divide | Operator::Remainder, Value::Number(0)) => bail!("division by zero"),
                    (Operator::ShiftLeft | Operator::ShiftRight, Value::Number(32..)) => {
                        bail!("shift by more than 31 bits")
                    }
                    _ => left.with(*operator, right),
                }
            }
            Arithmetic::Load { protocol, index, size } => {
                ensure!(matches!(size, 1 | 2 | 4), "the size in {protocol}[] must be 1, 2 or 4");
                let (index, headers) = (self.value(index, tests)?, &self.headers);
                let (start, length) = match (
                    protocol.as_str(),
                    constants::ethertype(protocol),
                    constants::ip_protocol(protocol),
                ) {
                    ("ether", ..) => (headers.link.clone(), 14),
                    (_, Some(ethertype), _) => {
                        tests.push(link::has_type(headers, ethertype));
                        (headers.network.clone(), if ethertype == IPV4 { 20 } else { IPV6_HEADER })
                    }
                    (name, ..) if link::osi(headers, name).is_some() => bail!("{name}[] cannot be read"),
                    // As in libpcap, all but ICMPv6 are read only in IPv4.
                    (name, _, number) => {
                        tests.push(headers.has_transport(name == "icmp6", number.as_slice()));
                        (headers.transport(name == "icmp6"), if name == "tcp" { 20 } else { 8 })
                    }
                };
                self.is_local |= protocol == "ether" || constants::ethertype(protocol).is_some();
                self.is_deep |= !matches!(index, Value::Number(index) if index <= length - size);
                Value::Load((start + index).into(), *size)
            }
        })
    }
}
