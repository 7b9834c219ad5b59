//! Reads one kubeconfig file as kubectl does, which takes much that `kube` refuses.

use std::{fs::File, path::Path};

use anyhow::{Result, anyhow, bail};
use itertools::Itertools as _;
use kube::config::Kubeconfig;
use secrecy::ExposeSecret as _;
use serde_json::Value;
use serde_saphyr::DuplicateKeyPolicy;

/// No error quotes the file, which holds secrets.
pub fn read(path: &Path) -> Result<Kubeconfig> {
    let options =
        serde_saphyr::options! { duplicate_keys: DuplicateKeyPolicy::LastWins, with_snippet: false };
    let first_document = serde_saphyr::read_with_options(&mut File::open(path)?, options).next();
    let mut document: Value = match first_document {
        None | Some(Ok(Value::Null)) => return Ok(Kubeconfig::default()),
        Some(Ok(document)) => document,
        Some(Err(error)) => match error.location() {
            Some(place) => bail!("it is not valid YAML at line {}, column {}", place.line(), place.column()),
            None => bail!("it is not a YAML file"),
        },
    };
    remove_unset(&mut document);
    let mut kubeconfig: Kubeconfig = serde_json::from_value(document).map_err(|error| {
        let message = error.to_string();
        let expected = message.rsplit_once(", expected ").map_or("something else", |(_, expected)| expected);
        anyhow!("a value has the wrong type, where {expected} is expected")
    })?;
    require_distinct("clusters", kubeconfig.clusters.iter().map(|each| &each.name))?;
    require_distinct("users", kubeconfig.auth_infos.iter().map(|each| &each.name))?;
    require_distinct("contexts", kubeconfig.contexts.iter().map(|each| &each.name))?;
    // Files that differ in these can still be merged.
    kubeconfig.kind = None;
    kubeconfig.api_version = None;
    unwrap_base64(&mut kubeconfig);
    anchor_paths(&mut kubeconfig, std::path::absolute(path)?.parent().unwrap_or(path));
    Ok(kubeconfig)
}

/// To kubectl a null or empty value is no value, and an entry that lacks its name or its content is never used.
fn remove_unset(value: &mut Value) {
    match value {
        Value::Array(items) => {
            items.retain(|item| !item.is_null());
            items.iter_mut().for_each(remove_unset);
        }
        Value::Object(fields) => {
            fields.values_mut().for_each(remove_unset);
            // A plugin's variable may be set to nothing.
            fields.retain(|key, value| !value.is_null() && (*value != "" || key == "value"));
            if fields.get("context").is_some_and(|context| context.get("cluster").is_none()) {
                fields.remove("context");
            }
            for (key, list) in fields {
                let needed: &[&str] = match key.as_str() {
                    "clusters" | "users" | "contexts" => &["name"],
                    "extensions" => &["name", "extension"],
                    _ => continue,
                };
                if let Value::Array(entries) = list {
                    entries.retain(|entry| needed.iter().all(|field| entry.get(field).is_some()));
                }
            }
        }
        _ => {}
    }
}

fn require_distinct<'a>(kind: &str, names: impl Iterator<Item = &'a String>) -> Result<()> {
    match names.duplicates().next() {
        Some(name) => bail!("two of its {kind} are named {name}"),
        None => Ok(()),
    }
}

/// kubectl takes base64 in several lines.
fn unwrap_base64(kubeconfig: &mut Kubeconfig) {
    for cluster in kubeconfig.clusters.iter_mut().filter_map(|named| named.cluster.as_mut()) {
        cluster.certificate_authority_data = cluster.certificate_authority_data.as_deref().map(in_one_line);
    }
    for user in kubeconfig.auth_infos.iter_mut().filter_map(|named| named.auth_info.as_mut()) {
        user.client_certificate_data = user.client_certificate_data.as_deref().map(in_one_line);
        user.client_key_data =
            user.client_key_data.as_ref().map(|key| in_one_line(key.expose_secret()).into());
    }
}

fn in_one_line(base64: &str) -> String {
    base64.split_whitespace().collect()
}

/// A relative path starts at the file's own directory. A plugin's bare name is looked up in `PATH`.
fn anchor_paths(kubeconfig: &mut Kubeconfig, directory: &Path) {
    let clusters = kubeconfig.clusters.iter_mut().filter_map(|named| named.cluster.as_mut());
    let mut paths = clusters.filter_map(|cluster| cluster.certificate_authority.as_mut()).collect_vec();
    for user in kubeconfig.auth_infos.iter_mut().filter_map(|named| named.auth_info.as_mut()) {
        paths.extend(
            [&mut user.client_certificate, &mut user.client_key, &mut user.token_file].into_iter().flatten(),
        );
        let plugin = user.exec.as_mut().and_then(|plugin| plugin.command.as_mut());
        paths.extend(plugin.filter(|command| command.contains('/')));
    }
    for path in paths {
        *path = directory.join(&path).to_string_lossy().into_owned();
    }
}
