//! What a filter matches is tested in the lab, against tcpdump.

use proptest::{prelude::*, test_runner::RngSeed};

use super::*;

struct FewNames;

impl Names for FewNames {
    fn host(&self, name: &str) -> Vec<IpAddr> {
        (name == "db").then(|| IpAddr::from([10, 0, 0, 1])).into_iter().collect()
    }

    fn ports(&self, name: &str) -> Vec<(String, u16)> {
        (name == "ssh").then(|| ("tcp".to_owned(), 22)).into_iter().collect()
    }
}

fn compiled(text: &str) -> Filter {
    compile(text, &FewNames).unwrap_or_else(|error| panic!("{text}: {error}"))
}

#[test]
fn other_spellings_give_the_same_code() {
    let cases = [
        ("TCP  Port\t80\r\n", "tcp port 80"),
        ("host db", "host 10.0.0.1"),
        ("port ssh", "tcp port 22"),
        ("tcp port 80 or 443", "tcp port 80 or tcp port 443"),
        ("not host db and 10.0.0.2", "(not host db) and host 10.0.0.2"),
        ("arp or tcp and udp", "(arp || tcp) && udp"),
        ("net 10.1", "net 10.1.0.0 mask 255.255.0.0"),
        ("ip proto \\tcp", "ip proto 6"),
        ("proto ipip", "proto 94"),
        ("ip proto l2tp", "ip proto 115"),
        ("ip6 proto IPv6-Frag", "ip6 proto 44"),
        ("ip proto \\isis", "ip proto 124"),
        ("wlan[0] = 1", "ether[0] = 1"),
        ("net 0x0a01", "net 10.1.0.0/16"),
        ("icmp6[0] = icmp6-multicastrouterterm", "icmp6[0] = 153"),
        ("ether host 2:0:0:0:0:a", "ether host 0200.0000.000a"),
        ("tcp[tcpflags]&(tcp-syn|tcp-ack)!=0", "tcp[13] & 0x12 != 0"),
        ("icmp6[icmp6type] = icmp6-neighborsolicit", "icmp6[0] == 135"),
    ];
    for (one, other) in cases {
        assert_eq!(compiled(one), compiled(other), "{one}");
    }
}

#[test]
fn only_what_may_be_in_pages_is_deep() {
    let deep =
        ["tcp[13] = 2", "udp port 53", "tcp[20] = 1", "udp[8:2] = 1", "tcp[tcp[12] >> 2] = 71", "vlan"];
    assert_eq!(deep.map(|text| compiled(text).is_deep), [false, false, true, true, true, true]);
}

#[test]
fn a_bad_filter_is_told_what_is_wrong() {
    let many_ports = format!("port 1{}", " or 2".repeat(200));
    let nested = format!("{}tcp{}", "(".repeat(40), ")".repeat(40));
    let cases = [
        ("tcp port", "ends too soon"),
        ("tcp prot 80", "syntax error at \"prot 80\""),
        ("(tcp or udp", "ends too soon"),
        ("10.0.0.1", "needs a word such as host"),
        ("host 10.0.0.1:80", "Give a port separately"),
        ("host 10.0.0.256", "is not an address"),
        ("host nowhere", "unknown host \"nowhere\""),
        ("tcp host db", "put \"and\" between"),
        ("icmp port 1", "has no ports"),
        ("port 70000", "highest is 65535"),
        ("udp port ssh", "unknown port"),
        ("net 10.0.0.1/8", "outside its mask"),
        ("host 10.0.0.0/8", "only a net"),
        ("tcp[0:3] = 1", "1, 2 or 4"),
        ("ip[0] / 0 = 1", "division by zero"),
        ("ip[5000] = 1", "2048 bytes"),
        (&many_ports, "4096 instructions"),
        (&nested, "32 parentheses"),
    ];
    for (text, expected) in cases {
        let message = compile(text, &FewNames).unwrap_err().to_string();
        assert!(message.contains(expected), "{text}: {message}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn whatever_compiles_fits_its_place(
        text in r"((tcp|ip6|geneve|mpls|port|host|net|src|and|or|not|len|db|ip\[|[()\[\]&%<=/-]|[0-9]{1,3}|10\.1|é) ?){0,12}"
    ) {
        match compile(&text, &FewNames) {
            Ok(filter) => prop_assert_eq!(padded(&filter.code).map(|bytes| bytes.len()), Some(placeholder().len())),
            Err(error) => prop_assert!(!error.to_string().is_empty()),
        }
    }
}
