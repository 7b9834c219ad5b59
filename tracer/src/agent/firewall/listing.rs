//! Rules as text, from the node's own tools, so that they read as the operator knows them.

use std::{
    collections::{HashMap, HashSet},
    sync::{LazyLock, OnceLock},
};

use anyhow::{Result, ensure};
use itertools::Itertools as _;
use nettrace_core::{
    model::{Backend, Chain, Engine, Listing, Table},
    ruleset::{iptables, nft},
};

use super::tables;
use crate::agent::node_files::{Tools, proxys_tools, run, run_preferring};

/// Those of plain `iptables` and `ip6tables`.
static DEFAULT_ENGINES: [OnceLock<Option<Engine>>; 2] = [const { OnceLock::new() }; 2];

/// kube-proxy's, if its iptables is newer than the node's. An older one leaves out what it does not know, such as a port.
static NEWER_IPTABLES: LazyLock<Option<&Tools>> = LazyLock::new(|| {
    let version = |tools: Option<&Tools>| {
        let text = run_preferring(tools, "iptables-nft", &["--version"]).ok()?;
        text.split(' ')
            .nth(1)?
            .trim_start_matches('v')
            .split('.')
            .map(|part| part.parse().ok())
            .collect::<Option<Vec<u32>>>()
    };
    proxys_tools().filter(|&tools| version(Some(tools)) > version(None))
});

/// For a rule's text, with the handles by which the kernel's trace names rules.
pub fn read(table: &Table, chain: Option<&str>) -> Result<Listing> {
    if table.engine == Engine::Legacy {
        let mut listing = read_iptables(None, table, None)?;
        listing.chains.retain(|each| chain.is_none_or(|name| each.name == name));
        return Ok(listing);
    }
    if table.is_named_as_iptables()
        && let Some(listing) = as_iptables(table, chain)?
    {
        return Ok(listing);
    }
    let chains = nft::chains(&nft_text(table, chain)?);
    Ok(Listing { backend: Backend::Nftables, program: "nft".to_owned(), chains })
}

pub fn nft_text(table: &Table, chain: Option<&str>) -> Result<String> {
    // nft joins its arguments into a script, so a name must not be able to add a command.
    let is_plain = |name: &str| name.chars().all(|c| c.is_ascii_alphanumeric() || "-_./".contains(c));
    ensure!(
        [&table.family, &table.name].iter().all(|name| is_plain(name)),
        "nft cannot be given the name {:?}",
        table.name
    );
    let tools = proxys_tools().filter(|_| table.name == "kube-proxy");
    let run = |program: &str, arguments: &[&str]| run_preferring(tools, program, arguments);
    match chain.filter(|chain| is_plain(chain)) {
        Some(chain) => {
            run("nft", &["--handle", "--stateless", "list", "chain", &table.family, &table.name, chain])
        }
        None => run("nft", &["--handle", "--stateless", "list", "table", &table.family, &table.name]),
    }
}

pub fn read_iptables(tools: Option<&Tools>, table: &Table, chain: Option<&str>) -> Result<Listing> {
    let (backend, program) = iptables_program(table);
    // In kube-proxy's image, plain `iptables` is a script that picks a back end.
    let lister = if tools.is_some() { engines_program(table) } else { program.clone() };
    let run = |program: &str, arguments: &[&str]| run_preferring(tools, program, arguments);
    let text = match table.engine {
        // Unlike `-S`, this does not take the lock that kube-proxy needs.
        Engine::Legacy => run(&format!("{lister}-save"), &["-t", &table.name])?,
        Engine::Nft => run(&lister, &["-t", &table.name, "-S"].into_iter().chain(chain).collect_vec())?,
    };
    Ok(Listing { backend, program, chains: iptables::chains(&text) })
}

/// Plain `iptables` where that drives this table's engine, else the engine's own name for it.
fn iptables_program(table: &Table) -> (Backend, String) {
    let plain = if table.family == "ip6" { "ip6tables" } else { "iptables" };
    let default = *DEFAULT_ENGINES[usize::from(table.family == "ip6")].get_or_init(|| {
        let version = run(plain, &["--version"]).ok()?;
        Some(if version.contains("nf_tables") { Engine::Nft } else { Engine::Legacy })
    });
    let backend = if table.engine == Engine::Nft { Backend::IptablesNft } else { Backend::IptablesLegacy };
    (backend, if default == Some(table.engine) { plain.to_owned() } else { engines_program(table) })
}

fn engines_program(table: &Table) -> String {
    let family = if table.family == "ip6" { "ip6" } else { "ip" };
    format!("{family}tables-{}", if table.engine == Engine::Nft { "nft" } else { "legacy" })
}

/// `None` for a native table that has an iptables name: iptables refuses it, or prints too few rules.
fn as_iptables(table: &Table, chain: Option<&str>) -> Result<Option<Listing>> {
    with_handles(|| read_iptables(*NEWER_IPTABLES, table, chain).ok(), || tables::handles(table, chain))
}

/// iptables prints no handles, so they are read before and after it, and paired with its rules by their order.
///
/// Each chain is taken from a try in which it held still. One that never does is left without handles. Equal handles
/// do not show that it did, since a rule can come and go in between.
fn with_handles(
    mut list: impl FnMut() -> Option<Listing>,
    mut read_handles: impl FnMut() -> Result<Vec<(String, u64)>>,
) -> Result<Option<Listing>> {
    const TRIES: usize = 8;
    let mut paired: HashMap<String, Chain> = HashMap::new();
    let mut changed: HashSet<String> = HashSet::new();
    let mut before = read_handles()?.into_iter().into_group_map();
    for tries_left in (0..TRIES).rev() {
        let Some(mut listing) = list() else { return Ok(None) };
        let after = read_handles()?.into_iter().into_group_map();
        changed.extend(
            before.keys().chain(after.keys()).filter(|&name| before.get(name) != after.get(name)).cloned(),
        );
        for chain in &mut listing.chains {
            let handles = after.get(&chain.name).map_or(&[][..], Vec::as_slice);
            if before.get(&chain.name) == after.get(&chain.name) && handles.len() == chain.rules.len() {
                chain.rules.iter_mut().zip(handles).for_each(|(rule, &handle)| rule.handle = Some(handle));
                paired.insert(chain.name.clone(), chain.clone());
            } else if let Some(earlier) = paired.get(&chain.name) {
                chain.clone_from(earlier);
            }
        }
        let names = listing.chains.iter().map(|chain| &chain.name).chain(after.keys());
        let unpaired = names.filter(|&name| !paired.contains_key(name)).collect_vec();
        if unpaired.is_empty() || (tries_left == 0 && unpaired.iter().all(|&name| changed.contains(name))) {
            return Ok(Some(listing));
        }
        before = after;
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    use super::*;

    const DROP: &str = "-P INPUT ACCEPT
-P FORWARD ACCEPT
-A FORWARD -j DROP
";
    const WITH_VISITOR: &str = "-P INPUT ACCEPT
-P FORWARD ACCEPT
-A INPUT -j ACCEPT
-A FORWARD -j DROP
";

    /// Each rule's handle, if iptables prints these texts in turn, and INPUT has these handles in turn.
    fn handles_of(texts: &[&str], in_input: &[Option<u64>]) -> Option<Vec<Option<u64>>> {
        let mut texts = texts.iter().cycle();
        let mut in_input = in_input.iter().cycle();
        let list = || {
            Some(Listing {
                backend: Backend::IptablesNft,
                program: String::new(),
                chains: iptables::chains(texts.next()?),
            })
        };
        let read_handles = || {
            let visitor = in_input.next().copied().flatten().map(|handle| ("INPUT".to_owned(), handle));
            Ok(visitor.into_iter().chain([("FORWARD".to_owned(), 7)]).collect())
        };
        let listing = with_handles(list, read_handles).unwrap()?;
        Some(listing.chains.iter().flat_map(|chain| &chain.rules).map(|rule| rule.handle).collect())
    }

    #[test]
    fn a_rule_that_comes_and_goes_during_the_listing_does_not_make_the_table_a_native_one() {
        assert_eq!(handles_of(&[WITH_VISITOR, DROP], &[None]), Some(vec![Some(7)]));
    }

    #[test]
    fn a_chain_that_never_holds_still_costs_only_its_own_handles() {
        assert_eq!(handles_of(&[WITH_VISITOR], &[Some(8), Some(9)]), Some(vec![None, Some(7)]));
    }

    #[test]
    fn a_table_with_a_rule_that_iptables_never_prints_is_a_native_one() {
        assert_eq!(handles_of(&[DROP], &[Some(8)]), None);
    }
}
