//! What a pod says: its containers' states and probes, and how it differs from a sound sibling.

use futures_util::future::{OptionFuture, try_join_all};
use k8s_openapi::{
    api::core::v1::{self as core, ConfigMap, ContainerStatus, Pod},
    apimachinery::pkg::util::intstr::IntOrString,
};
use kube::ResourceExt as _;
use nettrace_core::{
    dataplane::infrastructure::SPEAKERS,
    dns::corefile,
    model::{Container, Difference, Log, LogChoice, ReadinessProbe, Remark, Statement},
    plan::owners::Question,
    quoting::differences,
};
use serde_json::json;

use super::Interview;
use crate::cluster::{
    Unavailable,
    api::{by_name, cached},
    convert,
};

impl Interview<'_> {
    async fn find_pod(&self, namespace: &str, name: &str) -> Result<Option<Pod>, Unavailable> {
        Ok(self.api.list_in(Some(namespace), by_name(name)).await?.pop())
    }

    pub(super) async fn pod_named(
        &self,
        namespace: &str,
        name: &str,
        question: &Question,
    ) -> Result<Option<Statement>, Unavailable> {
        let pod = self.find_pod(namespace, name).await?;
        Ok(OptionFuture::from(pod.as_ref().map(|pod| Box::pin(self.pod(pod, question)))).await)
    }

    /// One of them, and one that is not ready if there is any.
    pub(super) async fn speaker(&self, question: &Question) -> Result<Option<Statement>, Unavailable> {
        let pods = try_join_all(SPEAKERS.map(|selector| self.api.list::<Pod>(cached().labels(selector))))
            .await?
            .concat();
        let worst = pods.iter().min_by_key(|&pod| convert::pod(pod.clone()).unready.is_none());
        Ok(OptionFuture::from(worst.map(|pod| Box::pin(self.pod(pod, question)))).await)
    }

    async fn pod(&self, pod: &Pod, question: &Question) -> Statement {
        let (namespace, summary) = (pod.namespace().unwrap_or_default(), convert::pod(pod.clone()));
        let containers = containers(pod).map(|(spec, status)| self.container(spec, status)).collect();
        let own = Statement { containers, ..self.statement("Pod", pod, &json!(pod.status)) };
        let replica_set = pod.owner_references().iter().find(|owner| owner.kind == "ReplicaSet");
        let (mut statement, log, rollout, sibling) = tokio::join!(
            async { if summary.unready.is_some() { self.with_events(own).await } else { own } },
            self.log(pod, &summary, question),
            OptionFuture::from(replica_set.map(|set| self.rollout(&namespace, &set.name))),
            OptionFuture::from(question.sibling.as_ref().map(|name| self.compare(pod, name))),
        );
        statement.sibling = sibling.flatten();
        match rollout.transpose() {
            Ok(rollout) => statement.rollout = rollout.flatten(),
            Err(why) => statement.unread.push(format!("the rollouts of {statement}: {why}")),
        }
        match log {
            Ok(log) => statement.log = log,
            Err(why) => statement.unread.push(format!("the log of {statement}: {why}")),
        }
        match OptionFuture::from(statement.log.as_ref().map(|log| self.corefile_line(pod, log)))
            .await
            .transpose()
        {
            Ok(setting) => statement.setting = setting.flatten(),
            Err(why) => statement.unread.push(format!("the Corefile of {statement}: {why}")),
        }
        statement
    }

    fn container(&self, spec: &core::Container, status: Option<&ContainerStatus>) -> Container {
        let state = status.and_then(|status| status.state.clone()).unwrap_or_default();
        let waiting = state.waiting.and_then(|waiting| {
            // That one says only when the next try comes.
            let reason = waiting.reason.filter(|reason| reason != "CrashLoopBackOff")?;
            Some(Remark { reason, message: self.mask.apply(&waiting.message?), time: None })
        });
        Container {
            name: spec.name.clone(),
            is_ready: status.is_some_and(|status| status.ready),
            running_since: state.running.and_then(|running| Some(running.started_at?.0.to_string())),
            waiting,
            readiness_probe: spec
                .readiness_probe
                .as_ref()
                .map(|probe| probed_port(spec, probe).map_or(ReadinessProbe::Other, ReadinessProbe::Port)),
        }
    }

    async fn compare(&self, pod: &Pod, sibling: &str) -> Option<(String, Vec<Difference>)> {
        let other = self.find_pod(&pod.namespace()?, sibling).await.ok()??;
        let containers = |pod: &Pod| json!({"containers": pod.spec.as_ref().map(|spec| &spec.containers)});
        Some((sibling.to_owned(), differences(&containers(&other), &containers(pod))))
    }

    /// A CoreDNS that has crashed has no process to read its files from, so they are taken from its ConfigMap.
    async fn corefile_line(&self, pod: &Pod, log: &Log) -> Result<Option<(String, String)>, Unavailable> {
        let lines = log.lines.join("\n");
        let volumes = pod.spec.iter().flat_map(|spec| spec.volumes.iter().flatten());
        let mut maps = volumes.filter_map(|volume| volume.config_map.as_ref()).map(|map| &map.name);
        let name = maps.find(|name| name.contains("dns")).filter(|_| log.choice == LogChoice::BeforeCrash);
        let Some(name) = name else { return Ok(None) };
        let map = self.api.list_in::<ConfigMap>(pod.namespace().as_deref(), by_name(name)).await?.pop();
        let text = map.and_then(|map| map.data?.remove("Corefile")).unwrap_or_default();
        Ok(corefile::line_named_in(&lines, &text).map(|line| (name.clone(), self.mask.apply(line))))
    }
}

/// In the order in which they start, each with its status. An init container that has done its work is left out.
pub(super) fn containers(
    pod: &Pod,
) -> impl Iterator<Item = (&core::Container, Option<&ContainerStatus>)> + Clone {
    let specs =
        pod.spec.iter().flat_map(|spec| spec.init_containers.iter().flatten().chain(&spec.containers));
    specs.filter_map(move |spec| {
        let named = |status: &&ContainerStatus| status.name == spec.name;
        let status = pod.status.as_ref();
        let of_init = status.and_then(|own| own.init_container_statuses.iter().flatten().find(named));
        let ended = of_init.and_then(|own| own.state.as_ref()?.terminated.as_ref());
        let own = of_init.or_else(|| status?.container_statuses.iter().flatten().find(named));
        ended.is_none_or(|ended| ended.exit_code != 0).then_some((spec, own))
    })
}

/// `None` unless it calls the pod itself.
fn probed_port(container: &core::Container, probe: &core::Probe) -> Option<u16> {
    let http = probe.http_get.as_ref().filter(|get| get.host.is_none()).map(|get| get.port.clone());
    let tcp =
        probe.tcp_socket.as_ref().filter(|socket| socket.host.is_none()).map(|socket| socket.port.clone());
    let number = match http.or(tcp).or(probe.grpc.as_ref().map(|grpc| IntOrString::Int(grpc.port)))? {
        IntOrString::Int(number) => number,
        IntOrString::String(name) => {
            container.ports.iter().flatten().find(|port| port.name.as_ref() == Some(&name))?.container_port
        }
    };
    number.try_into().ok()
}
