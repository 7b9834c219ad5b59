//! Reads a component's configuration: its arguments, variables and annotations, and the `ConfigMap`s that it uses.

use futures_util::future::{OptionFuture, try_join_all};
use itertools::Itertools as _;
use k8s_openapi::api::core::v1::{ConfigMap, Container, Pod};
use kube::{Resource, ResourceExt as _};
use nettrace_core::{
    dns::corefile,
    model::{Log, LogChoice, ObjectName, Setting, SettingSource, Statement},
    plan::owners::Question,
    quoting::{Configuration, pick_settings},
};

use super::{Interview, Logs, objects::last_writer};
use crate::cluster::{Unavailable, api::by_name};

const MAX_CONFIG_MAPS: usize = 3;

impl Interview<'_> {
    /// Those of one container that bear on the question, and what could not be read of them.
    pub(super) async fn settings(
        &self,
        (pod, container): (&Pod, &Container),
        sibling: Option<&Pod>,
        question: &Question,
    ) -> (Vec<Setting>, Option<Unavailable>) {
        let Some(duty) = question.duty else { return Default::default() };
        let of_sibling = sibling.and_then(|sibling| {
            let twin = sibling.spec.as_ref()?.containers.iter().find(|each| each.name == container.name)?;
            Some(self.configuration(sibling, twin))
        });
        let ((own, gap), theirs) =
            tokio::join!(self.configuration(pod, container), OptionFuture::from(of_sibling));
        let theirs =
            theirs.and_then(|(theirs, their_gap)| (gap.is_some() || their_gap.is_none()).then_some(theirs));
        (pick_settings(&own, theirs.as_ref(), duty.settings(), self.mask), gap)
    }

    /// Those among the annotations of an object that is no pod.
    pub(super) async fn annotated(
        &self,
        name: &ObjectName,
        question: &Question,
    ) -> Result<Option<Statement>, Unavailable> {
        let Some(duty) = question.duty.filter(|_| self.logs != Logs::None) else { return Ok(None) };
        Ok(self.object(name).await?.map(|(statement, object)| Statement {
            settings: pick_settings(&annotations(&object).collect(), None, duty.settings(), self.mask),
            ..statement
        }))
    }

    /// A CoreDNS that has crashed has no process to read its files from, so they are taken from its ConfigMap.
    pub(super) async fn corefile_line(
        &self,
        pod: &Pod,
        container: &Container,
        log: &Log,
    ) -> Result<Option<Setting>, Unavailable> {
        if log.choice != LogChoice::BeforeCrash {
            return Ok(None);
        }
        let maps = self.config_maps(pod, container).await?;
        Ok(maps.iter().find_map(|map| {
            let line = corefile::line_named_in(&log.lines.join("\n"), map.data.as_ref()?.get("Corefile")?)?;
            Some(Setting { source: source_of(map), line: self.mask.apply(line), is_unusual: false })
        }))
    }

    async fn configuration(&self, pod: &Pod, container: &Container) -> (Configuration, Option<Unavailable>) {
        let variables = container.env.iter().flatten().filter_map(|each| {
            Some((SettingSource::Variables, format!("{}={}", each.name, each.value.as_ref()?)))
        });
        let arguments = arguments(container).map(|each| (SettingSource::Arguments, each.clone()));
        let mut lines = arguments.chain(variables).chain(annotations(pod)).collect_vec();
        let maps = self.config_maps(pod, container).await;
        lines.extend(maps.iter().flatten().flat_map(lines_of));
        (lines, maps.err())
    }

    async fn config_maps(&self, pod: &Pod, container: &Container) -> Result<Vec<ConfigMap>, Unavailable> {
        let namespace = pod.namespace();
        let names = config_map_names(pod, container).unique().take(MAX_CONFIG_MAPS);
        let lists = names.map(|name| self.api.list_in::<ConfigMap>(namespace.as_deref(), by_name(name)));
        Ok(try_join_all(lists).await?.concat())
    }
}

fn arguments(container: &Container) -> impl Iterator<Item = &String> {
    container.command.iter().chain(&container.args).flatten().filter(|word| word.starts_with('-'))
}

fn annotations(object: &impl Resource) -> impl Iterator<Item = (SettingSource, String)> {
    object.annotations().iter().map(|(key, value)| (SettingSource::Annotations, format!("{key}: {value}")))
}

/// Those that it mounts or takes variables from, and one that an argument such as `--configmap=NAMESPACE/NAME` names.
fn config_map_names<'p>(pod: &'p Pod, container: &'p Container) -> impl Iterator<Item = &'p str> {
    let volumes = pod.spec.iter().flat_map(|spec| spec.volumes.iter().flatten());
    let mounted = volumes
        .filter(|volume| container.volume_mounts.iter().flatten().any(|mount| mount.name == volume.name))
        .filter_map(|volume| Some(volume.config_map.as_ref()?.name.as_str()));
    let of_variables = container.env.iter().flatten();
    let of_variables = of_variables
        .filter_map(|each| Some(each.value_from.as_ref()?.config_map_key_ref.as_ref()?.name.as_str()));
    let named = arguments(container).filter_map(|argument| {
        let (flag, value) = argument.split_once('=')?;
        value.rsplit('/').next().filter(|_| matches!(flag, "--configmap" | "-nginx-configmaps"))
    });
    mounted.chain(of_variables).chain(named)
}

fn source_of(map: &ConfigMap) -> SettingSource {
    SettingSource::ConfigMap(map.name_any(), last_writer(map, |fields| fields.get("f:data").is_some()))
}

/// A key is a setting, or else the name of a file of them.
fn lines_of(map: &ConfigMap) -> impl Iterator<Item = (SettingSource, String)> {
    let lines = map.data.iter().flatten().flat_map(|(key, value)| {
        if value.trim().contains('\n') {
            value.lines().map(|line| line.trim().trim_end_matches(',').to_owned()).collect()
        } else {
            vec![format!("{key}: {value}")]
        }
    });
    std::iter::repeat(source_of(map)).zip(lines)
}
