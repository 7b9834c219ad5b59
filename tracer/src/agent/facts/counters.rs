//! The kernel's counts of errors and discards in the calling thread's namespace.

use std::collections::BTreeMap;

use itertools::Itertools as _;

/// By the names that `nstat` and `ip -s link` give them. None is zero.
pub type Counters = BTreeMap<String, u64>;

/// The columns of `/proc/net/dev` that count a mishap.
const OF_DEVICES: [(usize, &str); 7] = [
    (2, "rx_errors"),
    (3, "rx_dropped"),
    (4, "rx_fifo_errors"),
    (5, "rx_frame_errors"),
    (10, "tx_errors"),
    (11, "tx_dropped"),
    (14, "tx_carrier_errors"),
];
/// In a protocol's counter, these words mean that a packet was thrown away.
const MISHAPS: [&str; 9] =
    ["Errors", "Discards", "Drop", "Overflow", "NoRoutes", "Filter", "ReasmFails", "FragFails", "Xfrm"];

pub fn read() -> Counters {
    let file =
        |name: &str| std::fs::read_to_string(format!("/proc/thread-self/net/{name}")).unwrap_or_default();
    parse(&(file("snmp") + &file("netstat")), &(file("snmp6") + &file("xfrm_stat")), &file("dev"))
}

/// `tables` have a line of names above each line of values, and `pairs` a name beside each value.
fn parse(tables: &str, pairs: &str, devices: &str) -> Counters {
    let in_tables = tables.lines().tuples().flat_map(|(names, values)| {
        let (protocol, names) = names.split_once(": ").unwrap_or_default();
        names.split(' ').map(move |name| format!("{protocol}{name}")).zip(values.split(' ').skip(1))
    });
    let in_pairs = pairs.split_whitespace().tuples().map(|(name, value)| (name.to_owned(), value));
    let of_protocols =
        in_tables.chain(in_pairs).filter(|(name, _)| MISHAPS.iter().any(|word| name.contains(word)));
    let of_devices = devices.lines().filter_map(|line| line.rsplit_once(':')).flat_map(|(device, values)| {
        let named = move |(column, name)| {
            Some((format!("{} {name}", device.trim()), values.split_whitespace().nth(column)?))
        };
        OF_DEVICES.into_iter().filter_map(named)
    });
    let counted =
        of_protocols.chain(of_devices).filter_map(|(name, value)| Some((name, value.parse().ok()?)));
    counted.filter(|&(_, count)| count > 0).collect()
}

pub fn checksum_errors(counters: &Counters) -> u64 {
    ["TcpInCsumErrors", "UdpInCsumErrors", "Udp6InCsumErrors"]
        .iter()
        .filter_map(|name| counters.get(*name))
        .sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_mishaps_that_have_happened_are_kept() {
        let counters = parse(
            "Udp: InDatagrams InErrors InCsumErrors\nUdp: 900 0 3\n",
            "Ip6InReceives 70\nXfrmInNoStates 2\n",
            "Inter-|   Receive\n  eth0: 1000 10 0 4 0 0 0 0 2000 20 0 0 0 0 1 0\n",
        );
        let expected = [
            ("UdpInCsumErrors", 3),
            ("XfrmInNoStates", 2),
            ("eth0 rx_dropped", 4),
            ("eth0 tx_carrier_errors", 1),
        ];
        assert_eq!(counters, expected.map(|(name, count)| (name.to_owned(), count)).into());
    }
}
