//! Agents in pods, reached through the API server's exec: those of a DaemonSet, or launched ones.

mod launch;
pub mod spec;
mod state;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use anyhow::{Context as _, Result, anyhow, bail};
use itertools::Itertools as _;
use k8s_openapi::api::core::v1::Pod;
use kube::{
    ResourceExt as _,
    api::{AttachParams, ListParams},
};
use nettrace_core::{
    model::{Node, Readiness},
    words::{list, quote},
};
use tokio::{io::AsyncWriteExt as _, time::timeout};

pub use self::launch::Launch;
use self::state::State;
use super::{
    connection::EventSender,
    transport::{self, AgentIo, Ending, Survey},
};
use crate::{
    cluster::{Api, Unavailable},
    program,
};

const BUFFER_BYTES: usize = 256 << 10;

/// The DaemonSet's pods, by node.
pub struct Standing {
    pods: BTreeMap<String, Pod>,
}

impl Standing {
    /// In one namespace only: anyone can put our label on a pod in theirs.
    pub async fn find(api: &Api, namespace: &str) -> Result<Self, Unavailable> {
        let found = api.list_in::<Pod>(Some(namespace), ListParams::default().labels(spec::STANDING)).await;
        // During a rollout a node has two, and the last one stays in the map.
        let pods = found?.into_iter().sorted_by_key(|pod| state::of(pod) == State::Running);
        Ok(Self { pods: pods.filter_map(|pod| Some((state::node_of(&pod)?, pod))).collect() })
    }

    pub fn is_installed(&self) -> bool {
        !self.pods.is_empty()
    }

    /// The running pod on this node, or why there is none.
    pub fn on(&self, node: &Node) -> Result<PodKind> {
        let Some(pod) = self.pods.get(&node.name) else {
            let taints = if node.taints.is_empty() {
                String::new()
            } else {
                format!(", perhaps since the DaemonSet does not tolerate its taint {}", list(&node.taints))
            };
            bail!("it has no standing agent{taints}. --launch starts one");
        };
        let namespace = pod.namespace().unwrap_or_default();
        match state::of(pod) {
            State::Running => Ok(PodKind::Standing { namespace, name: pod.name_any() }),
            State::Waiting(why) | State::Failed(why) => bail!("its standing agent {} {why}", pod.name_any()),
        }
    }
}

pub enum PodKind {
    Standing { namespace: String, name: String },
    Launched(Arc<Launch>),
}

pub struct AgentPod {
    pub api: Api,
    pub node: Node,
    pub kind: PodKind,
    /// Other nodes that registered the same address.
    pub twins: Vec<String>,
    /// For the API server to get through to the kubelet. Its own limit would hold up every node.
    pub wait_timeout: Duration,
}

impl AgentPod {
    pub(super) async fn shell(&self, event_sender: &EventSender) -> Result<(AgentIo, Survey)> {
        if let Some(system) = self.node.system.as_ref().filter(|system| *system != "linux") {
            bail!("it runs {system}, and agents need Linux");
        }
        // One that is merely not ready may lack only its CNI, which a host-network pod does not need.
        if self.node.readiness == Readiness::Silent {
            bail!(
                "it is NotReady: its kubelet has stopped reporting, so no pod there can be used. Try --via"
            );
        }
        let (namespace, name, command) = match &self.kind {
            PodKind::Standing { namespace, name } => (namespace, name.clone(), "sh".to_owned()),
            PodKind::Launched(launch) => {
                (&launch.namespace, launch.start(&self.node, event_sender).await?, spec::shell_then_finish())
            }
        };
        let reach = async { transport::survey(self.exec(namespace, &name, &command).await?).await };
        event_sender.waiting(self.unreachable("there is no answer").to_string()).await;
        timeout(self.wait_timeout, reach).await.map_err(|_| self.unreachable("there is no answer"))?
    }

    async fn exec(&self, namespace: &str, name: &str, command: &str) -> Result<AgentIo> {
        let streams = AttachParams::default().container(spec::CONTAINER).stdin(true);
        let streams = streams.max_stdin_buf_size(BUFFER_BYTES).max_stdout_buf_size(BUFFER_BYTES);
        let started = self.api.objects::<Pod>(namespace).exec(name, ["sh", "-c", command], &streams).await;
        let mut process = started.map_err(|error| match error {
            kube::Error::Api(status) if status.code == 403 => {
                anyhow!("context {} may not exec into pods in namespace {namespace}", self.api.context)
            }
            kube::Error::Api(status) => self.unreachable(&status.message),
            other => anyhow!("cannot exec into {namespace}/{name}: {}", anyhow!(other).root_cause()),
        })?;

        let pipes = process.stdout().zip(process.stdin()).zip(process.stderr().zip(process.take_status()));
        let ((input, mut stdin), (errors, status)) = pipes.context("the exec has no streams")?;
        // This writer does not close when it is dropped, and the others do.
        let (output, mut relay) = tokio::io::duplex(BUFFER_BYTES);
        tokio::spawn(async move {
            tokio::io::copy(&mut relay, &mut stdin).await?;
            stdin.shutdown().await
        });
        let (said, unreachable) = (tokio::spawn(transport::last_words(errors)), self.kubelet_complaint());
        let pod = format!("{namespace}/{name}");
        Ok(AgentIo::new(input, output, async move {
            let _held = process;
            let account = match (status.await, said.await.ok().flatten()) {
                (_, Some(said)) => format!("the shell in pod {pod} ended: {said}"),
                // The API server accepts the stream first, and calls the kubelet after.
                (Some(status), None)
                    if status.reason.as_deref().is_some_and(|why| why != "NonZeroExitCode") =>
                {
                    unreachable(&status.message.unwrap_or_default())
                }
                (Some(_), None) => format!("the shell in pod {pod} ended"),
                (None, None) => format!("the stream to pod {pod} broke"),
            };
            Ending { code: None, account }
        }))
    }

    fn unreachable(&self, detail: &str) -> anyhow::Error {
        anyhow!(self.kubelet_complaint()(detail))
    }

    fn kubelet_complaint(&self) -> impl Fn(&str) -> String + use<> {
        let address = self.node.addresses.first().map_or(String::new(), |&ip| {
            format!(" at {}", std::net::SocketAddr::new(ip, self.node.kubelet_port))
        });
        let shared = match &self.twins[..] {
            [] => String::new(),
            twins => format!(", an address that {} registered too", list(twins)),
        };
        let next = format!(
            "`{} node {}` traces that path, and --via goes around it",
            program(),
            quote(&self.node.name)
        );
        move |detail| {
            format!("the API server cannot exec through its kubelet{address}{shared} ({detail}). {next}")
        }
    }
}
