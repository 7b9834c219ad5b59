//! A line to the API server, on which nothing waits long.

use std::{fmt, fmt::Debug, time::Duration};

use anyhow::Result;
use k8s_openapi::{NamespaceResourceScope, api::authorization::v1::SelfSubjectAccessReview};
use kube::{
    Client, Resource,
    api::{ListParams, PostParams},
};
use serde::de::DeserializeOwned;

use super::Access;

/// In an outage the API may be the broken thing, and the nodes' rules are at hand.
const CONNECT_TIME: Duration = Duration::from_secs(2);
const ANSWER_TIME: Duration = Duration::from_secs(8);
const PAGE: u32 = 1000;
const MAX_OBJECTS: usize = 50_000;

/// The API gave no answer, or a refusal. Unlike a mistyped name, this does not end the trace.
#[derive(Debug)]
pub enum Unavailable {
    /// Other requests may still be allowed.
    Refused(String),
    Silent(String),
}

impl Unavailable {
    pub const fn is_refusal(&self) -> bool {
        matches!(self, Self::Refused(_))
    }
}

impl fmt::Display for Unavailable {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self::Refused(why) | Self::Silent(why)) = self;
        out.write_str(why)
    }
}

impl std::error::Error for Unavailable {}

#[derive(Clone)]
pub struct Api {
    client: Client,
    server: String,
    pub context: String,
}

pub trait Object: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned {}
impl<K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned> Object for K {}

impl Api {
    pub async fn open(access: &Access) -> Result<Self> {
        let (mut config, context) = access.config().await?;
        config.connect_timeout = Some(CONNECT_TIME);
        config.default_retry = false;
        let server = config
            .cluster_url
            .authority()
            .map_or(String::new(), |server| server.as_str().rsplit('@').take(1).collect());
        let client = Client::try_from(config).map_err(|error| {
            Unavailable::Silent(format!("cannot sign in to {context}: {}", root_cause(error)))
        })?;
        Ok(Self { client, server, context })
    }

    pub fn default_namespace(&self) -> &str {
        self.client.default_namespace()
    }

    pub fn objects<K: Object + Resource<Scope = NamespaceResourceScope>>(
        &self,
        namespace: &str,
    ) -> kube::Api<K> {
        kube::Api::namespaced(self.client.clone(), namespace)
    }

    pub async fn may_launch_in(&self, namespace: &str) -> bool {
        let may_create = async |subresource: &str| {
            let wish = serde_json::json!({"verb": "create", "resource": "pods", "subresource": subresource, "namespace": namespace});
            let review = serde_json::from_value(
                serde_json::json!({"metadata": {}, "spec": {"resourceAttributes": wish}}),
            )
            .ok()?;
            let reviews = kube::Api::<SelfSubjectAccessReview>::all(self.client.clone());
            let answer =
                tokio::time::timeout(CONNECT_TIME, reviews.create(&PostParams::default(), &review)).await;
            Some(answer.ok()?.ok()?.status?.allowed)
        };
        tokio::join!(may_create(""), may_create("exec")) == (Some(true), Some(true))
    }

    pub async fn list<K: Object>(&self, filter: ListParams) -> Result<Vec<K>, Unavailable> {
        self.pages(kube::Api::all(self.client.clone()), filter).await
    }

    /// With `None`, in every namespace.
    pub async fn list_in<K>(&self, namespace: Option<&str>, filter: ListParams) -> Result<Vec<K>, Unavailable>
    where
        K: Object + Resource<Scope = NamespaceResourceScope>,
    {
        match namespace {
            Some(namespace) => self.pages(self.objects(namespace), filter).await,
            None => self.list(filter).await,
        }
    }

    /// A filter with a limit of its own gets one page.
    async fn pages<K: Object>(
        &self,
        api: kube::Api<K>,
        mut filter: ListParams,
    ) -> Result<Vec<K>, Unavailable> {
        let wants_all = filter.limit.is_none();
        filter.limit.get_or_insert(PAGE);
        let mut objects = Vec::new();
        loop {
            let silent =
                |_| Unavailable::Silent(format!("the API server at {} does not answer", self.server));
            let page = tokio::time::timeout(ANSWER_TIME, api.list(&filter)).await.map_err(silent)?;
            let page = page.map_err(|error| self.unavailable::<K>(error))?;
            objects.extend(page.items);
            filter.continue_token = page.metadata.continue_.filter(|token| wants_all && !token.is_empty());
            if filter.continue_token.is_none() {
                return Ok(objects);
            }
            if objects.len() >= MAX_OBJECTS {
                return Err(Unavailable::Refused(format!(
                    "there are more than {MAX_OBJECTS} {}: narrow it with -n",
                    K::plural(&())
                )));
            }
        }
    }

    fn unavailable<K: Object>(&self, error: kube::Error) -> Unavailable {
        Unavailable::Silent(match error {
            kube::Error::Api(status) if status.code == 403 => {
                return Unavailable::Refused(format!(
                    "context {} may not list {}",
                    self.context,
                    K::plural(&())
                ));
            }
            kube::Error::Api(status) if status.code == 401 => {
                format!("the API server rejects the credentials of context {}", self.context)
            }
            kube::Error::Api(status) => format!("the API server at {} says: {}", self.server, status.message),
            other => format!("the API server at {} cannot be reached: {}", self.server, root_cause(other)),
        })
    }
}

fn root_cause(error: kube::Error) -> String {
    anyhow::Error::from(error).root_cause().to_string()
}
