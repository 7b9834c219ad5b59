//! The value of a variable such as `http_proxy`, as curl reads it. No error quotes it.

use std::net::IpAddr;

use anyhow::{Result, ensure};
use percent_encoding::{AsciiSet, percent_encode};

use super::{host_name::is_host_name, pasted::port_of, url::basic_authorization};
use crate::secret::Secret;

/// curl alone would call 1080.
const DEFAULT_PORT: u16 = 80;

#[derive(Debug)]
pub struct ProxySetting {
    pub host: String,
    pub port: u16,
    /// The value of `Proxy-Authorization`.
    pub authorization: Option<Secret>,
}

impl ProxySetting {
    pub fn read(value: &[u8]) -> Result<Self> {
        // A password's bytes are sent as they are, whatever their encoding.
        let text = percent_encode(value, &AsciiSet::EMPTY).to_string();
        ensure!(
            !text.contains(|c: char| c == ' ' || c.is_ascii_control()) && !text.starts_with(['"', '\'']),
            "it has a space, a line break or quotes around it"
        );
        let scheme = text.split_once("://").filter(|(scheme, _)| scheme.chars().all(char::is_alphanumeric));
        let (scheme, rest) = scheme.unwrap_or(("http", &text));
        let (login, rest) = rest.rsplit_once('@').map_or((None, rest), |(login, rest)| (Some(login), rest));
        ensure!(
            !login.is_some_and(|login| login.contains(['/', '?', '#', '@'])),
            "its user or password has one of / ? # @, which must be written as %2F %3F %23 %40"
        );
        ensure!(scheme.eq_ignore_ascii_case("http"), "it names a proxy that is not plain HTTP");
        let place = rest.split(['/', '?', '#']).next().unwrap_or_default().trim_end_matches(':');
        let (host, port) = match port_of(place) {
            Some((host, port)) => (host, port.parse()?),
            None => (place, DEFAULT_PORT),
        };
        let host = host.trim_matches(['[', ']']).to_lowercase();
        ensure!(
            (is_host_name(&host) || host.parse::<IpAddr>().is_ok()) && port != 0,
            "it is not of the form http://[USER:PASSWORD@]HOST:PORT"
        );
        Ok(Self { host, port, authorization: login.map(basic_authorization) })
    }
}
