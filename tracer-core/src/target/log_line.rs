//! Finds the call that an error message is about. The message may hold secrets, so no error repeats any of it.

use std::{net::IpAddr, sync::LazyLock};

use anyhow::{Result, bail, ensure};
use itertools::Itertools as _;
use regex::{Captures, Regex};

use super::{Pasted, host_name::is_host_name, pasted::port_of};
use crate::model::DNS_PORT;

/// Room for a stack trace.
pub const MAX_MESSAGE_BYTES: usize = 64 << 10;

/// A name or an IPv4 address, or an IPv6 address in brackets.
const HOST: &str = r"(?<host>\[[0-9a-fA-F:.]+\]|[\w-]+(?:\.[\w-]+)*\.?)";
const ADDRESS: &str = r"(?<host>\[[0-9a-fA-F:.]+\]|\d+\.\d+\.\d+\.\d+)";
/// As it stands between quotes or brackets, where an IPv6 address has none of its own.
const BARE_HOST: &str = r"(?<host>[\w.:-]+)";
const PORT: &str = r"(?<port>\d{1,5})\b";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Clue {
    /// The API server's call of a webhook.
    Webhook,
    /// The name whose lookup failed.
    Lookup,
    /// The address that the client had got to.
    Called,
    /// The name and the port that it was given.
    Named,
    /// A URL or an address, of which the message does not say what it is.
    Mentioned,
}

/// In the order of their weight. `HOST`, `ADDRESS`, `BARE_HOST` and `PORT` stand for those patterns.
const FORMS: [(Clue, &str); 22] = [
    (Clue::Webhook, r#"failed calling webhook .*?Post \\*"?https://HOST:PORT"#),
    // Go, and with it gRPC and Kubernetes.
    (Clue::Lookup, r"\blookup HOST(?: on \S+)?: "),
    // curl, libpq, Node, Java, Python, nginx and gRPC's C core.
    (
        Clue::Lookup,
        r"(?i:Could not resolve (?:host|proxy):|translate host name|getaddrinfo E[A-Z_]+|Failed to resolve) \\*.?\bHOST",
    ),
    (Clue::Lookup, r"UnknownHostException: HOST(?::|\s*$|\\n|\n)"),
    (Clue::Lookup, r#"host not found in upstream "HOST"#),
    (Clue::Lookup, r"HOST could not be resolved"),
    (Clue::Lookup, r"(?:DNS resolution failed for|errors resolving|lookup failed for) HOST"),
    (Clue::Called, r"\b(?:dial|read|write) (?<protocol>tcp|udp)[46]? (?:\S+?(?:->|-\\u003e))?HOST:PORT"),
    (Clue::Called, r#"\bupstream: "(?:\w+://)?HOST:PORT"#),
    // Envoy: its error, and its access log, which ends in the upstream's address.
    (Clue::Called, r"remote[ _]address: ?ADDRESS:PORT"),
    (Clue::Called, r#"" \d{3} [A-Z,]+ .*"ADDRESS:PORT""#),
    (Clue::Called, r"\bipv[46]:ADDRESS:PORT"),
    (Clue::Called, r"\bconnect E[A-Z]+ BARE_HOST:PORT"),
    (Clue::Called, r"Connect call failed \('BARE_HOST', PORT"),
    (Clue::Called, r"\(BARE_HOST\),? (?:and accepting\s+TCP/IP connections on )?port PORT"),
    // Java writes an address as `name/address:port`.
    (Clue::Called, r"(?:^|[^/])/ADDRESS:PORT"),
    (
        Clue::Named,
        r#"(?:server at|on host) \\*"BARE_HOST\\*",? (?:and accepting\s+TCP/IP connections on )?port PORT"#,
    ),
    (Clue::Named, r"(?i:connect to) BARE_HOST port PORT"),
    (Clue::Named, r"host='BARE_HOST', port=PORT"),
    (Clue::Named, r"(?i:connect(?:ion|ing)? to(?: host|(?: the)? server)?|reach) \W?HOST:PORT"),
    (Clue::Mentioned, r#"(?<url>\b[a-zA-Z][\w+.-]*://[^\s"'<>\\]+)"#),
    (Clue::Mentioned, r"(?:^|[\s=(\x22'])ADDRESS:PORT"),
];

static PATTERNS: LazyLock<Vec<(Clue, Regex)>> = LazyLock::new(|| {
    let parts = [("BARE_HOST", BARE_HOST), ("HOST", HOST), ("ADDRESS", ADDRESS), ("PORT", PORT)];
    let compile = |form: &str| {
        let pattern = parts.iter().fold(form.to_owned(), |form, (name, part)| form.replace(name, part));
        Regex::new(&pattern).expect("it is valid")
    };
    FORMS.iter().map(|&(clue, form)| (clue, compile(form))).collect()
});

#[derive(Debug, PartialEq, Eq)]
pub struct LoggedCall {
    pub kind: LoggedKind,
    /// As it would be typed after that command.
    pub target: String,
    /// The other hosts that the message names.
    pub others: Vec<String>,
    /// It is the client's own loopback address.
    pub is_local: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LoggedKind {
    Lookup,
    Address,
    /// An address that the API server calls.
    Webhook,
}

struct Mention {
    clue: Clue,
    host: String,
    port: Option<u16>,
    is_udp: bool,
}

impl LoggedCall {
    pub fn find(message: &str) -> Result<Self> {
        ensure!(
            message.len() <= MAX_MESSAGE_BYTES,
            "the message is longer than {} KiB. Give only its error",
            MAX_MESSAGE_BYTES >> 10
        );
        let found = PATTERNS.iter().flat_map(|(clue, pattern)| {
            pattern.captures_iter(message).filter_map(|captures| Mention::of(*clue, &captures))
        });
        let mentions = found.collect_vec();
        let Some(taken) = mentions.first() else {
            bail!(
                "the message names no address, host name or URL that failed. Look for a line that has one, or let \
                 `nettrace app deploy/NAME` find the call"
            );
        };
        // The error of a lookup has the resolver's address too.
        let others = mentions.iter().filter(|each| each.host != taken.host && each.port != Some(DNS_PORT));
        Ok(Self {
            kind: match taken.clue {
                Clue::Webhook => LoggedKind::Webhook,
                Clue::Lookup => LoggedKind::Lookup,
                Clue::Called | Clue::Named | Clue::Mentioned => LoggedKind::Address,
            },
            target: taken.target(),
            others: others.map(Mention::target).unique().collect(),
            is_local: taken.host == "localhost"
                || taken.host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback()),
        })
    }
}

impl Mention {
    fn of(clue: Clue, captures: &Captures) -> Option<Self> {
        let (host, port) = match captures.name("url") {
            Some(url) => {
                let pasted = Pasted::read(url.as_str().trim_end_matches([',', '.', ':', ';', ')'])).ok()?;
                match port_of(&pasted.place) {
                    Some((host, port)) => (host.to_owned(), port.parse().ok()),
                    None => (pasted.place.clone(), Some(pasted.default_port?)),
                }
            }
            None => (
                captures["host"].to_owned(),
                captures.name("port").map(|port| port.as_str().parse()).transpose().ok()?,
            ),
        };
        let host = host.trim_matches(['[', ']']).to_ascii_lowercase();
        let host = host.parse().map_or(host, |ip: IpAddr| ip.to_canonical().to_string());
        let is_udp = captures.name("protocol").is_some_and(|protocol| protocol.as_str() == "udp");
        (is_host_name(&host) || host.parse::<IpAddr>().is_ok()).then_some(Self { clue, host, port, is_udp })
    }

    fn target(&self) -> String {
        let suffix = if self.is_udp { "/udp" } else { "" };
        match self.port {
            None => self.host.clone(),
            Some(port) if self.host.contains(':') => format!("[{}]:{port}{suffix}", self.host),
            Some(port) => format!("{}:{port}{suffix}", self.host),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each is a line with the expected command, and then a message.
    const SAMPLES: &str = include_str!("../../samples/log-lines.txt");

    #[test]
    fn each_clients_error_gives_the_call_that_failed() {
        let samples = SAMPLES.split("\n\n").filter(|block| !block.starts_with('#')).collect_vec();
        assert!(samples.len() > 25);
        let mut wrong = samples.iter().filter_map(|block| {
            let (expected, message) = block.split_once('\n').unwrap();
            let found = LoggedCall::find(message).map_or("none".to_owned(), |call| match call.kind {
                LoggedKind::Lookup => format!("dns {}", call.target),
                LoggedKind::Address => format!("addr {}", call.target),
                LoggedKind::Webhook => format!("webhook {}", call.target),
            });
            (found != expected).then(|| format!("{found} for\n{block}"))
        });
        assert_eq!(wrong.join("\n\n"), "");
    }

    #[test]
    fn the_other_targets_are_named_and_no_secret_is() {
        let message =
            r#"Get "https://ann:hunter2@shop.example/a?token=hunter2": dial tcp 192.0.2.9:443: i/o timeout"#;
        let call = LoggedCall::find(message).unwrap();
        assert_eq!(
            (call.target.as_str(), &call.others[..]),
            ("192.0.2.9:443", &["shop.example:443".to_owned()][..])
        );
        let error =
            LoggedCall::find("12:30:45 main.go:42 login failed for password:12345").unwrap_err().to_string();
        assert!(error.contains("names no address") && !error.contains("12345"), "{error}");
    }
}
