//! `doctor`: attaches everything once, sends nothing, and reports what held.

use std::process::ExitCode;

use anyhow::Result;
use tokio::time::Instant;

use super::{
    COULD_NOT_TRACE,
    flags::{Flags, Format},
    output, survey, until_interrupted,
};
use crate::{
    collector::{self, Fleet, SLOW_START},
    model::{Query, ServiceSelector},
    protocol::{Arming, Request},
    report::doctor::{self, Checkup},
};

pub async fn run(flags: &Flags) -> Result<ExitCode> {
    let mut fleet = Fleet::new(None, flags.lifetime());
    let checkup = until_interrupted(examine(&mut fleet, flags)).await;
    fleet.dismiss().await;
    let checkup = checkup?;
    output::print(&match flags.output {
        Format::Text => doctor::text(&checkup, output::width()),
        Format::Json | Format::Jsonl => doctor::json(&checkup),
    })?;
    Ok(if checkup.can_trace() { ExitCode::SUCCESS } else { ExitCode::from(COULD_NOT_TRACE) })
}

async fn examine(fleet: &mut Fleet, flags: &Flags) -> Result<Checkup> {
    let survey = survey::start(fleet, flags).await?;
    let tag = fastrand::u16(1..u16::MAX);
    let rule_trace = !flags.no_rule_trace;
    let arming = Arming {
        tag,
        udp: true,
        rule_trace,
        debug: flags.debug,
        buffer_kib: flags.buffer_kib(),
        btf: flags.btf.clone(),
        ..Arming::default()
    };
    collector::arm(fleet, arming, flags.setup_timeout).await?;
    fleet.send_to_all(&Request::Ask(vec![Query::ProxyRules(ServiceSelector::Name(
        "kubernetes".to_owned(),
    ))]))?;
    fleet.await_answers(Instant::now() + flags.setup_timeout, SLOW_START).await?;
    Ok(Checkup::of(&fleet.recording, survey.context, survey.local_node))
}
