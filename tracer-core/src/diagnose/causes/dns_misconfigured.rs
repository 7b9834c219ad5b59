//! A pod's own resolver settings lead it astray: with the usual ones, the same pod gets its answer.

use std::net::IpAddr;

use itertools::Itertools as _;

use super::{Cause, CauseRule, Hypothesis, Note, Of};
use crate::{
    diagnose::dns_step::{Conclusion, ConclusionKind, DnsStep},
    dns::{
        exchange::Exchange,
        lookup::{Lookup, LookupOutcome, Try},
        survey::Resolution,
    },
    model::{DnsPolicy, Libc, PodDns},
    words::list,
};

pub const RULE: CauseRule = CauseRule::of_names(Of(Cause::DnsMisconfigured), |step| {
    let found = step.survey.resolutions.iter().filter_map(|each| Some((each, detect(step, each)?)));
    found.map(|(resolution, mistake)| conclude(step, resolution, &mistake)).collect()
});

enum Mistake<'r, 'a> {
    /// Its resolv.conf has no nameserver that its C library accepts.
    NoNameserver,
    /// The kubelet gave it a nameserver that is not the cluster's.
    KubeletsNameserver(IpAddr),
    /// Its spec keeps it from the cluster's DNS, or adds a nameserver.
    OwnNameserver(IpAddr),
    /// The kubelet puts another domain into search lists than the cluster's DNS serves.
    KubeletsDomain(&'r str),
    SearchLacks(&'r str),
    MuslSkipsSearch,
    MuslStopsAt(&'r Try<'a>),
    /// A search domain has a record for a name that is meant as it stands.
    Shadowed(&'r Try<'a>),
}

fn usual<'r, 'a>(resolution: &'r Resolution<'a>) -> Option<&'r Lookup<'a>> {
    resolution.usual.as_ref().map(|(_, lookup)| lookup)
}

fn detect<'r, 'a>(step: &DnsStep, resolution: &'r Resolution<'a>) -> Option<Mistake<'r, 'a>> {
    let (Resolution { client, lookup, .. }, usual) = (resolution, usual(resolution)?);
    let (resolver, survey) = (&client.resolver, step.survey);
    let is_kubelets = |address: &IpAddr| match &client.pod {
        Some(spec) => spec.uses_cluster_dns() && !spec.nameservers.contains(address),
        None => resolver.search.iter().any(|domain| domain.starts_with("svc.")),
    };
    let is_better = usual.is_resolved() && !lookup.is_resolved();
    if resolver.lacks_nameserver && is_better {
        return Some(Mistake::NoNameserver);
    }
    let is_waited_for = resolver.libc == Libc::Glibc || !lookup.is_resolved();
    let mut strangers = lookup
        .exchanges()
        .filter(|each| !survey.is_cluster_nameserver(&client.source, each.query.server.ip()));
    let by_nameserver = strangers.find_map(|each| {
        let address = each.query.server.ip();
        let is_silent = each.reply.is_missing() && is_waited_for;
        if is_kubelets(&address) {
            let has_answers = usual.exchanges().any(|each| each.reply.is_sound());
            ((is_silent && has_answers) || is_better).then_some(Mistake::KubeletsNameserver(address))
        } else {
            let is_dead = is_silent && usual.is_resolved() && step.finds_no_server(each);
            (is_dead || (is_better && !each.reply.is_missing())).then_some(Mistake::OwnNameserver(address))
        }
    });
    if by_nameserver.is_some() {
        return by_nameserver;
    }

    let (wanted, last) = (usual.hit()?, lookup.tries.last()?);
    if lookup.is_resolved() {
        let differs = !lookup.records.iter().any(|record| usual.records.contains(record));
        return (differs && survey.has_foreign_domain(last)).then_some(Mistake::Shadowed(last));
    }
    // An error that comes of a dead upstream is that upstream's fault.
    let mut upstreams = survey
        .checks
        .iter()
        .filter(|check| check.question.name == last.name)
        .flat_map(|check| &check.upstream);
    let is_refused_outside = survey.has_foreign_domain(last)
        && last.failure().is_some_and(|reply| reply.code().is_some())
        && !upstreams.any(|each| each.reply.is_missing());
    let is_answered = lookup.outcome == LookupOutcome::NotFound
        || is_refused_outside
        || lookup.tries.iter().all(|each| {
            each.failure().is_none() || each.domain.is_none() && !survey.is_cluster_name(&each.name)
        });
    if !is_answered || lookup.tries.iter().any(|each| each.name == wanted.name) {
        return None;
    }
    let other_domain = resolver.search.iter().find_map(|domain| domain.strip_prefix("svc."));
    let other_domain = other_domain.filter(|domain| {
        *domain != survey.servers.setup.domain && resolver.nameservers.iter().any(is_kubelets)
    });
    Some(match (wanted.domain.as_ref().filter(|domain| !resolver.search.contains(domain)), other_domain) {
        (Some(_), Some(other)) => Mistake::KubeletsDomain(other),
        (Some(domain), None) => Mistake::SearchLacks(domain),
        (None, _) if resolver.libc != Libc::Musl => return None,
        (None, _) if last.domain.is_none() => Mistake::MuslSkipsSearch,
        (None, _) => Mistake::MuslStopsAt(last),
    })
}

fn conclude(step: &DnsStep, resolution: &Resolution, mistake: &Mistake) -> Conclusion {
    let (source, lookup) = (&resolution.client.source, &resolution.lookup);
    let checks = step.survey.checks.iter().filter(|check| {
        lookup.exchanges().any(|each| each.reply.is_error() && each.query.question == check.question)
            && !matches!(mistake, Mistake::KubeletsNameserver(_) | Mistake::OwnNameserver(_))
    });
    let is_astray = |each: &&Exchange| match *mistake {
        Mistake::KubeletsNameserver(address) | Mistake::OwnNameserver(address) => {
            each.query.server.ip() == address
        }
        Mistake::NoNameserver => true,
        _ => !each.reply.is_missing(),
    };
    let exchanges = lookup
        .exchanges()
        .filter(is_astray)
        .chain(checks.flat_map(|check| check.asked.iter().chain(&check.upstream)));
    let hypothesis = mistake.describe(step, resolution);
    let is_pods_choice =
        matches!(mistake, Mistake::OwnNameserver(_) | Mistake::SearchLacks(_) | Mistake::MuslSkipsSearch);
    if is_pods_choice && !source.requested && step.resolves_elsewhere(resolution) {
        let note =
            Note::new("dns-misconfigured", format!("{} Other pods resolve the name.", hypothesis.what));
        return Conclusion::new(ConclusionKind::NoFault(note), exchanges);
    }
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
    let end = lookup
        .exchanges()
        .filter(is_astray)
        .find(|each| each.reply.is_missing())
        .and_then(|each| step.describe_end(each));
    Conclusion::new(hypothesis.evidence([settings]).evidence(end).evidence(comparison).into(), exchanges)
}

impl Mistake<'_, '_> {
    fn describe(&self, step: &DnsStep, resolution: &Resolution) -> Hypothesis {
        let (client, name, setup) = (resolution.client, &resolution.name.name, step.survey.servers.setup);
        let (pod, node) = (client.source.label().replacen('/', " ", 1), client.source.host.as_str());
        let full_name = usual(resolution).and_then(Lookup::hit).map_or(name.as_str(), |hit| &hit.name);
        let (kind, domain) = (std::mem::discriminant(self), &setup.domain);
        let in_spec =
            |what: String| Hypothesis::elsewhere(Cause::DnsMisconfigured, what).involving([node]).key(kind);
        let in_full = format!("call it as \"{full_name}.\", with the trailing dot");
        match *self {
            Self::NoNameserver => in_spec(format!(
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
                in_spec(what).key(why).advice(advice)
            }
            Self::KubeletsDomain(other) => {
                let what = format!(
                    "pods search the domain {other}, which is the kubelet's clusterDomain, but the \
                     cluster's DNS serves {domain}."
                );
                Hypothesis::on(node, Cause::DnsMisconfigured, what).key(kind).advice(format!(
                    "Set clusterDomain to {domain} in the kubelet's configuration, restart it, and recreate \
                     the pods on that node."
                ))
            }
            Self::SearchLacks(domain) => in_spec(format!(
                "The search list of {pod} lacks {domain}, so {name} is never tried as {full_name}."
            ))
            .advice(format!("Add {domain} to the searches in the pod's dnsConfig, or {in_full}.")),
            Self::MuslSkipsSearch => {
                let (ndots, needed) = (client.resolver.ndots, name.matches('.').count() + 1);
                let what = format!(
                    "With ndots:{ndots}, {pod} never tries {name} as {full_name}: its C library is musl, \
                     which searches only for names with fewer dots than that."
                );
                in_spec(what).advice(format!("Raise ndots in the pod's dnsConfig to {needed}, or {in_full}."))
            }
            Self::MuslStopsAt(attempt) => {
                let answer =
                    attempt.failure().map_or("NOERROR without records".to_owned(), |reply| reply.to_string());
                let what = format!(
                    "The lookup of {name} by {pod} ends at {}, which gets {answer}. Its C library is musl, \
                     which tries the next search domain only after NXDOMAIN.",
                    attempt.name
                );
                in_spec(what).advice(without_domain(attempt, name, &in_full))
            }
            Self::Shadowed(attempt) => {
                let what = format!(
                    "To {pod}, {name} means {}, because its search list makes it {}, which has a record, \
                     probably from a wildcard. The name as written has a different record.",
                    list(&resolution.lookup.records),
                    attempt.name
                );
                in_spec(what).advice(without_domain(attempt, name, &in_full))
            }
        }
    }
}

fn of_kubelet(step: &DnsStep, node: &str, address: IpAddr) -> Hypothesis {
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
    Hypothesis::on(node, Cause::DnsMisconfigured, what).key(address).evidence(setting).advice(advice)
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
