//! A Service proxy turned away a port that no Service has asked for.

use super::{Cause, CauseRule, Endings, Hypothesis, Mechanism};
use crate::{
    dataplane::{Meaning, NodeView},
    journey::{Journey, needs::Need, rules::NamedRule},
    model::Aim,
};

pub const RULE: CauseRule = CauseRule::new(Mechanism::NoSuchPort, Endings::NETFILTER, |_, journey| {
    Some(detect(journey)?.describe(journey).into())
})
.needs(&[Need::DroppingRule]);

struct NoSuchPort<'a> {
    proxy: &'static str,
    rule: NamedRule<'a>,
}

fn detect<'a>(journey: &Journey<'a>) -> Option<NoSuchPort<'a>> {
    let node = NodeView::at_end_of(journey);
    if journey.probe.aim != Aim::Address || !node.meanings(journey).contains(&Meaning::NoSuchPort) {
        return None;
    }
    Some(NoSuchPort { proxy: node.service_proxy(), rule: node.rule? })
}

impl NoSuchPort<'_> {
    fn describe(&self, journey: &Journey) -> Hypothesis {
        let (protocol, to) = (journey.probe.protocol, journey.probe.to);
        let what = format!("No Service has {protocol} {to}, so {} turns its packets away.", self.proxy);
        Hypothesis::elsewhere(Cause::NotListening, what)
            .key(("no Service", protocol, to))
            .evidence([self.rule.to_string()])
            .advice(format!(
                "Call the Service's port, and not its targetPort. `nettrace svc {}` finds the Service.",
                to.ip()
            ))
    }
}
