//! What a pod says: its containers' states and probes, and how it differs from a sound sibling.

use std::fmt::Display;

use futures_util::future::{OptionFuture, try_join_all};
use k8s_openapi::{
    api::core::v1::{self as core, ContainerStatus, Pod},
    apimachinery::pkg::util::intstr::IntOrString,
};
use kube::ResourceExt as _;
use nettrace_core::{
    dataplane::infrastructure::SPEAKERS,
    model::{Container, NODE_PROXIES, ReadinessProbe, Remark, SIDECARS, Statement, Topic},
    plan::owners::Question,
    quoting::differences,
};
use serde_json::{Value, json};

use super::Interview;
use crate::cluster::{Unavailable, api::cached, convert};

impl Interview<'_> {
    pub(super) async fn pod_named(
        &self,
        namespace: &str,
        name: &str,
        question: &Question,
    ) -> Result<Option<Statement>, Unavailable> {
        let pod = self.api.find_pod(namespace, name).await?;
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

    pub(super) async fn node_proxy(
        &self,
        node: &str,
        question: &Question,
    ) -> Result<Option<Statement>, Unavailable> {
        let on_node = cached().labels(NODE_PROXIES).fields(&format!("spec.nodeName={node}"));
        let pod = self.api.list::<Pod>(on_node).await?.pop();
        Ok(OptionFuture::from(pod.as_ref().map(|pod| Box::pin(self.pod(pod, question)))).await)
    }

    async fn pod(&self, pod: &Pod, question: &Question) -> Statement {
        let (namespace, summary) = (pod.namespace().unwrap_or_default(), convert::pod(pod.clone()));
        let containers = containers(pod).map(|(spec, status)| self.container(spec, status)).collect();
        let own = Statement { containers, ..self.statement("Pod", pod, &json!(pod.status)) };
        let replica_set = pod.owner_references().iter().find(|owner| owner.kind == "ReplicaSet");
        let failing = failing_container(pod, &question.topic);
        let quotable = failing
            .map(|(spec, _)| spec)
            .filter(|spec| self.may_quote(&summary, &spec.name, question).is_ok());
        let compare = async {
            let name = question.sibling.as_ref();
            let sibling = OptionFuture::from(name.map(|name| self.api.find_pod(&namespace, name)))
                .await
                .and_then(Result::ok)
                .flatten();
            let settings = quotable.map(|spec| self.settings((pod, spec), sibling.as_ref(), question));
            let settings = OptionFuture::from(settings).await.unwrap_or_default();
            (sibling, settings)
        };
        let (mut statement, log, rollout, (sibling, (settings, unread_settings))) = tokio::join!(
            async { if summary.unready.is_some() { self.with_events(own).await } else { own } },
            OptionFuture::from(failing.map(|failing| self.log(&summary, failing, question))),
            OptionFuture::from(replica_set.map(|set| self.rollout(&namespace, &set.name))),
            compare,
        );
        statement.sibling =
            sibling.map(|sibling| (sibling.name_any(), differences(&specs(&sibling), &specs(pod))));
        statement.rollout = read_or_note(&mut statement, "rollouts", rollout);
        statement.log = read_or_note(&mut statement, "log", log);
        let of_dns = quotable.zip(statement.log.as_ref()).filter(|_| question.duty.is_none());
        let line = OptionFuture::from(of_dns.map(|(spec, log)| self.corefile_line(pod, spec, log))).await;
        let line = read_or_note(&mut statement, "ConfigMaps", unread_settings.map(Err).or(line));
        statement.settings = line.into_iter().chain(settings).collect();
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
}

fn specs(pod: &Pod) -> Value {
    json!({"containers": pod.spec.as_ref().map(|spec| &spec.containers)})
}

/// What was read, if it was asked for. Otherwise the statement says why it could not be.
fn read_or_note<T>(
    statement: &mut Statement,
    what: &str,
    read: Option<Result<Option<T>, impl Display>>,
) -> Option<T> {
    read?.map_err(|why| statement.unread.push(format!("the {what} of {statement}: {why}"))).ok()?
}

/// The sidecar if that is asked about, or else the first that is not ready, or else the first that is no sidecar.
fn failing_container<'p>(
    pod: &'p Pod,
    topic: &Topic,
) -> Option<(&'p core::Container, Option<&'p ContainerStatus>)> {
    let wants_sidecar = matches!(topic, Topic::Pod { is_about_sidecar: true, .. });
    let is_sidecar = |spec: &core::Container| SIDECARS.contains(&spec.name.as_str());
    let fitting = containers(pod).filter(|(spec, _)| !wants_sidecar || is_sidecar(spec));
    fitting.min_by_key(|(spec, status)| (status.is_none_or(|status| status.ready), is_sidecar(spec)))
}

/// In the order in which they start, each with its status. An init container that has done its work is left out.
fn containers(pod: &Pod) -> impl Iterator<Item = (&core::Container, Option<&ContainerStatus>)> + Clone {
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
