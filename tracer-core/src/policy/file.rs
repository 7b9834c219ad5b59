//! The policies in a file, as the API server would store them.

use anyhow::{Context as _, Result, bail, ensure};
use ipnet::IpNet;
use k8s_openapi::{api::networking::v1::NetworkPolicySpec, apimachinery::pkg::util::intstr::IntOrString};
use kube_core::Selector;
use serde::Deserialize as _;
use serde_json::{Value, json};

use super::question::items;
use crate::model::{Policy, PolicyProposal, Protocol};

/// `namespace` is for those that name none. Objects that are no policies are passed over.
pub fn read(documents: &[Value], namespace: &str) -> Result<PolicyProposal> {
    let mut proposal = PolicyProposal::default();
    for object in documents.iter().flat_map(|each| items(&each["items"]).chain([each])) {
        let kind = object["kind"].as_str().unwrap_or_default();
        let version = object["apiVersion"].as_str().unwrap_or_default();
        let name = object["metadata"]["name"].as_str().unwrap_or_default();
        if kind == "NetworkPolicy" && version.starts_with("networking.k8s.io/") {
            ensure!(!name.is_empty(), "a NetworkPolicy has no metadata.name");
            let namespace = object["metadata"]["namespace"].as_str().unwrap_or(namespace).to_owned();
            let spec = spec(&object["spec"]).with_context(|| format!("NetworkPolicy {name}"))?.into();
            proposal
                .policies
                .retain(|earlier| (&earlier.namespace, earlier.name.as_str()) != (&namespace, name));
            proposal.policies.push(Policy { namespace, name: name.to_owned(), spec, manager: None });
        } else if kind.ends_with("Policy") {
            proposal.other_kinds.push(format!("{kind} {name} ({version})"));
        }
    }
    ensure!(!proposal.policies.is_empty() || !proposal.other_kinds.is_empty(), "it has no NetworkPolicy");
    Ok(proposal)
}

fn spec(written: &Value) -> Result<NetworkPolicySpec> {
    ensure!(written.is_object(), "it has no spec");
    let mut spec = NetworkPolicySpec::deserialize(written).context("its spec is not valid")?;
    // A misspelt selector would select everything.
    if let Some(path) = first_unknown(written, &json!(spec)) {
        bail!("a NetworkPolicy has no field spec{path}");
    }
    if spec.policy_types.as_ref().is_none_or(Vec::is_empty) {
        let egress = spec.egress.as_ref().is_some_and(|rules| !rules.is_empty()).then_some("Egress");
        spec.policy_types = Some(["Ingress"].into_iter().chain(egress).map(str::to_owned).collect());
    }
    require_valid_values(&spec).map(|()| spec)
}

/// The path of a field that was written and not read.
fn first_unknown(written: &Value, read: &Value) -> Option<String> {
    let mut fields = written.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
    let of_fields = fields.find_map(|(key, value)| {
        let rest = read.get(key).map_or(Some(String::new()), |own| first_unknown(value, own))?;
        Some(format!(".{key}{rest}"))
    });
    let of_item =
        |(index, item): (usize, &Value)| Some(format!("[{index}]{}", first_unknown(item, &read[index])?));
    of_fields.or_else(|| items(written).enumerate().find_map(of_item))
}

fn require_valid_values(spec: &NetworkPolicySpec) -> Result<()> {
    for kind in spec.policy_types.iter().flatten() {
        ensure!(
            kind == "Ingress" || kind == "Egress",
            "policyTypes has {kind}, which is neither Ingress nor Egress"
        );
    }
    let ingress = spec.ingress.iter().flatten().map(|rule| (&rule.from, &rule.ports));
    let rules = ingress.chain(spec.egress.iter().flatten().map(|rule| (&rule.to, &rule.ports)));
    let ports = rules.clone().flat_map(|(_, ports)| ports.iter().flatten());
    for port in ports.clone().filter_map(|port| port.port.as_ref()) {
        if let IntOrString::String(name) = port {
            ensure!(name.parse::<u32>().is_err(), "the port \"{name}\" must be written without quotes");
        }
    }
    for protocol in ports.filter_map(|port| port.protocol.as_deref()) {
        ensure!(
            protocol == "SCTP" || Protocol::named(protocol).is_some(),
            "the protocol {protocol} is not TCP, UDP or SCTP"
        );
    }
    let peers = rules.flat_map(|(peers, _)| peers.iter().flatten());
    for block in peers.clone().filter_map(|peer| peer.ip_block.as_ref()) {
        for range in block.except.iter().flatten().chain([&block.cidr]) {
            ensure!(range.parse::<IpNet>().is_ok(), "{range} is not a range such as 10.0.0.0/8");
        }
    }
    let selectors =
        peers.flat_map(|peer| [&peer.pod_selector, &peer.namespace_selector]).chain([&spec.pod_selector]);
    for selector in selectors.flatten() {
        Selector::try_from(selector.clone()).context("a selector is not valid")?;
    }
    Ok(())
}
