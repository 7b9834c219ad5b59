//! A pod's process, with the `resolv.conf` and hosts file that a kubelet would mount for it.

use std::{
    ffi::OsStr,
    fs,
    net::Ipv4Addr,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context as _, Result, ensure};
use serde_json::{Value, json};

use super::{Lab, Pod};
use crate::{
    sandbox::MOUNT_RESOLVER,
    system::{Netns, eventually, output},
};

/// What a container runs that has no work of its own.
pub const IDLE: &[&str] = &["sleep", "infinity"];

fn daemon(pod: &str) -> String {
    format!("container-{pod}")
}

impl Lab {
    /// Of a pod with `dnsPolicy: ClusterFirst`, where the kubelet's `clusterDNS` is this server.
    pub fn cluster_resolver(&self, namespace: &str, server: Ipv4Addr) -> String {
        let domain = &self.world.cluster_domain;
        format!(
            "search {namespace}.svc.{domain} svc.{domain} {domain}\nnameserver {server}\noptions ndots:5\n"
        )
    }

    /// Of a node, and of a pod with `dnsPolicy: Default`.
    pub fn node_resolver(&self) -> String {
        format!("nameserver {}\n", self.world.upstream)
    }

    /// A script that runs its arguments with a node's own resolver.
    pub(super) fn as_node(&self) -> PathBuf {
        self.master.directory.join("as-node")
    }

    pub(super) fn write_node_files(&self) -> Result<()> {
        let files = self.master.directory.join("node");
        write_files(&files, &self.node_resolver(), "")?;
        // A slave, so that the namespaces of later pods appear in it.
        let script = format!(
            r#"exec unshare --mount --propagation slave sh -ec '{MOUNT_RESOLVER}' sh {} "$@""#,
            files.display()
        );
        Ok(fs::write(self.as_node(), script)?)
    }

    /// Holds `resolv.conf` and `etc-hosts`. A change to either shows in the pod at once.
    pub fn files_of(&self, pod: &str) -> PathBuf {
        self.master.directory.join(format!("pod-{pod}"))
    }

    pub fn set_resolver(&self, pod: &str, resolver: &str) -> Result<()> {
        Ok(fs::write(self.files_of(pod).join("resolv.conf"), resolver)?)
    }

    /// As if that node's kubelet had had this `clusterDNS` when it started its pods.
    pub fn set_cluster_dns(&self, node: usize, server: Ipv4Addr) -> Result<()> {
        let mut pods = self.pods.iter().filter(|pod| pod.node == node && !pod.is_dns());
        pods.try_for_each(|pod| self.set_resolver(&pod.name, &self.cluster_resolver(&pod.namespace, server)))
    }

    /// Under the pod's UID, as a kubelet keeps them.
    fn write_pod_files(&self, namespace: &str, pod: &str, resolver: &str) -> Result<()> {
        let object =
            self.master.request("GET", &format!("/api/v1/namespaces/{namespace}/pods/{pod}"), None)?;
        let uid = object["metadata"]["uid"].as_str().context("the pod has no UID")?;
        let address = object["status"]["podIP"].as_str().context("the pod has no address")?;
        let files = self.master.directory.join("kubelet/pods").join(uid);
        write_files(&files, resolver, &format!("{address}\t{pod}\n"))?;
        let _ = fs::remove_file(self.files_of(pod));
        Ok(symlink(files, self.files_of(pod))?)
    }

    pub(super) fn add_container(&mut self, pod: &Pod) -> Result<()> {
        if pod.is_dns() {
            return self.write_pod_files(&pod.namespace, &pod.name, &self.node_resolver());
        }
        let resolver = self.cluster_resolver(&pod.namespace, self.world.dns_address);
        self.write_pod_files(&pod.namespace, &pod.name, &resolver)?;
        self.start_container(&pod.name, &pod.netns, IDLE)
    }

    /// In place of any of that name. It has no process until [`Self::start_container`].
    pub fn add_host_pod(
        &mut self,
        (namespace, name): (&str, &str),
        node: usize,
        labels: Value,
        dns_policy: &str,
    ) -> Result<()> {
        let _ = self.master.delete(&format!("/api/v1/namespaces/{namespace}/pods/{name}"));
        let spec = json!({"hostNetwork": true, "dnsPolicy": dns_policy, "containers": [{"name": "main", "image": "none"}]});
        self.create_pod(namespace, name, node, (labels, spec), &[self.world.node_address(node).to_string()])?;
        let resolver = match dns_policy {
            "ClusterFirstWithHostNet" => self.cluster_resolver(namespace, self.world.dns_address),
            _ => self.node_resolver(),
        };
        self.write_pod_files(namespace, name, &resolver)
    }

    /// In place of the pod's process before it.
    pub fn start_container(&mut self, pod: &str, netns: &Netns, program: &[impl AsRef<OsStr>]) -> Result<()> {
        self.start_with_variables(pod, netns, program, "")
    }

    /// As `NAME=VALUE`, with spaces between.
    pub fn restart_with_variables(&mut self, pod: &Pod, variables: &str) -> Result<()> {
        self.start_with_variables(&pod.name, &pod.netns, IDLE, variables)
    }

    fn start_with_variables(
        &mut self,
        pod: &str,
        netns: &Netns,
        program: &[impl AsRef<OsStr>],
        variables: &str,
    ) -> Result<()> {
        let mut command = netns.command("unshare");
        command.envs(variables.split(' ').filter_map(|variable| variable.split_once('=')));
        command.args(["--mount", "sh", "-ec", MOUNT_RESOLVER, "sh"]).arg(self.files_of(pod)).args(program);
        self.start(&daemon(pod), &mut command)?;
        let pid = self.daemons[&daemon(pod)].pid();
        let name = Path::new(program[0].as_ref()).file_name().context("no program")?;
        eventually("the container runs", || {
            let running = fs::read_to_string(format!("/proc/{pid}/comm"))?;
            ensure!(running.trim_end() == name, "{}", self.container_log(pod)?);
            Ok(())
        })?;
        Ok(fs::write(self.files_of(pod).join("pid"), pid.to_string())?)
    }

    pub fn stop_container(&mut self, pod: &str) {
        self.stop(&daemon(pod));
    }

    pub fn container_log(&self, pod: &str) -> Result<String> {
        Ok(fs::read_to_string(self.log(&daemon(pod)))?)
    }

    /// Makes the pod's process one that is linked with musl, as in an Alpine image.
    pub fn run_on_musl(&mut self, pod: &Pod) -> Result<()> {
        let (source, program) =
            (self.master.directory.join("resolve.c"), self.files_of(&pod.name).join("resolve"));
        fs::write(&source, include_str!("resolve.c"))?;
        output(Command::new("musl-gcc").arg(source).arg("-o").arg(&program))?;
        self.start_container(&pod.name, &pod.netns, &[program])
    }
}

fn write_files(directory: &Path, resolver: &str, own_hosts: &str) -> Result<()> {
    fs::create_dir_all(directory)?;
    fs::write(directory.join("resolv.conf"), resolver)?;
    Ok(fs::write(directory.join("etc-hosts"), format!("127.0.0.1\tlocalhost\n::1\tlocalhost\n{own_hosts}"))?)
}
