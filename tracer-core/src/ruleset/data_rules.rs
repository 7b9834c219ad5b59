//! Finds the rules that let a handshake pass, and may stop the data that follows it.

use std::collections::HashSet;

use super::{Action, Terms};
use crate::model::{Chain, DataRule, Listing, RuleScope, Table};

const SYN: u8 = 0x02;
const PSH: u8 = 0x08;
const ACK: u8 = 0x10;
const FLAGS: [(&str, u8); 10] = [
    ("fin", 0x01),
    ("syn", SYN),
    ("rst", 0x04),
    ("psh", PSH),
    ("ack", ACK),
    ("urg", 0x20),
    ("ecn", 0x40),
    ("cwr", 0x80),
    ("all", 0x3f),
    ("none", 0),
];

/// The matches of iptables that look at what a connection carries.
pub const OF_CONTENT: [&str; 2] = ["string", "connbytes"];

/// Those that an open connection's packets may get to.
pub fn of<'a>(table: &Table, listing: &'a Listing) -> Vec<DataRule> {
    let of_base_chain = |base: &'a Chain| {
        let is_for_own_traffic =
            ["input", "output"].iter().any(|hook| base.name.to_lowercase().contains(hook));
        let mut walk = Walk { listing, visited: HashSet::new(), may_be_accepted: false, found: Vec::new() };
        walk.through(base, true);
        let rules = walk.found.into_iter().map(|(chain, text, scope)| DataRule {
            table: table.clone(),
            chain: chain.to_owned(),
            text: text.to_owned(),
            scope,
            is_for_own_traffic,
        });
        rules.collect::<Vec<DataRule>>()
    };
    listing.chains.iter().filter(|chain| chain.policy.is_some()).flat_map(of_base_chain).collect()
}

/// Follows a packet of an open connection from one base chain.
struct Walk<'a> {
    listing: &'a Listing,
    visited: HashSet<&'a str>,
    /// A rule so far lets some such packets pass.
    may_be_accepted: bool,
    /// Each with its chain.
    found: Vec<(&'a str, &'a str, RuleScope)>,
}

impl<'a> Walk<'a> {
    /// Returns whether all such packets were accepted. `is_for_all` if no condition leads to this chain.
    fn through(&mut self, chain: &'a Chain, is_for_all: bool) -> bool {
        for rule in &chain.rules {
            let terms = Terms::of(&rule.text);
            if !may_match_established(&terms) {
                continue;
            }
            let is_unconditional = is_for_all && !is_narrow(&terms) && !has_unread_condition(&terms);
            if matches!(terms.action(), Some(Action::Drop | Action::Reject)) {
                let is_sure = is_for_all && !self.may_be_accepted;
                let scope = RuleScope::of(&terms)
                    .map(|scope| if is_sure { scope } else { RuleScope::SomeConnections });
                self.found.extend(scope.map(|scope| (chain.name.as_str(), rule.text.as_str(), scope)));
            } else if terms.action() == Some(Action::Accept)
                || ["RETURN", "return", "vmap"].iter().any(|word| terms.has(word))
            {
                self.may_be_accepted = true;
                if is_unconditional && terms.action() == Some(Action::Accept) && terms.names_established() {
                    return true;
                }
            } else if let Some(called) = terms.jumps().find_map(|name| self.listing.chain(name))
                && self.visited.insert(&called.name)
                && self.through(called, is_unconditional)
            {
                return true;
            }
        }
        false
    }
}

impl RuleScope {
    /// `None` if a SYN meets the rule as its data does.
    fn of(terms: &Terms) -> Option<Self> {
        let spares_syn = has_flags_of_data(terms)
            || (terms.names_established() && !terms.names_new() && FlagTest::of(terms).is_none());
        if OF_CONTENT.iter().any(|name| terms.has(name)) {
            Some(Self::SomeContent)
        } else {
            spares_syn.then_some(if has_unread_condition(terms) {
                Self::SomeConnections
            } else {
                Self::AllData
            })
        }
    }
}

fn may_match_established(terms: &Terms) -> bool {
    let names_state = terms.after(&["--ctstate", "--state", "state"]).is_some() && !terms.has("vmap");
    (terms.names_established() || !names_state)
        && !["udp", "icmp", "icmpv6", "ipv6-icmp"].iter().any(|word| terms.has(word))
}

/// Whether it names an address or a port.
pub fn is_narrow(terms: &Terms) -> bool {
    terms.ranges().next().is_some()
        || terms.after(&["--dport", "--dports", "dport", "--sport", "sport"]).is_some()
}

fn has_unread_condition(terms: &Terms) -> bool {
    const PLAIN_MATCHES: [&str; 5] = ["tcp", "multiport", "conntrack", "state", "comment"];
    const CONDITIONS: [&str; 11] =
        ["-i", "-o", "iif", "oif", "iifname", "oifname", "mark", "limit", "quota", "fib", "skuid"];
    let words = terms.words();
    words.windows(2).any(|pair| pair[0] == "-m" && !PLAIN_MATCHES.contains(&pair[1].as_str()))
        || words.iter().any(|word| CONDITIONS.contains(&word.as_str()) || word.starts_with('@'))
}

/// Whether its TCP flags fit a segment with data, and no SYN.
fn has_flags_of_data(terms: &Terms) -> bool {
    FlagTest::of(terms).is_some_and(|test| test.fits(ACK | PSH) && !test.fits(SYN))
}

struct FlagTest {
    mask: u8,
    wanted: u8,
    is_negated: bool,
}

impl FlagTest {
    fn of(terms: &Terms) -> Option<Self> {
        let words = terms.words();
        if let Some(at) = words.iter().position(|word| word == "--tcp-flags") {
            let is_negated = at > 0 && words[at - 1] == "!";
            return Some(Self {
                mask: bits(words.get(at + 1)?)?,
                wanted: bits(words.get(at + 2)?)?,
                is_negated,
            });
        }
        let start = words.windows(2).position(|pair| pair == ["tcp", "flags"])? + 2;
        let is_sign = |word: &str| ["&", "|", "/", "==", "!="].contains(&word);
        let test = words[start..]
            .iter()
            .map(String::as_str)
            .take_while(|word| is_sign(word) || bits(word).is_some());
        let test: Vec<&str> = test.collect();
        let groups = test.split(|word| is_sign(word) && *word != "|").filter(|group| !group.is_empty());
        let groups: Vec<u8> = groups
            .map(|group| group.iter().filter_map(|word| bits(word)).fold(0, |all, each| all | each))
            .collect();
        let is_negated = test.contains(&"!=");
        Some(match (test.first()?, &groups[..]) {
            (&"&", &[mask, wanted]) | (_, &[wanted, mask]) => Self { mask, wanted, is_negated },
            (&("==" | "!="), &[wanted]) => Self { mask: u8::MAX, wanted, is_negated },
            // Any one of these flags.
            (_, &[mask]) => Self { mask, wanted: 0, is_negated: true },
            _ => return None,
        })
    }

    const fn fits(&self, flags: u8) -> bool {
        (flags & self.mask == self.wanted) != self.is_negated
    }
}

/// Of a list such as `SYN,ACK`.
fn bits(list: &str) -> Option<u8> {
    list.trim_matches(['(', ')']).split([',', '|']).try_fold(0, |all, name| {
        let named = FLAGS.iter().find(|(own, _)| own.eq_ignore_ascii_case(name)).map(|&(_, bits)| bits);
        Some(all | named.or((name == "0x0").then_some(0))?)
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        model::{Backend, Engine},
        ruleset::iptables,
    };

    #[test]
    fn flags_are_read_in_every_spelling() {
        let of_data = [
            "--tcp-flags PSH PSH",
            "! --tcp-flags FIN,SYN,RST,ACK SYN",
            "tcp flags psh / psh drop",
            "tcp flags psh drop",
            "tcp flags & (psh | ack) == psh | ack drop",
            "tcp flags != syn / fin,syn,rst,ack drop",
        ];
        let of_scans = [
            "--tcp-flags ALL NONE",
            "--tcp-flags PSH,ACK PSH",
            "--tcp-flags FIN,PSH,URG FIN,PSH,URG",
            "tcp flags & (fin | syn) == fin | syn drop",
            "tcp flags syn drop",
            "tcp flags & (syn | ack) == 0x0 drop",
        ];
        assert_eq!(of_data.map(|text| has_flags_of_data(&Terms::of(text))), [true; 6]);
        assert_eq!(of_scans.map(|text| has_flags_of_data(&Terms::of(text))), [false; 6]);
    }

    #[test]
    fn a_rule_with_a_condition_that_is_not_read_may_spare_the_connection() {
        let cases = [
            ("ct state established ct direction original drop", Some(RuleScope::AllData)),
            (
                "-m set --match-set banned src -m conntrack --ctstate ESTABLISHED -j DROP",
                Some(RuleScope::SomeConnections),
            ),
            ("-m conntrack --ctstate NEW,ESTABLISHED -j DROP", None),
        ];
        for (text, expected) in cases {
            assert_eq!(RuleScope::of(&Terms::of(text)), expected, "{text}");
        }
    }

    fn scopes(rules: &[&str]) -> Vec<RuleScope> {
        let chains = iptables::chains(&format!("-P INPUT ACCEPT\n-N own\n{}\n", rules.join("\n")));
        let listing = Listing { backend: Backend::IptablesNft, program: String::new(), chains };
        let table = Table { engine: Engine::Nft, family: "ip".to_owned(), name: "filter".to_owned() };
        of(&table, &listing).into_iter().map(|rule| rule.scope).collect()
    }

    #[test]
    fn a_rule_counts_as_far_as_an_open_connection_gets_to_it() {
        let in_input = "-A INPUT -p tcp ! --tcp-flags SYN SYN -j DROP";
        let in_own = "-A own -p tcp ! --tcp-flags SYN SYN -j DROP";
        let accepting = "-A own -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT";
        let cases: [(&[&str], &[RuleScope]); 6] = [
            (&["-A INPUT -j own", in_own], &[RuleScope::AllData]),
            (&[in_own], &[]),
            (&["-A INPUT -m conntrack --ctstate NEW -j own", in_own], &[]),
            (&["-A INPUT -j own", in_input, accepting], &[]),
            (&["-A INPUT -i eth1 -j own", in_own], &[RuleScope::SomeConnections]),
            (&["-A INPUT -p tcp --dport 80 -j ACCEPT", in_input], &[RuleScope::SomeConnections]),
        ];
        for (rules, expected) in cases {
            assert_eq!(scopes(rules), expected, "{rules:?}");
        }
    }
}
