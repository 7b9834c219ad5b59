//! Drops that a policy of a CNI's own kind explains, or a cluster-wide one.

use anyhow::Result;
use serde_json::json;

use super::{admission, by_design};
use crate::{
    case::{
        Case,
        patch::Patch,
        proposal::{Edits, Opens},
    },
    dataplane::{NodeView, Owned, owner_of},
    diagnose::filter::policy::{Denied, Intent},
    explain::Words,
    journey::Journey,
    model::ObjectName,
    policy::{admin, question::Question, tiers::Denial},
    words::quote,
};

pub fn describe(case: &Case, journey: &Journey, denied: &Denied, intent: Intent) -> Words {
    let Denied { denial, question, .. } = denied;
    let policy = &denial.policy;
    let title = policy.title();
    match intent {
        Intent::PodAtNodePort => {
            return by_design(format!(
                "{title} keeps {} from the NodePorts, which are not meant for pods.",
                journey.probe.source.label()
            ));
        }
        Intent::Sampled => {
            return by_design(format!(
                "{title} keeps some of the probing nodes and pods from port {}. That is by design; --from \
 pod/NAME tests one client.",
                question.connection.port
            ));
        }
        Intent::MeantToPass | Intent::ClosedToAll => {}
    }
    let tier = policy.object.spec["tier"]
        .as_str()
        .filter(|&tier| tier != "default")
        .map_or(String::new(), |tier| format!(" of tier {tier}"));
    let traffic = case.traffic_at(journey.end());
    let place = if denied.is_for_host {
        format!(" at the host endpoint of {}", question.node)
    } else {
        String::new()
    };
    let what = match denial.rule {
        Some(index) => {
            format!("{title}{tier} denies {traffic}{place}, by rule {} of its {}.", index + 1, policy.list)
        }
        None => format!(
            "{title}{tier} denies {traffic}{place}, since no {} rule allows them.",
            question.direction.field()
        ),
    };
    let overridden = if denied.overrides {
        " A NetworkPolicy admits this client, and that policy comes first."
    } else {
        ""
    };
    let words = Words::new(format!("{what}{overridden}"));
    // Which clients a policy is meant for is not ours to guess from those that happened to be sampled.
    if let Some(patch) = admitting(case, question, denial).filter(|_| intent == Intent::MeantToPass) {
        let command = opens(case, journey, question, denial).map(|opens| patch.opening(opens));
        return words
            .advice("If that traffic should pass, allow it in that policy:")
            .run_or_explain(case, command);
    }
    let scope = policy.object.namespace.as_ref().map_or(String::new(), |name| format!(" -n {}", quote(name)));
    let edit = format!(
        "{}{scope} edit {} {}",
        case.setup.kubectl,
        policy.kind.resource(),
        quote(&policy.object.name)
    );
    let change = if denial.rule.is_some() {
        "Narrow or remove that rule"
    } else {
        "Allow its clients in a policy, or change that object"
    };
    let object =
        ObjectName::new(&policy.kind.resource(), policy.object.namespace.as_deref(), &policy.object.name);
    let advice = match owner_of(case, &NodeView::at_end_of(journey), &Edits::Object(object), false) {
        Some(Owned { owner, .. }) => {
            format!("{change}, through {owner}, which owns it and would undo an edit.")
        }
        None => format!("{change}, with `{edit}`."),
    };
    words.advice(advice)
}

/// A rule of Kubernetes' cluster-wide policies names only the peer, so it holds for every pod that its policy selects.
fn opens(case: &Case, journey: &Journey, question: &Question, denial: &Denial) -> Result<Opens, String> {
    let opens = admission::opens(case, Some(journey), question.connection)?;
    let policy = &denial.policy;
    if !admin::KINDS.contains(&policy.kind) || admin::is_only_for(question, policy.object) {
        return Ok(opens);
    }
    Err(format!(
        "No command is given, because a rule there would hold for every pod that {} selects. Add a policy for this workload alone, with a higher priority.",
        policy.title()
    ))
}

fn admitting(case: &Case, question: &Question, denial: &Denial) -> Option<Patch> {
    let (policy, object) = (&denial.policy, denial.policy.object);
    let (rule, list) = (policy.admitter?(question)?, format!("/spec/{}", policy.list));
    let mut patch = case.patch_of(object.namespace.as_deref(), &policy.kind.resource(), &object.name);
    if !object.spec[policy.list].is_array() {
        patch = patch.with("add", &list, json!([]));
    }
    Some(patch.with(
        "add",
        &format!("{list}/{}", denial.rule.map_or("-".to_owned(), |index| index.to_string())),
        rule,
    ))
}
