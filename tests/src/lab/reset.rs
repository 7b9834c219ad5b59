//! Takes a control plane back to how it started, so that the next lab can use it.

use std::{collections::BTreeSet, fs, path::PathBuf};

use anyhow::{Context as _, Result, ensure};
use itertools::Itertools as _;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use ureq::http::StatusCode;

use super::Master;
use crate::system::eventually;

/// Asks for every group's resources in one answer.
const DISCOVERY: &str = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList";
const METADATA_ONLY: &str = "application/json;g=meta.k8s.io;v=v1;as=PartialObjectMetadataList";
/// The API server keeps these in step with the Services by itself.
const SELF_MANAGED: [&str; 2] = ["ipaddresses", "servicecidrs"];
/// Leaves out the API server's own roles and `APIServices`.
const NOT_BUILT_IN: &str =
    "kubernetes.io/bootstrapping!=rbac-defaults,!kube-aggregator.kubernetes.io/automanaged";

/// What a control plane holds before its first lab.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Baseline {
    /// By their paths in the API.
    objects: BTreeSet<String>,
    files: BTreeSet<PathBuf>,
}

/// One kind of object that can be listed and deleted.
struct Resource {
    /// Such as `/apis/apps/v1`.
    group: String,
    plural: String,
}

impl Master {
    pub(super) fn take_baseline(&self) -> Result<Baseline> {
        let objects = self.resources()?.iter().map(|each| self.paths_of(each)).flatten_ok().try_collect()?;
        Ok(Baseline { objects, files: self.files()? })
    }

    /// Deletes every object and file that a lab or its test has added. No garbage collector runs to help.
    pub(super) fn reset(&self) -> Result<()> {
        let mut unclean = self.resources()?;
        // A controller may write an object just after its owner has gone, so the kinds in use are listed again.
        eventually("the control plane is empty", || {
            let mut still_unclean = Vec::new();
            for resource in unclean.drain(..) {
                if self.delete_added(&resource)? {
                    still_unclean.push(resource);
                }
            }
            unclean = still_unclean;
            ensure!(unclean.is_empty(), "there are {}", unclean.iter().map(|each| &each.plural).join(", "));
            Ok(())
        })?;
        for path in self.files()?.difference(&self.baseline.files) {
            if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) }
                .with_context(|| format!("cannot remove {}", path.display()))?;
        }
        Ok(())
    }

    /// Returns whether there were any. One that cannot be deleted is still there at the next look.
    fn delete_added(&self, resource: &Resource) -> Result<bool> {
        let mut added = self.paths_of(resource)?;
        added.retain(|path| !self.baseline.objects.contains(path));
        let at_once = json!({"gracePeriodSeconds": 0, "propagationPolicy": "Background"});
        for path in &added {
            self.exchange("DELETE", path, "application/json", Some(&at_once))?;
            if let Some(name) = path.strip_prefix("/api/v1/namespaces/").filter(|name| !name.contains('/')) {
                let emptied = json!({"metadata": {"name": name}, "spec": {"finalizers": []}});
                self.exchange("PUT", &format!("{path}/finalize"), "application/json", Some(&emptied))?;
            }
        }
        Ok(!added.is_empty())
    }

    /// Services come first, so that no controller makes their endpoints again. What holds other objects comes last.
    fn resources(&self) -> Result<Vec<Resource>> {
        let mut resources = Vec::new();
        for root in ["/api", "/apis"] {
            let groups: Value = serde_json::from_str(&self.exchange("GET", root, DISCOVERY, None)?.1)?;
            for group in items(&groups["items"]) {
                let preferred = &group["versions"][0];
                let parts = [Some(root), group["metadata"]["name"].as_str(), preferred["version"].as_str()];
                let deletable = items(&preferred["resources"])
                    .filter(|each| items(&each["verbs"]).any(|verb| verb == "delete"))
                    .filter_map(|each| each["resource"].as_str())
                    .filter(|plural| !SELF_MANAGED.contains(plural));
                resources.extend(deletable.map(|plural| Resource {
                    group: parts.iter().flatten().join("/"),
                    plural: plural.to_owned(),
                }));
            }
        }
        resources.sort_by_key(|each| match each.plural.as_str() {
            "services" => 0,
            "namespaces" | "customresourcedefinitions" => 2,
            _ => 1,
        });
        Ok(resources)
    }

    /// A custom kind that has been deleted has none.
    fn paths_of(&self, resource: &Resource) -> Result<Vec<String>> {
        let Resource { group, plural } = resource;
        let (status, text) = self.exchange(
            "GET",
            &format!("{group}/{plural}?labelSelector={NOT_BUILT_IN}"),
            METADATA_ONLY,
            None,
        )?;
        if status == StatusCode::NOT_FOUND {
            return Ok(Vec::new());
        }
        ensure!(status.is_success(), "listing {plural} gave {status}: {text}");
        let list: Value = serde_json::from_str(&text)?;
        let paths = items(&list["items"]).map(|object| {
            let name = object["metadata"]["name"].as_str().unwrap_or_default();
            match object["metadata"]["namespace"].as_str() {
                Some(namespace) => format!("{group}/namespaces/{namespace}/{plural}/{name}"),
                None => format!("{group}/{plural}/{name}"),
            }
        });
        Ok(paths.collect())
    }

    fn files(&self) -> Result<BTreeSet<PathBuf>> {
        fs::read_dir(&self.directory)?.map(|entry| Ok(entry?.path())).collect()
    }
}

/// The elements of a JSON array. Anything else has none.
pub(super) fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}
