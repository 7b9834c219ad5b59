//! A cgroup program refused the connection before there was a packet.

use super::{Case, Cause, CauseRule, Endings, Hypothesis, Of};
use crate::{
    dataplane::{NodeView, Problem},
    journey::{Ending, Journey},
    words::list,
};

pub const RULE: CauseRule =
    CauseRule::new(Of(Cause::BpfDrop), Endings::Only(&[Ending::Program]), |case, journey| {
        Some(detect(case, journey)?.describe(case, journey).into())
    });

struct Refusal<'a> {
    programs: &'a [String],
}

fn detect<'a>(case: &Case<'a>, journey: &Journey<'a>) -> Option<Refusal<'a>> {
    let programs = &case.recording.host(journey.end().node)?.connect_programs;
    // A route or a routing rule gives the same errors.
    let is_routable = journey.lookup(journey.end(), true).is_none_or(|lookup| lookup.usable().is_some());
    (journey.was_refused_in_connect() && is_routable).then_some(Refusal { programs })
}

impl Refusal<'_> {
    fn describe(&self, case: &Case, journey: &Journey) -> Hypothesis {
        let node = NodeView::at_end_of(journey);
        let what = format!(
            "a cgroup program refuses the connection in connect(), before there is a packet: {}.",
            list(self.programs)
        );
        Hypothesis::on(node.name, Cause::BpfDrop, what)
            .key(("connect", self.programs))
            .evidence([case.describe_end(journey)])
            .evidence(node.evidence(journey))
            .inferred()
            .remedy(case, node.remedy(case, &Problem::RefusedInConnect))
    }
}
