//! Finds kube-proxy's tables, in whichever mode it runs or once ran.

use anyhow::Result;

use super::ipvs;
use crate::{
    agent::firewall::{listing, tables},
    model::{Host, ProxyRules, ServiceSelector},
    ruleset::proxy::Reader,
};

pub fn read(host: &Host, selector: &ServiceSelector) -> Result<ProxyRules> {
    let mut reader = Reader::new(selector);
    let mut failure = None;
    for table in tables::all() {
        let ipv6 = table.family == "ip6";
        let added = match table.name.as_str() {
            "kube-proxy" => listing::nft_text(&table, None).map(|text| reader.add_nftables(ipv6, &text)),
            "nat" | "filter" if table.is_named_as_iptables() => listing::read_iptables(&table, None)
                .map(|listing| reader.add_iptables(listing.backend, ipv6, &listing.chains)),
            _ => Ok(()),
        };
        failure = failure.or(added.err());
    }
    if let Some(table) = ipvs::read(host, selector) {
        reader.add_ipvs(table);
    }
    // A table that cannot be read is someone else's, unless kube-proxy's were found nowhere.
    let rules = reader.finish();
    failure.filter(|_| rules.backends.is_empty()).map_or(Ok(rules), Err)
}
