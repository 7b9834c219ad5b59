//! The packet went into a virtual switch and did not come out.

use super::{Case, Cause, CauseRule, Endings, Hypothesis, Mechanism};
use crate::{
    dataplane::{NodeView, Problem},
    journey::{Ending, Hop, Journey},
};

pub const RULE: CauseRule = CauseRule::new(
    Mechanism::Switch,
    Endings::Only(&[Ending::Switch, Ending::Netfilter]),
    |case, journey| Some(detect(journey)?.describe(case, journey).into()),
);

struct SwitchDrop<'j, 'a> {
    entrance: &'j Hop<'a>,
    port: &'a str,
}

fn detect<'j, 'a>(journey: &'j Journey<'a>) -> Option<SwitchDrop<'j, 'a>> {
    let entrance = journey.ended_in_switch()?;
    Some(SwitchDrop { entrance, port: entrance.device? })
}

impl SwitchDrop<'_, '_> {
    fn describe(&self, case: &Case, journey: &Journey) -> Hypothesis {
        let node = self.entrance.node;
        let remedy = NodeView::of(case.recording, node).remedy(case, &Problem::SwitchDrop(self.entrance));
        let what = format!(
            "the packets end in {}. They enter by its port {}, and leave by none.",
            remedy.detail, self.port
        );
        Hypothesis::on(node, Cause::KernelDrop, what)
            .key("switch")
            .evidence([case.describe_end(journey)])
            .observed_if(journey.drop().is_some())
            .remedy(remedy)
    }
}
