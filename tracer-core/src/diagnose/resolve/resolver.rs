//! Holds a client's lookup against the one that it would make with the usual settings.

use std::net::IpAddr;

use crate::{
    diagnose::{Blame, Cause, first_divergence},
    dns::{
        exchange::Exchange,
        lookup::{Lookup, LookupOutcome, Try},
        survey::Resolution,
    },
    model::Libc,
    path::DnsStep,
};

pub enum Mistake<'a> {
    /// Its resolv.conf has no nameserver that its C library accepts.
    NoNameserver,
    /// The kubelet gave it a nameserver that is not the cluster's.
    KubeletsNameserver(IpAddr),
    /// Its spec keeps it from the cluster's DNS, or adds a nameserver.
    OwnNameserver(IpAddr),
    /// The kubelet puts another domain into search lists than the cluster's DNS serves.
    KubeletsDomain(&'a str),
    SearchLacks(&'a str),
    MuslSkipsSearch,
    MuslStopsAt(&'a Try<'a>),
    /// A search domain has a record for a name that is meant as it stands.
    Shadowed(&'a Try<'a>),
}

pub fn usual<'a>(resolution: &'a Resolution<'a>) -> Option<&'a Lookup<'a>> {
    resolution.usual.as_ref().map(|(_, lookup)| lookup)
}

pub fn check<'a>(step: &DnsStep, resolution: &'a Resolution<'a>) -> Option<Mistake<'a>> {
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
        .filter(|each| !survey.is_cluster_nameserver(&client.source, each.query.server.ip()))
        .filter(|each| !is_kept_from_clouds_nameserver(step, each));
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

/// A cloud may serve the cluster's names at a link-local address, so a policy that drops the query comes first.
fn is_kept_from_clouds_nameserver(step: &DnsStep, exchange: &Exchange) -> bool {
    let is_policys = |(case, journey)| {
        first_divergence(case, journey)
            .is_some_and(|each| each.blame(case, journey).cause == Cause::NetworkPolicy)
    };
    matches!(exchange.query.server.ip(), IpAddr::V4(address) if address.is_link_local())
        && exchange.probe.and_then(|id| step.journey(id)).is_some_and(is_policys)
}

impl<'a> Mistake<'a> {
    /// Whether this query of the client's was wasted by the mistake.
    pub fn has_led_astray(&self, exchange: &Exchange) -> bool {
        match *self {
            Self::KubeletsNameserver(address) | Self::OwnNameserver(address) => {
                exchange.query.server.ip() == address
            }
            Self::NoNameserver => true,
            _ => !exchange.reply.is_missing(),
        }
    }

    /// The client's queries that went astray, and ours that asked a server the same.
    pub fn queries(&self, step: &DnsStep<'a>, resolution: &'a Resolution<'a>) -> Vec<&'a Exchange<'a>> {
        let lookup = &resolution.lookup;
        let asks_right_server = !matches!(self, Self::KubeletsNameserver(_) | Self::OwnNameserver(_));
        let checks = step.survey.checks.iter().filter(|check| {
            asks_right_server
                && lookup
                    .exchanges()
                    .any(|each| each.reply.is_error() && each.query.question == check.question)
        });
        let own = lookup.exchanges().filter(|each| self.has_led_astray(each));
        own.chain(checks.flat_map(|check| check.asked.iter().chain(&check.upstream))).collect()
    }

    /// Whether it is the choice of a pod that we picked, while other pods resolve the name.
    pub fn is_intended(&self, step: &DnsStep, resolution: &Resolution) -> bool {
        matches!(self, Self::OwnNameserver(_) | Self::SearchLacks(_) | Self::MuslSkipsSearch)
            && !resolution.client.source.requested
            && step.resolves_elsewhere(resolution)
    }

    pub fn blame(&self, step: &DnsStep, resolution: &'a Resolution<'a>) -> Blame<'a> {
        const CAUSE: Cause = Cause::DnsMisconfigured;
        let node = resolution.client.source.host.as_str();
        let kind = std::mem::discriminant(self);
        let in_pod = Blame::elsewhere(CAUSE).involving([node]);
        match self {
            _ if self.is_intended(step, resolution) => Blame::intended(CAUSE),
            Self::KubeletsNameserver(address) => Blame::on(node, CAUSE).key(address),
            Self::KubeletsDomain(_) => Blame::on(node, CAUSE).key(kind),
            Self::OwnNameserver(_) => {
                in_pod.key(resolution.client.pod.as_ref().map(|spec| spec.policy as u8))
            }
            _ => in_pod.key(kind),
        }
    }
}
