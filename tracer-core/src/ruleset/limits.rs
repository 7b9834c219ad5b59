//! Finds the rules that limit how many connections a client may open.

use super::{Action, Terms};
use crate::model::{Chain, Listing, Protocol, RateLimit};

/// Of iptables and of nft alike.
const DEFAULT_BURST: u32 = 5;
const MAX_DEPTH: usize = 16;

/// What the rules that lead to a chain have selected.
#[derive(Clone, Default)]
struct Selection {
    protocol: Option<Protocol>,
    ports: Vec<(u16, u16)>,
    is_for_input: bool,
}

pub fn of(listing: &Listing) -> Vec<RateLimit> {
    let mut limits = Vec::new();
    for chain in listing.chains.iter().filter(|chain| chain.policy.is_some()) {
        let selection =
            Selection { is_for_input: chain.name.to_lowercase().contains("input"), ..Selection::default() };
        walk(listing, chain, &selection, &mut Vec::new(), &mut limits);
    }
    limits
}

fn walk<'a>(
    listing: &'a Listing,
    chain: &'a Chain,
    outer: &Selection,
    visited: &mut Vec<(&'a str, Vec<(u16, u16)>)>,
    limits: &mut Vec<RateLimit>,
) {
    let visit = (chain.name.as_str(), outer.ports.clone());
    if visited.contains(&visit) || visited.iter().filter(|(name, _)| *name == chain.name).count() > MAX_DEPTH
    {
        return;
    }
    visited.push(visit);
    for (index, rule) in chain.rules.iter().enumerate() {
        let terms = Terms::of(&rule.text);
        let Some(selection) = outer.narrowed(&terms) else { continue };
        let called = terms.jumps().find_map(|name| listing.chain(name));
        let Some((allowed, matches_excess)) = allowance(&terms) else {
            if let Some(called) = called {
                walk(listing, called, &selection, visited, limits);
            }
            continue;
        };
        let lets_pass = terms.action() == Some(Action::Accept) || terms.has("RETURN") || terms.has("return");
        let refusal = match called {
            Some(called) if matches_excess => refusal(called, 0, &selection),
            None if matches_excess && refuses(&terms) => Some((chain.name.clone(), rule.text.clone())),
            None if !matches_excess && lets_pass => refusal(chain, index + 1, &selection),
            _ => None,
        };
        limits.extend(refusal.map(|refusal| RateLimit {
            rule: rule.text.clone(),
            refusal,
            allowed,
            is_per_source: ["recent", "connlimit", "saddr"].iter().any(|word| terms.has(word))
                || terms.after(&["--hashlimit-mode"]).is_some_and(|mode| mode.contains("srcip")),
            is_for_input: selection.is_for_input,
            protocol: selection.protocol,
            ports: selection.ports,
        }));
    }
}

fn refuses(terms: &Terms) -> bool {
    matches!(terms.action(), Some(Action::Drop | Action::Reject))
}

/// The first rule from here on that turns these packets away, or else the chain's policy.
fn refusal(chain: &Chain, from: usize, selection: &Selection) -> Option<(String, String)> {
    let rule = chain.rules[from..].iter().map(|rule| &rule.text).find(|text| {
        let terms = Terms::of(text);
        refuses(&terms) && selection.narrowed(&terms).is_some_and(|own| own.ports == selection.ports)
    });
    let policy = chain.policy.as_ref().filter(|policy| policy.eq_ignore_ascii_case("drop"));
    Some((chain.name.clone(), rule.cloned().or(policy.map(|policy| format!("policy {policy}")))?))
}

/// How many pass, and whether the rule matches the rest.
fn allowance(terms: &Terms) -> Option<(u32, bool)> {
    let number = |keys: &[&str]| terms.after(keys)?.parse::<u32>().ok();
    let burst = number(&["--limit-burst", "--hashlimit-burst", "burst"]).unwrap_or(DEFAULT_BURST);
    let is_of_bytes = ["--hashlimit-above", "--hashlimit-upto", "rate", "over"].iter().any(|key| {
        terms
            .after(&[key])
            .is_some_and(|rate| rate.ends_with("b/s") || (terms.has("rate") && rate.parse::<u32>().is_ok()))
    });
    if let Some(hits) = number(&["--hitcount"]) {
        Some((hits.saturating_sub(1), !terms.has("!")))
    } else if let Some(most) =
        number(&["--connlimit-above"]).or(number(&["over"]).filter(|_| terms.has("count")))
    {
        Some((most, true))
    } else if is_of_bytes {
        None
    } else if terms.has("--hashlimit-above") || terms.after(&["rate"]) == Some("over") {
        Some((burst, true))
    } else {
        (terms.has("--limit") || terms.has("--hashlimit-upto") || terms.has("rate")).then_some((burst, false))
    }
}

impl Selection {
    /// `None` if the rule is for packets that no probe is.
    fn narrowed(&self, terms: &Terms) -> Option<Self> {
        let others = ["icmp", "icmpv6", "ipv6-icmp", "INVALID", "invalid", "RELATED,ESTABLISHED"];
        let is_for_resets = terms.after(&["--tcp-flags"]).is_some() && terms.has("RST");
        if is_for_resets || others.iter().any(|word| terms.has(word)) {
            return None;
        }
        let ports = terms.destination_ports();
        let protocol = [Protocol::Tcp, Protocol::Udp].into_iter().find(|each| terms.has(each.keyword()));
        Some(Self {
            protocol: protocol.or(self.protocol),
            ports: if ports.is_empty() { self.ports.clone() } else { ports },
            is_for_input: self.is_for_input,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        model::Backend,
        ruleset::{iptables, nft},
    };

    fn found(chains: Vec<Chain>) -> Vec<String> {
        let limits = of(&Listing { backend: Backend::IptablesNft, program: String::new(), chains });
        let line = |each: &RateLimit| {
            format!(
                "{} {:?} {} {} {}",
                each.allowed, each.ports, each.is_per_source, each.is_for_input, each.refusal.1
            )
        };
        limits.iter().map(line).collect()
    }

    #[test]
    fn limits_are_read_through_jumps_and_those_on_logging_are_none() {
        let rules = "-P INPUT ACCEPT\n-P FORWARD DROP\n-N excess\n-N flood\n-A INPUT -p tcp -m tcp --dport \
                     22 -m recent --update --seconds 30 --hitcount 6 -j excess\n-A INPUT -m limit --limit \
                     3/min -j LOG\n-A INPUT -p icmp -m limit --limit 1/sec -j ACCEPT\n-A FORWARD -p tcp -m \
                     multiport --dports 80,8000:8100 -j flood\n-A FORWARD -p udp -m hashlimit \
                     --hashlimit-above 9/sec --hashlimit-burst 20 --hashlimit-mode srcip -j DROP\n-A excess \
                     -m limit --limit 3/min -j LOG\n-A excess -j REJECT\n-A flood -m limit --limit 1/sec \
                     --limit-burst 3 -j RETURN\n-A flood -j DROP\n";
        assert_eq!(
            found(iptables::chains(rules)),
            [
                "5 [(22, 22)] true true -j REJECT",
                "3 [(80, 80), (8000, 8100)] false false -j DROP",
                "20 [] true false -p udp -m hashlimit --hashlimit-above 9/sec --hashlimit-burst 20 \
                 --hashlimit-mode srcip -j DROP",
            ]
        );
    }

    #[test]
    fn nft_limits_count_unless_they_are_on_bytes() {
        let rules = "table inet guard { # handle 1\n\tchain input { # handle 1\n\t\ttype filter hook input \
                     priority filter; policy drop;\n\t\tlimit rate over 10 mbytes/second drop # handle \
                     2\n\t\ttcp dport { 80, 443 } limit rate 4/minute burst 7 packets accept # handle \
                     3\n\t}\n}\n";
        assert_eq!(found(nft::chains(rules)), ["7 [(80, 80), (443, 443)] false true policy drop"]);
    }
}
