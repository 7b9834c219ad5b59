//! The forward proxy that a process's variables name. No other variable is looked at, and credentials stay here.

use std::{fs, path::Path};

use anyhow::{Context as _, Result};
use hyper_util::client::proxy::matcher::Matcher;
use itertools::Itertools as _;
use nettrace_core::{
    model::{FilesOf, HttpProxy, Url},
    secret::Secret,
    target::ProxySetting,
};

use crate::agent::{
    clients,
    process_files::{self, status},
};

/// What pulls images. k3s and RKE2 hand their own variables to the containerd that they start.
const RUNTIMES: [&str; 3] = ["containerd", "dockerd", "crio"];

/// With its value for `Proxy-Authorization`.
pub fn of_client(of: &FilesOf, url: &Url) -> Result<Option<(HttpProxy, Option<Secret>)>> {
    // A pod with no process to read has no variables either.
    clients::processes(of).unwrap_or_default().first().map_or(Ok(None), |process| of_process(process, url))
}

pub fn of_runtime(url: &Url) -> Option<HttpProxy> {
    let runtimes = process_files::in_this_netns()
        .into_iter()
        .filter(|process| RUNTIMES.contains(&status(process, "comm").as_str()));
    runtimes.filter_map(|process| of_process(&process, url).ok()?).map(|(proxy, _)| proxy).next()
}

fn of_process(process: &Path, url: &Url) -> Result<Option<(HttpProxy, Option<Secret>)>> {
    let environment = fs::read(process.join("environ")).context("its proxy variables cannot be read")?;
    let found = in_environment(&environment, url)?;
    Ok(found
        .map(|(proxy, credentials)| (HttpProxy { process: status(process, "comm"), ..proxy }, credentials)))
}

fn in_environment(environment: &[u8], url: &Url) -> Result<Option<(HttpProxy, Option<Secret>)>> {
    let own = if url.is_tls { "https_proxy" } else { "http_proxy" };
    let Some((name, value)) = variable(environment, own).or_else(|| variable(environment, "all_proxy"))
    else {
        return Ok(None);
    };
    let exceptions = variable(environment, "no_proxy").map(|(_, value)| String::from_utf8_lossy(value));
    if is_exempt(url, &exceptions.unwrap_or_default())? {
        return Ok(None);
    }
    let ProxySetting { host, port, authorization } =
        ProxySetting::read(value).with_context(|| format!("its {name} cannot be used"))?;
    Ok(Some((HttpProxy { variable: name, host, port, process: String::new() }, authorization)))
}

/// The name as it is spelt there, and the value. As with curl, lower case wins and an empty value is none.
fn variable<'e>(environment: &'e [u8], name: &str) -> Option<(String, &'e [u8])> {
    [name.to_owned(), name.to_uppercase()].into_iter().find_map(|name| {
        let mut entries = environment.split(|&byte| byte == 0);
        let value = entries.find_map(|entry| entry.strip_prefix(name.as_bytes())?.strip_prefix(b"="))?;
        (!value.is_empty()).then_some((name, value))
    })
}

/// Whether the URL is on loopback, or `no_proxy` covers it.
fn is_exempt(url: &Url, exceptions: &str) -> Result<bool> {
    if url.host == "localhost" || url.host.parse().is_ok_and(|ip: std::net::IpAddr| ip.is_loopback()) {
        return Ok(true);
    }
    let exceptions = exceptions.split([',', ' ']).map(|each| each.trim_end_matches('.')).join(",");
    let server = Url { host: url.host.trim_end_matches('.').to_owned(), path: String::new(), ..url.clone() };
    let matcher = Matcher::builder().all("http://any").no(exceptions.to_lowercase()).build();
    Ok(matcher.intercept(&server.to_string().parse()?).is_none())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_schemes_variable_applies_unless_no_proxy_covers_the_host() {
        let environment =
            "TOKEN=x\0https_proxy=ann:secret@Squid.corp:3128\0NO_PROXY=.svc, 10.0.0.0/8\0HTTP_PROXY=";
        let proxy = |is_tls: bool, host: &str| {
            let url = Url { is_tls, host: host.to_owned(), port: 443, path: "/a b".to_owned() };
            in_environment(environment.as_bytes(), &url)
                .unwrap()
                .map(|(proxy, credentials)| format!("{}={proxy} {}", proxy.variable, credentials.is_some()))
        };
        assert_eq!(proxy(true, "shop.example").as_deref(), Some("https_proxy=squid.corp:3128 true"));
        for (is_tls, host) in
            [(false, "shop.example"), (true, "db.prod.svc"), (true, "10.1.2.3"), (true, "::1")]
        {
            assert_eq!(proxy(is_tls, host), None, "{host}");
        }
    }
}
