//! Queries as bytes, and what a diagnosis needs of their answers.

use std::net::IpAddr;

use itertools::Itertools as _;
use simple_dns::{
    CLASS, Name, Packet, PacketFlag, QTYPE, TYPE, header_buffer,
    rdata::{OPT, RData},
};

use super::canonical;
use crate::model::{DnsAnswer, DnsFailure, Protocol, Question, ROOT, Rcode, Record, RecordType};

/// No resolver offers to take a larger datagram.
pub const MAX_DATAGRAM: usize = 4096;
/// What glibc offers with `options edns0`.
const EDNS_SIZE: u16 = 1200;
const HEADER: usize = 12;

const fn wire_type(record: RecordType) -> TYPE {
    match record {
        RecordType::A => TYPE::A,
        RecordType::Aaaa => TYPE::AAAA,
        RecordType::Cname => TYPE::CNAME,
        RecordType::Mx => TYPE::MX,
        RecordType::Ns => TYPE::NS,
        RecordType::Ptr => TYPE::PTR,
        RecordType::Soa => TYPE::SOA,
        RecordType::Srv => TYPE::SRV,
        RecordType::Txt => TYPE::TXT,
    }
}

pub fn query(id: u16, question: &Question) -> simple_dns::Result<Vec<u8>> {
    let mut query = Packet::new_query(id);
    query.set_flags(PacketFlag::RECURSION_DESIRED);
    let (name, kind) = (Name::new_unchecked(&question.name), wire_type(question.record));
    query.questions.push(simple_dns::Question::new(name, kind.into(), CLASS::IN.into(), false));
    // Without the option, a query for the root is too short for the kernel programs to recognise.
    if question.has_edns || question.name == ROOT {
        *query.opt_mut() = Some(OPT { opt_codes: Vec::new(), udp_packet_size: EDNS_SIZE, version: 0 });
    }
    query.build_bytes_vec()
}

/// The library reads every code that it has no name for as one.
fn code(message: &[u8]) -> Option<Rcode> {
    message.get(3).map(|flags| Rcode(flags & 0x0f))
}

pub fn answer(message: &[u8], id: u16, question: &Question, protocol: Protocol) -> DnsAnswer {
    let malformed = |why: &str| DnsAnswer::Malformed(format!("its {} bytes {why}", message.len()));
    let has_flag = |flag: PacketFlag| header_buffer::has_flags(message, flag).unwrap_or(false);
    let Some(code) = code(message).filter(|_| message.len() >= HEADER) else {
        return malformed("are fewer than a DNS header");
    };
    if protocol == Protocol::Udp && message.len() > MAX_DATAGRAM {
        return malformed(&format!("are more than the {MAX_DATAGRAM} that a resolver takes over UDP"));
    }
    if header_buffer::id(message).ok() != Some(id) || !has_flag(PacketFlag::RESPONSE) {
        return malformed("are no answer to the query");
    }
    // Servers may cut such an answer anywhere, and may leave the question out of an error.
    if has_flag(PacketFlag::TRUNCATION) && protocol == Protocol::Udp {
        return DnsAnswer::Truncated;
    }
    if code.is_error() {
        return DnsAnswer::Complete { code, records: Vec::new(), alias: None };
    }
    let Ok(packet) = Packet::parse(message) else { return malformed("are not a valid DNS message") };
    let sent = text(&Name::new_unchecked(&question.name));
    if packet.questions.first().is_some_and(|asked| text(&asked.qname) != sent) {
        return malformed("answer another question");
    }
    let data = || packet.answers.iter().map(|record| &record.rdata);
    let wanted = data().filter(|data| data.type_code() == wire_type(question.record));
    let alias =
        data().rev().find_map(|data| if let RData::CNAME(name) = data { Some(text(name)) } else { None });
    DnsAnswer::Complete { code, records: wanted.map(record).collect(), alias }
}

fn text(name: &Name) -> String {
    let text = canonical(&name.as_bytes().map(<[u8]>::escape_ascii).join("."));
    if text.is_empty() { ROOT.to_owned() } else { text }
}

/// A TXT record's content can be a secret, and is left out.
fn record(data: &RData) -> Record {
    match data {
        RData::A(a) => Record::Address(std::net::Ipv4Addr::from(a.address).into()),
        RData::AAAA(aaaa) => Record::Address(std::net::Ipv6Addr::from(aaaa.address).into()),
        RData::CNAME(name) => Record::Other(text(name)),
        RData::NS(name) => Record::Other(text(name)),
        RData::PTR(name) => Record::Other(text(name)),
        RData::MX(mx) => Record::Other(text(&mx.exchange)),
        RData::SOA(soa) => Record::Other(text(&soa.mname)),
        RData::SRV(srv) => Record::Other(format!("{}:{}", text(&srv.target), srv.port)),
        _ => Record::Other("a text record".to_owned()),
    }
}

/// The name that a message is about, from its first bytes.
pub fn asked_name(start: &[u8]) -> Option<String> {
    first_question(start).map(|(name, _)| name)
}

fn first_question(start: &[u8]) -> Option<(String, QTYPE)> {
    const ONE_QUESTION: [u8; HEADER] = [0, 0, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0];
    header_buffer::questions(start).ok().filter(|&count| count > 0)?;
    let alone = [&ONE_QUESTION, start.get(HEADER..)?].concat();
    let packet = Packet::parse(&alone).ok()?;
    packet.questions.first().map(|asked| (text(&asked.qname), asked.qtype))
}

/// A real query for a name's addresses, or its answer.
pub struct AddressMessage {
    pub id: u16,
    pub name: String,
    pub record: RecordType,
    /// `None` for a query.
    pub answer: Option<(Rcode, Vec<IpAddr>)>,
}

/// `None` for any other type of record, since clients ask for many that need not exist.
pub fn about_addresses(bytes: &[u8]) -> Option<AddressMessage> {
    let packet = Packet::parse(bytes).ok();
    let (name, kind) = first_question(bytes)?;
    let addresses =
        packet.iter().flat_map(|packet| &packet.answers).filter_map(|each| record(&each.rdata).address());
    let is_response = header_buffer::has_flags(bytes, PacketFlag::RESPONSE).ok()?;
    Some(AddressMessage {
        id: header_buffer::id(bytes).ok()?,
        record: [RecordType::A, RecordType::Aaaa].into_iter().find(|&each| kind == wire_type(each).into())?,
        name,
        answer: code(bytes).filter(|_| is_response).map(|code| (code, addresses.collect())),
    })
}

/// From the first bytes of a real answer.
pub fn failure(start: &[u8]) -> Option<DnsFailure> {
    let is_response = header_buffer::has_flags(start, PacketFlag::RESPONSE).ok()?;
    let code = code(start).filter(|&code| is_response && code != Rcode::NOERROR)?;
    Some(DnsFailure { name: asked_name(start).unwrap_or_default(), code })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn question() -> Question {
        Question::new("db.example", RecordType::A)
    }

    /// The query with these flags, and these bytes as its one answer record.
    fn reply(flags: [u8; 2], record: &[u8]) -> Vec<u8> {
        let mut message = query(7, &question()).unwrap();
        message[2..4].copy_from_slice(&flags);
        message[7] = u8::from(!record.is_empty());
        [&message, record].concat()
    }

    const A_RECORD: [u8; 16] = [0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 5, 0, 4, 192, 0, 2, 9];

    fn read(message: &[u8]) -> DnsAnswer {
        answer(message, 7, &question(), Protocol::Udp)
    }

    #[test]
    fn an_answer_gives_its_code_and_records() {
        let complete = |code, records| DnsAnswer::Complete { code, records, alias: None };
        let address = Record::Address([192, 0, 2, 9].into());
        assert_eq!(read(&reply([0x81, 0x80], &A_RECORD)), complete(Rcode::NOERROR, vec![address]));
        assert_eq!(read(&reply([0x81, 0x82], &[])[..HEADER]), complete(Rcode::SERVFAIL, Vec::new()));
        assert_eq!(read(&reply([0x83, 0x80], &A_RECORD[..5])), DnsAnswer::Truncated);
    }

    #[test]
    fn a_query_for_the_root_has_no_label_and_offers_edns() {
        let message = query(7, &Question::new(ROOT, RecordType::Ns)).unwrap();
        assert_eq!(message[HEADER..][..8], [0, 0, 2, 0, 1, 0, 0, 41]);
        assert_eq!(asked_name(&message).as_deref(), Some(ROOT));
    }

    #[test]
    fn a_bad_answer_is_described() {
        let endless_name = [&[0xc0, 28], &A_RECORD[2..]].concat();
        let cases = [
            (vec![0; 3], "its 3 bytes are fewer than a DNS header"),
            (reply([0x01, 0x00], &[]), "its 28 bytes are no answer to the query"),
            (reply([0x81, 0x80], &A_RECORD[..14]), "its 42 bytes are not a valid DNS message"),
            (reply([0x81, 0x80], &endless_name), "its 44 bytes are not a valid DNS message"),
            (vec![0; 5000], "its 5000 bytes are more than the 4096 that a resolver takes over UDP"),
        ];
        for (message, expected) in cases {
            assert_eq!(read(&message), DnsAnswer::Malformed(expected.to_owned()));
        }
    }

    #[test]
    fn a_real_failure_is_named_though_its_capture_is_cut() {
        let expected = DnsFailure { name: "db.example".to_owned(), code: Rcode::NXDOMAIN };
        assert_eq!(failure(&reply([0x81, 0x83], &A_RECORD[..3])), Some(expected));
        assert_eq!(failure(&reply([0x81, 0x80], &A_RECORD)), None);
    }
}
