//! Temporary agent pods.
//!
//! We make the pods ourselves, so that they start even while the controllers are down. Their owner
//! is a Job that runs nothing and expires: if we are killed, the cluster deletes it, and them with it.

use std::{sync::Mutex, time::Duration};

use anyhow::{Result, anyhow, bail};
use futures_util::future::join_all;
use k8s_openapi::api::{batch::v1::Job, core::v1::Pod};
use kube::{
    Resource as _,
    api::{DeleteParams, PostParams},
};
use nettrace_core::{
    model::{Node, Readiness},
    words::{list, printable},
};
use serde_json::{Value, from_value, json};
use tokio::{
    sync::OnceCell,
    time::{sleep, timeout},
};

use super::{
    spec,
    state::{self, State},
};
use crate::{cluster::Api, collector::connection::EventSender};

const POLL_INTERVAL: Duration = Duration::from_millis(250);
const REMOVAL_TIME: Duration = Duration::from_secs(10);

pub struct Launch {
    api: Api,
    pub namespace: String,
    image: String,
    lifetime: Duration,
    /// The Job's name, and the start of each pod's.
    name: String,
    owners: OnceCell<Value>,
    /// Noted before they are created, since a request that is called off may still take effect.
    pods: Mutex<Vec<String>>,
}

impl Launch {
    pub fn new(api: Api, namespace: String, image: String, lifetime: Duration) -> Self {
        let name = format!("nettrace-{:08x}", fastrand::u32(..));
        Self { api, namespace, image, lifetime, name, owners: OnceCell::new(), pods: Mutex::default() }
    }

    /// Returns the pod's name once it runs.
    pub(super) async fn start(&self, node: &Node, event_sender: &EventSender) -> Result<String> {
        event_sender.waiting("the API server has not created its pod").await;
        let owners = self.owners.get_or_init(|| self.create_owner()).await;
        let name = {
            let mut pods = self.pods.lock().expect("no holder panics");
            let name = format!("{}-{}", self.name, pods.len());
            pods.push(name.clone());
            name
        };
        let pod: Pod = from_value(json!({
            "metadata": {"name": name, "labels": spec::labels("launched-agent"), "ownerReferences": owners},
            "spec": spec::launched(&self.image, &node.name, self.lifetime.as_secs()),
        }))?;
        let pods = self.api.objects::<Pod>(&self.namespace);
        let mut pod = pods.create(&PostParams::default(), &pod).await.map_err(|error| self.refusal(error))?;
        loop {
            match state::of(&pod) {
                State::Running => return Ok(name),
                State::Failed(why) => bail!("its pod {why}{}", circumstances(node, &why)),
                State::Waiting(why) => {
                    event_sender.waiting(format!("its pod {why}{}", circumstances(node, &why))).await;
                }
            }
            sleep(POLL_INTERVAL).await;
            let now = pods.get_opt(&name).await.map_err(|error| self.refusal(error))?;
            pod = now
                .ok_or_else(|| anyhow!("its pod was evicted or deleted{}", circumstances(node, "evicted")))?;
        }
    }

    /// The owner references for the pods. Without the permission for Jobs there are none.
    async fn create_owner(&self) -> Value {
        let job = json!({
            "metadata": {"name": self.name, "labels": spec::labels("launch")},
            "spec": {
                "parallelism": 0,
                "activeDeadlineSeconds": self.lifetime.as_secs(),
                "ttlSecondsAfterFinished": 0,
                "template": {"spec": {"restartPolicy": "Never", "containers": [{"name": "none", "image": self.image}]}},
            },
        });
        let job: Job = from_value(job).expect("it is a Job");
        match self.api.objects(&self.namespace).create(&PostParams::default(), &job).await {
            Ok(job) => json!(Vec::from_iter(job.owner_ref(&()))),
            Err(error) => {
                log::debug!("if this trace is killed, its pods will end but stay listed: {error}");
                json!([])
            }
        }
    }

    fn refusal(&self, error: kube::Error) -> anyhow::Error {
        let namespace = &self.namespace;
        match error {
            kube::Error::Api(status) if status.message.contains("violates PodSecurity") => {
                let level = status.message.split_once("violates PodSecurity ").map(|(_, rest)| rest);
                let level = level.and_then(|rest| rest.split('"').nth(1)).unwrap_or_default();
                anyhow!(
                    "Pod Security ({level}) refuses privileged pods in namespace {namespace}. Name one that \
                     already admits them in --agent-namespace, or install the agents of `{} manifest`, which \
                     get a namespace of their own",
                    crate::program()
                )
            }
            kube::Error::Api(status)
                if status.code == 403 && status.message.contains("cannot create resource") =>
            {
                anyhow!("context {} may not create pods in namespace {namespace}", self.api.context)
            }
            kube::Error::Api(status) => {
                anyhow!("the API server refuses its pod in namespace {namespace}: {}", status.message)
            }
            other => anyhow!("the API server cannot be reached: {}", anyhow!(other).root_cause()),
        }
    }

    /// Call it once the agents have left: the pods get no time to stop, since a dead node would keep them listed.
    pub async fn remove(&self) {
        let names = std::mem::take(&mut *self.pods.lock().expect("no holder panics"));
        let now = DeleteParams::background().grace_period(0);
        let (pods, jobs) =
            (self.api.objects::<Pod>(&self.namespace), self.api.objects::<Job>(&self.namespace));
        let removal = async {
            let results = join_all(names.iter().map(|name| pods.delete(name, &now))).await;
            let _ = jobs.delete(&self.name, &now).await;
            let is_absent =
                |error: &kube::Error| matches!(error, kube::Error::Api(status) if status.code == 404);
            results.into_iter().filter_map(Result::err).find(|error| !is_absent(error))
        };
        let failure = match timeout(REMOVAL_TIME, removal).await {
            Ok(failure) => failure.map(|error| error.to_string()),
            Err(_) => Some("the API server does not answer".to_owned()),
        };
        if let Some(failure) = failure {
            log::warn!(
                "any pods {}-* in namespace {} are left to expire: {}",
                self.name,
                self.namespace,
                printable(&failure)
            );
        }
    }
}

/// What about the node may explain its pod's state.
fn circumstances(node: &Node, state: &str) -> String {
    let unready = match &node.readiness {
        Readiness::NotReady(why) if !state.contains("cannot pull") => {
            format!(". The node is NotReady: {why}")
        }
        _ => String::new(),
    };
    let is_expelled = state.contains("evicted") || state.contains("turned away");
    if is_expelled && !node.taints.is_empty() {
        return format!("{unready}. The node has the taint {}", list(&node.taints));
    }
    unready
}
