//! Every lookup of a trace, and the servers that its questions lead to.

use std::net::IpAddr;

use itertools::Itertools as _;

use super::{
    clients,
    exchange::{DnsQuery, Exchange, Exchanges, Reply},
    is_within,
    lookup::{Lookup, LookupOutcome, Try},
    servers::{Forwarding, Server, ServerKind, Servers},
};
use crate::{
    model::{
        DNS_PORT, DnsClient, HostName, Libc, Protocol, Question, RecordType, Resolver, Service, Source,
        SourceKind, Transport,
    },
    recording::Recording,
};

/// Each asks every replica directly, so that a fault between two nodes shows.
const MAX_DIRECT_ASKERS: usize = 3;
/// A cache, the cluster's DNS, a server behind that.
const MAX_DEPTH: usize = 3;

/// One client's lookup of one name.
pub struct Resolution<'a> {
    pub client: &'a DnsClient,
    pub name: &'a HostName,
    pub lookup: Lookup<'a>,
    /// The same lookup with the usual settings of a pod, where the client's own may have led it astray.
    pub usual: Option<(Resolver, Lookup<'a>)>,
    /// No server knows the name. What an upstream makes of a name that was meant for the cluster does not count.
    pub is_unknown: bool,
    /// The name only serves to test the upstream.
    pub is_upstream_test: bool,
}

/// What one server makes of one question.
pub struct ServerCheck<'a> {
    pub server: Server,
    pub question: Question,
    pub is_upstream_test: bool,
    /// It is asked by another server, and by no client.
    pub is_upstream: bool,
    pub asked: Vec<Exchange<'a>>,
    /// For a name that it knows by itself, to tell its own fault from its upstream's.
    pub control: Option<Exchange<'a>>,
    pub forwarding: Forwarding,
    /// The same question, from the server's namespace.
    pub upstream: Vec<Exchange<'a>>,
    /// To the upstreams that gave no answer, from the server's node.
    pub from_node: Vec<Exchange<'a>>,
}

pub struct Survey<'a> {
    pub servers: Servers<'a>,
    pub resolutions: Vec<Resolution<'a>>,
    pub checks: Vec<ServerCheck<'a>>,
    exchanges: Exchanges<'a>,
}

impl<'a> Survey<'a> {
    /// `None` for a trace that resolves no name.
    pub fn of(recording: &'a Recording) -> Option<Self> {
        let (setup, cluster) = (recording.dns.setup.as_ref()?, &recording.setup.as_ref()?.subject.cluster);
        let (servers, exchanges) = (Servers { recording, cluster, setup }, Exchanges::of(recording));
        let mut survey = Self { servers, exchanges, resolutions: Vec::new(), checks: Vec::new() };
        for (name, client) in setup.all_names().cartesian_product(&setup.clients) {
            let resolution = survey.resolve(client, name);
            for query in survey.telling_queries(&resolution) {
                survey.follow(&query, resolution.is_upstream_test, 0);
            }
            survey.resolutions.push(resolution);
        }
        Some(survey)
    }

    /// With those that are not sent yet.
    pub fn exchanges(&self) -> impl Iterator<Item = &Exchange<'a>> {
        let lookups = self.resolutions.iter().flat_map(|each| {
            each.lookup.exchanges().chain(each.usual.iter().flat_map(|(_, lookup)| lookup.exchanges()))
        });
        let checks = self.checks.iter().flat_map(|each| {
            each.asked.iter().chain(&each.control).chain(&each.upstream).chain(&each.from_node)
        });
        lookups.chain(checks).unique_by(|each| &each.query)
    }

    pub fn is_cluster_name(&self, name: &str) -> bool {
        is_within(name, &self.servers.setup.domain)
    }

    /// Whether a pod that asks this address gets the cluster's names: it is the cluster's DNS, or a cache on the node.
    pub fn is_cluster_nameserver(&self, source: &Source, address: IpAddr) -> bool {
        let server = (address, DNS_PORT).into();
        self.servers.service(source, server, Protocol::Udp).is_some()
            || (self.servers.is_local(source, server) && !address.is_loopback())
    }

    /// Whether the API has a Service with a ClusterIP under this full name.
    pub fn is_service_name(&self, name: &str) -> bool {
        name == control_name(&self.servers.setup.domain) || self.service_named(name).is_some()
    }

    /// The Service with a ClusterIP that has this full name.
    pub fn service_named(&self, name: &str) -> Option<&'a Service> {
        let setup = self.servers.setup;
        setup
            .namesakes
            .iter()
            .find(|service| !service.cluster_ips.is_empty() && name == service.dns_name(&setup.domain))
    }

    fn resolve(&self, client: &'a DnsClient, name: &'a HostName) -> Resolution<'a> {
        let look_up = |resolver: &Resolver| {
            Lookup::of(name, &client.source, resolver, &|query| self.exchanges.get(query))
        };
        let lookup = look_up(&client.resolver);
        let is_upstream_test = self.servers.setup.outside_name.as_ref() == Some(name);
        let is_suspect = match lookup.outcome {
            LookupOutcome::Unfinished => false,
            LookupOutcome::NotFound | LookupOutcome::Failed => true,
            // A wildcard record under a search domain answers for any name, and a dead first nameserver delays all.
            LookupOutcome::Resolved => {
                (name.name.contains('.') && lookup.hit().is_some_and(|hit| self.has_foreign_domain(hit)))
                    || lookup.exchanges().any(|each| each.reply.is_missing())
            }
        };
        let usual = self.usual_resolver(client).filter(|_| is_suspect && !is_upstream_test);
        let usual = usual.map(|resolver| (resolver.clone(), look_up(&resolver)));
        let is_beside_the_point = |attempt: &Try| {
            let is_bare = !attempt.name.contains('.') && attempt.failure().is_some_and(Reply::is_error);
            !self.is_cluster_name(&attempt.name)
                && (is_bare || name.is_internal(&self.servers.setup.namesakes))
        };
        let finds_nothing = |lookup: &Lookup| {
            matches!(lookup.outcome, LookupOutcome::NotFound | LookupOutcome::Failed)
                && lookup.tries.iter().any(|each| self.is_cluster_name(&each.name))
                && lookup.tries.iter().all(|each| each.failure().is_none() || is_beside_the_point(each))
        };
        let is_compared = usual.as_ref().is_none_or(|(_, usual)| usual.outcome != LookupOutcome::Unfinished);
        let is_unknown = (lookup.outcome == LookupOutcome::NotFound && is_compared)
            || (finds_nothing(&lookup) && usual.as_ref().is_none_or(|(_, usual)| finds_nothing(usual)));
        Resolution { client, name, lookup, usual, is_unknown, is_upstream_test }
    }

    pub fn has_foreign_domain(&self, attempt: &Try) -> bool {
        attempt.domain.as_ref().is_some_and(|domain| !self.is_cluster_name(domain))
    }

    fn usual_resolver(&self, client: &DnsClient) -> Option<Resolver> {
        let (source, setup) = (&client.source, self.servers.setup);
        let service = setup.cluster_dns().filter(|_| source.kind == SourceKind::Pod)?;
        let own =
            client.resolver.nameservers.iter().copied().find(|&own| self.is_cluster_nameserver(source, own));
        let nameserver = own.or(service.cluster_ips.first().copied())?;
        Some(clients::usual(source, &setup.domain, vec![nameserver]))
    }

    /// The client's queries that are worth putting to each server: the first, the first to fail, and the last.
    fn telling_queries(&self, resolution: &Resolution<'a>) -> Vec<DnsQuery> {
        let lookup = &resolution.lookup;
        let is_passed_over = |attempt: &Try| {
            (resolution.is_unknown && attempt.failure().is_some())
                || lookup.is_resolved()
                    && self.has_foreign_domain(attempt)
                    && attempt.failure().is_some_and(Reply::is_error)
        };
        let first = lookup.tries.first().filter(|first| self.is_cluster_name(&first.name));
        let failed = lookup.tries.iter().find(|each| each.failure().is_some() && !is_passed_over(each));
        // An outside name is followed at once: waiting for its answer first would double a dead upstream's time-out.
        let last = lookup
            .tries
            .last()
            .filter(|last| !(is_passed_over(last) || last.is_pending() && self.is_cluster_name(&last.name)));
        let of_service =
            lookup.tries.iter().filter(|each| !each.is_pending() && self.is_service_name(&each.name));
        let queries = first.into_iter().chain(failed).chain(last).chain(of_service).flat_map(|attempt| {
            // musl needs only one of its nameservers.
            let is_needed = |each: &&Exchange| {
                resolution.client.resolver.libc == Libc::Glibc
                    || attempt.exchanges.iter().map(|other| other.query.server).all_equal()
                    || attempt.failure().is_some()
                    || each.reply.is_sound()
            };
            let needed = || attempt.exchanges.iter().filter(is_needed);
            let first_to_each = needed().unique_by(|each| each.query.server);
            let failing = needed().filter(|each| each.reply.has_failed()).unique_by(|each| each.query.server);
            first_to_each.chain(failing).map(|each| each.query.clone()).collect_vec()
        });
        queries.unique().collect()
    }

    fn follow(&mut self, query: &DnsQuery, is_upstream_test: bool, depth: usize) {
        if depth >= MAX_DEPTH || query.transport == Transport::Tls {
            return;
        }
        for server in self.servers.behind(&query.source, query.server, query.transport.protocol()) {
            // An outside upstream has nothing more to show than its answer, which the server's check has.
            if depth > 0 && server.kind == ServerKind::Other && server.source.is_none() {
                continue;
            }
            let direct = self.exchanges.get(DnsQuery { server: server.address, ..query.clone() });
            let known =
                self.checks.iter().position(|each| each.server == server && each.question == query.question);
            let index = known.unwrap_or_else(|| {
                self.checks.push(ServerCheck {
                    forwarding: self.servers.forwarding(&server, &query.question.name),
                    server,
                    question: query.question.clone(),
                    is_upstream_test,
                    is_upstream: true,
                    asked: Vec::new(),
                    control: None,
                    upstream: Vec::new(),
                    from_node: Vec::new(),
                });
                self.checks.len() - 1
            });
            let check = &mut self.checks[index];
            check.is_upstream &= depth > 0;
            // One that is sent stays, or a later client could push it out of the survey.
            let has_room = check.asked.len() < MAX_DIRECT_ASKERS || direct.probe.is_some();
            if has_room && !check.asked.contains(&direct) {
                check.asked.push(direct);
                self.go_upstream(index, depth);
            }
        }
    }

    /// The same query from the node of the pod that asks an upstream.
    pub fn as_its_node_asks(&self, query: &DnsQuery) -> Option<Exchange<'a>> {
        let pod = Some(&query.source)
            .filter(|pod| pod.kind == SourceKind::Pod && !query.server.ip().is_loopback())?;
        let netns = self.servers.recording.host(&pod.host)?.netns.id;
        let source = Source { kind: SourceKind::Node, name: pod.host.clone(), netns, ..pod.clone() };
        Some(self.exchanges.get(DnsQuery { source, ..query.clone() }))
    }

    fn go_upstream(&mut self, index: usize, depth: usize) {
        let check = &self.checks[index];
        let (first, has_failed) =
            (&check.asked[0].query, check.asked.iter().any(|each| each.reply.has_failed()));
        if check.server.kind == ServerKind::Replica
            && check.forwarding != Forwarding::Authoritative
            && check.control.is_none()
        {
            let question = Question::new(control_name(&self.servers.setup.domain), RecordType::A);
            self.checks[index].control = Some(self.exchanges.get(DnsQuery { question, ..first.clone() }));
        }
        let check = &self.checks[index];
        let (Some(source), Forwarding::To { upstreams, is_observed, has_own_records, .. }) =
            (&check.server.source, &check.forwarding)
        else {
            return;
        };
        let may_be_its_own = *has_own_records && !(*is_observed || has_failed || check.is_upstream_test);
        if may_be_its_own || !check.upstream.is_empty() {
            return;
        }
        let queries = upstreams.iter().map(|to| DnsQuery {
            source: source.clone(),
            server: to.address,
            transport: to.transport,
            question: check.question.clone(),
        });
        let upstream = queries.map(|query| self.exchanges.get(query)).collect_vec();
        let silent = upstream.iter().filter(|each| each.reply.is_missing());
        let from_node = silent.filter_map(|each| self.as_its_node_asks(&each.query)).collect();
        let is_upstream_test = check.is_upstream_test;
        self.checks[index].from_node = from_node;
        self.checks[index].upstream.clone_from(&upstream);
        for exchange in upstream {
            self.follow(&exchange.query, is_upstream_test, depth + 1);
        }
    }
}

/// Every cluster has this Service.
pub const CONTROL_NAME: &str = "kubernetes.default.svc";

fn control_name(domain: &str) -> String {
    format!("{CONTROL_NAME}.{domain}")
}
