//! AWS's VPC CNI. Its routing rules for each pod are held against the other pods' by a generic rule.

use super::{Agent, DataPlane, Job, NodeView, Problem, Remedy};
use crate::{case::Case, model::AttachedProgram};

const AGENT: Agent = Agent::new("aws-node", &[("k8s-app", "aws-node")], &["aws-k8s-agent"]);
const POLICY_PROGRAMS: [&str; 2] = ["handle_ingress", "handle_egress"];

pub struct VpcCni;

impl DataPlane for VpcCni {
    fn name(&self) -> &'static str {
        "AWS's VPC CNI"
    }

    fn is_on(&self, node: &NodeView) -> bool {
        node.runs(&AGENT) || node.is_stopped_by(self)
    }

    fn agent(&self) -> Option<&'static Agent> {
        Some(&AGENT)
    }

    /// Its plugin writes a pod's routes once, so a restart does not bring them back.
    fn does(&self, _: &NodeView, job: Job) -> bool {
        job == Job::Policies
    }

    fn writes(&self, table: &str, chain: &str) -> bool {
        chain.starts_with("AWS-") || table == "aws-cni"
    }

    fn owns_program(&self, program: &AttachedProgram) -> bool {
        POLICY_PROGRAMS.contains(&program.name.as_str())
    }

    fn remedy(&self, _: &Case, _: &NodeView, problem: &Problem) -> Option<Remedy> {
        Some(Remedy::advice(match *problem {
            Problem::ProgramDrop(programs) if programs.iter().any(|each| self.owns_program(each)) => {
                "That program enforces NetworkPolicies for aws-node, so leave it in place. Compare the pod's \
                 PolicyEndpoints with its NetworkPolicies. With NETWORK_POLICY_ENFORCING_MODE=strict, a pod \
                 that no policy selects is cut off."
                    .to_owned()
            }
            Problem::Unmasqueraded { to, .. } => format!(
                "aws-node leaves a pod's address as it is toward the VPC, toward \
                 AWS_VPC_K8S_CNI_EXCLUDE_SNAT_CIDRS, and everywhere if AWS_VPC_K8S_CNI_EXTERNALSNAT is \
                 true. Change that setting, or let the pods' subnet reach {to} in the route tables and \
                 security groups."
            ),
            _ => return None,
        }))
    }
}
