//! `doctor`: attaches everything once, sends nothing, and reports what held.

use anyhow::Result;
use nettrace_core::{
    model::{ConnectionScope, Query, Rates, ServiceSelector},
    protocol::{Arming, Kprobes, Request},
    recording::Entry,
    report::doctor::Checkup,
};
use tokio::time::Instant;

use super::survey;
use crate::{
    collector::{self, Fleet, SLOW_START},
    flags::Flags,
    signals::until_interrupted,
};

pub async fn run(flags: &Flags) -> Result<Checkup> {
    let mut fleet = Fleet::new(None, flags.lifetime());
    let checkup = until_interrupted(examine(&mut fleet, flags)).await;
    fleet.dismiss().await;
    checkup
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
        kprobes: if flags.kprobes() == Kprobes::Never { Kprobes::Never } else { Kprobes::Always },
        ..Arming::default()
    };
    collector::arm(fleet, arming, flags.setup_timeout).await?;
    fleet.send_to_all(&Request::Ask(vec![Query::ProxyRules(ServiceSelector::Name(
        "kubernetes".to_owned(),
    ))]))?;
    fleet.await_answers(Instant::now() + flags.setup_timeout, SLOW_START).await?;
    try_observers(fleet, flags).await?;
    Ok(Checkup::of(&fleet.recording, survey.context, survey.local_node))
}

async fn try_observers(fleet: &mut Fleet, flags: &Flags) -> Result<()> {
    let scope = ConnectionScope { is_everything: true, ..ConnectionScope::default() };
    fleet.send_to_all(&Request::Observe(scope, fleet.now_ms()))?;
    for (host, poll) in fleet.poll(Rates::default(), Instant::now() + flags.setup_timeout).await? {
        if let Some(sums) = poll.connections {
            fleet.record(Entry::Connections(host, sums))?;
        }
    }
    Ok(())
}
