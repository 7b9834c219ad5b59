//! The loop of every probing command: it asks the planner what is next, and does that.

use std::time::Duration;

use anyhow::{Error, Result, bail};
use nettrace_core::{
    plan::{self, Action, Task},
    recording::Entry,
};
use tokio::time::Instant;

use super::{inquiries, real_traffic, start_agents};
use crate::{
    cluster::Api,
    collector::{self, Fleet, SILENT},
    flags::Flags,
    progress::Progress,
};

pub struct Runner<'a> {
    pub fleet: &'a mut Fleet,
    pub api: Option<&'a Api>,
    pub flags: &'a Flags,
    pub progress: &'a Progress,
}

impl Runner<'_> {
    /// `time` counts from when the agents have attached. Returns why none did, if none did.
    pub async fn run(&mut self, task: &Task, time: Duration) -> Result<Option<Error>> {
        let mut deadline = Instant::now() + time;
        let mut obstacle = None;
        loop {
            let actions = plan::next(task, &self.fleet.recording, deadline - Instant::now());
            if actions.is_empty() {
                return Ok(obstacle);
            }
            if let Task::Check(check) = task {
                self.progress.count(self.fleet.recording.sealed_services(), check.service_count());
            }
            for action in actions {
                let is_arming = matches!(action, Action::Arm(_));
                self.perform(action).await?;
                if is_arming {
                    obstacle = start_agents::no_agents(&self.fleet.recording);
                    deadline = Instant::now() + time;
                }
            }
        }
    }

    async fn perform(&mut self, action: Action) -> Result<()> {
        let Self { fleet, api, flags, progress } = self;
        match action {
            Action::Record(entry) => fleet.record(entry),
            Action::Send(round) => fleet.send_round(round).map(drop),
            Action::AwaitAnswers(time) => {
                progress.say("reading the nodes' state");
                fleet.await_answers(Instant::now() + time, SILENT).await
            }
            Action::Inquire(inquiry, time) => {
                let found = inquiries::make(&inquiry, *api, Instant::now() + time).await;
                fleet.record(Entry::Found(Box::new((inquiry, found))))
            }
            Action::AskOwners(questions, mask, time) => {
                progress.say("reading what the cluster says");
                let Some(api) = api else { return Ok(()) };
                collector::ask_owners(fleet, &api.until(Instant::now() + time), questions, &mask, flags).await
            }
            Action::Arm(hooks) => {
                let arming = start_agents::arming(&fleet.recording, hooks, flags);
                start_agents::arm(fleet, arming, flags, progress).await.map(drop)
            }
            Action::WatchPods => collector::watch_pods(fleet, flags.setup_timeout).await,
            Action::Probe(time) => collector::trace(fleet, *api, time, |step| progress.say(step)).await,
            Action::ReadFacts(time) => collector::read_facts(fleet, Instant::now() + time).await,
            Action::Follow(targets, time) => real_traffic::follow(fleet, targets, time).await,
            Action::Fetch(round, time) => {
                progress.say("waiting for the servers' answers");
                real_traffic::fetch(fleet, round, time).await
            }
            Action::Dial(dials, time) => {
                progress.say("waiting for the API server's own call");
                let Some(api) = api else { return Ok(()) };
                real_traffic::dial(fleet, api, dials, time).await
            }
            Action::Finish => fleet.finish(),
            Action::Refuse(why) => bail!(why),
        }
    }
}
