//! Which names a trace has its sources resolve, and what the API knows that bears on them.

use std::net::IpAddr;

use itertools::Itertools as _;
use nettrace_core::{
    dns::{canonical, survey::CONTROL_NAME},
    model::{DnsSetup, HostName, ROOT, RecordType},
    plan::check::OutsideHost,
    target::Target,
};
use tracer_ebpf::dns::MAX_NAMES;

use crate::cluster::{Api, Unavailable};

pub fn for_name(name: HostName) -> DnsSetup {
    DnsSetup { names: vec![name], ..DnsSetup::default() }
}

/// What a trace of the cluster's DNS adds: one of its own names, and a question that it must pass on.
pub fn add_own_test(dns: &mut DnsSetup) {
    dns.names.push(HostName { name: CONTROL_NAME.to_owned(), record: None });
    dns.outside_name = Some(upstream_test());
}

/// For a check: one name of the cluster's, and the first few of `--egress`. `None` if the cluster has no DNS.
pub async fn for_check(api: &Api, outside: &[OutsideHost]) -> Option<DnsSetup> {
    let named = outside.iter().filter_map(|each| match &each.target {
        Target::Address { host, .. } if host.parse::<IpAddr>().is_err() => Some(host.as_str()),
        _ => None,
    });
    // One more name tests the upstream.
    let all = [CONTROL_NAME].into_iter().chain(named).unique().take(MAX_NAMES - 1);
    let mut dns = DnsSetup {
        names: all.map(|name| HostName { name: name.to_owned(), record: None }).collect(),
        outside_name: Some(upstream_test()),
        ..DnsSetup::default()
    };
    look_up(api, &mut dns).await.ok()?;
    dns.has_cluster_dns.then_some(dns)
}

/// It asks for the root's name servers, which tells nobody outside anything.
fn upstream_test() -> HostName {
    HostName { name: ROOT.to_owned(), record: Some(RecordType::Ns) }
}

/// The label that would be a Service's name. A pod's or a port's may come before it.
fn service_label(name: &str) -> Option<String> {
    let name = canonical(name);
    let labels = name.split('.').collect_vec();
    let index = labels.iter().rposition(|label| *label == "svc").and_then(|index| index.checked_sub(2));
    labels.get(index.unwrap_or(0)).map(|&label| label.to_owned())
}

/// Adds the cluster's DNS Services, and the Services that the first name may be meant for.
pub async fn look_up(api: &Api, dns: &mut DnsSetup) -> Result<(), Unavailable> {
    let namesakes = async {
        let Some(label) = dns.names.first().and_then(|first| service_label(&first.name)) else {
            return Ok(Vec::new());
        };
        api.services_named(&label).await
    };
    let (services, namesakes) = tokio::join!(api.dns_services(), namesakes);
    dns.namesakes = namesakes?;
    dns.namesakes.retain(|service| dns.names.iter().any(|each| each.may_mean(service)));
    dns.services = services?;
    dns.has_cluster_dns = !dns.services.is_empty();
    Ok(())
}
