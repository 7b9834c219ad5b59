//! The real requests of `nettrace request`.

use std::time::Duration;

use super::{Caller, Missing, Planned, Planner};
use crate::{
    model::{FilesOf, HttpRequest, Probe, ProbeId, Purpose, Url},
    plan::{
        Action, UNSENT,
        calls::{self, Audience},
    },
    recording::{Entry, Part, Role, Step, StepEntry},
};

/// Where the probes have found a cause, the request only shows its symptom.
const WAIT_FOR_A_SYMPTOM: Duration = Duration::from_secs(2);

impl Planner<'_> {
    /// It leaves its parts open for the repeats, unless the cause is known already.
    pub(super) fn request(&self) -> Vec<Action> {
        let (Some(typed), Some(options)) = (&self.task.url, &self.task.request) else { return Vec::new() };
        let has_cause = self.has_cause();
        let model = HttpRequest {
            url: typed.url.clone(),
            purpose: Purpose::Front,
            is_head: options.is_head,
            checks_certificate: !options.is_insecure,
            is_proxied: self.forward_proxy().is_some(),
            files: FilesOf::Node,
            wait: if has_cause { self.wait_timeout().min(WAIT_FOR_A_SYMPTOM) } else { self.wait_timeout() },
            private: typed.private.clone(),
            lacks_secrets: false,
        };
        let planned = calls::first(self.recording, &model, options.audience);

        let mut actions = Vec::new();
        let has_client = planned.requests.iter().any(|(_, request)| request.purpose == Purpose::Front);
        if !has_client && !has_cause && typed.private.has_secrets() && options.audience == Audience::Front {
            actions.push(Action::note(StepEntry::Untested(
                "The query and the headers are sent only from a node or a source that --from names, and none \
                 of those reached the URL."
                    .to_owned(),
            )));
        }
        if planned.requests.is_empty() {
            return actions;
        }
        actions.extend(open_for_requests(planned.parts));
        actions.push(Action::Follow(planned.followed, self.wait_timeout()));
        actions.extend(self.fetch(planned.requests));
        if has_cause {
            actions.extend(self.explain_and_seal());
            actions.push(Action::Record(Entry::Begin(Step::RequestDrops)));
        }
        actions
    }

    /// A drop that was seen explains a stall better than any repeat.
    pub(super) fn repeat_stalled_requests(&self) -> Planned {
        if !self.recording.has_open_parts() {
            return Ok(Vec::new());
        }
        if Caller::Proxies.drops(self.recording).is_empty()
            && let Some(repeats) = self.fetch(calls::repeats(self.recording, self.wait_timeout() / 3))
        {
            return Err(Missing(vec![repeats]));
        }
        Ok(self.explain_and_seal().into())
    }

    /// Tells a controller that fails one request from one that fails all. It is a HEAD, with nothing of the user's.
    pub(super) fn request_other_path(&self) -> Vec<Action> {
        let steps = &self.recording.steps;
        let has_failed =
            |id: &ProbeId| steps.results.get(id).is_some_and(|result| result.status >= Some(500));
        let mut requests = steps.requests.iter().filter(|_| steps.routing.is_some());
        let failed = requests
            .find(|(id, each)| each.purpose == Purpose::Front && each.url.path != "/" && has_failed(id));
        let other = failed.and_then(|(id, request)| {
            let probe =
                Probe { id: UNSENT, ..self.recording.probes_sent().find(|probe| probe.id == *id)?.clone() };
            let url = Url { path: "/".to_owned(), ..request.url.clone() };
            let wait = self.wait_timeout().min(WAIT_FOR_A_SYMPTOM);
            let private = self.task.url.as_ref()?.private.clone();
            let request = HttpRequest {
                url,
                purpose: Purpose::OtherPath,
                is_head: true,
                wait,
                private,
                ..request.clone()
            };
            Some((probe, request.without_secrets()))
        });
        let is_only_controllers = || {
            let is_backends =
                |id: &ProbeId| steps.requests.get(id).is_some_and(|each| each.purpose == Purpose::Backend);
            steps
                .results
                .iter()
                .any(|(id, result)| is_backends(id) && result.status.is_some_and(|status| status < 400))
        };
        other
            .filter(|_| is_only_controllers())
            .map_or(Vec::new(), |other| self.fetch_in_one_part(vec![other]))
    }

    /// `None` if none of them can be sent.
    fn fetch(&self, mut requests: Vec<(Probe, HttpRequest)>) -> Option<Action> {
        const MARGIN: Duration = Duration::from_secs(1);
        requests.retain(|(probe, _)| self.recording.is_live(&probe.source.host));
        let longest = requests.iter().map(|(_, request)| request.wait).max()?;
        let round = calls::round(self.recording, requests);
        (!round.is_empty()).then_some(Action::Fetch(round, longest + MARGIN))
    }

    /// Makes real connections to the target, in one part of their own.
    pub(super) fn fetch_in_one_part(&self, mut requests: Vec<(Probe, HttpRequest)>) -> Vec<Action> {
        let subject = &self.setup.subject;
        let goal = (subject.goal.clone(), subject.service.clone());
        let part =
            calls::part(self.recording, (self.setup, &subject.cluster), 0, goal, self.setup.sources.clone());
        for (probe, _) in &mut requests {
            probe.part = Some(part.index);
        }
        let Some(fetch) = self.fetch(requests) else { return Vec::new() };
        open_for_requests(vec![part]).into_iter().chain([fetch]).chain(self.explain_and_seal()).collect()
    }
}

fn open_for_requests(parts: Vec<Part>) -> Vec<Action> {
    let mut actions: Vec<Action> =
        parts.iter().map(|part| Action::note(StepEntry::Role(part.index, Role::Http))).collect();
    actions.push(Action::Record(Entry::Open(parts)));
    actions
}
