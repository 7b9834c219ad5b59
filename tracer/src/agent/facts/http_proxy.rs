//! The forward proxy that a process's variables name. No other variable is looked at, and credentials stay here.

use std::path::Path;

use anyhow::{Context as _, Result, ensure};
use http::HeaderValue;
use hyper_util::client::proxy::matcher::Matcher;
use nettrace_core::model::{FilesOf, HttpProxy, Url};

use crate::agent::{
    clients,
    process_files::{self, status},
};

/// What pulls images. k3s and RKE2 hand their own variables to the containerd that they start.
const RUNTIMES: [&str; 3] = ["containerd", "dockerd", "crio"];

/// With its value for `Proxy-Authorization`.
pub fn of_client(of: &FilesOf, url: &Url) -> Result<Option<(HttpProxy, Option<HeaderValue>)>> {
    // A pod with no process to read has no variables either.
    clients::processes(of).unwrap_or_default().first().map_or(Ok(None), |process| of_process(process, url))
}

pub fn of_runtime(url: &Url) -> Option<HttpProxy> {
    let runtimes = process_files::in_this_netns()
        .into_iter()
        .filter(|process| RUNTIMES.contains(&status(process, "comm").as_str()));
    runtimes.filter_map(|process| of_process(&process, url).ok()?).map(|(proxy, _)| proxy).next()
}

fn of_process(process: &Path, url: &Url) -> Result<Option<(HttpProxy, Option<HeaderValue>)>> {
    let found = in_environment(&status(process, "environ"), url)?;
    Ok(found
        .map(|(proxy, credentials)| (HttpProxy { process: status(process, "comm"), ..proxy }, credentials)))
}

fn in_environment(environment: &str, url: &Url) -> Result<Option<(HttpProxy, Option<HeaderValue>)>> {
    let variable = |name: &str| {
        [name.to_owned(), name.to_lowercase()].into_iter().find_map(|name| {
            let value =
                environment.split('\0').find_map(|entry| entry.strip_prefix(&name)?.strip_prefix('='))?;
            (!value.trim().is_empty()).then(|| (name, value.trim().to_owned()))
        })
    };
    let is_local =
        url.host == "localhost" || url.host.parse().is_ok_and(|ip: std::net::IpAddr| ip.is_loopback());
    let Some((variable_name, value)) =
        variable(if url.is_tls { "HTTPS_PROXY" } else { "HTTP_PROXY" }).filter(|_| !is_local)
    else {
        return Ok(None);
    };
    let exceptions = variable("NO_PROXY").map(|(_, value)| value).unwrap_or_default();
    let matcher = Matcher::builder().all(value).no(exceptions).build();
    let Some(found) = matcher.intercept(&Url { path: String::new(), ..url.clone() }.to_string().parse()?)
    else {
        return Ok(None);
    };
    let address = found.uri();
    ensure!(address.scheme_str() == Some("http"), "its {variable_name} names a proxy that is not plain HTTP");
    let host = address.host().context("the proxy has no host")?.trim_matches(['[', ']']).to_lowercase();
    let proxy = HttpProxy {
        variable: variable_name,
        host,
        port: address.port_u16().unwrap_or(80),
        process: String::new(),
    };
    Ok(Some((proxy, found.basic_auth().cloned())))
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
            in_environment(environment, &url)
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
