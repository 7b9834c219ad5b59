//! Picking one object by the name that the user typed.

use std::fmt;

use anyhow::{Result, bail};
use itertools::Itertools as _;

use crate::{model::Service, words::list};

/// `[NS/]NAME`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Name {
    pub namespace: Option<String>,
    pub name: String,
}

impl fmt::Display for Name {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.namespace.iter().try_for_each(|namespace| write!(out, "{namespace}/"))?;
        out.write_str(&self.name)
    }
}

impl Name {
    /// IPVS may not tell the namespace.
    pub fn of(service: &Service) -> Self {
        Self {
            namespace: Some(service.namespace.clone()).filter(|name| !name.is_empty()),
            name: service.name.clone(),
        }
    }

    pub fn matches(&self, namespace: &str, name: &str) -> bool {
        self.name == name && self.namespace.as_ref().is_none_or(|own| own == namespace)
    }

    /// The one match, or an error that lists them if there are several.
    pub fn only<T>(
        &self,
        kind: &str,
        matches: Vec<T>,
        full_name: impl Fn(&T) -> String,
    ) -> Result<Option<T>> {
        if matches.len() > 1 {
            let names = list(matches.iter().map(full_name).sorted());
            bail!(
                "{} {kind}s are named {name}: {names}. Say which, as NAMESPACE/{name}",
                matches.len(),
                name = self.name
            );
        }
        Ok(matches.into_iter().next())
    }

    /// `known` holds each candidate as `namespace/name`.
    pub fn not_found(&self, kind: &str, place: &str, known: &[String]) -> anyhow::Error {
        let within =
            self.namespace.as_ref().map_or(String::new(), |namespace| format!(" in namespace {namespace}"));
        anyhow::anyhow!(
            "{place} has no {kind} named {}{within}{}",
            self.name,
            suggestion(&self.name, known.iter().map(String::as_str))
        )
    }
}

/// ". Did you mean …?", or nothing if no name is near. A namespace before a name does not count.
pub fn suggestion<'a>(typed: &str, known: impl Iterator<Item = &'a str>) -> String {
    let distance = |candidate: &str| {
        let name = candidate.rsplit('/').next().unwrap_or(candidate);
        let edits = strsim::damerau_levenshtein(typed, name);
        // A pod's name goes on past its workload's.
        let allowed = (typed.len() / 3).max(1);
        if edits <= allowed { Some(edits) } else { name.contains(typed).then_some(allowed + 1) }
    };
    let nearest = known
        .filter_map(|candidate| Some((distance(candidate)?, candidate)))
        .sorted()
        .min_set_by_key(|(distance, _)| *distance);
    if nearest.is_empty() {
        return String::new();
    }
    format!(". Did you mean {}?", nearest.iter().map(|(_, candidate)| candidate).take(3).join(" or "))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_near_name_is_suggested() {
        let suggest =
            |typed| suggestion(typed, ["a/jira", "b/redis-master-x7k2p", "default/kubernetes"].into_iter());
        assert_eq!(suggest("jria"), ". Did you mean a/jira?");
        assert_eq!(suggest("redis-master"), ". Did you mean b/redis-master-x7k2p?");
        assert_eq!(suggest("postgres"), "");
    }
}
