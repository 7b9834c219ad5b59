//! Which controller owns a chain, a program, a device, a route or an API object, and would undo an edit of it.

use super::{DataPlane, Job, NodeView, PLANES};
use crate::{
    case::{Case, proposal::Edits, routing},
    model::ObjectName,
    model::{LinkRole, MAIN_TABLE, Route, RuleHit},
};

/// Programs that are no data plane here and rewrite their rules, by how their chains' or tables' names begin.
const OTHER_WRITERS: [(&str, &str); 14] = [
    ("ANTREA-", "Antrea"),
    ("CNI-HOSTPORT-", "the portmap plugin"),
    ("crowdsec", "CrowdSec"),
    ("docker-bridges", "Docker"),
    ("f2b-", "fail2ban"),
    ("ISTIO_", "Istio"),
    ("KUMA_", "Kuma"),
    ("libvirt_network", "libvirt"),
    ("LIBVIRT_", "libvirt"),
    ("netavark", "Podman"),
    ("NETAVARK", "Podman"),
    ("PROXY_INIT_", "Linkerd"),
    ("ts-", "Tailscale"),
    ("WEAVE", "Weave Net"),
];

/// Something that a controller owns.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Owned {
    /// In words, such as "the device flannel.1".
    pub thing: String,
    pub owner: String,
}

/// The owner of what a command on this node would edit. `is_in_pod` if it would do so inside a pod.
pub fn owner_of(case: &Case, node: &NodeView, edits: &Edits, is_in_pod: bool) -> Option<Owned> {
    let (thing, owner) = match edits {
        Edits::Chain(hit) => (format!("chain {}", hit.chain), of_chain(hit)?),
        Edits::Program(program) => {
            let plane = PLANES.iter().find(|plane| plane.owns_program(program))?;
            (format!("the program {}", program.name), plane.name())
        }
        Edits::Object(object) => (object.to_string(), of_object(case, object)?),
        // A CNI sets a pod's own devices and routes once.
        Edits::Device(_) | Edits::Qdisc(_) | Edits::Route(_) if is_in_pod => return None,
        Edits::Device(name) => (format!("the device {name}"), of_device(node, name)?),
        Edits::Qdisc(kind) => {
            (format!("the {kind} qdisc"), node.planes().find(|plane| plane.owns_qdisc(kind))?.name())
        }
        Edits::Route(route) => ("the routing of the pods".to_owned(), of_route(case, node, route)?),
        Edits::Setting | Edits::Addition | Edits::Cache | Edits::Restart => return None,
    };
    Some(Owned { thing, owner: owner.to_owned() })
}

fn of_chain(hit: &RuleHit) -> Option<&'static str> {
    let plane = PLANES.iter().find(|plane| plane.owns(hit));
    plane.map(|plane| plane.name()).or_else(|| other_writer(&hit.table.name, &hit.chain))
}

/// The program that rewrites this chain by itself, as Services and pods come and go.
pub fn routine_writer(table: &str, chain: &str) -> Option<&'static str> {
    let plane = PLANES.iter().find(|plane| plane.writes(table, chain) && !plane.is_set_by_hand());
    plane.map(|plane| plane.name()).or_else(|| other_writer(table, chain))
}

fn other_writer(table: &str, chain: &str) -> Option<&'static str> {
    let is_its = |prefix: &str| chain.starts_with(prefix) || table.starts_with(prefix);
    OTHER_WRITERS.iter().find(|(prefix, _)| is_its(prefix)).map(|&(_, name)| name)
}

fn router(node: &NodeView) -> Option<&'static dyn DataPlane> {
    node.planes().find(|plane| plane.does(node, Job::Routes))
}

/// Tunnels are the CNI's, and so are the devices that a data plane knows by name.
fn of_device(node: &NodeView, name: &str) -> Option<&'static str> {
    let is_tunnel = node.host()?.netns.link(name).is_some_and(|link| link.role == LinkRole::Tunnel);
    let by_name = node.planes().find(|plane| plane.owns_device(name));
    by_name.or_else(|| router(node).filter(|_| is_tunnel)).map(DataPlane::name)
}

/// A CNI writes one route to each block of pods. A route with another prefix is someone else's.
fn of_route(case: &Case, node: &NodeView, route: &Route) -> Option<&'static str> {
    let plane = router(node).filter(|_| route.table == MAIN_TABLE && !route.is_default())?;
    let is_pods_port = route.device.as_deref().is_some_and(|device| plane.owns_device(device));
    // The kernel makes the route to a bridge's own subnet.
    let is_connected = route.device.is_some() && route.gateway.is_none();
    (is_pods_port || (!is_connected && routing::is_block(case, route.prefix))).then(|| plane.name())
}

fn of_object<'a>(case: &Case<'a>, object: &ObjectName) -> Option<&'a str> {
    let is_it =
        |namespace: Option<&str>, name: &str| namespace == object.namespace.as_deref() && name == object.name;
    let manager = match object.resource.as_str() {
        "service" => &case.service().filter(|each| is_it(Some(&each.namespace), &each.name))?.manager,
        "networkpolicy" => {
            &case.cluster().policies.iter().find(|each| is_it(Some(&each.namespace), &each.name))?.manager
        }
        "ingress" | "httproute" => {
            let rules = case.recording.steps.routing.as_ref()?.rules.iter();
            let mut of_kind = rules.filter(|rule| rule.object.kind.resource() == object.resource);
            &of_kind.find(|rule| is_it(Some(&rule.object.namespace), &rule.object.name))?.manager
        }
        resource => {
            let kind = super::object_kinds().into_iter().find(|kind| kind.resource() == resource)?;
            let mut objects = case.recording.cni.all(kind).iter();
            &objects.find(|each| is_it(each.namespace.as_deref(), &each.name))?.manager
        }
    };
    manager.as_deref()
}
