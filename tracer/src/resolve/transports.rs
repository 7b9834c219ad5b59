//! How each node gets its agent: in this process, through `--via`, or in a pod.

use std::sync::Arc;

use anyhow::{Context as _, Result, ensure};
use futures_util::future::OptionFuture;
use nettrace_core::{
    model::{Cluster, Host, Link, Netns},
    protocol::{Report, Station},
    recording::{AgentPods, Entry},
    words::list,
};

use super::this_machine;
use crate::{
    cluster::{Api, Unavailable},
    collector::{AgentPod, Bundles, Fleet, Launch, PodKind, Standing, Transport, spec},
    flags::Flags,
};

pub struct Reach<'a> {
    flags: &'a Flags,
    api: Option<Api>,
    standing: Option<Standing>,
    bundles: Arc<Bundles>,
}

impl<'a> Reach<'a> {
    pub async fn find(flags: &'a Flags, api: Option<&Api>, cluster: &mut Cluster) -> Result<Self> {
        let api = api.filter(|_| flags.via.is_none() && !cluster.nodes.is_empty()).cloned();
        ensure!(
            api.is_some() || !flags.launch,
            "--launch needs the API's list of nodes, and {}. Without it, use --via 'ssh {{node}} sudo' \
             --nodes a,b",
            list(&cluster.gaps)
        );
        let namespace = flags.agent_namespace.as_deref().unwrap_or(spec::STANDING_NAMESPACE);
        let standing =
            OptionFuture::from(api.as_ref().map(|api| Standing::find(api, namespace))).await.transpose();
        // Most users may not look there, and have lost nothing by it.
        if let Err(Unavailable::Silent(gap)) = &standing {
            cluster.note_gap(gap.clone());
        }
        let standing = standing.unwrap_or_default();
        let bundles = Arc::new(Bundles::of(&flags.agent_binary)?);
        Ok(Self { flags, api, standing: standing.filter(Standing::is_installed), bundles })
    }

    pub fn goes_beyond_this_node(&self) -> bool {
        self.flags.via.is_some() || self.flags.launch || self.standing.is_some()
    }

    pub async fn agent_pods(&self) -> AgentPods {
        match &self.api {
            _ if self.flags.launch => AgentPods::Launched,
            _ if self.standing.is_some() => AgentPods::Standing,
            Some(api) if api.may_launch_in(self.launch_namespace()).await => AgentPods::Allowed,
            _ => AgentPods::Unavailable,
        }
    }

    fn launch_namespace(&self) -> &str {
        self.flags.agent_namespace.as_deref().unwrap_or(spec::LAUNCH_NAMESPACE)
    }

    pub fn start(&self, fleet: &mut Fleet, nodes: &[String], cluster: &Cluster) -> Result<()> {
        let launch = self.api.clone().filter(|_| self.flags.launch).map(|api| {
            let namespace = self.launch_namespace().to_owned();
            Arc::new(Launch::new(api, namespace, self.flags.image.clone(), self.flags.lifetime()))
        });
        fleet.launch = launch.clone().filter(|_| !self.flags.dry_run);
        for name in nodes {
            match self.transport(name, cluster, launch.as_ref()) {
                Ok(Transport::Pod { pod, .. })
                    if self.flags.dry_run && matches!(pod.kind, PodKind::Launched(_)) =>
                {
                    fleet
                        .record(Entry::Report { host: name.clone(), report: outline(&pod.node.addresses) })?;
                }
                Ok(transport) => fleet.start(name, transport),
                Err(error) => fleet.record(Entry::Blind { host: name.clone(), reason: error.to_string() })?,
            }
        }
        Ok(())
    }

    fn transport(&self, name: &str, cluster: &Cluster, launch: Option<&Arc<Launch>>) -> Result<Transport> {
        let (node, bundles) = (cluster.node(name), self.bundles.clone());
        let address = node.and_then(|node| node.addresses.first().copied());
        let twins = address.into_iter().flat_map(|address| cluster.nodes_with(address));
        let twins: Vec<String> = twins.map(|twin| twin.name.clone()).filter(|twin| twin != name).collect();
        if let Some(via) = &self.flags.via {
            ensure!(
                twins.is_empty() || !via.uses_addresses(),
                "{{ip}} could lead to another node, since {} registered the same address. Use {{node}}",
                list(twins)
            );
            let program = self.flags.agent_path.clone();
            return Ok(Transport::Command { prefix: via.to(name, address)?, program, bundles });
        }
        let is_at_hand = || {
            this_machine::local_node(cluster).as_deref() == Some(name) && this_machine::require_root().is_ok()
        };
        let Some(api) = self.api.clone().filter(|_| self.goes_beyond_this_node() && !is_at_hand()) else {
            return Ok(Transport::InProcess(Station::Node));
        };
        let node = node.context("it is not a node of the cluster, so only --via can reach it")?.clone();
        let kind = match (self.standing.as_ref().map(|standing| standing.on(&node)), launch) {
            (Some(Ok(kind)), _) => kind,
            (_, Some(launch)) => PodKind::Launched(launch.clone()),
            (standing, None) => standing.context("it has no agent")??,
        };
        let pod = AgentPod { api, node, kind, twins, wait_timeout: self.flags.setup_timeout / 3 };
        Ok(Transport::Pod { pod: Box::new(pod), bundles })
    }
}

/// A dry run launches nothing, so it plans with what the API knows of the node.
fn outline(addresses: &[std::net::IpAddr]) -> Report {
    let link =
        Link { addresses: addresses.iter().map(|&address| address.into()).collect(), ..Link::default() };
    Report::Hello(Box::new(Host {
        netns: Netns { links: vec![link], ..Netns::default() },
        ..Host::default()
    }))
}
