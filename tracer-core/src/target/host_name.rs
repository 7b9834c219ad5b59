//! Targets that are names which a client resolves.

use std::{fmt, net::IpAddr};

use anyhow::{Result, bail, ensure};
use itertools::Itertools as _;

use super::{Origin, Pasted, SERVICE, Target, TypedUrl, typed::Typed};
use crate::{
    dns,
    model::{HostName, RecordType},
    words::list,
};

pub fn is_host_name(name: &str) -> bool {
    dns::is_valid(name.strip_suffix('.').unwrap_or(name))
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c))
}

impl fmt::Display for HostName {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.name)?;
        self.record.iter().try_for_each(|record| write!(out, ":{record}"))
    }
}

impl Target {
    /// `NAME[:TYPE]`. Of a URL or of `NAME:PORT` it takes the name, and of an address the reverse name.
    pub fn dns(text: &str) -> Result<Self> {
        let typed = Typed::read(text, &[])?;
        let named =
            typed.port.as_ref().map(|port| &port.name_or_number).filter(|word| word.parse::<u16>().is_err());
        let record = named.map(|word| {
            let known = RecordType::ALL.into_iter().find(|each| each.to_string().eq_ignore_ascii_case(word));
            known.ok_or_else(|| {
                anyhow::anyhow!(
                    "what follows the colon is not a record type that can be traced: {}",
                    RecordType::ALL.iter().join(", ")
                )
            })
        });
        let record = record.transpose()?;
        if let Some(address) = typed.address() {
            ensure!(
                record.is_none_or(|record| record == RecordType::Ptr),
                "an address has only a PTR record"
            );
            return Ok(Self::Dns(HostName { name: reverse_name(address), record: Some(RecordType::Ptr) }));
        }
        let name = typed.host_name();
        match name.split_once('/') {
            Some((namespace, service)) if is_host_name(namespace) && is_host_name(service) => {
                bail!("{name} is not a host name. In DNS, that Service is {service}.{namespace}")
            }
            _ => ensure!(
                is_host_name(&name),
                "that is not a host name, which has up to 253 {}, and at most 63 between two dots",
                list(["letters", "digits", "dashes", "dots"])
            ),
        }
        Ok(Self::Dns(HostName { name, record }))
    }
}

fn reverse_name(address: IpAddr) -> String {
    match address {
        IpAddr::V4(address) => format!("{}.in-addr.arpa.", address.octets().iter().rev().join(".")),
        IpAddr::V6(address) => {
            format!("{}.ip6.arpa.", format!("{:032x}", address.to_bits()).chars().rev().join("."))
        }
    }
}

/// A target, and for a Service the name by which its clients call it, if that was typed.
#[derive(Clone, Debug, PartialEq)]
pub struct Call {
    pub target: Target,
    pub name: Option<HostName>,
    pub url: Option<TypedUrl>,
    /// It was typed as a URL of the API server's proxy.
    pub is_proxy_url: bool,
}

impl From<Target> for Call {
    fn from(target: Target) -> Self {
        Self { target, name: None, url: None, is_proxy_url: false }
    }
}

impl Call {
    /// For `svc`. The name means what it means to a pod only if one is named, and `-n` does not place it.
    pub fn service(text: &str, namespace: Option<&str>, from: &[Origin]) -> Result<Self> {
        let (target, typed) = (Target::service(text, namespace)?, Typed::read(text, &SERVICE)?);
        if !from.iter().any(Origin::is_pods)
            || typed.is_object
            || (namespace.is_some() && !typed.name.contains('.'))
        {
            return Ok(Self { is_proxy_url: typed.is_proxy_url, ..target.into() });
        }
        Self::with_name(target, typed, from)
    }

    /// For `addr` and a URL.
    pub fn address(text: &str, from: &[Origin]) -> Result<Self> {
        let (target, typed) = (Target::address(text)?, Typed::read(text, &[])?);
        let is_address = typed.port.as_ref().is_some_and(|port| port.name_or_number.parse::<u16>().is_ok());
        let call = if is_address && matches!(target, Target::Service(..)) && from.iter().any(Origin::is_pods)
        {
            Target::at_port(typed)?.into()
        } else {
            Self::with_name(target, typed, from)?
        };
        Ok(Self {
            url: TypedUrl::of(&Pasted::read(text)?).filter(|_| matches!(call.target, Target::Address { .. })),
            ..call
        })
    }

    /// A pod calls a URL at one address, and the Service's others are not its concern.
    fn with_name(target: Target, typed: Typed, from: &[Origin]) -> Result<Self> {
        let name = Some(typed.host_name())
            .filter(|name| matches!(target, Target::Service(..)) && is_host_name(name));
        let has_port = typed.port.as_ref().map_or(typed.web_port.is_some(), |port| {
            typed.scheme.is_some() && port.name_or_number.parse::<u16>().is_ok()
        });
        if name.is_some() && has_port && from.iter().any(Origin::is_pods) {
            return Target::at_port(typed).map(Self::from);
        }
        Ok(Self { name: name.map(|name| HostName { name, record: None }), ..target.into() })
    }
}

impl Origin {
    pub const fn is_pods(&self) -> bool {
        matches!(self, Self::Pod(_) | Self::Workload(..))
    }
}
