//! Cilium.

mod drops;
pub mod maps;
mod policies;

pub use self::drops::noted_reason;
use super::{Agent, DataPlane, Job, Meaning, NameRule, NodeView, PolicyKinds, Problem, Remedy};
use crate::{
    case::Case,
    journey::{Ending, Journey},
    model::{AttachedProgram, Fact, ProxiedFrontend, Query},
    policy::{question::Question, tiers::Applied},
};

const AGENT: Agent = Agent::new("cilium-agent", &[("k8s-app", "cilium")], &["cilium-agent"]);
const HOST_DEVICE: &str = "cilium_host";
/// How its programs' names begin. Old releases name a filter after its object file.
const PROGRAMS: [&str; 6] = ["cil_", "bpf_lxc", "bpf_host", "bpf_netdev", "bpf_overlay", "bpf_xdp"];
const DEVICES: [&str; 2] = ["cilium_", "lxc"];
/// Its Ingress and Gateway Services list this, so that they have an endpoint. Envoy takes their traffic.
pub const PLACEHOLDER_ENDPOINT: std::net::SocketAddr =
    std::net::SocketAddr::new(std::net::IpAddr::V4(std::net::Ipv4Addr::new(192, 192, 192, 192)), 9999);

pub(super) struct Cilium;

impl DataPlane for Cilium {
    fn name(&self) -> &'static str {
        "Cilium"
    }

    fn is_on(&self, node: &NodeView) -> bool {
        node.host().is_some_and(|host| host.netns.link(HOST_DEVICE).is_some()) || node.runs(&AGENT)
    }

    fn agent(&self) -> Option<&'static Agent> {
        Some(&AGENT)
    }

    fn does(&self, node: &NodeView, job: Job) -> bool {
        job != Job::Services
            || node.recording.proxy_rules(node.name).is_none_or(|rules| rules.backends.is_empty())
    }

    fn writes(&self, _: &str, chain: &str) -> bool {
        chain.starts_with("CILIUM_")
    }

    fn owns_program(&self, program: &AttachedProgram) -> bool {
        PROGRAMS.iter().any(|prefix| program.name.starts_with(prefix))
    }

    fn owns_device(&self, name: &str) -> bool {
        DEVICES.iter().any(|prefix| name.starts_with(prefix))
    }

    /// Its bandwidth manager sets these.
    fn owns_qdisc(&self, kind: &str) -> bool {
        matches!(kind, "fq" | "mq")
    }

    fn queries<'a>(&self, node: &NodeView<'a>, journey: &Journey<'a>) -> Vec<(&'a str, Query)> {
        let services =
            journey.probe.aim.is_frontend().then(|| Query::CiliumServices(node.service_frontends()));
        let is_dropped_here = journey.end().node == node.name && journey.ending() == Ending::Program;
        let drops = (is_dropped_here && drops::own_reason(journey).is_none()).then_some(Query::CiliumDrops);
        services.into_iter().chain(drops).map(|query| (node.name, query)).collect()
    }

    fn frontends<'a>(&self, node: &NodeView<'a>) -> Option<&'a [ProxiedFrontend]> {
        node.balancers(&Query::CiliumServices(node.service_frontends()))
    }

    fn meaning(&self, node: &NodeView, journey: &Journey) -> Option<Meaning> {
        drops::meaning(node, journey)
    }

    fn evidence(&self, node: &NodeView, journey: &Journey) -> Vec<String> {
        let queries = [
            (Query::CiliumDrops, "drop counters"),
            (Query::CiliumServices(node.service_frontends()), "Services"),
        ];
        let unread =
            queries.iter().filter_map(|(query, what)| match node.recording.fact(node.name, query)? {
                Fact::Unknown(why) => Some(format!("cannot read Cilium's {what} on {}: {why}", node.name)),
                _ => None,
            });
        drops::describe(node, journey).into_iter().chain(unread).collect()
    }

    fn policy_kinds(&self) -> PolicyKinds {
        policies::KINDS
    }

    fn policies<'a>(&self, question: &Question<'a>) -> Vec<Applied<'a>> {
        policies::applied(question)
    }

    fn name_rules<'a>(&self, question: &Question<'a>) -> Vec<NameRule<'a>> {
        policies::name_rules(question)
    }

    fn ignores_blocks(&self, question: &Question) -> bool {
        policies::ignores_blocks(question)
    }

    fn remedy(&self, _: &Case, _: &NodeView, problem: &Problem) -> Option<Remedy> {
        Some(Remedy::advice(match problem {
            Problem::ProgramDrop(programs)
                if programs.is_empty() || programs.iter().any(|each| self.owns_program(each)) =>
            {
                "That is Cilium's data path, so leave it in place. `cilium-dbg monitor --type drop` in its \
                 pod there shows each drop with its reason."
            }
            Problem::RefusedInConnect => {
                "Cilium refuses a Service for which it knows no backend. `cilium-dbg service list` in its \
                 pod there shows what it knows."
            }
            Problem::Unmasqueraded { .. } => {
                "Cilium masquerades only with enable-ipv4-masquerade, and not toward \
                 ipv4-native-routing-cidr or ip-masq-agent's ranges. Correct those in its Helm values, or \
                 give that network a route back to the pods."
            }
            _ => return None,
        }))
    }
}
