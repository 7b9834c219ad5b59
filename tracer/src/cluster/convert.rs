//! From the API's objects to the little that a diagnosis needs of them.

use std::net::{IpAddr, SocketAddr};

use itertools::Itertools as _;
use k8s_openapi::{
    api::{core::v1 as core, discovery::v1::EndpointSlice},
    apimachinery::pkg::{apis::meta::v1::ObjectMeta, util::intstr::IntOrString},
};
use nettrace_core::dataplane::{cilium::PLACEHOLDER_ENDPOINT, is_wanted_annotation};
use nettrace_core::model::{
    Endpoint, EndpointState, MeshTunnel, Node, Pod, PodDns, PodPort, Protocol, Readiness, SIDECARS, Service,
    ServicePort, TrafficPolicy,
};

const KUBELET_PORT: u16 = 10250;
const CONTROL_PLANE_LABELS: [&str; 2] =
    ["node-role.kubernetes.io/control-plane", "node-role.kubernetes.io/master"];

fn parsed<T: std::str::FromStr>(texts: impl IntoIterator<Item = impl AsRef<str>>) -> Vec<T> {
    texts.into_iter().filter_map(|text| text.as_ref().trim().parse().ok()).collect()
}

fn port_number(number: i32) -> Option<u16> {
    u16::try_from(number).ok().filter(|&port| port != 0)
}

/// The controller that keeps an object as it wants it. Helm and kubectl write one only when they are run.
pub fn manager(metadata: &ObjectMeta) -> Option<String> {
    let mut owners = metadata.owner_references.iter().flatten();
    if let Some(owner) = owners.find(|owner| owner.controller == Some(true)) {
        return Some(format!("{} {}", owner.kind, owner.name));
    }
    let mut marks = metadata.labels.iter().chain(&metadata.annotations).flatten();
    marks.find_map(|(key, value)| match (key.as_str(), value.as_str()) {
        ("addonmanager.kubernetes.io/mode", "Reconcile") => Some("the add-on manager".to_owned()),
        ("app.kubernetes.io/managed-by", "tigera-operator") => Some("Calico's operator".to_owned()),
        ("argocd.argoproj.io/tracking-id", _) => Some("Argo CD".to_owned()),
        ("kustomize.toolkit.fluxcd.io/name", name) => Some(format!("Flux's Kustomization {name}")),
        _ => None,
    })
}

pub fn node(node: core::Node) -> Node {
    let (metadata, spec, status) =
        (node.metadata, node.spec.unwrap_or_default(), node.status.unwrap_or_default());
    let of_type = |wanted: &str| -> Vec<IpAddr> {
        parsed(
            status.addresses.iter().flatten().filter(|each| each.type_ == wanted).map(|each| &each.address),
        )
    };
    let (internal, external) = (of_type("InternalIP"), of_type("ExternalIP"));
    let mut annotations = metadata.annotations.unwrap_or_default();
    annotations.retain(|key, _| is_wanted_annotation(key));
    let annotated: Vec<IpAddr> = parsed(annotations.values().filter_map(|value| value.split('/').next()));
    let addresses = if internal.is_empty() { external.clone() } else { internal };
    let info = status.node_info.unwrap_or_default();
    let ready = status.conditions.iter().flatten().find(|condition| condition.type_ == "Ready");
    let taints = spec.taints.iter().flatten().filter(|taint| taint.effect != "PreferNoSchedule");
    Node {
        name: metadata.name.unwrap_or_default(),
        other_addresses: annotated
            .into_iter()
            .chain(external)
            .filter(|other| !addresses.contains(other))
            .unique()
            .collect(),
        addresses,
        pod_ranges: parsed(spec.pod_cidrs.into_iter().flatten()),
        kubelet_port: status
            .daemon_endpoints
            .and_then(|ports| port_number(ports.kubelet_endpoint?.port))
            .unwrap_or(KUBELET_PORT),
        control_plane: metadata
            .labels
            .is_some_and(|labels| CONTROL_PLANE_LABELS.iter().any(|key| labels.contains_key(*key))),
        boot_id: info.boot_id,
        machine_id: info.machine_id,
        readiness: match ready.map(|ready| (ready.status.as_str(), ready)) {
            Some(("Unknown", _)) => Readiness::Silent,
            Some(("False", ready)) => {
                Readiness::NotReady(ready.message.clone().or(ready.reason.clone()).unwrap_or_default())
            }
            _ => Readiness::Ready,
        },
        system: Some(info.operating_system).filter(|system| !system.is_empty()),
        taints: taints.map(|taint| format!("{}:{}", taint.key, taint.effect)).collect(),
        annotations,
    }
}

pub fn pod(pod: core::Pod) -> Pod {
    let (metadata, spec, status) =
        (pod.metadata, pod.spec.unwrap_or_default(), pod.status.unwrap_or_default());
    let containers = || spec.containers.iter().chain(spec.init_containers.iter().flatten());
    // An init container that has finished listens no more.
    let has_finished = |name: &str| {
        let mut statuses = status.init_container_statuses.iter().flatten();
        statuses.any(|each| {
            each.name == name && each.state.as_ref().is_some_and(|state| state.terminated.is_some())
        })
    };
    let ports = containers()
        .filter(|container| !has_finished(&container.name))
        .flat_map(|container| container.ports.iter().flatten())
        .filter_map(|port| {
            Some(PodPort {
                name: port.name.clone().unwrap_or_default(),
                protocol: Protocol::named(port.protocol.as_deref().unwrap_or("TCP"))?,
                port: port_number(port.container_port)?,
                host_port: port.host_port.and_then(port_number),
            })
        });
    // The API has only a mirror of a static pod, with another UID than the kubelet's.
    let mirrored =
        metadata.annotations.as_ref().and_then(|all| all.get("kubernetes.io/config.mirror")).cloned();
    let tunnel = metadata.annotations.as_ref().and_then(MeshTunnel::of_pod);
    let uid = mirrored.or(metadata.uid).unwrap_or_default();
    // A finished pod keeps an address that has been given to another.
    let is_over = matches!(status.phase.as_deref(), Some("Succeeded" | "Failed"));
    Pod {
        namespace: metadata.namespace.unwrap_or_default(),
        name: metadata.name.unwrap_or_default(),
        addresses: parsed(status.pod_ips.iter().flatten().filter(|_| !is_over).map(|each| &each.ip)),
        labels: metadata.labels.unwrap_or_default(),
        ports: ports.collect(),
        host_network: spec.host_network.unwrap_or_default(),
        tunnel,
        meshed: tunnel.is_some() || containers().any(|container| SIDECARS.contains(&container.name.as_str())),
        unready: if metadata.deletion_timestamp.is_some() {
            Some("terminating".to_owned())
        } else {
            why_unready(&status)
        },
        node: spec.node_name.clone(),
        dns: Some(Box::new(pod_dns(&spec, uid))),
        service_account: spec.service_account_name.clone(),
        last_exit: last_exit(&status),
        subdomain: spec.subdomain.clone(),
    }
}

fn pod_dns(spec: &core::PodSpec, uid: String) -> PodDns {
    let config = spec.dns_config.clone().unwrap_or_default();
    let options =
        config.options.into_iter().flatten().map(|each| each.name.into_iter().chain(each.value).join(":"));
    let aliases = spec.host_aliases.iter().flatten().flat_map(|alias| {
        alias
            .hostnames
            .iter()
            .flatten()
            .filter_map(|name| Some((name.to_lowercase(), alias.ip.parse().ok()?)))
    });
    PodDns {
        policy: serde_json::from_value(spec.dns_policy.clone().into()).unwrap_or_default(),
        host_network: spec.host_network.unwrap_or_default(),
        nameservers: parsed(config.nameservers.into_iter().flatten()),
        search: config.searches.unwrap_or_default(),
        options: options.collect(),
        aliases: aliases.collect(),
        uid,
    }
}

fn last_exit(status: &core::PodStatus) -> Option<String> {
    status.container_statuses.iter().flatten().find_map(|container| {
        let ended = [&container.state, &container.last_state]
            .into_iter()
            .flatten()
            .find_map(|state| state.terminated.as_ref())?;
        let reason = ended.reason.as_ref().map_or(String::new(), |reason| format!(" ({reason})"));
        let when = ended.finished_at.as_ref().map_or(String::new(), |time| format!(" at {}", time.0));
        Some(format!("container {} ended with status {}{reason}{when}", container.name, ended.exit_code))
    })
}

fn why_unready(status: &core::PodStatus) -> Option<String> {
    let ready = status.conditions.iter().flatten().find(|condition| condition.type_ == "Ready");
    if ready.is_some_and(|ready| ready.status == "True") {
        return None;
    }
    let waiting = status
        .container_statuses
        .iter()
        .flatten()
        .find_map(|each| each.state.as_ref()?.waiting.as_ref()?.reason.clone());
    let phase = status.phase.clone().filter(|phase| phase != "Running");
    Some(
        waiting
            .or(phase)
            .or(ready.and_then(|ready| ready.reason.clone()))
            .unwrap_or_else(|| "the kubelet gives no reason".to_owned()),
    )
}

pub fn service(service: core::Service, slices: &[EndpointSlice]) -> Service {
    let manager = manager(&service.metadata);
    let spec = service.spec.unwrap_or_default();
    let (mut ports, mut unsupported_ports) = (Vec::new(), Vec::new());
    for (index, port) in spec.ports.into_iter().flatten().enumerate() {
        let (name, protocol) =
            (port.name.unwrap_or_default(), port.protocol.unwrap_or_else(|| "TCP".to_owned()));
        let Some((protocol, number)) = Protocol::named(&protocol).zip(port_number(port.port)) else {
            unsupported_ports.push(format!("{}/{protocol}", port.port));
            continue;
        };
        let target = port.target_port.map(|target| match target {
            IntOrString::Int(number) => number.to_string(),
            IntOrString::String(name) => name,
        });
        let endpoints = slices
            .iter()
            .flat_map(|slice| endpoints(slice, &name, protocol))
            .sorted_by_key(|each| each.address);
        let endpoints = endpoints.dedup_by(|one, other| one.address == other.address).collect();
        ports.push(ServicePort {
            index,
            name,
            protocol,
            port: number,
            node_port: port.node_port.and_then(port_number),
            target,
            endpoints,
        });
    }

    let balancers = service.status.and_then(|status| status.load_balancer?.ingress).unwrap_or_default();
    let cluster_ips: Vec<IpAddr> = parsed(spec.cluster_ips.into_iter().flatten());
    // kube-proxy passes over the addresses of a family that the Service does not have.
    let is_served = |text: &String| {
        text.parse().is_ok_and(|ip: IpAddr| cluster_ips.iter().any(|own| own.is_ipv6() == ip.is_ipv6()))
    };
    let external_ips = parsed(spec.external_ips.into_iter().flatten().filter(is_served));
    let (virtual_ips, proxying): (Vec<_>, Vec<_>) = balancers.into_iter().partition(|each| {
        each.ip.as_ref().is_some_and(is_served) && each.ip_mode.as_deref() != Some("Proxy")
    });
    let policy = |policy: Option<String>| {
        if policy.as_deref() == Some("Local") { TrafficPolicy::Local } else { TrafficPolicy::Cluster }
    };
    Service {
        namespace: service.metadata.namespace.unwrap_or_default(),
        name: service.metadata.name.unwrap_or_default(),
        kind: if spec.cluster_ip.as_deref() == Some("None") {
            "Headless".to_owned()
        } else {
            spec.type_.unwrap_or_default()
        },
        from_rules: false,
        cluster_ips,
        external_ips,
        balancer_ips: parsed(virtual_ips.into_iter().filter_map(|each| each.ip)),
        proxying_balancers: proxying.into_iter().filter_map(|each| each.hostname.or(each.ip)).collect(),
        source_ranges: parsed(spec.load_balancer_source_ranges.into_iter().flatten()),
        external_name: spec.external_name,
        stray_slice_ports: stray_ports(slices, &ports),
        missed_by: Vec::new(),
        ports,
        unsupported_ports,
        selector: spec.selector.unwrap_or_default(),
        external_policy: policy(spec.external_traffic_policy),
        internal_policy: policy(spec.internal_traffic_policy),
        sticky: spec.session_affinity.as_deref() == Some("ClientIP"),
        other_proxy: service
            .metadata
            .labels
            .unwrap_or_default()
            .remove("service.kubernetes.io/service-proxy-name"),
        manager,
    }
}

fn stray_ports(slices: &[EndpointSlice], own: &[ServicePort]) -> Vec<String> {
    let all = slices.iter().flat_map(|slice| slice.ports.iter().flatten().map(move |port| (slice, port)));
    let described = all.filter_map(|(slice, port)| {
        let (name, protocol) =
            (port.name.as_deref().unwrap_or_default(), port.protocol.as_deref().unwrap_or("TCP"));
        let is_own =
            own.iter().any(|own| own.name == name && Some(own.protocol) == Protocol::named(protocol));
        let named = if name.is_empty() { "with no name".to_owned() } else { format!("named {name}") };
        (!is_own).then_some(format!("a {protocol} port {named} in {}", slice.metadata.name.as_ref()?))
    });
    described.collect()
}

fn endpoints(slice: &EndpointSlice, port_name: &str, protocol: Protocol) -> Vec<Endpoint> {
    // Cilium's placeholder stands for every port of its Service, whatever their names.
    let is_placeholder =
        slice.endpoints.iter().flat_map(|each| &each.addresses).eq([&PLACEHOLDER_ENDPOINT.ip().to_string()]);
    let port = slice.ports.iter().flatten().find(|port| {
        (is_placeholder || port.name.as_deref().unwrap_or_default() == port_name)
            && Protocol::named(port.protocol.as_deref().unwrap_or("TCP")) == Some(protocol)
    });
    let Some(port) = port.and_then(|port| port_number(port.port?)) else { return Vec::new() };
    let endpoints = slice.endpoints.iter().filter_map(|endpoint| {
        let conditions = endpoint.conditions.clone().unwrap_or_default();
        Some(Endpoint {
            address: SocketAddr::new(endpoint.addresses.first()?.parse().ok()?, port),
            pod: endpoint.target_ref.as_ref().and_then(|target| target.name.clone()),
            node: endpoint.node_name.clone(),
            slice: slice.metadata.name.clone(),
            state: match (conditions.ready, conditions.serving, conditions.terminating) {
                (None | Some(true), ..) => EndpointState::Ready,
                (_, None | Some(true), Some(true)) => EndpointState::Draining,
                _ => EndpointState::Unready,
            },
        })
    });
    endpoints.collect()
}
