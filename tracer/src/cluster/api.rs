//! A line to the API server, on which nothing waits long.

use std::{convert::identity, fmt, fmt::Debug, time::Duration};

use anyhow::Result;
use futures_util::AsyncReadExt as _;
use k8s_openapi::{
    NamespaceResourceScope,
    api::{
        authorization::v1::SelfSubjectAccessReview,
        core::v1::{Namespace, Pod},
    },
};
use kube::{
    Client, Resource,
    api::{ApiResource, DynamicObject, ListMeta, ListParams, LogParams, ObjectList, PostParams, TypeMeta},
};
use serde::de::DeserializeOwned;
use tokio::{
    sync::Semaphore,
    time::{Instant, sleep, timeout_at},
};

use super::Access;

/// In an outage the API may be the broken thing, and the nodes' rules are at hand.
const CONNECT_TIME: Duration = Duration::from_secs(2);
/// For each request that has no deadline of its own.
const ANSWER_TIME: Duration = Duration::from_secs(8);
/// What a server that throttles usually asks for.
const RETRY_TIME: Duration = Duration::from_secs(1);
/// The API server may be what is in trouble.
static REQUESTS: Semaphore = Semaphore::const_new(8);
/// Of one kind, so that others get their turn.
pub(super) const AT_ONCE: usize = 6;
const PAGE: u32 = 1000;
const MAX_OBJECTS: usize = 50_000;

/// The API gave no answer, or a refusal. Unlike a mistyped name, this does not end the trace.
#[derive(Clone, Debug)]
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
    deadline: Option<Instant>,
}

pub trait Object: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned {}
impl<K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned> Object for K {}

async fn in_turn<T>(request: impl Future<Output = T>) -> T {
    let _turn = REQUESTS.acquire().await;
    request.await
}

/// For a list from the API server's cache, which may be a moment behind. To filter a list that is not, the server
/// may read every object of that kind from etcd.
pub(super) fn cached() -> ListParams {
    ListParams::default().match_any()
}

/// As RBAC and kubectl write it.
fn resource_name(kind: &ApiResource) -> String {
    format!("{}.{}", kind.plural, kind.group).trim_end_matches('.').to_owned()
}

pub(super) fn by_name(name: &str) -> ListParams {
    ListParams::default().fields(&format!("metadata.name={name}"))
}

impl Api {
    pub async fn open(access: &Access) -> Result<Self> {
        let (mut config, context) = access.config().await?;
        config.connect_timeout = Some(CONNECT_TIME);
        config.default_retry = false;
        config.default_namespace = access.namespace.clone().unwrap_or(config.default_namespace);
        let server = config
            .cluster_url
            .authority()
            .map_or(String::new(), |server| server.as_str().rsplit('@').take(1).collect());
        let client = super::client::open(config, access.sign_in_time).await;
        let client = client.map_err(|why| {
            Unavailable::Silent(format!("cannot sign in to {context}: {}", why.root_cause()))
        })?;
        Ok(Self { client, server, context, deadline: None })
    }

    /// The same line, on which no list is awaited past the deadline.
    pub fn until(&self, deadline: Instant) -> Self {
        Self { deadline: Some(deadline), ..self.clone() }
    }

    pub(super) fn deadline(&self) -> Instant {
        self.deadline.unwrap_or_else(|| Instant::now() + ANSWER_TIME)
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
        let may_create = |subresource| self.may("create", ("pods", subresource), namespace);
        tokio::join!(may_create(""), may_create("exec")) == (Some(true), Some(true))
    }

    /// `None` if the API does not say.
    pub(super) async fn may(
        &self,
        verb: &str,
        (resource, subresource): (&str, &str),
        namespace: &str,
    ) -> Option<bool> {
        let attributes = serde_json::json!({"verb": verb, "resource": resource, "subresource": subresource, "namespace": namespace});
        let review = serde_json::from_value(
            serde_json::json!({"metadata": {}, "spec": {"resourceAttributes": attributes}}),
        )
        .ok()?;
        let reviews = kube::Api::<SelfSubjectAccessReview>::all(self.client.clone());
        let answer = timeout_at(
            self.deadline().min(Instant::now() + CONNECT_TIME),
            in_turn(reviews.create(&PostParams::default(), &review)),
        )
        .await;
        Some(answer.ok()?.ok()?.status?.allowed)
    }

    pub(super) const fn client(&self) -> &Client {
        &self.client
    }

    pub async fn list<K: Object>(&self, filter: ListParams) -> Result<Vec<K>, Unavailable> {
        self.pages(kube::Api::all(self.client.clone()), &K::plural(&()), filter, identity).await
    }

    /// `None` if the API does not have that kind.
    pub(super) async fn list_kind(
        &self,
        kind: &ApiResource,
        filter: ListParams,
    ) -> Result<Option<Vec<DynamicObject>>, Unavailable> {
        let name = resource_name(kind);
        // Anyone may ask this, whereas a list of a kind that does not exist is refused like any other.
        if !kind.group.is_empty() {
            let kinds =
                timeout_at(self.deadline(), in_turn(self.client.list_api_group_resources(&kind.api_version)))
                    .await;
            match kinds.map_err(|_| self.late("does not answer", &name))? {
                Ok(kinds) if kinds.resources.iter().any(|each| each.name == kind.plural) => {}
                Ok(_) => return Ok(None),
                Err(kube::Error::Api(status)) if status.code == 404 => return Ok(None),
                Err(error) => return Err(self.unavailable(&name, error)),
            }
        }
        self.list_dynamic(kind, None, filter).await.map(Some)
    }

    /// For a kind that the API is known to have.
    pub(super) async fn list_dynamic(
        &self,
        kind: &ApiResource,
        namespace: Option<&str>,
        filter: ListParams,
    ) -> Result<Vec<DynamicObject>, Unavailable> {
        let client = self.client.clone();
        let api = match namespace {
            Some(namespace) => kube::Api::namespaced_with(client, namespace, kind),
            None => kube::Api::all_with(client, kind),
        };
        self.pages(api, &resource_name(kind), filter, identity).await
    }

    /// In every namespace. Whoever may not list those gets their own namespace's, together with the refusal.
    pub(super) async fn list_visible<K>(&self, filter: ListParams) -> (Vec<K>, Option<Unavailable>)
    where
        K: Object + Resource<Scope = NamespaceResourceScope>,
    {
        let (objects, gap) = self.list_all_or_in(Some(self.default_namespace()), filter).await;
        (objects.unwrap_or_default(), gap)
    }

    /// In every namespace, or if that is refused, in this one. With why not all were listed.
    pub(super) async fn list_all_or_in<K>(
        &self,
        namespace: Option<&str>,
        filter: ListParams,
    ) -> (Option<Vec<K>>, Option<Unavailable>)
    where
        K: Object + Resource<Scope = NamespaceResourceScope>,
    {
        match self.list(filter.clone()).await {
            Ok(all) => (Some(all), None),
            Err(gap) if gap.is_refusal() && namespace.is_some() => {
                (self.list_in(namespace, filter).await.ok(), Some(gap))
            }
            Err(gap) => (None, Some(gap)),
        }
    }

    pub(super) async fn namespace(&self, name: &str) -> Option<Namespace> {
        let namespaces = kube::Api::<Namespace>::all(self.client.clone());
        timeout_at(self.deadline(), in_turn(namespaces.get(name))).await.ok()?.ok()
    }

    /// Without its colours. The error is a clause.
    pub(super) async fn log(&self, namespace: &str, pod: &str, part: &LogParams) -> Result<String, String> {
        let read = async {
            let mut bytes = Vec::new();
            let stream = self.objects::<Pod>(namespace).log_stream(pod, part).await?;
            std::pin::pin!(stream).read_to_end(&mut bytes).await.map_err(kube::Error::ReadEvents)?;
            Ok(anstream::adapter::strip_str(&String::from_utf8_lossy(&bytes)).to_string())
        };
        match timeout_at(self.deadline(), in_turn(read)).await {
            Ok(Err(kube::Error::Api(status))) if status.code == 403 => {
                Err(format!("context {} may not get pods/log", self.context))
            }
            // It may begin with the kubelet's URL.
            Ok(Err(kube::Error::Api(status))) => Err(status.message.rsplit("\": ").take(1).collect()),
            Ok(text) => text.map_err(|error| self.unavailable("logs", error).to_string()),
            Err(_) => Err("its kubelet did not answer the API server in time".to_owned()),
        }
    }

    /// With `None`, in every namespace.
    pub async fn list_in<K>(&self, namespace: Option<&str>, filter: ListParams) -> Result<Vec<K>, Unavailable>
    where
        K: Object + Resource<Scope = NamespaceResourceScope>,
    {
        self.list_as(namespace, filter, identity).await
    }

    /// The same, converted page by page. The API's objects are many times larger than what is kept of them.
    pub(super) async fn list_as<K, T>(
        &self,
        namespace: Option<&str>,
        filter: ListParams,
        convert: impl Fn(K) -> T,
    ) -> Result<Vec<T>, Unavailable>
    where
        K: Object + Resource<Scope = NamespaceResourceScope>,
    {
        let api = namespace.map_or_else(|| kube::Api::all(self.client.clone()), |name| self.objects(name));
        self.pages(api, &K::plural(&()), filter, convert).await
    }

    /// A filter's limit is on the whole, since a page may hold fewer than was asked for.
    async fn pages<K: Resource + Clone + Debug + DeserializeOwned, T>(
        &self,
        api: kube::Api<K>,
        kinds: &str,
        mut filter: ListParams,
        convert: impl Fn(K) -> T,
    ) -> Result<Vec<T>, Unavailable> {
        let (wanted, deadline) = (filter.limit.map_or(usize::MAX, |limit| limit as usize), self.deadline());
        // The cache has no pages, and kube asks etcd if it is given a limit.
        filter.limit = filter.limit.or(Some(PAGE)).filter(|_| filter.resource_version.is_none());
        let mut objects = Vec::new();
        loop {
            let page = self.page(&api, kinds, &filter, deadline).await?;
            objects.extend(page.items.into_iter().take(wanted - objects.len()).map(&convert));
            filter.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if filter.continue_token.is_none() || objects.len() >= wanted {
                return Ok(objects);
            }
            if objects.len() >= MAX_OBJECTS {
                return Err(Unavailable::Refused(format!(
                    "there are more than {MAX_OBJECTS} {kinds}: narrow it with -n"
                )));
            }
        }
    }

    fn late(&self, does: &str, kinds: &str) -> Unavailable {
        Unavailable::Silent(format!(
            "the API server at {} {does} for {kinds} in time (see --timeout)",
            self.server
        ))
    }

    async fn page<K: Resource + Clone + Debug + DeserializeOwned>(
        &self,
        api: &kube::Api<K>,
        kinds: &str,
        filter: &ListParams,
        deadline: Instant,
    ) -> Result<ObjectList<K>, Unavailable> {
        let late = |does: &str| self.late(does, kinds);
        loop {
            match timeout_at(deadline, in_turn(api.list(filter)))
                .await
                .map_err(|_| late("does not answer"))?
            {
                Err(kube::Error::Api(status)) if status.code == 429 => {
                    let asked = status.details.map_or(0, |details| details.retry_after_seconds);
                    let pause = RETRY_TIME.max(Duration::from_secs(asked.into()));
                    if Instant::now() + pause >= deadline {
                        return Err(late("throttles every request"));
                    }
                    sleep(pause).await;
                }
                // Its definition is not installed.
                Err(kube::Error::Api(status))
                    if status.code == 404 && api.resource_url().contains(super::gateways::GROUP) =>
                {
                    return Ok(ObjectList {
                        types: TypeMeta::default(),
                        metadata: ListMeta::default(),
                        items: Vec::new(),
                    });
                }
                answer => return answer.map_err(|error| self.unavailable(kinds, error)),
            }
        }
    }

    fn unavailable(&self, kinds: &str, error: kube::Error) -> Unavailable {
        Unavailable::Silent(match error {
            kube::Error::Api(status) if status.code == 403 => {
                return Unavailable::Refused(format!("context {} may not list {kinds}", self.context));
            }
            kube::Error::Api(status) if status.code == 401 => {
                format!(
                    "the API server rejects the credentials of context {} (kubectl renews an expired OIDC \
                     token)",
                    self.context
                )
            }
            kube::Error::Api(status) => format!("the API server at {} says: {}", self.server, status.message),
            other => format!(
                "the API server at {} cannot be reached: {}",
                self.server,
                anyhow::Error::from(other).root_cause()
            ),
        })
    }
}
