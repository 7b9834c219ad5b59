//! BPF programs on devices and cgroups, of a CNI that is not known. Their maps are not read.

use super::{DataPlane, NodeView, Problem, Remedy};
use crate::{
    case::Case,
    journey::{Hop, Journey},
    model::Fact,
};

pub struct Ebpf;

impl DataPlane for Ebpf {
    fn name(&self) -> &'static str {
        "BPF programs"
    }

    fn is_on(&self, node: &NodeView) -> bool {
        let has_programs = |fact: &Fact| matches!(fact, Fact::Device(hooks) if !hooks.programs.is_empty());
        node.host().is_some_and(|host| !host.connect_programs.is_empty())
            || node
                .recording
                .hosts
                .get(node.name)
                .is_some_and(|host| host.facts.values().flatten().any(has_programs))
    }

    fn opaque_balancers(&self, node: &NodeView) -> Vec<String> {
        let programs = node.host().into_iter().flat_map(|host| &host.connect_programs);
        programs.map(|program| format!("the connect() program {program}")).collect()
    }

    fn backend_choice<'j, 'a>(&self, journey: &'j Journey<'a>) -> Option<&'j Hop<'a>> {
        journey.rewritten_in_connect().map(|(hop, _)| hop)
    }

    fn remedy(&self, _: &Case, _: &NodeView, problem: &Problem) -> Option<Remedy> {
        Some(Remedy::advice(match problem {
            Problem::RefusedInConnect => {
                "Ask whatever loaded that program. A socket load balancer refuses a Service for which it \
                 knows no backend."
            }
            Problem::ProgramDrop(_) => "Change that program's policy through whatever loaded it.",
            _ => return None,
        }))
    }
}
