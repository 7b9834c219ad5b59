//! Reads from a Corefile which names CoreDNS answers by itself, and where it sends the rest.

use std::net::{IpAddr, SocketAddr};

use itertools::Itertools as _;
use tracer_ebpf::dns::{PORT, TLS_PORT};

use super::{canonical, files};
use crate::model::{Forward, Plugin, Transport, Upstream, Zone};

/// Plugins that may answer a name, or change it, before it is forwarded.
const OWN_RECORDS: [&str; 9] =
    ["auto", "autopath", "etcd", "file", "hosts", "k8s_external", "rewrite", "secondary", "template"];
/// Plugins that forward by other means.
const OTHER_FORWARDERS: [&str; 4] = ["alternate", "grpc", "proxy", "view"];
/// Plugins that can keep a query from those that follow, with the options that say which queries.
const INTERCEPTORS: [(&str, &[&str]); 5] = [
    ("acl", &["allow", "block", "drop", "filter"]),
    ("hosts", &["fallthrough"]),
    ("kubernetes", &["namespaces"]),
    ("rewrite", &["name"]),
    ("template", &["fallthrough", "match", "rcode"]),
];
const MAX_ZONES: usize = 256;
/// CoreDNS takes no more.
const MAX_UPSTREAMS: usize = 15;

/// The server's files.
pub trait Files {
    fn read(&self, path: &str) -> Option<String>;
    /// Whether an `import` of this pattern may bring anything in.
    fn has_any(&self, pattern: &str) -> bool;
}

/// A line, with the lines of the block that it opens.
struct Directive<'a> {
    words: Vec<&'a str>,
    block: Vec<Self>,
}

/// Nothing that matters here lies deeper than a plugin's options.
fn directives(text: &str) -> Vec<Directive<'_>> {
    const DEEPEST: usize = 2;
    let (mut top, mut depth): (Vec<Directive>, usize) = (Vec::new(), 0);
    for line in text.lines() {
        let words = line.split_whitespace().take_while(|word| !word.starts_with('#'));
        for piece in words.collect::<Vec<&str>>().split_inclusive(|word| matches!(*word, "{" | "}")) {
            let words: Vec<&str> = piece.iter().copied().filter(|word| !matches!(*word, "{" | "}")).collect();
            let siblings =
                (0..depth.min(DEEPEST)).try_fold(&mut top, |level, _| Some(&mut level.last_mut()?.block));
            if let Some(siblings) = siblings.filter(|_| !words.is_empty() && depth <= DEEPEST) {
                siblings.push(Directive { words, block: Vec::new() });
            }
            match piece.last() {
                Some(&"{") => depth += 1,
                Some(&"}") => depth = depth.saturating_sub(1),
                _ => {}
            }
        }
    }
    top
}

pub fn zones(text: &str, files: &impl Files) -> Vec<Zone> {
    let all = directives(text);
    let imports = |each: &Directive| {
        // A snippet's name has no slash or star.
        let is_empty = |pattern: &&str| pattern.contains(['/', '*']) && !files.has_any(pattern);
        each.words[0] == "import" && !each.words[1..].iter().all(is_empty)
    };
    let has_more_zones = all.iter().any(imports);
    let servers = all.iter().filter(|each| each.words[0] != "import" && !each.words[0].starts_with('('));
    let keys =
        servers.flat_map(|server| server.words.iter().map(move |key| (server, key.trim_end_matches(','))));
    let zone = |(server, key): (&Directive, &str)| {
        let key = key.strip_prefix("dns://").unwrap_or(key);
        let (name, port) = key
            .rsplit_once(':')
            .map_or(Some((key, PORT)), |(name, port)| Some((name, port.parse().ok()?)))?;
        let name = canonical(name);
        let plugins = |wanted: &'static str| server.block.iter().filter(move |each| each.words[0] == wanted);
        let has_any = |names: &[&str]| server.block.iter().any(|each| names.contains(&each.words[0]));
        let domains = |plugin: &Directive| match &plugin.words[1..] {
            [] => vec![name.clone()],
            listed => listed.iter().copied().map(canonical).collect(),
        };
        let forwards: Vec<Option<Forward>> =
            plugins("forward").map(|plugin| forward(plugin, files)).collect();
        Some(Zone {
            port,
            cluster_domains: plugins("kubernetes").flat_map(domains).collect(),
            has_own_records: has_any(&OWN_RECORDS),
            is_partial: has_more_zones
                || server.block.iter().any(imports)
                || has_any(&OTHER_FORWARDERS)
                || forwards.contains(&None),
            forwards: forwards.into_iter().flatten().collect(),
            plugins: server.block.iter().filter_map(interceptor).collect(),
            name,
        })
    };
    keys.filter_map(zone).take(MAX_ZONES).collect()
}

fn interceptor(plugin: &Directive) -> Option<Plugin> {
    let (_, kept) = INTERCEPTORS.iter().find(|(name, _)| *name == plugin.words[0])?;
    let words = |line: &Directive| line.words.iter().map(|word| word.trim_matches('"').to_owned()).collect();
    // Such a rewrite may add a client's credentials to its query.
    if plugin.words[0] == "rewrite" && plugin.words.contains(&"edns0") {
        return None;
    }
    let names_service =
        |line: &Directive| plugin.words[0] == "hosts" && line.words.iter().any(|word| word.contains(".svc."));
    let options =
        plugin.block.iter().filter(|option| kept.contains(&option.words[0]) || names_service(option));
    Some(Plugin { words: words(plugin), options: options.map(words).collect() })
}

/// The line that CoreDNS's log complains about, by its number or by its plugin. A loop is made by `forward`.
pub fn line_named_in<'t>(log: &str, text: &'t str) -> Option<&'t str> {
    let word_after = |mark: &str| log.rsplit_once(mark)?.1.split(|c: char| !c.is_alphanumeric()).next();
    let by_number = || text.lines().nth(word_after("Corefile:")?.parse::<usize>().ok()?.checked_sub(1)?);
    let by_plugin = || {
        let plugin = word_after("plugin/").map(|name| if name == "loop" { "forward" } else { name })?;
        text.lines().filter(|line| line.split_whitespace().next() == Some(plugin)).exactly_one().ok()
    };
    by_number().or_else(by_plugin).map(|line| line.trim_end_matches(['{', ' ']).trim())
}

/// Whether this line of CoreDNS's log comes from its reading of the API server.
pub fn is_about_the_api(line: &str) -> bool {
    ["kubernetes", "Kubernetes", "reflector"].iter().any(|word| line.contains(word))
}

/// `None` if it names an upstream that cannot be told.
fn forward(plugin: &Directive, files: &impl Files) -> Option<Forward> {
    let [_, domain, targets @ ..] = &plugin.words[..] else { return None };
    let options = |wanted: &'static str| plugin.block.iter().filter(move |each| each.words[0] == wanted);
    let plain = if options("force_tcp").next().is_some() { Transport::Tcp } else { Transport::Udp };
    let mut forward = Forward {
        domain: canonical(domain),
        except: options("except").flat_map(|each| &each.words[1..]).copied().map(canonical).collect(),
        is_spread: !options("policy").any(|each| each.words.contains(&"sequential")),
        ..Forward::default()
    };
    for &target in targets.iter().take(MAX_UPSTREAMS) {
        let (transport, port, address) = match target.strip_prefix("tls://") {
            Some(address) => (Transport::Tls, TLS_PORT, address),
            None => (plain, PORT, target.strip_prefix("dns://").unwrap_or(target)),
        };
        let at_port = |ip: IpAddr| SocketAddr::new(ip, port);
        let addresses = if let Some(address) = address.parse().ok().or(address.parse().ok().map(at_port)) {
            vec![address]
        } else {
            forward.file = Some(target.to_owned());
            files::go_resolver(&files.read(target)?).nameservers.into_iter().map(at_port).collect()
        };
        forward.to.extend(addresses.into_iter().map(|address| Upstream { address, transport }));
    }
    (!forward.to.is_empty()).then_some(forward)
}

#[cfg(test)]
mod tests {
    use super::*;

    struct OnlyResolvConf;

    impl Files for OnlyResolvConf {
        fn read(&self, path: &str) -> Option<String> {
            (path == "/etc/resolv.conf").then(|| "nameserver 192.0.2.53".to_owned())
        }

        fn has_any(&self, _: &str) -> bool {
            false
        }
    }

    fn upstreams(zone: &Zone) -> Vec<String> {
        zone.forwards
            .iter()
            .flat_map(|each| &each.to)
            .map(|to| format!("{} {:?}", to.address, to.transport))
            .collect()
    }

    #[test]
    fn each_zone_has_its_own_upstreams() {
        let text = ".:53 {\n  health { lameduck 5s }\n  kubernetes k8s.test in-addr.arpa {\n    fallthrough \
                    in-addr.arpa\n  }\n  forward . /etc/resolv.conf { # stock\n    except lab.test\n  }\n  \
                    import custom/*.override\n}\ncorp.test:5353 Other.test. {\n  hosts\n  forward . \
                    10.0.0.1:54 tls://fd00::1 {\n force_tcp\n }\n}\n";
        let [root, corp, other] = &zones(text, &OnlyResolvConf)[..] else { panic!("not three zones") };
        assert_eq!((root.name.as_str(), root.is_partial, root.has_own_records), ("", false, false));
        assert_eq!(root.cluster_domains, ["k8s.test", "in-addr.arpa"]);
        assert_eq!(
            (upstreams(root), &root.forwards[0].except[0]),
            (vec!["192.0.2.53:53 Udp".to_owned()], &"lab.test".to_owned())
        );
        assert_eq!(
            (corp.port, other.port, other.name.as_str(), other.has_own_records),
            (5353, 53, "other.test", true)
        );
        assert_eq!(upstreams(corp), ["10.0.0.1:54 Tcp", "[fd00::1]:853 Tls"]);
    }

    #[test]
    fn what_cannot_be_read_is_not_taken_for_a_missing_upstream() {
        for text in [". {\n forward . {$UPSTREAM}\n}", ". {\n import common\n}"] {
            assert!(zones(text, &OnlyResolvConf)[0].is_partial, "{text}");
        }
    }
}
