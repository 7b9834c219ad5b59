//! Takes a target apart, whether it was typed or pasted.

use std::net::IpAddr;

use anyhow::{Context as _, Result, ensure};

use super::{Port, SERVICE, checked};
use crate::model::Protocol;

/// Longer than any URL that people paste.
const MAX_BYTES: usize = 4096;

/// A target's parts in lower case, without a URL's user and path, or kubectl's `kind/`.
pub struct Typed {
    pub scheme: Option<String>,
    pub name: String,
    pub port: Option<Port>,
    /// It had a last dot, which keeps a resolver from searching.
    is_absolute: bool,
    /// It names a Service as kubectl or the API server's proxy does, and not as a client would.
    pub is_object: bool,
}

impl Typed {
    pub fn read(text: &str, kind: &[&str]) -> Result<Self> {
        ensure!(text.len() <= MAX_BYTES, "a target has at most {MAX_BYTES} bytes");
        let text = text.trim().to_lowercase();
        let (scheme, rest) = text
            .split_once("://")
            .map_or((None, text.as_str()), |(scheme, rest)| (Some(scheme.to_owned()), rest));
        let proxied = proxied_service(rest).filter(|_| kind == SERVICE);
        let is_object = proxied.is_some() || (scheme.is_none() && without_kind(rest, kind).is_some());
        let rest = match (&proxied, &scheme) {
            (Some(service), _) => service,
            (None, Some(_)) => rest
                .split(['/', '?', '#'])
                .next()
                .and_then(|host| host.rsplit('@').next())
                .unwrap_or_default(),
            (None, None) => without_kind(rest, kind).unwrap_or(rest).trim_end_matches('/'),
        };
        let (name, port) = split_port(rest)?;
        Ok(Self {
            scheme,
            name: name.trim_end_matches('.').to_owned(),
            port,
            is_absolute: name.ends_with('.'),
            is_object,
        })
    }

    pub fn host_name(&self) -> String {
        format!("{}{}", self.name, if self.is_absolute { "." } else { "" })
    }

    pub fn address(&self) -> Option<IpAddr> {
        self.name.trim_matches(['[', ']']).parse().ok()
    }

    /// `namespace/name`, from the full DNS name of a Service or of one of its pods.
    pub fn cluster_name(&self) -> Option<String> {
        match self.name.split('.').collect::<Vec<&str>>()[..] {
            [name, namespace, "svc", ..] | [_, name, namespace, "svc", ..] => {
                Some(format!("{namespace}/{name}"))
            }
            _ => None,
        }
    }
}

pub fn without_kind<'a>(text: &'a str, kind: &[&str]) -> Option<&'a str> {
    text.split_once('/').filter(|(word, _)| kind.contains(word)).map(|(_, rest)| rest)
}

/// From the API server's `/api/v1/namespaces/NS/services/[SCHEME:]NAME[:PORT]/proxy`.
pub fn proxied_service(url: &str) -> Option<String> {
    let (namespace, rest) = url.split_once("/api/v1/namespaces/")?.1.split_once("/services/")?;
    let service = rest.split('/').next()?;
    let service = if service.matches(':').count() == 2 { service.split_once(':')?.1 } else { service };
    Some(format!("{namespace}/{}", service.trim_end_matches(':')))
}

fn split_port(text: &str) -> Result<(String, Option<Port>)> {
    let Some((name, port)) =
        text.rsplit_once(':').filter(|_| !text.ends_with(']') && text.parse::<IpAddr>().is_err())
    else {
        return Ok((text.to_owned(), None));
    };
    let (port, protocol) =
        port.split_once('/').map_or((port, None), |(port, protocol)| (port, Some(protocol)));
    let protocol = protocol.map(|name| {
        Protocol::named(name).with_context(|| format!("{name} cannot be traced, only tcp and udp"))
    });
    if port.chars().all(|c| c.is_ascii_digit()) {
        ensure!(
            port.parse::<u16>().is_ok_and(|number| number != 0),
            "the port in {text} must be a name, or a number from 1 to 65535"
        );
    }
    Ok((name.to_owned(), Some(Port { name_or_number: checked(port)?, protocol: protocol.transpose()? })))
}
