//! Drops by a policy engine.

mod admission;
mod kubernetes;
mod other_kinds;

pub use self::kubernetes::as_read;
use super::of_agent;
use crate::{
    case::Case,
    dataplane::{Job, NodeView},
    diagnose::filter::policy::{PolicyFault, deleted},
    explain::Words,
    journey::Journey,
    words::list,
};

pub fn describe(case: &Case, journey: &Journey, fault: &PolicyFault) -> Words {
    let node = NodeView::at_end_of(journey);
    let traffic = case.traffic_at(journey.end());
    let words = match fault {
        PolicyFault::PodNotProgrammed => of_agent(
            case,
            &node,
            Job::Policies,
            "has not set up a pod, whose packets are dropped. No policy does this.",
        ),
        PolicyFault::OutOfDate => {
            let what = match &deleted(case, journey, &node)[..] {
                [] => {
                    format!("is out of date: its policy rules drop {traffic}, and no policy in the API does.")
                }
                gone => format!(
                    "is out of date: it still enforces NetworkPolicy {}, which has been deleted, and drops {traffic}.",
                    list(gone)
                ),
            };
            of_agent(case, &node, Job::Policies, &what)
        }
        PolicyFault::NoPorts => by_design(format!(
            "The policy rules on {} drop {traffic}. A NetworkPolicy that isolates a pod can admit only TCP, UDP and SCTP.",
            node.name
        )),
        PolicyFault::NotAdmitted { isolation, connection, reason } => {
            kubernetes::describe(case, journey, isolation, *connection, reason)
        }
        PolicyFault::Denied { denied, intent } => other_kinds::describe(case, journey, denied, *intent),
        PolicyFault::Unread { denying, why } => {
            let subject = denying.as_ref().map_or("The CNI's policy rules drop".to_owned(), |name| {
                format!("The CNI's policy {name} drops")
            });
            Words::new(format!("{subject} {traffic}. The policy could not be checked, because {why}."))
                .could_be(
                    "A policy that selects the pod does not admit this client.",
                    "Read the policies. `kubectl api-resources | grep -i polic` lists their kinds.",
                )
                .could_be(
                    "The CNI's agent on that node is out of date.",
                    "No policy says so. Then restart that agent.",
                )
        }
    };
    words.evidence(node.rule.as_ref().map(ToString::to_string)).evidence(node.evidence(journey))
}

fn by_design(summary: String) -> Words {
    Words::note("network-policy", summary)
}
