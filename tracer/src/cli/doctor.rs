//! `doctor`: attaches everything once, sends nothing, and reports what held.

use std::process::ExitCode;

use anyhow::{Result, ensure};
use tokio::time::Instant;

use super::{
    COULD_NOT_TRACE,
    args::{Flags, Format},
    hosts, output,
    reach::Reach,
    trace::SLOW_START,
    until_interrupted,
};
use crate::{
    cluster::{Api, local_node::Machine},
    collector::Fleet,
    model::{Cluster, Query, ServiceSelector},
    protocol::{Arming, Request},
    report::doctor::{self, Checkup},
};

pub async fn run(flags: &Flags) -> Result<ExitCode> {
    let mut fleet = Fleet::new(None);
    let checkup = until_interrupted(examine(&mut fleet, flags)).await;
    fleet.dismiss().await;
    let checkup = checkup?;
    output::print(&match flags.output {
        Format::Text => doctor::text(&checkup, output::width()),
        Format::Json => doctor::json(&checkup),
    })?;
    Ok(if checkup.can_trace() { ExitCode::SUCCESS } else { ExitCode::from(COULD_NOT_TRACE) })
}

async fn examine(fleet: &mut Fleet, flags: &Flags) -> Result<Checkup> {
    let mut cluster = Cluster::default();
    let api = async {
        let api = Api::open(&flags.access()).await?;
        cluster.nodes = api.nodes().await?;
        anyhow::Ok(api)
    };
    let api = api.await.map_err(|error| format!("{error:#}"));
    cluster.gaps.extend(api.as_ref().err().cloned());
    let reach = Reach::find(flags, api.as_ref().ok(), &cluster).await?;
    let local = hosts::local_node(&cluster);
    let nodes = match (reach.goes_beyond_this_node(), &flags.nodes[..]) {
        (false, _) => vec![local.clone().unwrap_or_else(|| Machine::this().hostname)],
        (true, []) => cluster.nodes.iter().map(|node| node.name.clone()).collect(),
        (true, named) => named.to_vec(),
    };
    ensure!(!nodes.is_empty(), "--via needs --nodes a,b here, because the API lists none");

    match hosts::require_root() {
        Err(error) if !reach.goes_beyond_this_node() => {
            let reason = error.to_string().replace(output::LINE_BREAK, "").replace(":  ", ": ");
            fleet.record(crate::recording::Entry::Blind { host: nodes[0].clone(), reason })?;
        }
        _ => reach.start(fleet, &nodes, &cluster)?,
    }
    let tag = fastrand::u16(1..u16::MAX);
    let rule_trace = !flags.no_rule_trace;
    fleet.send_to_all(&Request::Arm(Arming {
        tag,
        udp: true,
        outside_clients: false,
        rule_trace,
        debug: flags.debug,
        buffer_kib: flags.buffer,
        lifetime_seconds: flags.lifetime().as_secs(),
    }))?;
    fleet.send_to_all(&Request::Ask(vec![Query::ProxyRules(ServiceSelector::Name(
        "kubernetes".to_owned(),
    ))]))?;
    fleet.await_answers(Instant::now() + flags.setup_timeout, SLOW_START).await?;
    Ok(Checkup::of(&fleet.recording, api.map(|api| api.context), local.filter(|_| !cluster.nodes.is_empty())))
}
