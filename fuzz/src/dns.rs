//! DNS answers come from the wire, and resolv.conf, hosts and Corefiles from containers that anyone may run.

use nettrace_core::{
    dns::{corefile, files, message},
    model::{DnsAnswer, Libc, Protocol, Question, RecordType},
};

/// Every file that the Corefile names has the Corefile's own text.
struct SameText<'a>(&'a str);

impl corefile::Files for SameText<'_> {
    fn read(&self, _: &str) -> Option<String> {
        Some(self.0.to_owned())
    }

    fn has_any(&self, pattern: &str) -> bool {
        pattern.len().is_multiple_of(2)
    }
}

fn is_plain(text: &str) -> bool {
    text.bytes().all(|byte| (b' '..=b'~').contains(&byte))
}

pub fn check(input: &[u8]) {
    let id = input.first_chunk().map_or(0, |&bytes| u16::from_be_bytes(bytes));
    let name = message::asked_name(input).unwrap_or_default();
    assert!(is_plain(&name), "{name:?}");
    assert!(message::failure(input).is_none_or(|failure| failure.name == name && failure.code.0 != 0));
    assert!(message::about_addresses(input).is_none_or(|message| message.name == name));
    for (record, protocol) in itertools::iproduct!(RecordType::ALL, [Protocol::Udp, Protocol::Tcp]) {
        match message::answer(input, id, &Question::new(&name, record), protocol) {
            DnsAnswer::Complete { records, alias, .. } => {
                assert!(records.iter().map(ToString::to_string).chain(alias).all(|text| is_plain(&text)));
            }
            DnsAnswer::Truncated => assert_eq!(protocol, Protocol::Udp),
            DnsAnswer::Malformed(why) => assert!(is_plain(&why) && !why.is_empty()),
        }
    }

    let text = String::from_utf8_lossy(input);
    for libc in [Libc::Glibc, Libc::Musl] {
        let resolver = files::resolver(&text, libc);
        assert!((1..=3).contains(&resolver.nameservers.len()) && resolver.ndots <= 15, "{resolver:?}");
    }
    let wanted = ["db".to_owned()];
    assert!(files::hosts(&text, &wanted).iter().all(|(name, _)| wanted.contains(name)));
    let zones = corefile::zones(&text, &SameText(&text));
    assert!(
        zones.len() <= 256 && zones.iter().flat_map(|zone| &zone.forwards).all(|each| each.to.len() <= 15)
    );
}
