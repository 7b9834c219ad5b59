//! Finds the target in the API.

use std::net::IpAddr;

use anyhow::Result;
use futures_util::future::{join_all, try_join_all};
use itertools::Itertools as _;
use k8s_openapi::{
    NamespaceResourceScope,
    api::{core::v1 as core, discovery::v1::EndpointSlice},
};
use kube::{Resource, ResourceExt as _, api::ListParams};
use nettrace_core::{
    model::{Node, Peer, Pod, Service},
    names::Name,
};

use super::{
    Api, Unavailable,
    api::{Object, by_name, cached},
    convert,
};

/// Looking for a near name is a courtesy, and not worth reading a huge cluster for.
const MAX_CANDIDATES: u32 = 2000;
/// Each takes a request for its endpoints.
const MAX_COMPLETED: usize = 8;
const OWNER_LABEL: &str = "kubernetes.io/service-name";

/// They are most of an object.
fn without_managed_fields<K: Resource>(mut object: K) -> K {
    object.meta_mut().managed_fields = None;
    object
}

impl Api {
    pub(super) async fn find_pod(
        &self,
        namespace: &str,
        name: &str,
    ) -> Result<Option<core::Pod>, Unavailable> {
        Ok(self.list_in(Some(namespace), by_name(name)).await?.pop())
    }

    pub async fn nodes(&self) -> Result<Vec<Node>, Unavailable> {
        Ok(self.list(ListParams::default()).await?.into_iter().map(convert::node).collect())
    }

    pub async fn pod(&self, name: &Name) -> Result<Pod> {
        self.named(name).await.map(convert::pod)
    }

    pub async fn service(&self, name: &Name) -> Result<Service> {
        Ok(self.with_endpoints(self.named(name).await?).await?)
    }

    /// `name` has its namespace.
    pub async fn service_if_any(&self, name: &Name) -> Result<Option<Service>, Unavailable> {
        Ok(self.completed(self.list_in(name.namespace.as_deref(), by_name(&name.name)).await?).await?.pop())
    }

    /// With `None`, those of every namespace.
    pub async fn services(
        &self,
        namespace: Option<&str>,
        selector: Option<&str>,
    ) -> Result<Vec<Service>, Unavailable> {
        let chosen = ListParams { label_selector: selector.map(str::to_owned), ..ListParams::default() };
        let (services, slices) = tokio::try_join!(
            self.list_as(namespace, chosen, without_managed_fields::<core::Service>),
            self.list_as(namespace, ListParams::default(), without_managed_fields::<EndpointSlice>)
        )?;
        let mut slices = slices
            .into_iter()
            .into_group_map_by(|slice| (slice.namespace(), slice.labels().get(OWNER_LABEL).cloned()));
        let complete = |service: core::Service| {
            let own = slices.remove(&(service.namespace(), Some(service.name_any()))).unwrap_or_default();
            convert::service(service, &own)
        };
        Ok(services.into_iter().map(complete).collect())
    }

    pub async fn pods(&self, namespace: Option<&str>) -> Result<Vec<Pod>, Unavailable> {
        self.list_as(namespace, ListParams::default(), convert::pod).await
    }

    /// The API finds a pod only by its first address.
    pub async fn pods_at(&self, address: IpAddr) -> Result<Vec<Pod>, Unavailable> {
        let filter = cached().fields(&format!("status.podIP={address}"));
        Ok(self.list(filter).await?.into_iter().map(convert::pod).filter(|pod| !pod.host_network).collect())
    }

    /// What each address is. One that could not be asked about is left out.
    pub async fn peers(&self, addresses: &[IpAddr]) -> Vec<(IpAddr, Peer)> {
        let (services, gap) = self.list_visible::<core::Service>(cached()).await;
        let services = services.into_iter().map(|service| convert::service(service, &[])).collect_vec();
        let peer = async |address: IpAddr| {
            if let Some(Service { namespace, name, .. }) =
                services.iter().find(|each| each.has_address(address))
            {
                return Some((address, Peer::Service { namespace: namespace.clone(), name: name.clone() }));
            }
            let pod = self.pods_at(address).await.ok()?.pop().map(|pod| Peer::Pod { name: pod.name });
            let cluster_ips = services.iter().flat_map(|service| service.cluster_ips.iter().copied());
            Some((address, pod.or_else(|| gap.is_none().then(|| Peer::of_unused(address, cluster_ips)))?))
        };
        join_all(addresses.iter().copied().map(peer)).await.into_iter().flatten().collect()
    }

    /// For each function, the first Service that it leaves something of, from one reading of the list.
    pub async fn find_services<const N: usize>(
        &self,
        narrowings: [&dyn Fn(Service) -> Option<Service>; N],
    ) -> Result<[Option<Service>; N], Unavailable> {
        let (services, gap) = self.list_visible::<core::Service>(ListParams::default()).await;
        let mut found = [const { None }; N];
        for (narrow, found) in narrowings.into_iter().zip(&mut found) {
            if let Some(service) =
                services.iter().find(|&service| narrow(convert::service(service.clone(), &[])).is_some())
            {
                *found = narrow(self.with_endpoints(service.clone()).await?);
            }
        }
        gap.filter(|_| found.iter().all(Option::is_none)).map_or(Ok(found), Err)
    }

    /// Those that have one of these addresses, or one of these ports as a NodePort.
    pub async fn services_at(
        &self,
        addresses: &[IpAddr],
        node_port: Option<u16>,
    ) -> Result<Vec<Service>, Unavailable> {
        let has_one = |service: &core::Service| {
            let service = convert::service(service.clone(), &[]);
            addresses.iter().any(|&address| service.has_address(address))
                || (node_port.is_some() && service.ports.iter().any(|port| port.node_port == node_port))
        };
        self.completed(self.list(ListParams::default()).await?.into_iter().filter(has_one)).await
    }

    /// In any namespace.
    pub async fn services_named(&self, name: &str) -> Result<Vec<Service>, Unavailable> {
        match self.list_visible(by_name(name)).await {
            (services, Some(gap)) if services.is_empty() => Err(gap),
            (services, _) => self.completed(services).await,
        }
    }

    /// The cluster's own first. Most distributions keep kube-dns's label, and the rest a usual name.
    pub async fn dns_services(&self) -> Result<Vec<Service>, Unavailable> {
        const NAMES: [&str; 3] = ["kube-dns", "coredns", "dns-default"];
        let labelled = self.list(ListParams::default().labels("k8s-app=kube-dns")).await?;
        let mut services = self.completed(labelled).await?;
        if services.is_empty() {
            services = try_join_all(NAMES.map(|name| self.services_named(name))).await?.concat();
        }
        services.retain(Service::serves_dns);
        services.sort_by_key(|service| {
            (!NAMES.contains(&service.name.as_str()), service.namespace != "kube-system")
        });
        Ok(services)
    }

    async fn completed(
        &self,
        services: impl IntoIterator<Item = core::Service>,
    ) -> Result<Vec<Service>, Unavailable> {
        try_join_all(services.into_iter().take(MAX_COMPLETED).map(|service| self.with_endpoints(service)))
            .await
    }

    async fn with_endpoints(&self, service: core::Service) -> Result<Service, Unavailable> {
        let owned = ListParams::default().labels(&format!("{OWNER_LABEL}={}", service.name_any()));
        let slices: Vec<EndpointSlice> = self.list_in(service.namespace().as_deref(), owned).await?;
        Ok(convert::service(service, &slices))
    }

    pub(super) async fn named<K: Object + Resource<Scope = NamespaceResourceScope>>(
        &self,
        name: &Name,
    ) -> Result<K> {
        let is_among_all_pods = name.namespace.is_none() && K::kind(&()) == "Pod";
        let all = if is_among_all_pods { cached() } else { ListParams::default() };
        let by_name = all.fields(&format!("metadata.name={}", name.name));
        let full_name =
            |object: &K| format!("{}/{}", object.namespace().unwrap_or_default(), object.name_any());
        let matches = match name.namespace.as_deref() {
            Some(namespace) => self.list_in::<K>(Some(namespace), by_name).await?,
            None => match self.list_visible(by_name).await {
                (own, Some(gap)) if own.is_empty() => return Err(gap.into()),
                (found, _) => found,
            },
        };
        if let Some(object) = name.only(&K::kind(&()), matches, full_name)? {
            return Ok(object);
        }
        let some = ListParams::default().limit(MAX_CANDIDATES);
        let known = match self.list::<K>(some.clone()).await {
            Ok(known) => known,
            Err(_) => self.list_in(name.namespace.as_deref(), some).await.unwrap_or_default(),
        };
        let known: Vec<String> = known.iter().map(full_name).collect();
        Err(name.not_found(&K::kind(&()), &format!("context {}", self.context), &known))
    }
}
