//! The firewall's chains as they were last read, without those that kube-proxy and the CNI rewrite.

use std::collections::HashMap;

use nettrace_core::{
    dataplane::routine_writer,
    history::changes,
    model::{Chain, Changed, Table},
};

/// Of a longer chain, only the fact of a change is kept.
const MAX_RULES: usize = 5000;

#[derive(Default)]
pub struct KnownRules(HashMap<Table, HashMap<String, Option<Chain>>>);

pub fn is_routine(table: &Table, chain: &str) -> bool {
    routine_writer(&table.name, chain).is_some()
}

impl KnownRules {
    pub fn chains(&self, table: &Table) -> Vec<String> {
        self.0.get(table).into_iter().flat_map(HashMap::keys).cloned().collect()
    }

    pub fn tables(&self) -> impl Iterator<Item = &Table> {
        self.0.keys()
    }

    /// `now` is `None` for a chain that is gone. Returns what has changed, with the handle of each rule.
    pub fn replace(&mut self, table: &Table, name: &str, now: Option<&Chain>) -> Vec<(Changed, Option<u64>)> {
        let (chains, empty) = (self.0.entry(table.clone()).or_default(), Chain::default());
        let is_short = now.is_none_or(|chain| chain.rules.len() <= MAX_RULES);
        let before = match now {
            Some(chain) => chains.insert(name.to_owned(), is_short.then(|| chain.clone())),
            None => chains.remove(name),
        };
        if chains.is_empty() {
            self.0.remove(table);
        }
        match before.unwrap_or(Some(Chain::default())) {
            Some(before) if is_short => changes::of_chain(table, &before, now.unwrap_or(&empty)),
            _ => Vec::new(),
        }
    }
}
