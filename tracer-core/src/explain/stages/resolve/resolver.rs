//! A client's own resolver settings.

use std::net::IpAddr;

use itertools::Itertools as _;

use crate::{
    diagnose::resolve::resolver::{Mistake, usual},
    dns::{
        lookup::{Lookup, Try},
        survey::Resolution,
    },
    explain::Words,
    model::{DnsPolicy, PodDns},
    path::DnsStep,
    words::list,
};

pub fn describe(step: &DnsStep, resolution: &Resolution, mistake: &Mistake) -> Words {
    let words = mistake.describe(step, resolution);
    if mistake.is_intended(step, resolution) {
        return Words::note("dns-misconfigured", format!("{} Other pods resolve the name.", words.what));
    }
    let source = &resolution.client.source;
    let resolver = &resolution.client.resolver;
    let settings = format!(
        "{} has the nameserver {}, the search list \"{}\" and ndots:{}",
        source.label(),
        resolver.nameservers.iter().join(", "),
        resolver.search.join(" "),
        resolver.ndots
    );
    let comparison = resolution.usual.as_ref().map(|(usual, lookup)| match lookup.hit() {
        Some(hit) => format!(
            "from that pod, {} answers {} for {}",
            usual.nameservers[0],
            list(&lookup.records),
            hit.name
        ),
        None => format!("from that pod, {} does answer", usual.nameservers[0]),
    });
    let end = resolution
        .lookup
        .exchanges()
        .filter(|each| mistake.has_led_astray(each))
        .find(|each| each.reply.is_missing())
        .and_then(|each| step.describe_end(each));
    words.evidence([settings]).evidence(end).evidence(comparison)
}

impl Mistake<'_> {
    fn describe(&self, step: &DnsStep, resolution: &Resolution) -> Words {
        let (client, name, setup) = (resolution.client, &resolution.name.name, step.survey.servers.setup);
        let (pod, node) = (client.source.label().replacen('/', " ", 1), client.source.host.as_str());
        let full_name = usual(resolution).and_then(Lookup::hit).map_or(name.as_str(), |hit| &hit.name);
        let domain = &setup.domain;
        let in_full = format!("call it as \"{full_name}.\", with the trailing dot");
        match *self {
            Self::NoNameserver => Words::new(format!(
                "The resolv.conf of {pod} has no nameserver that its C library accepts, so it asks 127.0.0.1."
            ))
            .advice(format!(
                "Give that file the line \"nameserver {}\", with no indentation and no carriage return. The \
                 kubelet writes a right one, unless a mount or the container replaces it.",
                resolution.usual.as_ref().map(|(usual, _)| list(&usual.nameservers)).unwrap_or_default()
            )),
            Self::KubeletsNameserver(address) => of_kubelet(step, node, address),
            Self::OwnNameserver(address) => {
                let right = setup.cluster_dns().map(|each| list(&each.cluster_ips)).unwrap_or_default();
                let (why, advice) = of_policy(client.pod.as_ref(), &right);
                let what = format!(
                    "The nameserver {address} of {pod} does not resolve {name}, and the cluster's DNS does. \
                     {why}"
                );
                Words::new(what).advice(advice)
            }
            Self::KubeletsDomain(other) => {
                let what = format!(
                    "pods search the domain {other}, which is the kubelet's clusterDomain, but the \
                     cluster's DNS serves {domain}."
                );
                Words::on(node, what).advice(format!(
                    "Set clusterDomain to {domain} in the kubelet's configuration, restart it, and recreate \
                     the pods on that node."
                ))
            }
            Self::SearchLacks(domain) => Words::new(format!(
                "The search list of {pod} lacks {domain}, so {name} is never tried as {full_name}."
            ))
            .advice(format!("Add {domain} to the searches in the pod's dnsConfig, or {in_full}.")),
            Self::MuslSkipsSearch => {
                let (ndots, needed) = (client.resolver.ndots, name.matches('.').count() + 1);
                let what = format!(
                    "With ndots:{ndots}, {pod} never tries {name} as {full_name}: its C library is musl, \
                     which searches only for names with fewer dots than that."
                );
                Words::new(what)
                    .advice(format!("Raise ndots in the pod's dnsConfig to {needed}, or {in_full}."))
            }
            Self::MuslStopsAt(attempt) => {
                let answer =
                    attempt.failure().map_or("NOERROR without records".to_owned(), |reply| reply.to_string());
                let what = format!(
                    "The lookup of {name} by {pod} ends at {}, which gets {answer}. Its C library is musl, \
                     which tries the next search domain only after NXDOMAIN.",
                    attempt.name
                );
                Words::new(what).advice(without_domain(attempt, name, &in_full))
            }
            Self::Shadowed(attempt) => {
                let what = format!(
                    "To {pod}, {name} means {}, because its search list makes it {}, which has a record, \
                     probably from a wildcard. The name as written has a different record.",
                    list(&resolution.lookup.records),
                    attempt.name
                );
                Words::new(what).advice(without_domain(attempt, name, &in_full))
            }
        }
    }
}

fn of_kubelet(step: &DnsStep, node: &str, address: IpAddr) -> Words {
    let cluster_dns = step.survey.servers.setup.cluster_dns();
    let (service, right) =
        cluster_dns.map(|each| (each.full_name(), list(&each.cluster_ips))).unwrap_or_default();
    let what = format!(
        "pods ask the nameserver {address}, which the kubelet's clusterDNS gave them, but the cluster's DNS \
         is {right} (Service {service})."
    );
    let kubelet = step.whole.recording.kubelet_dns(node);
    let cache = if matches!(address, IpAddr::V4(address) if address.is_link_local()) {
        " If a node-local cache is meant to have that address, start it on that node instead."
    } else {
        ""
    };
    let advice = if kubelet.is_some_and(|kubelet| !kubelet.cluster_dns.contains(&address)) {
        "The kubelet's setting has changed since the pod was made. Recreate the pods on that node.".to_owned()
    } else {
        let place = kubelet.map_or("its configuration or its flag --cluster-dns", |kubelet| &kubelet.origin);
        format!(
            "Set the kubelet's clusterDNS to {right} in {place}, restart it, and recreate the pods on that \
             node: a pod keeps the resolv.conf that it was made with.{cache}"
        )
    };
    let setting = kubelet.map(|kubelet| {
        format!(
            "the kubelet on {node} has clusterDNS {}, from {}",
            list(&kubelet.cluster_dns),
            kubelet.origin
        )
    });
    Words::on(node, what).evidence(setting).advice(advice)
}

fn without_domain(attempt: &Try, name: &str, in_full: &str) -> String {
    let lower = if name.contains('.') {
        format!(", set ndots to {} in the pod's dnsConfig", name.matches('.').count())
    } else {
        String::new()
    };
    format!(
        "Take {} out of the search list (pods inherit it from the node's resolv.conf, unless their \
         dnsConfig adds it){lower}, or {in_full}.",
        attempt.domain.as_deref().unwrap_or_default()
    )
}

/// Why the pod has that nameserver, and what to change.
fn of_policy(spec: Option<&PodDns>, cluster_dns: &str) -> (&'static str, String) {
    let set =
        |policy: &str| format!("Set dnsPolicy: {policy} in the pod's template, which recreates the pod.");
    match spec.map(|spec| (spec.policy, spec.host_network)) {
        Some((DnsPolicy::ClusterFirst, true)) => (
            "A host-network pod with dnsPolicy ClusterFirst gets its node's resolver.",
            set("ClusterFirstWithHostNet"),
        ),
        Some((DnsPolicy::Default, host_network)) => (
            "Its dnsPolicy is Default, which gives it its node's resolver.",
            set(if host_network { "ClusterFirstWithHostNet" } else { "ClusterFirst" }),
        ),
        _ => (
            "That is from its dnsConfig, or from its image.",
            format!(
                "Make {cluster_dns} its nameserver, as dnsPolicy ClusterFirst does, and recreate the pod."
            ),
        ),
    }
}
