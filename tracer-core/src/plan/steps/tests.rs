use std::time::Duration;

use super::OF_A_TRACE;
use crate::{
    fixture::{Fixture, WEB, address},
    model::{ApiCaller, ControlPlane, Goal, Protocol, Purpose},
    plan::{Action, TraceTask},
    protocol::Request,
    recording::{Entry, Found, StepEntry},
};

const TIMEOUT: Duration = Duration::from_secs(10);

/// Plays a runner whose inquiries find nothing, and whose probes are never sent. Returns all that it was told to do.
fn play(fixture: &mut Fixture, task: &TraceTask) -> Vec<Action> {
    let mut done = Vec::new();
    for _ in 0..2 * OF_A_TRACE.len() {
        let actions = super::next(task, &OF_A_TRACE, &fixture.recording, TIMEOUT);
        if actions.is_empty() {
            return done;
        }
        for action in actions {
            match &action {
                Action::Record(entry) => fixture.recording.apply(entry.clone()),
                Action::Inquire(inquiry, _) => {
                    fixture.recording.apply(Entry::Found(Box::new((inquiry.clone(), Found::default()))));
                }
                _ => {}
            }
            done.push(action);
        }
    }
    panic!("it does not end: {done:#?}");
}

fn kinds(actions: &[Action]) -> Vec<String> {
    let effects = actions.iter().filter(|action| !matches!(action, Action::Record(_)));
    effects
        .map(|action| format!("{action:?}").chars().take_while(char::is_ascii_alphabetic).collect())
        .collect()
}

fn task() -> TraceTask {
    TraceTask { timeout: TIMEOUT, ..TraceTask::default() }
}

#[test]
fn a_service_is_probed_once_the_agents_have_attached() {
    assert_eq!(kinds(&play(&mut Fixture::new(), &task())), ["Send", "Arm", "WatchPods", "Probe", "Finish"]);
}

#[test]
fn a_dry_run_attaches_and_sends_nothing() {
    assert_eq!(kinds(&play(&mut Fixture::new(), &TraceTask { is_dry_run: true, ..task() })), ["Finish"]);
}

#[test]
fn the_api_is_asked_once_for_the_service_behind_an_outside_address() {
    let mut fixture = Fixture::new();
    let subject = &mut fixture.setup().subject;
    subject.goal = Goal::Address { to: address("203.0.113.9:443"), protocol: Protocol::Tcp };
    subject.service = None;
    subject.cluster.context = Some("lab".to_owned());
    assert_eq!(
        kinds(&play(&mut fixture, &task())),
        ["Send", "Arm", "WatchPods", "Probe", "Inquire", "Finish"]
    );
}

#[test]
fn webhooks_with_one_bundle_share_a_handshake_from_the_pods_own_node() {
    let mut fixture = Fixture::new();
    let caller = |webhook: &str, skips_verification: bool| ApiCaller {
        kind: "ValidatingWebhookConfiguration".to_owned(),
        object: "policy".to_owned(),
        webhook: Some(webhook.to_owned()),
        port: 80,
        authorities: Some(skips_verification.to_string()),
        skips_verification,
    };
    let callers = vec![caller("unverified", true), caller("first", false), caller("second", false)];
    fixture.recording.apply(Entry::Step(Box::new(StepEntry::ControlPlane(ControlPlane {
        callers,
        addresses: Vec::new(),
    }))));

    let mut handshakes = Vec::new();
    for action in play(&mut fixture, &task()) {
        let Action::Fetch(round, _) = action else { continue };
        for (host, request) in round {
            let Request::Fetch(requests) = request else { panic!("{request:?}") };
            handshakes.extend(
                requests.into_iter().map(|(probe, request)| (host.clone(), probe.to, request.purpose)),
            );
        }
    }
    assert_eq!(handshakes, [("b".to_owned(), address(WEB), Purpose::Certificate { caller: 1 })]);
}
