//! Sets the secrets of a target apart. Every target passes through here before anything else reads it, and no
//! error quotes it.

use std::{fmt, net::IpAddr};

use anyhow::{Result, bail, ensure};

use super::{host_name::is_host_name, schemes};
use crate::secret::{MASK, Secret};

/// Longer than any URL that people paste.
const MAX_BYTES: usize = 4096;
const QUOTES: [(char, char); 6] = [('"', '"'), ('\'', '\''), ('`', '`'), ('<', '>'), ('“', '”'), ('‘', '’')];
const GRPC_PORT: u16 = 443;

const UNCLEAR_AT: &str = "it is unclear where the password ends and the host begins. In a user or password, \
                          write / as %2F, ? as %3F, # as %23 and a space as %20. After the host, write @ as %40";
const CONNECTION_STRING: &str =
    "that looks like a connection string. Give only its host and port, as in db:5432";
const LOCAL_SOCKET: &str = "that is a socket on the client's own machine, so no packet travels to it";

/// A target as it was typed or pasted, in parts.
#[derive(Debug, Default)]
pub struct Pasted {
    /// In lower case, and without a prefix such as `jdbc:`.
    pub scheme: Option<String>,
    /// `USER[:PASSWORD]`, still percent-encoded.
    pub login: Option<Secret>,
    /// A URL's host and port, or all of a target that is no URL. It is not yet known to be valid.
    pub place: String,
    /// Only an HTTP URL's is kept, since others may hold settings there.
    pub path: String,
    /// What follows the path, from its `?` or `;` on.
    pub query: Option<Secret>,
    /// The port that this kind of client calls if `place` has none.
    pub default_port: Option<u16>,
    has_fragment: bool,
}

impl Pasted {
    pub fn read(text: &str) -> Result<Self> {
        Self::read_as(text, false)
    }

    /// As curl takes it: without a scheme it is an HTTP URL.
    pub fn url(text: &str) -> Result<Self> {
        Self::read_as(text, true)
    }

    fn read_as(text: &str, is_url: bool) -> Result<Self> {
        ensure!(text.len() <= MAX_BYTES, "a target has at most {MAX_BYTES} bytes");
        let text = without_variable(unquoted(text));
        if let Some(rest) = after(text, "jdbc:oracle:") {
            return Self::of_oracle(rest);
        }
        let text = without_driver(text);
        if let Some(endpoint) = grpc_endpoint(text)? {
            let endpoint = Self::without_scheme(endpoint, false)?;
            return Ok(Self { scheme: Some("grpcs".to_owned()), default_port: Some(GRPC_PORT), ..endpoint });
        }
        match split_scheme(text) {
            Some((scheme, rest)) => Self::with_scheme(scheme, rest),
            None => Self::without_scheme(text, is_url),
        }
    }

    fn with_scheme(scheme: String, rest: &str) -> Result<Self> {
        ensure!(!scheme.ends_with("+unix") && !scheme.ends_with("+socket"), LOCAL_SOCKET);
        ensure!(
            !scheme.ends_with("+srv"),
            "that client finds its servers in SRV records. `nettrace dns _mongodb._tcp.NAME:SRV` traces the \
             lookup, and lists them"
        );
        // SQL Server's settings follow the host at once, and are not encoded.
        let settings = rest.find(';').filter(|&at| scheme == "sqlserver" && !rest[..at].contains('@'));
        let (rest, settings) =
            rest.split_at(settings.filter(|&at| has_host(&rest[..at])).unwrap_or(rest.len()));
        let (login, rest) = split_login(rest, true)?;
        let (rest, fragment) = split_before(rest, &['#']);
        let (rest, query) = split_before(rest, &['?', ';']);
        let (place, path) = split_before(rest, &['/']);
        let query = if settings.is_empty() { query } else { settings };
        let place = with_settings(&scheme, place.strip_suffix(':').unwrap_or(place), query);
        ensure!(!place.is_empty(), "the URL names no host");
        ensure!(!place.contains(','), "the URL names several hosts. Trace one at a time");
        Ok(Self {
            login,
            place,
            path: if schemes::is_web(&scheme) { path.to_owned() } else { String::new() },
            query: (!query.is_empty()).then(|| query.into()),
            default_port: schemes::default_port(&scheme),
            has_fragment: !fragment.is_empty(),
            scheme: Some(scheme),
        })
    }

    fn without_scheme(text: &str, is_url: bool) -> Result<Self> {
        // Go's MySQL driver: `USER:PASSWORD@tcp(HOST:PORT)/DATABASE`.
        if let Some((login, rest)) = text.rsplit_once("tcp(")
            && (login.is_empty() || login.ends_with('@'))
            && let Some((place, _)) = rest.split_once(")/").or(rest.strip_suffix(')').zip(Some("")))
        {
            return Ok(Self { login: Some(login.into()), ..Self::with_scheme("mysql".to_owned(), place)? });
        }
        ensure!(!split_before(text, &[':', '/', '?', '#']).0.contains('='), CONNECTION_STRING);
        let (login, rest) = split_login(text, false)?;
        let (place, _) = split_before(rest, &['/', '?', '#']);
        ensure!(!place.contains('='), CONNECTION_STRING);
        if is_url || rest.contains(['?', '#']) {
            let scheme = if place.ends_with(":443") { "https" } else { "http" };
            return Ok(Self { login, ..Self::with_scheme(scheme.to_owned(), rest)? });
        }
        ensure!(!rest.contains('='), CONNECTION_STRING);
        Ok(Self { login, place: rest.to_owned(), ..Self::default() })
    }

    /// `thin:[USER/PASSWORD]@[//]HOST[:PORT]`, and then `/SERVICE` or `:SID`.
    fn of_oracle(text: &str) -> Result<Self> {
        let Some((login, rest)) = text.rsplit_once('@') else { bail!(CONNECTION_STRING) };
        ensure!(!login.contains('=') && !rest.starts_with('('), CONNECTION_STRING);
        let rest = rest.split_once("//").map_or(rest, |(_, rest)| rest);
        let (place, _) = split_before(rest, &['/', '?']);
        let sid = place.rsplit_once(':').filter(|(address, _)| port_of(address).is_some());
        let place = sid.map_or(place, |(address, _)| address);
        Ok(Self { login: Some(login.into()), ..Self::with_scheme("oracle".to_owned(), place)? })
    }

    pub const fn has_secrets(&self) -> bool {
        self.login.is_some() || self.query.is_some() || self.has_fragment
    }
}

/// For a command that is printed back, with [`MASK`] for each secret.
impl fmt::Display for Pasted {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.scheme.iter().try_for_each(|scheme| write!(out, "{scheme}://"))?;
        self.login.iter().try_for_each(|_| write!(out, "{MASK}@"))?;
        write!(out, "{}{}", self.place, self.path)?;
        self.query.iter().try_for_each(|_| write!(out, "?{MASK}"))
    }
}

/// Without the space and the quotes that came along from a file or a log, or the comma after those.
fn unquoted(text: &str) -> &str {
    let text = text.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
    let inner = QUOTES.iter().find_map(|&(open, close)| {
        text.trim_end_matches([',', ';', ':']).strip_prefix(open)?.strip_suffix(close)
    });
    inner.map_or(text, unquoted)
}

/// The URL of `DATABASE_URL=postgres://db/shop`.
fn without_variable(text: &str) -> &str {
    let Some((name, value)) = text.split_once('=') else { return text };
    let is_name = name.chars().all(|c| c.is_ascii_alphanumeric() || "_.".contains(c));
    let value = unquoted(value);
    let is_url = split_scheme(without_driver(value))
        .is_some_and(|(scheme, _)| schemes::default_port(&scheme).is_some());
    if is_name && is_url { value } else { text }
}

/// The URL inside `jdbc:postgresql://db/shop`.
fn without_driver(text: &str) -> &str {
    let inner =
        ["jdbc:jtds:", "jdbc:", "r2dbc:pool:", "r2dbc:"].iter().find_map(|prefix| after(text, prefix));
    inner.filter(|inner| split_scheme(inner).is_some()).unwrap_or(text)
}

/// The `HOST[:PORT]` of one of gRPC's names, such as `dns:///payments:80`.
fn grpc_endpoint(text: &str) -> Result<Option<&str>> {
    let Some((resolver, rest)) = text.split_once(':') else { return Ok(None) };
    // `dns:53` and `dns:metrics` are ports of a Service named dns.
    if !rest.starts_with('/') && !rest.contains([':', '.']) {
        return Ok(None);
    }
    match resolver.to_ascii_lowercase().as_str() {
        "unix" | "unix-abstract" | "vsock" => bail!(LOCAL_SOCKET),
        "xds" => bail!("an xds: name is resolved by the client's control plane. Trace the Service behind it"),
        "dns" | "passthrough" | "kubernetes" | "ipv4" | "ipv6" => {}
        _ => return Ok(None),
    }
    let endpoint = match rest.strip_prefix("//").map(|rest| rest.split_once('/')) {
        None => rest.trim_start_matches('/'),
        Some(Some(("", endpoint))) => endpoint,
        Some(None | Some((_, ""))) => return Ok(None),
        Some(Some(_)) => bail!(
            "that name chooses its own DNS server, and nettrace asks the client's usual one. Write it as \
             dns:///HOST:PORT"
        ),
    };
    ensure!(!endpoint.contains(','), "that names several hosts. Trace one at a time");
    Ok(Some(endpoint))
}

fn split_scheme(text: &str) -> Option<(String, &str)> {
    let (scheme, rest) = text.split_once("://")?;
    let is_scheme = scheme.starts_with(|c: char| c.is_ascii_alphabetic())
        && scheme.chars().all(|c| c.is_ascii_alphanumeric() || "+-._".contains(c));
    is_scheme.then(|| (scheme.to_ascii_lowercase(), rest))
}

/// Takes `USER:PASSWORD@` off. A password that was not encoded can make a part of itself look like the host or
/// the path, so a text that can be read both ways is refused.
fn split_login(text: &str, has_scheme: bool) -> Result<(Option<Secret>, &str)> {
    let (authority, tail) = split_before(text, &['/', '?', '#']);
    let (login, place) =
        authority.rsplit_once('@').map_or((None, authority), |(login, place)| (Some(login), place));
    if let Some((before, _)) = tail.split_once('@') {
        let host = port_of(place).map_or(place, |(host, _)| host);
        let is_in_query = before.starts_with('/') && split_before(before, &['?']).1.contains('=');
        let is_address = host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok();
        let is_domain = host.contains('.') && (host == place || before.ends_with('/'));
        let is_in_path = has_scheme && login.is_none() && (is_address || is_domain);
        ensure!(has_host(place) && (is_in_query || is_in_path), UNCLEAR_AT);
    }
    let Some(login) = login else { return Ok((None, text)) };
    // In `db:6379,password=p@ss`, no host follows the @.
    let has_settings = split_before(login, &[';', ',', '&']).1.contains('=');
    ensure!(!has_settings && !login.contains(char::is_whitespace), UNCLEAR_AT);
    Ok((Some(login.into()), &text[login.len() + 1..]))
}

/// PostgreSQL's and SQL Server's clients let settings override the URL's host and port.
fn with_settings(scheme: &str, place: &str, settings: &str) -> String {
    let separator = match schemes::default_port(scheme) {
        Some(5432) => '&',
        Some(1433) => ';',
        _ => return place.to_owned(),
    };
    let setting = |names: &[&str]| {
        let pairs = settings.get(1..)?.split(separator).filter_map(|pair| pair.split_once('='));
        pairs
            .rev()
            .find(|(name, _)| names.contains(&name.to_ascii_lowercase().as_str()))
            .map(|(_, value)| value)
    };
    let (host, port) = port_of(place).map_or((place, None), |(host, port)| (host, Some(port)));
    let host = setting(&["hostaddr"]).or(setting(&["host", "servername"])).unwrap_or(host);
    setting(&["port", "portnumber"]).or(port).map_or(host.to_owned(), |port| format!("{host}:{port}"))
}

/// Whether it is `HOST` or `HOST:NUMBER`.
fn has_host(place: &str) -> bool {
    let host = port_of(place).map_or(place, |(host, _)| host);
    host.is_empty()
        || host.starts_with('[')
        || idna::domain_to_ascii(host).is_ok_and(|host| is_host_name(&host))
}

/// The host and the port, if it ends in a port number.
pub fn port_of(place: &str) -> Option<(&str, &str)> {
    place.rsplit_once(':').filter(|(_, port)| port.parse::<u16>().is_ok())
}

fn after<'t>(text: &'t str, prefix: &str) -> Option<&'t str> {
    text.split_at_checked(prefix.len())
        .filter(|(head, _)| head.eq_ignore_ascii_case(prefix))
        .map(|(_, rest)| rest)
}

/// The second part begins with the first of these characters, or is empty.
fn split_before<'t>(text: &'t str, delimiters: &[char]) -> (&'t str, &'t str) {
    text.split_at(text.find(delimiters).unwrap_or(text.len()))
}
