//! The objects that kubelets and people would create.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::{API_PORT, Lab, NODES};
use crate::{
    system::eventually,
    world::{NAT_ADDRESS, World},
};

pub fn cluster_ip_of(service: &Value) -> Result<IpAddr> {
    Ok(serde_json::from_value(service["spec"]["clusterIP"].clone())?)
}

impl Lab {
    /// Points the administrator's kubeconfig and the `kubernetes` Service at the API server's address.
    pub fn announce_api(&self) -> Result<()> {
        self.master.write_kubeconfig("admin", self.api_address, "admin")?;
        // For a kube-proxy that knows no EndpointSlices.
        let subset =
            json!({"addresses": [{"ip": self.api_address}], "ports": [{"name": "https", "port": API_PORT}]});
        let endpoints = json!({"metadata": {"name": "kubernetes"}, "subsets": [subset]});
        self.master.request("PUT", "/api/v1/namespaces/default/endpoints/kubernetes", Some(&endpoints))?;
        self.set_endpoints("default", "kubernetes", "https", &[(self.api_address, API_PORT).into()])
    }

    /// For a Service without a selector.
    pub fn set_endpoints(
        &self,
        namespace: &str,
        service: &str,
        port_name: &str,
        endpoints: &[SocketAddr],
    ) -> Result<()> {
        let path = format!("/apis/discovery.k8s.io/v1/namespaces/{namespace}/endpointslices");
        let slice = json!({
            "metadata": {"name": service, "labels": {"kubernetes.io/service-name": service}},
            "addressType": "IPv4",
            "ports": [{"name": port_name, "port": endpoints[0].port()}],
            "endpoints": endpoints.iter().map(|endpoint| json!({"addresses": [endpoint.ip()]})).collect::<Vec<_>>(),
        });
        self.master
            .patch(&format!("{path}/{service}"), &slice)
            .or_else(|_| self.master.create(&path, &slice))
            .map(drop)
    }

    pub(super) fn register_node(&self, node: usize) -> Result<()> {
        let world = &self.world;
        let [a, b, ..] = world.cluster_cidr.network().octets();
        let address = if world.registers_nat_address { NAT_ADDRESS } else { world.node_address(node) };
        let addresses = [address.to_string()]
            .into_iter()
            .chain(world.dual_stack.then(|| World::on_lan_v6(World::node_host(node)).to_string()));
        let object = json!({
            // flanneld fails on a Node with no annotation, which no kubelet registers.
            "metadata": {"name": self.name(node), "annotations": {"volumes.kubernetes.io/controller-managed-attach-detach": "true"}, "labels": if node == 0 { json!({"node-role.kubernetes.io/control-plane": ""}) } else { json!({}) }},
            "spec": {"podCIDRs": [format!("{a}.{b}.{}.0/24", world.subnets[node])]},
            "status": {
                "addresses": addresses.map(|address| json!({"type": "InternalIP", "address": address})).collect::<Vec<_>>(),
                "daemonEndpoints": {"kubeletEndpoint": {"Port": 10250}},
                "conditions": [{"type": "Ready", "status": "True"}],
            },
        });
        self.master.create("/api/v1/nodes", &object).map(drop)
    }

    pub fn ensure_namespace(&self, namespace: &str) {
        // It may exist. If it is missing for another reason, the next request says so.
        let _ = self.master.create("/api/v1/namespaces", &json!({"metadata": {"name": namespace}}));
    }

    /// Running and ready at once, and gone at once when deleted.
    pub fn create_pod(
        &self,
        namespace: &str,
        name: &str,
        node: usize,
        (labels, mut spec): (Value, Value),
        addresses: &[String],
    ) -> Result<()> {
        self.ensure_namespace(namespace);
        spec["nodeName"] = json!(self.name(node));
        spec["terminationGracePeriodSeconds"] = json!(0);
        let path = format!("/api/v1/namespaces/{namespace}/pods");
        self.master.create(&path, &json!({"metadata": {"name": name, "labels": labels}, "spec": spec}))?;
        let status = json!({
            "phase": "Running",
            "podIP": addresses[0],
        "hostIP": self.world.node_address(node),
            "podIPs": addresses.iter().map(|address| json!({"ip": address})).collect::<Vec<_>>(),
            "conditions": [{"type": "Ready", "status": "True"}],
        });
        self.master.patch(&format!("{path}/{name}/status"), &json!({"status": status})).map(drop)
    }

    pub(super) fn service_spec(&self) -> Value {
        let world = &self.world;
        json!({
            "type": "NodePort",
            "clusterIP": world.cluster_ip,
            "ipFamilyPolicy": if world.dual_stack { "RequireDualStack" } else { "SingleStack" },
            "selector": {"app": world.service},
            "ports": [{"port": world.port, "targetPort": world.target_port, "nodePort": world.node_port}],
        })
    }

    /// In the world's namespace. Returns the object as the API server completed it.
    pub fn add_service(&self, name: &str, spec: &Value) -> Result<Value> {
        let namespace = &self.world.namespace;
        self.ensure_namespace(namespace);
        self.master.create(
            &format!("/api/v1/namespaces/{namespace}/services"),
            &json!({"metadata": {"name": name}, "spec": spec}),
        )
    }

    /// In front of one port of a pod, with a slice of its own, so that no controller has to keep up.
    pub fn add_service_for(&self, name: &str, endpoint: SocketAddr, node: usize) -> Result<IpAddr> {
        let namespace = &self.world.namespace;
        let service = json!({"metadata": {"name": name}, "spec": {"ports": [{"port": 80, "targetPort": endpoint.port()}]}});
        let slice = json!({
            "metadata": {"name": name, "labels": {"kubernetes.io/service-name": name}},
            "addressType": "IPv4",
            "ports": [{"name": "", "port": endpoint.port()}],
            "endpoints": [{"addresses": [endpoint.ip()], "nodeName": self.name(node)}],
        });
        self.master
            .create(&format!("/apis/discovery.k8s.io/v1/namespaces/{namespace}/endpointslices"), &slice)?;
        cluster_ip_of(&self.master.create(&format!("/api/v1/namespaces/{namespace}/services"), &service)?)
    }

    /// Gives the world's Service a UDP port with the same numbers as its TCP port.
    pub fn add_udp_port(&self) -> Result<()> {
        let World { port, target_port, node_port, .. } = self.world;
        let ports = ["TCP", "UDP"].map(|protocol| {
            json!({"name": protocol.to_lowercase(), "protocol": protocol, "port": port, "targetPort": target_port, "nodePort": node_port})
        });
        self.patch_service(&json!({"ports": ports}))?;
        self.await_rules(&NODES, |rules| {
            rules.matches(&self.endpoint(&self.backend()).to_string()).count() > 1 && rules.contains("udp")
        })
    }

    /// Until the controller has written such an endpoint for one of the Services in the world's namespace.
    pub fn await_slice(&self, service: &str, is_wanted: impl Fn(&Value) -> bool) -> Result<()> {
        let path = format!(
            "/apis/discovery.k8s.io/v1/namespaces/{}/endpointslices?labelSelector=kubernetes.io/\
             service-name={service}",
            self.world.namespace
        );
        eventually("the slice is written", || {
            let list = self.master.request("GET", &path, None)?;
            let slices = list["items"].as_array().into_iter().flatten();
            let mut endpoints = slices.filter_map(|slice| slice["endpoints"].as_array()).flatten();
            ensure!(endpoints.any(&is_wanted), "{list}");
            Ok(())
        })
    }

    pub fn service_path(&self) -> String {
        format!("/api/v1/namespaces/{}/services/{}", self.world.namespace, self.world.service)
    }

    pub fn patch_service(&self, spec: &Value) -> Result<Value> {
        self.master.patch(&self.service_path(), &json!({"spec": spec}))
    }

    pub fn policies_path(&self) -> String {
        format!("/apis/networking.k8s.io/v1/namespaces/{}/networkpolicies", self.world.namespace)
    }

    /// Returns its path.
    pub fn add_object(&self, collection: &str, object: &Value) -> Result<String> {
        self.master.create(collection, object)?;
        Ok(format!("{collection}/{}", object["metadata"]["name"].as_str().unwrap_or_default()))
    }

    /// Adds a kind without a schema.
    pub fn define_kind(
        &self,
        (group, version): (&str, &str),
        kind: &str,
        plural: &str,
        scope: &str,
    ) -> Result<()> {
        let schema =
            json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
        let definition = json!({
            "metadata": {"name": format!("{plural}.{group}"), "annotations": {"api-approved.kubernetes.io": "unapproved, a lab"}},
            "spec": {
                "group": group, "scope": scope, "names": {"kind": kind, "plural": plural},
                "versions": [{"name": version, "served": true, "storage": true, "schema": schema, "subresources": {"status": {}}}],
            },
        });
        self.master.create("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", &definition)?;
        eventually("the kind is served", || {
            let served = self.master.request("GET", &format!("/apis/{group}/{version}"), None)?;
            ensure!(
                served["resources"].as_array().into_iter().flatten().any(|each| each["name"] == plural),
                "{served}"
            );
            self.master.request("GET", &format!("/apis/{group}/{version}/{plural}"), None).map(drop)
        })
    }
}
