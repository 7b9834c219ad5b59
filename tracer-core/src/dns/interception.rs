//! Which part of a CoreDNS's configuration keeps a query from the plugin that should answer it.

use std::{fmt, net::IpAddr};

use ipnet::IpNet;
use itertools::Itertools as _;
use regex::Regex;

use super::{canonical, is_within};
use crate::model::{Plugin, Question, Rcode, Zone};

#[derive(Clone, Copy)]
pub struct Interception<'a> {
    pub zone: &'a Zone,
    /// `None` if the server block as a whole takes one of the cluster's names, and has no `kubernetes` plugin.
    pub plugin: Option<&'a Plugin>,
}

/// A query, and the code that came back.
#[derive(Clone, Copy)]
pub struct Answered<'q> {
    pub question: &'q Question,
    /// As the server saw it.
    pub client: Option<IpAddr>,
    pub code: Rcode,
}

/// `zone` is the server block that takes the name. The file may be newer than what the server has loaded, so a part
/// counts only if it would give the code that came back.
pub fn find<'a>(zones: &'a [Zone], zone: &'a Zone, answered: Answered) -> Option<Interception<'a>> {
    // CoreDNS runs them in this order, whatever the file's is.
    const ORDER: [&str; 5] = ["acl", "rewrite", "template", "hosts", "kubernetes"];
    let mut plugins =
        ORDER.iter().flat_map(|name| zone.plugins.iter().filter(move |plugin| plugin.words[0] == *name));
    let plugin = plugins.find(|plugin| match answered.code {
        Rcode::NOERROR => plugin.supplies_records(answered.question),
        code => plugin.code_for(zone, answered) == Some(code),
    });
    let serves =
        |zone: &Zone| zone.cluster_domains.iter().any(|domain| is_within(&answered.question.name, domain));
    let shadows_cluster = !zone.is_partial
        && !serves(zone)
        && !is_within(&answered.question.name, "arpa")
        && zones.iter().any(serves);
    (plugin.is_some() || shadows_cluster).then_some(Interception { zone, plugin })
}

impl Plugin {
    fn options(&self, name: &'static str) -> impl Iterator<Item = &[String]> + Clone {
        self.options.iter().filter(move |words| words[0] == name).map(|words| &words[1..])
    }

    fn renames(&self, name: &str) -> bool {
        let own = self.words.iter().position(|word| word == "name").map(|index| &self.words[index + 1..]);
        own.into_iter().chain(self.options("name")).any(|rule| renames(rule, name))
    }

    fn has_pattern_for(&self, name: &str) -> bool {
        let patterns = self.options("match").flatten().collect_vec();
        patterns.is_empty() || patterns.iter().any(|pattern| matches(pattern, name))
    }

    /// Whether it answers with records of its own, or with another name's.
    fn supplies_records(&self, question: &Question) -> bool {
        let name = &question.name;
        match (self.words[0].as_str(), &self.words[1..]) {
            ("rewrite", _) => self.renames(name),
            ("template", [_, record, zones @ ..]) => {
                covers(zones, name) && is_type(record, question) && self.has_pattern_for(name)
            }
            ("hosts", _) => self.options.iter().flatten().any(|word| canonical(word) == *name),
            _ => false,
        }
    }

    /// The error that it would give. `None` if it passes the query on, or might.
    fn code_for(&self, zone: &Zone, Answered { question, client, .. }: Answered) -> Option<Rcode> {
        let name = &question.name;
        let covers = |zones: &[String]| covers(zones, name);
        let falls_through = self.options("fallthrough").any(covers);
        match (self.words[0].as_str(), &self.words[1..]) {
            ("acl", zones) if covers(zones) => self.access(question, client?),
            // A name that is changed to one that exists gives no error.
            ("rewrite", _) => self.renames(name).then_some(Rcode::NXDOMAIN),
            ("template", [_, record, zones @ ..]) if covers(zones) && is_type(record, question) => {
                if self.has_pattern_for(name) {
                    let code = self.options("rcode").flatten().next()?;
                    [Rcode::NXDOMAIN, Rcode::SERVFAIL, Rcode::REFUSED]
                        .into_iter()
                        .find(|own| own.to_string() == *code)
                } else {
                    (!falls_through).then_some(Rcode::SERVFAIL)
                }
            }
            ("hosts", words) if covers(words.get(1..).unwrap_or_default()) && !falls_through => {
                Some(Rcode::SERVFAIL)
            }
            ("kubernetes", _) => {
                let in_domain = |domain: &String| name.strip_suffix(&format!(".svc.{domain}"));
                let namespace = zone.cluster_domains.iter().find_map(in_domain)?.rsplit('.').next()?;
                let listed = self.options("namespaces").flatten().collect_vec();
                (!listed.is_empty() && listed.iter().all(|own| *own != namespace)).then_some(Rcode::NXDOMAIN)
            }
            _ => None,
        }
    }

    /// By the first rule that holds, each as `ACTION [type TYPE...] [net SOURCE...]`.
    fn access(&self, question: &Question, client: IpAddr) -> Option<Rcode> {
        let holds = |rule: &&Vec<String>| {
            let section = |name: &str| {
                let words = rule.iter().skip_while(|word| *word != name).skip(1);
                words.take_while(|word| *word != "type" && *word != "net").collect_vec()
            };
            let has_client = |source: &&String| {
                *source == "*"
                    || source.parse() == Ok(client)
                    || source.parse().is_ok_and(|range: IpNet| range.contains(&client))
            };
            let (types, sources) = (section("type"), section("net"));
            (types.is_empty() || types.iter().any(|record| is_type(record, question)))
                && (sources.is_empty() || sources.iter().any(has_client))
        };
        (self.options.iter().find(holds)?[0] == "block").then_some(Rcode::REFUSED)
    }
}

fn covers(zones: &[String], name: &str) -> bool {
    zones.is_empty() || zones.iter().any(|own| is_within(name, &canonical(own)))
}

fn is_type(word: &str, question: &Question) -> bool {
    ["ANY", "*", &question.record.to_string()].contains(&word)
}

/// CoreDNS matches names with their last dot.
fn matches(pattern: &str, name: &str) -> bool {
    Regex::new(pattern).is_ok_and(|pattern| pattern.is_match(&format!("{name}.")))
}

fn renames(rule: &[String], name: &str) -> bool {
    let [kind, from, ..] = rule else { return false };
    match kind.as_str() {
        "exact" => canonical(from) == name,
        "prefix" => name.starts_with(from),
        "suffix" => name.ends_with(from.trim_end_matches('.')),
        "substring" => name.contains(from),
        "regex" => matches(from, name),
        _ => canonical(kind) == name,
    }
}

/// As one line of a Corefile.
impl fmt::Display for Plugin {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}", self.words.join(" "))?;
        if self.options.is_empty() {
            return Ok(());
        }
        write!(out, " {{ {} }}", self.options.iter().map(|words| words.join(" ")).join("; "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        dns::corefile::{Files, zones},
        model::RecordType,
    };

    struct NoFiles;

    impl Files for NoFiles {
        fn read(&self, _: &str) -> Option<String> {
            None
        }

        fn has_any(&self, _: &str) -> bool {
            false
        }
    }

    #[test]
    fn a_plugin_is_named_only_if_it_takes_this_query_and_gives_this_code() {
        let cases = [
            (
                "template IN A cluster.local {\n match ^web[.]\n rcode NXDOMAIN\n fallthrough\n}",
                Rcode::NXDOMAIN,
                true,
            ),
            (
                "template IN A cluster.local {\n match ^db[.]\n rcode NXDOMAIN\n fallthrough\n}",
                Rcode::NXDOMAIN,
                false,
            ),
            ("template IN A cluster.local {\n match ^db[.]\n}", Rcode::SERVFAIL, true),
            ("template ANY AAAA {\n rcode NXDOMAIN\n}", Rcode::NXDOMAIN, false),
            ("rewrite stop name suffix shop.svc.cluster.local old.svc.cluster.local", Rcode::NXDOMAIN, true),
            ("rewrite name web.example web.shop.svc.cluster.local", Rcode::NXDOMAIN, false),
            ("hosts {\n 192.0.2.1 git.example\n}", Rcode::SERVFAIL, true),
            ("hosts {\n 192.0.2.1 git.example\n fallthrough\n}", Rcode::SERVFAIL, false),
            ("acl {\n allow net 10.1.0.0/16\n block\n}", Rcode::REFUSED, true),
            ("acl {\n allow net 10.2.0.0/16\n block\n}", Rcode::REFUSED, false),
        ];
        let question = Question::new("web.shop.svc.cluster.local", RecordType::A);
        for (lines, code, is_named) in cases {
            let zones = zones(&format!(". {{\n kubernetes cluster.local\n {lines}\n}}"), &NoFiles);
            let answered = Answered { question: &question, client: "10.2.0.9".parse().ok(), code };
            assert_eq!(find(&zones, &zones[0], answered).is_some(), is_named, "{lines}");
        }
    }
}
