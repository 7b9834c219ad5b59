//! `follow`: polls the agents for what matches a filter, has failures diagnosed, and tells each journey.

use std::time::Duration;

use anyhow::{Context as _, Result, bail};
use itertools::Itertools as _;
use nettrace_core::{
    follow::{FollowedPacket, PacketJoiner},
    model::{Attachment, Filter, Hook, Scope, Subject},
    protocol::{Arming, Request},
    recording::{Entry, Mode, Recording},
    target::Target,
    watch::POLL_INTERVAL,
    words::{printable, quote},
};
use tokio::time::{Instant, sleep};

use super::{LAUNCHED_FOR, Observation, investigator::Investigator, start_agents};
use crate::{
    LINE_BREAK,
    collector::Fleet,
    flags::Flags,
    progress::Progress,
    resolve::target::Draft,
    run::start_agents::{arm, no_agents},
    signals::{Signals, until_interrupted},
};

pub struct Following {
    pub text: String,
    pub filter: Filter,
    pub functions: Vec<String>,
    pub count: Option<u32>,
    pub duration: Option<Duration>,
}

pub trait Printer {
    /// False once nothing reads the output any more.
    fn is_read(&self) -> bool;
    fn opening(&mut self, recording: &Recording) -> Result<()>;
    /// Each with the part that is about its failure.
    fn journeys(&mut self, recording: &Recording, packets: &[(FollowedPacket, Option<u32>)]) -> Result<()>;
}

pub struct Ended {
    pub recording: Recording,
    pub seconds: f64,
    pub unfollowed: u64,
}

struct Follower<'a> {
    fleet: &'a mut Fleet,
    flags: &'a Flags,
    subject: Subject,
    packet_joiner: PacketJoiner,
    investigator: Investigator<'a>,
    printer: &'a mut dyn Printer,
    started: Instant,
    stopped: Option<Instant>,
}

pub async fn run(following: &Following, flags: &Flags, printer: &mut dyn Printer) -> Result<Ended> {
    let mut fleet = Fleet::new(None, flags.lifetime());
    let followed = Box::pin(follow(&mut fleet, following, flags, printer)).await;
    let recording = fleet.dismiss().await;
    followed.map(|(seconds, unfollowed)| Ended { recording, seconds, unfollowed })
}

async fn follow(
    fleet: &mut Fleet,
    following: &Following,
    flags: &Flags,
    printer: &mut dyn Printer,
) -> Result<(f64, u64)> {
    let (signals, duration) =
        (Signals::listen()?, following.duration.or(flags.launch.then_some(LAUNCHED_FOR)));
    let mut follower =
        until_interrupted(Box::pin(Follower::start(fleet, following, duration, flags, printer))).await?;
    Box::pin(super::run(&mut follower, signals, duration)).await?;
    let seconds = (follower.stopped.unwrap_or_else(Instant::now) - follower.started).as_secs_f64();
    Ok((seconds, follower.packet_joiner.unfollowed))
}

/// It goes on if any node can do as it was asked. The others get a note.
fn require_hooks(recording: &Recording, has_functions: bool) -> Result<()> {
    let hooks: &[Hook] = if has_functions { &[Hook::Kprobe] } else { &[Hook::Tracepoint, Hook::Tc] };
    let hosts =
        recording.hosts.iter().flat_map(|(name, host)| host.attachments.iter().map(move |each| (name, each)));
    let tried = hosts.filter(|(_, each)| hooks.contains(&each.hook)).collect_vec();
    if tried.iter().any(|(_, each)| each.failure.is_none()) {
        return Ok(());
    }
    let line = |(name, Attachment { failure, .. }): &(&String, &Attachment)| {
        format!("{LINE_BREAK}  {name}: {}", printable(failure.as_deref().unwrap_or_default()))
    };
    let reasons = tried.iter().unique_by(|(name, _)| name).map(line).join("");
    bail!("no node can {}{reasons}", if has_functions { "probe these functions" } else { "run the filter" })
}

impl<'a> Follower<'a> {
    async fn start(
        fleet: &'a mut Fleet,
        following: &Following,
        duration: Option<Duration>,
        flags: &'a Flags,
        printer: &'a mut dyn Printer,
    ) -> Result<Self> {
        let progress = Progress::new(flags);
        progress.say("looking up the nodes");
        let mut draft = Box::pin(Draft::resolve(&Target::Everything.into(), Mode::Watch, flags)).await?;
        draft.words = Some(format!("follow {}", quote(&following.text)));
        let (setup, api, arming) = Box::pin(start_agents(fleet, draft, duration, flags, &progress)).await?;
        let (filter, functions) = (Some(following.filter.clone()), following.functions.clone());
        let arming = Arming { watch: Some(Scope::Targets), filter, functions, ..arming };
        arm(fleet, arming, flags, &progress).await?.map_or(Ok(()), Err)?;
        require_hooks(&fleet.recording, !following.functions.is_empty())?;

        let (packet_joiner, investigator) =
            (PacketJoiner::new(&following.filter), Investigator::new(api, flags));
        let mut follower = Self {
            fleet,
            flags,
            subject: setup.subject,
            packet_joiner,
            investigator,
            printer,
            started: Instant::now(),
            stopped: None,
        };
        while follower.packet_joiner.is_starting() {
            follower.poll().await?;
            sleep(POLL_INTERVAL / 8).await;
        }
        // This one brings the rates into force.
        follower.poll().await?;
        follower.packet_joiner.start(following.count.map(u64::from));
        follower.fleet.record(Entry::Seal)?;
        drop(progress);
        follower.started = Instant::now();
        follower.printer.opening(&follower.fleet.recording)?;
        Ok(follower)
    }

    async fn poll(&mut self) -> Result<()> {
        self.fleet.send_to_all(&Request::Recall(self.packet_joiner.wanted()))?;
        let polls =
            self.fleet.poll(self.packet_joiner.rates(), Instant::now() + self.flags.timeout()).await?;
        self.packet_joiner.take(polls);
        Ok(())
    }

    async fn tell(&mut self, is_last: bool) -> Result<()> {
        self.packet_joiner.settle(&self.fleet.recording, is_last);
        for _ in 0..=u8::from(is_last) {
            self.investigator.open(self.fleet, &mut self.packet_joiner.failure_counts, &self.subject).await?;
            self.investigator.advance(self.fleet, is_last).await?;
        }
        let packets = self.packet_joiner.release(&self.fleet.recording, is_last);
        self.printer.journeys(&self.fleet.recording, &packets)
    }
}

impl Observation for Follower<'_> {
    fn fleet(&mut self) -> &mut Fleet {
        self.fleet
    }

    /// After the last match, it goes on until those that it has taken are told.
    fn is_over(&self) -> bool {
        !self.printer.is_read() || self.packet_joiner.is_done()
    }

    async fn step(&mut self, is_time_up: bool) -> Result<()> {
        no_agents(&self.fleet.recording).map_or(Ok(()), Err).context("every agent has gone")?;
        self.poll().await?;
        if is_time_up {
            self.packet_joiner.stop();
        }
        if !self.packet_joiner.is_taking() {
            self.stopped.get_or_insert_with(Instant::now);
        }
        self.tell(false).await
    }

    async fn finish(&mut self) -> Result<()> {
        self.stopped.get_or_insert_with(Instant::now);
        if !self.packet_joiner.is_done() && self.printer.is_read() {
            self.poll().await?;
            self.packet_joiner.stop();
            self.poll().await?;
            self.tell(true).await?;
        }
        self.fleet.finish()
    }
}
