//! Services, as kube-proxy has written them into a node's rules.
//!
//! Names come from comments and chain names. Backends come from following the jumps, because
//! kube-proxy leaves most comments out on large clusters.

use std::{
    collections::{HashMap, HashSet},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
};

use itertools::Itertools as _;

use super::{Terms, ipvs, nft};
use crate::model::{
    Backend, Chain, DnatRule, FrontendKind, PrintedRule, Protocol, ProxiedFrontend, ProxyRules, Rule,
    ServiceSelector,
};

pub const ENTRY_CHAINS: [&str; 3] = ["KUBE-SERVICES", "KUBE-NODEPORTS", "KUBE-EXTERNAL-SERVICES"];

/// kube-proxy's iptables chains that this one leads to, on the way to a Service of this name.
pub fn jumps_for(name: &str, chain: &Chain) -> impl Iterator<Item = String> {
    let mentions = [" ", ":", "\""].map(|end| format!("/{name}{end}"));
    let is_entry = ENTRY_CHAINS.contains(&chain.name.as_str());
    let rules = chain
        .rules
        .iter()
        .filter(move |rule| !is_entry || mentions.iter().any(|each| rule.text.contains(each)));
    rules
        .filter_map(|rule| Some(Terms::of(&rule.text).jumps().next()?.to_owned()))
        .filter(|target| target.starts_with("KUBE-"))
}

/// Gathers the frontends of any number of tables.
pub struct Reader<'a> {
    selector: &'a ServiceSelector,
    rules: ProxyRules,
    /// The chains that the selected Services pass through.
    followed: HashSet<String>,
    unparsed: usize,
}

type Chains<'a> = HashMap<&'a str, &'a Chain>;

/// A frontend whose backends are not looked up yet, and the chain that holds them.
type Entrance = (ProxiedFrontend, String);

impl<'a> Reader<'a> {
    pub fn new(selector: &'a ServiceSelector) -> Self {
        Self { selector, rules: ProxyRules::default(), followed: HashSet::new(), unparsed: 0 }
    }

    /// How many rules lead to a Service and show no port. With any, what was read proves nothing.
    pub const fn unparsed(&self) -> usize {
        self.unparsed
    }

    /// Takes the `nat` table or the `filter` table, which rejects Services without endpoints.
    pub fn add_iptables(&mut self, backend: Backend, ipv6: bool, chains: &[Chain]) {
        let rules =
            chains.iter().filter(|chain| ENTRY_CHAINS.contains(&chain.name.as_str())).flat_map(|chain| {
                chain
                    .rules
                    .iter()
                    .filter_map(|rule| iptables_entrance(&chain.name, &Terms::of(&rule.text), ipv6))
            });
        self.add(backend, rules.collect(), chains);
        let lacks_port = |rule: &&Rule| {
            ["-j KUBE-SVC-", "-j KUBE-EXT-", " has no endpoints"].iter().any(|mark| rule.text.contains(mark))
                && !rule.text.contains("--dport")
        };
        let entries = chains.iter().filter(|chain| ENTRY_CHAINS.contains(&chain.name.as_str()));
        self.unparsed += entries.flat_map(|chain| &chain.rules).filter(lacks_port).count();
        // Beside IPVS, and in old releases, the rule that masquerades outsiders is here.
        let services =
            chains.iter().filter(|chain| chain.name == "KUBE-SERVICES").flat_map(|chain| &chain.rules);
        let masquerading = services.filter(|rule| rule.text.ends_with("-j KUBE-MARK-MASQ"));
        self.rules
            .pod_ranges
            .extend(masquerading.take(2).filter_map(|rule| Terms::of(&rule.text).excluded_source()));
    }

    pub fn add_ipvs(&mut self, table: ipvs::VirtualServers) {
        self.rules.backends.push(Backend::Ipvs);
        self.rules.frontends.extend(table.frontends());
        let held =
            table.servers.into_iter().filter(|server| table.service_addresses.contains(&server.address.ip()));
        self.rules.other_services.extend(held.map(|server| server.address.to_string()));
    }

    /// Returns the chains that hold those Services' translations.
    pub fn add_nftables(&mut self, ipv6: bool, text: &str) -> Vec<Chain> {
        let maps = ["service-ips", "service-nodeports", "no-endpoint-services", "no-endpoint-nodeports"];
        let elements = maps.iter().flat_map(|map| nft::map_elements(text, map));
        let entrances = elements.filter_map(|element| nftables_entrance(&element, ipv6)).collect();
        let mut chains = nft::chains(text);
        self.add(Backend::Nftables, entrances, &chains);
        // Newer releases have one rule here that masquerades outsiders, in place of one for each Service.
        let services = chains.iter().filter(|chain| chain.name == "services").flat_map(|chain| &chain.rules);
        self.rules.pod_ranges.extend(services.filter_map(|rule| Terms::of(&rule.text).excluded_source()));
        chains.retain(|chain| self.followed.contains(&chain.name) || chain.name == "masquerading");
        chains
    }

    fn add(&mut self, backend: Backend, entrances: Vec<Entrance>, chains: &[Chain]) {
        if !entrances.is_empty() && !self.rules.backends.contains(&backend) {
            self.rules.backends.push(backend);
        }
        let names: HashSet<&String> = match self.selector {
            ServiceSelector::Name(name) => [name].into(),
            ServiceSelector::Known(service) => [&service.name].into(),
            ServiceSelector::Many(services) => services.iter().map(|service| &service.name).collect(),
            ServiceSelector::Address(_) => HashSet::new(),
        };
        let wanted: HashSet<(String, String)> = entrances
            .iter()
            .filter(|(frontend, _)| {
                names.contains(&frontend.name) || *self.selector == ServiceSelector::Address(frontend.address)
            })
            .map(|(frontend, _)| (frontend.namespace.clone(), frontend.name.clone()))
            .collect();
        let chains: Chains = chains.iter().map(|chain| (chain.name.as_str(), chain)).collect();
        for (mut frontend, chain) in entrances {
            if wanted.contains(&(frontend.namespace.clone(), frontend.name.clone())) {
                self.follow(backend, &chains, &chain, &mut frontend);
                self.rules.frontends.push(frontend);
            } else {
                self.rules.other_services.push(format!("{}/{}", frontend.namespace, frontend.name));
            }
        }
    }

    fn follow(&mut self, backend: Backend, chains: &Chains, start: &str, frontend: &mut ProxiedFrontend) {
        let mut pending = vec![start.to_owned()];
        let mut visited = HashSet::new();
        while let Some(name) = pending.pop() {
            let Some(chain) = chains.get(name.as_str()).filter(|chain| visited.insert(&chain.name)) else {
                continue;
            };
            self.followed.insert(name.clone());
            frontend.local_only |= name.starts_with("KUBE-SVL-") || name.starts_with("local-");
            let is_dispatcher =
                ["KUBE-SVC-", "KUBE-SVL-", "service-", "local-"].iter().any(|p| name.starts_with(p));
            for rule in &chain.rules {
                let terms = Terms::of(&rule.text);
                let targets = terms.dnat_targets();
                frontend.backends.extend(&targets);
                if !targets.is_empty() && !self.is_for_a_cluster() {
                    let table = nat_table(backend, frontend.address.is_ipv6()).to_owned();
                    self.rules.dnat_rules.push(DnatRule {
                        protocol: frontend.protocol,
                        frontend: frontend.address,
                        to: targets,
                        rule: PrintedRule { backend, table, chain: name.clone(), text: rule.text.clone() },
                    });
                }
                frontend.sticky |= terms.has("recent") || terms.after(&["update"]).is_some();
                self.rules.pod_ranges.extend(terms.excluded_source().filter(|_| is_dispatcher));
                pending.extend(terms.jumps().map(str::to_owned));
            }
        }
        frontend.backends = frontend.backends.iter().copied().sorted().dedup().collect();
    }

    /// Whether so many Services are selected that the size of the answer matters.
    fn is_for_a_cluster(&self) -> bool {
        const MOST_SERVICES: usize = 64;
        matches!(self.selector, ServiceSelector::Many(services) if services.len() > MOST_SERVICES)
    }

    pub fn finish(mut self) -> ProxyRules {
        if self.is_for_a_cluster() {
            // Nodes with the same rules list them in different orders, and equal answers are recorded once.
            self.rules.frontends.sort_by_key(|each| (each.address, each.protocol));
        }
        let rules = &mut self.rules;
        rules.pod_ranges = rules.pod_ranges.iter().copied().unique().collect();
        let others = rules.other_services.drain(..).sorted().dedup().collect();
        if rules.frontends.is_empty() {
            rules.other_services = others;
        }
        self.rules
    }
}

/// `service` is `namespace/name`, with `:port` if the port has a name.
fn frontend(
    service: &str,
    kind: FrontendKind,
    protocol: &str,
    address: SocketAddr,
) -> Option<ProxiedFrontend> {
    let (service, port_name) = service.split_once(':').unwrap_or((service, ""));
    let (namespace, name) = service.split_once('/')?;
    Some(ProxiedFrontend {
        namespace: namespace.to_owned(),
        name: name.to_owned(),
        port_name: port_name.to_owned(),
        kind,
        protocol: Protocol::named(protocol)?,
        address,
        backends: Vec::new(),
        local_only: false,
        sticky: false,
        ipvs: None,
    })
}

const fn nat_table(backend: Backend, ipv6: bool) -> &'static str {
    match backend {
        Backend::Nftables if ipv6 => "ip6 kube-proxy",
        Backend::Nftables => "ip kube-proxy",
        _ => "nat",
    }
}

fn any_address(ipv6: bool) -> IpAddr {
    if ipv6 { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() }
}

fn iptables_entrance(chain: &str, terms: &Terms, ipv6: bool) -> Option<Entrance> {
    let (service, remark) = terms.comment.split_once(' ').unwrap_or((&terms.comment, ""));
    let address = terms.ranges().next().map(|range| range.addr());
    let kind = match (address, remark) {
        // NodePorts have a second rule that counts connections to the loopback range.
        (Some(address), _) if address.is_loopback() => return None,
        (_, "health check node port") => return None,
        (None, _) => FrontendKind::NodePort,
        (Some(_), "external IP" | "loadbalancer IP") => FrontendKind::External,
        (Some(_), _) if chain == "KUBE-EXTERNAL-SERVICES" => FrontendKind::External,
        (Some(_), _) => FrontendKind::ClusterIp,
    };
    let address =
        SocketAddr::new(address.unwrap_or(any_address(ipv6)), terms.after(&["--dport"])?.parse().ok()?);
    let mut frontend = frontend(service, kind, terms.after(&["-p"])?, address)?;
    frontend.local_only = remark == "has no local endpoints";
    Some((frontend, terms.jumps().next()?.to_owned()))
}

/// From `10.96.0.1 . tcp . 443 : goto service-HASH-default/kubernetes/tcp/https`, or without the
/// address for a NodePort, or with the Service in a comment where the verdict is to reject.
fn nftables_entrance(element: &str, ipv6: bool) -> Option<Entrance> {
    let (key, verdict) = element.rsplit_once(" : ")?;
    let (key, comment) = key.split_once(" comment ").unwrap_or((key, ""));
    let (address, protocol, port) = match key.split(" . ").collect_vec()[..] {
        [address, protocol, port] => (Some(address.parse().ok()?), protocol, port),
        [protocol, port] => (None, protocol, port),
        _ => return None,
    };
    let chain = verdict.strip_prefix("goto ").unwrap_or_default();
    let service = match chain.splitn(3, '-').collect_vec()[..] {
        [_, _, path] => match path.split('/').collect_vec()[..] {
            [namespace, name, _, port_name] => format!("{namespace}/{name}:{port_name}"),
            // Long names are cut short to fit a chain's.
            _ => path.splitn(3, '/').take(2).join("/"),
        },
        _ => comment.trim_matches('"').to_owned(),
    };
    let kind = match address {
        None => FrontendKind::NodePort,
        Some(_) if chain.starts_with("external-") => FrontendKind::External,
        Some(_) => FrontendKind::ClusterIp,
    };
    let address = SocketAddr::new(address.unwrap_or(any_address(ipv6)), port.parse().ok()?);
    let mut frontend = frontend(&service, kind, protocol, address)?;
    frontend.local_only = verdict == "drop";
    Some((frontend, chain.to_owned()))
}

/// Whether a rule of a built-in chain is the jump to the Services' rules.
pub fn leads_to_services(rule: &Terms) -> bool {
    rule.jumps().any(|chain| chain == ENTRY_CHAINS[0])
}

/// If a rule is kube-proxy's for a Service without endpoints, whether it is only this node that has none.
pub fn refuses_empty_service(table: &str, chain: &str, text: &str) -> Option<bool> {
    match (table, chain) {
        ("kube-proxy", "reject-chain") => Some(false),
        ("kube-proxy", _) => text.contains("@no-endpoint-").then_some(true),
        _ if !chain.starts_with("KUBE-") => None,
        _ if text.contains(" has no local endpoints") => Some(true),
        _ => text.contains(" has no endpoints").then_some(false),
    }
}
