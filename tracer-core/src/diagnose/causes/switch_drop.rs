//! The packet went into a virtual switch and did not come out.

use super::{Case, Cause, CauseRule, Endings, Hypothesis, Mechanism};
use crate::{
    dataplane::{Meaning, NodeView, Problem},
    journey::{Ending, Hop, Journey},
};

pub const RULE: CauseRule = CauseRule::new(
    Mechanism::Switch,
    Endings::Only(&[Ending::Switch, Ending::Netfilter]),
    |case, journey| {
        let journey = replayed_like(case, journey).unwrap_or(journey);
        Some(detect(journey)?.describe(case, journey).into())
    },
);

struct SwitchDrop<'j, 'a> {
    entrance: &'j Hop<'a>,
    port: &'a str,
}

fn detect<'j, 'a>(journey: &'j Journey<'a>) -> Option<SwitchDrop<'j, 'a>> {
    let entrance = journey.ended_in_switch()?;
    Some(SwitchDrop { entrance, port: entrance.device? })
}

/// Some packets cannot be replayed, such as a pod's to itself. A filter that stops others on the same switch, on their way
/// to the same port, speaks for them.
fn replayed_like<'j, 'a>(case: &'j Case<'a>, journey: &Journey<'a>) -> Option<&'j Journey<'a>> {
    let view = NodeView::of(case.recording, journey.ended_in_switch()?.node);
    let is_alike = |each: &&Journey<'a>| {
        each.destination() == journey.destination()
            && each.ended_in_switch().is_some_and(|hop| hop.node == view.name)
            && view.meanings(each).contains(&Meaning::Filter)
    };
    case.journeys.iter().find(is_alike).filter(|_| view.meanings(journey) == [Meaning::PossiblyPolicy])
}

impl SwitchDrop<'_, '_> {
    fn describe(&self, case: &Case, journey: &Journey) -> Hypothesis {
        let node = self.entrance.node;
        let view = NodeView::of(case.recording, node);
        let remedy = view.remedy(case, &Problem::SwitchDrop(journey));
        let evidence = view.evidence(journey).into_iter().chain([case.describe_end(journey)]);
        if view.meanings(journey).contains(&Meaning::Filter) {
            let what = format!("{} drops {}.", remedy.detail, case.traffic_at(journey.end()));
            return Hypothesis::on(node, Cause::Firewall, what)
                .key(&remedy.detail)
                .evidence(evidence)
                .remedy(case, remedy);
        }
        let what = format!(
            "the packets end in {}. They enter by its port {}, and leave by none.",
            remedy.detail, self.port
        );
        Hypothesis::on(node, Cause::KernelDrop, what)
            .key("switch")
            .evidence(evidence)
            .observed_if(journey.drop().is_some())
            .remedy(case, remedy)
    }
}
