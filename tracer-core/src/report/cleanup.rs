//! What `cleanup` removed from each node.

use itertools::Itertools as _;
use serde_json::json;

use super::{BAD, GOOD, json::document, page::Page, terminal};
use crate::recording::Recording;

pub fn json(recording: &Recording) -> String {
    let nodes = recording
        .hosts
        .iter()
        .map(|(name, host)| json!({"node": name, "removed": host.cleaned, "error": host.blind}));
    document(&json!({"schema": 1, "nodes": nodes.collect_vec()}))
}

pub fn text(recording: &Recording, width: usize) -> String {
    let mut page = Page::default();
    for (name, host) in recording.hosts.iter() {
        match &host.blind {
            Some(why) => page.paragraph(BAD, "Failed", &format!("{name}: {why}")),
            None if host.cleaned.is_empty() => {
                page.paragraph(GOOD, "Clean", &format!("{name}: nothing was left"));
            }
            None => page.paragraph(GOOD, "Removed", &format!("{name}: {}", host.cleaned.join(", "))),
        }
    }
    terminal::render(&page, width)
}
