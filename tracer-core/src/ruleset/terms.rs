//! What one rule matches and does, in either syntax.

use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Accept,
    Drop,
    Reject,
    Dnat,
    Snat,
}

/// A field that a rule replaces, whatever it held.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rewrite {
    Ttl,
    /// All of its bits, and so those that others have set.
    Mark,
    /// It exempts the packet from conntrack or puts it in another zone, and so hides it from NAT.
    Tracking,
    /// An address or a port, without NAT.
    Address,
    /// The device that it leaves by, whatever the routes say.
    Device,
}

/// A rule's words. The comment is kept apart, so that it is never taken for a verdict.
pub struct Terms {
    words: Vec<String>,
    pub comment: String,
}

impl Terms {
    pub fn of(text: &str) -> Self {
        let mut terms = Self { words: Vec::new(), comment: String::new() };
        let mut words = shlex::Shlex::new(text).peekable();
        while let Some(word) = words.next() {
            let is_module_name = terms.words.last().is_some_and(|last| last == "-m");
            match word.as_str() {
                "--comment" | "comment" if !is_module_name => {
                    terms.comment = words.next().unwrap_or_default();
                }
                "--log-prefix" | "--nflog-prefix" | "prefix" => drop(words.next()),
                _ => terms.words.push(word.trim_end_matches(',').to_owned()),
            }
        }
        terms
    }

    pub(super) fn words(&self) -> &[String] {
        &self.words
    }

    /// The word after the first of these.
    pub fn after(&self, keys: &[&str]) -> Option<&str> {
        self.all_after(keys).next()
    }

    fn all_after<'a>(&'a self, keys: &[&str]) -> impl Iterator<Item = &'a str> {
        self.words.windows(2).filter(|pair| keys.contains(&pair[0].as_str())).map(|pair| pair[1].as_str())
    }

    pub fn has(&self, word: &str) -> bool {
        self.words.iter().any(|own| own == word)
    }

    /// Whether it names conntrack's state for packets that fit no connection.
    pub(crate) fn names_invalid(&self) -> bool {
        self.has("INVALID") || self.has("invalid")
    }

    /// Whether it names conntrack's state for the packets that follow a connection's first.
    pub(crate) fn names_established(&self) -> bool {
        self.names_state("established")
    }

    pub(crate) fn names_new(&self) -> bool {
        self.names_state("new")
    }

    fn names_state(&self, wanted: &str) -> bool {
        let mut states =
            self.all_after(&["--ctstate", "--state", "state"]).flat_map(|states| states.split(','));
        !self.has("!") && states.any(|state| state.eq_ignore_ascii_case(wanted))
    }

    pub fn action(&self) -> Option<Action> {
        if let Some(target) = self.after(&["-j"]) {
            return match target {
                "ACCEPT" => Some(Action::Accept),
                "DROP" => Some(Action::Drop),
                "REJECT" => Some(Action::Reject),
                "DNAT" | "REDIRECT" => Some(Action::Dnat),
                "SNAT" | "MASQUERADE" => Some(Action::Snat),
                _ => None,
            };
        }
        self.words.iter().rev().find_map(|word| match word.as_str() {
            "accept" => Some(Action::Accept),
            "drop" => Some(Action::Drop),
            "reject" => Some(Action::Reject),
            "dnat" | "redirect" => Some(Action::Dnat),
            "snat" | "masquerade" => Some(Action::Snat),
            _ => None,
        })
    }

    pub fn rewrite(&self) -> Option<Rewrite> {
        let nft = self.words.windows(3).find_map(|words| {
            match [&words[0], &words[1], &words[2]].map(String::as_str) {
                ["ttl" | "hoplimit", "set", _] => Some(Rewrite::Ttl),
                ["saddr" | "daddr" | "sport" | "dport", "set", _] => Some(Rewrite::Address),
                ["zone", "set", _] => Some(Rewrite::Tracking),
                ["meta", "mark", "set"] if self.after(&["set"]) != Some("meta") => Some(Rewrite::Mark),
                _ => None,
            }
        });
        let sets_ttl = self.has("--ttl-set") || self.has("--hl-set");
        let sets_mark = self.has("MARK")
            && self.after(&["--set-xmark"]).is_some_and(|value| value.ends_with("/0xffffffff"))
            || self.has("--restore-mark")
                && self.after(&["--nfmask"]).is_none_or(|mask| mask == "0xffffffff");
        let untracks = ["notrack", "NOTRACK", "--notrack", "--zone", "--zone-orig", "--zone-reply"]
            .iter()
            .any(|word| self.has(word));
        nft.or(self.has("fwd").then_some(Rewrite::Device))
            .or(sets_ttl.then_some(Rewrite::Ttl))
            .or(sets_mark.then_some(Rewrite::Mark))
            .or(untracks.then_some(Rewrite::Tracking))
    }

    /// The chains, or iptables targets, that it passes packets to.
    pub fn jumps(&self) -> impl Iterator<Item = &str> {
        self.all_after(&["-j", "-g", "jump", "goto"])
    }

    /// The address ranges that it requires, of source or destination.
    pub fn ranges(&self) -> impl Iterator<Item = IpNet> {
        self.words.windows(2).enumerate().filter_map(|(position, pair)| {
            let negated = position.checked_sub(1).is_some_and(|before| self.words[before] == "!");
            let is_address = matches!(pair[0].as_str(), "-s" | "-d" | "saddr" | "daddr");
            range(&pair[1]).filter(|_| is_address && !negated)
        })
    }

    /// The destination port that it requires, as it is written.
    pub(crate) fn destination_port(&self) -> Option<&str> {
        let position =
            self.words.iter().position(|word| ["--dport", "--dports", "dport"].contains(&word.as_str()))?;
        let port = self.words.get(position + 1).filter(|port| *port != "!=")?;
        (position == 0 || self.words[position - 1] != "!").then_some(port)
    }

    /// The first and the last of each range in a list or a set. Empty for any port.
    pub(crate) fn destination_ports(&self) -> Vec<(u16, u16)> {
        let set =
            self.words.iter().skip_while(|word| *word != "dport").skip(2).take_while(|word| *word != "}");
        let is_set = self.destination_port() == Some("{");
        let listed = self.destination_port().into_iter().flat_map(|ports| ports.split(','));
        let range = |text: &str| {
            let (first, last) = text.split_once([':', '-']).unwrap_or((text, text));
            first.parse().ok().zip(last.parse().ok())
        };
        listed.chain(set.filter(|_| is_set).map(String::as_str)).filter_map(range).collect()
    }

    /// The port of its own namespace that it translates destinations to.
    pub(crate) fn redirect_port(&self) -> Option<u16> {
        self.port_after(&["--to-ports", "--to-destination", "to"])
            .filter(|_| self.action() == Some(Action::Dnat))
    }

    pub(crate) fn tproxy_port(&self) -> Option<u16> {
        self.port_after(&["--on-port", "to"]).filter(|_| self.has("TPROXY") || self.has("tproxy"))
    }

    fn port_after(&self, keys: &[&str]) -> Option<u16> {
        self.after(keys)?.rsplit(':').next()?.parse().ok()
    }

    /// The range that the source must lie outside.
    pub fn excluded_source(&self) -> Option<IpNet> {
        self.words.windows(3).find_map(|words| match (words[0].as_str(), words[1].as_str()) {
            ("!", "-s") | ("saddr", "!=") => range(&words[2]),
            _ => None,
        })
    }

    /// Where it translates destinations to: one address, or each of a map's.
    pub fn dnat_targets(&self) -> Vec<SocketAddr> {
        if self.action() != Some(Action::Dnat) {
            return Vec::new();
        }
        let single = self.all_after(&["--to-destination", "to"]).filter_map(|word| word.parse().ok());
        let mapped = self.words.windows(4).filter_map(|words| match words {
            [colon, address, dot, port] if colon == ":" && dot == "." => {
                Some(SocketAddr::new(address.parse().ok()?, port.parse().ok()?))
            }
            _ => None,
        });
        single.chain(mapped).collect()
    }
}

fn range(word: &str) -> Option<IpNet> {
    word.parse().ok().or_else(|| word.parse::<IpAddr>().ok().map(IpNet::from))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_comment_is_no_verdict() {
        assert_eq!(Terms::of(r#"-m comment --comment "-j DROP" -j ACCEPT"#).action(), Some(Action::Accept));
        assert_eq!(Terms::of(r"-m comment --comment drop -j LOG").action(), None);
        assert_eq!(Terms::of(r#"log prefix "drop" jump zone comment "drop""#).action(), None);
    }

    #[test]
    fn a_rule_that_keeps_the_other_bits_rewrites_no_mark() {
        for (text, rewrite) in [
            ("meta mark set 0x00000080", Some(Rewrite::Mark)),
            ("-j MARK --set-xmark 0x80/0xffffffff", Some(Rewrite::Mark)),
            ("-j CONNMARK --restore-mark --nfmask 0xffffffff --ctmask 0xffffffff", Some(Rewrite::Mark)),
            ("meta mark set meta mark | 0x00004000", None),
            ("ct mark set 0x00000001", None),
            ("-j MARK --set-xmark 0x4000/0x4000", None),
            ("ip ttl set 1", Some(Rewrite::Ttl)),
            ("-j TTL --ttl-set 1", Some(Rewrite::Ttl)),
        ] {
            assert_eq!(Terms::of(text).rewrite(), rewrite, "{text}");
        }
    }

    #[test]
    fn negated_ranges_are_told_from_required_ones() {
        for text in
            ["! -s 10.5.0.0/16 -d 10.96.0.1/32 -j X", "ip daddr 10.96.0.1 ip saddr != 10.5.0.0/16 jump x"]
        {
            let terms = Terms::of(text);
            assert_eq!(terms.ranges().collect::<Vec<_>>(), ["10.96.0.1/32".parse().unwrap()]);
            assert_eq!(terms.excluded_source(), "10.5.0.0/16".parse().ok());
        }
    }

    #[test]
    fn redirects_in_every_spelling() {
        for (text, redirect, tproxy, port) in [
            ("-p tcp -j REDIRECT --to-ports 15001", Some(15001), None, None),
            ("-p tcp -m tcp ! --dport 15008 -j REDIRECT --to-ports 15006", Some(15006), None, None),
            ("tcp dport 80 redirect to :8080", Some(8080), None, Some("80")),
            ("-p tcp -j TPROXY --on-port 15006 --on-ip 0.0.0.0", None, Some(15006), None),
            ("tcp dport != 22 tproxy ip to 127.0.0.1:4143 accept", None, Some(4143), None),
        ] {
            let terms = Terms::of(text);
            assert_eq!(
                (terms.redirect_port(), terms.tproxy_port(), terms.destination_port()),
                (redirect, tproxy, port),
                "{text}"
            );
        }
    }

    #[test]
    fn dnat_targets_in_every_spelling() {
        let targets = |text| itertools::join(Terms::of(text).dnat_targets(), " ");
        assert_eq!(targets("-p tcp -m tcp -j DNAT --to-destination [fd00::5]:80"), "[fd00::5]:80");
        assert_eq!(targets("meta l4proto tcp dnat to 10.0.0.5:80"), "10.0.0.5:80");
        assert_eq!(
            targets("dnat ip to numgen random mod 2 map { 0 : 10.0.0.5 . 80, 1 : 10.0.0.6 . 81 }"),
            "10.0.0.5:80 10.0.0.6:81"
        );
    }
}
