//! Answers the planner's questions to the API and to this machine's resolver.

use std::net::SocketAddr;

use anyhow::{Context as _, Result};
use itertools::Itertools as _;
use nettrace_core::{
    model::{Protocol, Service},
    recording::{Found, Inquiry},
};
use tokio::{
    net::lookup_host,
    time::{Instant, timeout_at},
};

use crate::{cluster::Api, resolve::names};

pub async fn make(inquiry: &Inquiry, api: Option<&Api>, deadline: Instant) -> Found {
    let found = try_to_make(inquiry, api, deadline).await;
    found.unwrap_or_else(|error| Found { failure: Some(error.to_string()), ..Found::default() })
}

async fn try_to_make(inquiry: &Inquiry, api: Option<&Api>, deadline: Instant) -> Result<Found> {
    let api = api.map(|api| api.until(deadline)).context("there is no API");
    let mut found = Found::default();
    match inquiry {
        Inquiry::ServicesAt { addresses, node_port } => {
            found.services =
                api?.services_at(&addresses.iter().map(SocketAddr::ip).collect_vec(), *node_port).await?;
        }
        Inquiry::BehindBalancer { names, port } => {
            let narrowed = |mut service: Service| {
                service.ports.retain(|own| (own.protocol, own.port) == (Protocol::Tcp, *port));
                (service.balancer_among(names).is_some() && !service.ports.is_empty()).then_some(service)
            };
            found.services = api?.find_services([&narrowed]).await?.into_iter().flatten().collect();
        }
        Inquiry::PodsBehind(services) => found.pods = api?.pods_behind_all(services).await,
        Inquiry::DnsServices(name) => {
            let mut dns = names::for_name(name.clone());
            names::look_up(&api?, &mut dns).await?;
            found.services = dns.services;
            found.namesakes = dns.namesakes;
        }
        Inquiry::AddressesOf(name) => {
            let addresses = timeout_at(deadline, lookup_host((name.as_str(), 0))).await??;
            found.addresses = addresses.map(|address| address.ip()).collect();
        }
    }
    Ok(found)
}
