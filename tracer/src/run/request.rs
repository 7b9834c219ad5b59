//! The real requests of `nettrace request`.

use std::{net::SocketAddr, time::Duration};

use anyhow::Result;
use nettrace_core::{
    explain::Diagnosis,
    model::{Expected, FilesOf, HttpRequest, Leg, Probe, ProbeId, Purpose},
    plan::calls::{self, Audience},
    recording::{Entry, Recording, Role, StepEntry},
    target::TypedUrl,
    watch::drops_in_a_trace,
    words::count,
};
use tokio::time::Instant;

use super::{real_traffic, steps::Steps};
use crate::collector::{self, Fleet};

/// A request waits for answers and then for repeats, and probes come before both.
pub const TIMEOUT: Duration = Duration::from_secs(20);
/// Where the probes have found a cause, the request only shows its symptom.
const WAIT_FOR_A_SYMPTOM: Duration = Duration::from_secs(2);

/// What its own flags say, besides the headers and the authorities.
pub struct RequestOptions {
    pub expected: Expected,
    pub is_head: bool,
    pub is_insecure: bool,
    pub audience: Audience,
}

/// A proxy that the requests pass, or one of their own connections.
fn is_wanted(recording: &Recording, client: SocketAddr) -> bool {
    let mut own =
        recording.probe_records().filter(|record| recording.steps.requests.contains_key(&record.probe.id));
    // A node may have given it another address.
    own.any(|record| {
        record.from == Some(client)
            || record
                .sightings
                .iter()
                .any(|(_, each)| each.packet.leg == Leg::Request && each.packet.flow.source == client)
    }) || drops_in_a_trace::proxies(recording).contains(&client.ip())
}

impl Steps<'_> {
    pub async fn request(&self, fleet: &mut Fleet, typed: &TypedUrl, options: &RequestOptions) -> Result<()> {
        let has_cause = !Diagnosis::of(&fleet.recording)?.findings.is_empty();
        let wait = self.flags.timeout() / 4;
        let model = HttpRequest {
            url: typed.url.clone(),
            purpose: Purpose::Front,
            is_head: options.is_head,
            checks_certificate: !options.is_insecure,
            is_proxied: fleet.recording.steps.call.as_ref().is_some_and(|call| call.proxy.is_some()),
            files: FilesOf::Node,
            wait: if has_cause { wait.min(WAIT_FOR_A_SYMPTOM) } else { wait },
            private: typed.private.clone(),
            lacks_secrets: false,
        };
        let planned = calls::first(&fleet.recording, &model, options.audience);
        let has_client = planned.requests.iter().any(|(_, request)| request.purpose == Purpose::Front);
        if !has_client && !has_cause && typed.private.has_secrets() && options.audience == Audience::Front {
            fleet.record_step(StepEntry::Untested(
                "The query and the headers are sent only from a node or a source that --from names, and none \
                 of those reached the URL."
                    .to_owned(),
            ))?;
        }
        if planned.requests.is_empty() {
            return Ok(());
        }
        let soon = || Instant::now() + wait;
        planned
            .parts
            .iter()
            .try_for_each(|part| fleet.record_step(StepEntry::Role(part.index, Role::Http)))?;
        fleet.record(Entry::Open(planned.parts))?;
        real_traffic::follow(fleet, planned.followed, soon()).await?;
        self.send(fleet, planned.requests).await?;

        let has_failed = fleet.recording.steps.results.values().any(|result| {
            (result.failure.is_some() && !result.is_stream())
                || result.status.is_some_and(|status| status >= 500)
        });
        let drops = drops_in_a_trace::of(&fleet.recording, |client| {
            has_failed && !has_cause && is_wanted(&fleet.recording, client)
        });
        while drops.is_empty() && !has_cause {
            let repeats = calls::repeats(&fleet.recording, wait / 3);
            if repeats.is_empty() || !self.send(fleet, repeats).await? {
                break;
            }
        }
        collector::read_facts(fleet, soon()).await?;
        fleet.record(Entry::Seal)?;
        self.diagnose_drops(fleet, drops, None, soon()).await
    }

    /// Returns whether any was sent.
    async fn send(&self, fleet: &mut Fleet, requests: Vec<(Probe, HttpRequest)>) -> Result<bool> {
        const MARGIN: Duration = Duration::from_secs(1);
        let deadline = Instant::now()
            + requests.iter().map(|(_, request)| request.wait).max().unwrap_or_default()
            + MARGIN;
        let sent: Vec<ProbeId> = fleet.send_round(calls::round(&fleet.recording, requests))?;
        self.progress.say(format!("waiting for {}", count(sent.len(), "request")));
        let is_open = |recording: &Recording, id: &ProbeId| {
            !recording.steps.results.contains_key(id)
                && recording.probes.get(id).is_some_and(|record| recording.is_live(&record.probe.source.host))
        };
        real_traffic::receive(fleet, deadline, is_wanted, |recording| {
            !sent.iter().any(|id| is_open(recording, id))
        })
        .await?;
        real_traffic::flush(fleet, Instant::now() + self.flags.timeout() / 4).await?;
        Ok(sent.iter().any(|id| fleet.recording.probes.contains_key(id)))
    }
}
