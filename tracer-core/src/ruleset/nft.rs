//! One table, from `nft --handle list`.

use crate::model::{Chain, Rule};

/// The lines of each block that starts with this keyword, by the block's name.
fn blocks<'a>(text: &'a str, keyword: &str) -> Vec<(&'a str, Vec<&'a str>)> {
    let opening = format!("\t{keyword} ");
    let mut blocks = Vec::new();
    let mut lines = text.lines();
    while let Some(line) = lines.next() {
        if let Some((name, _)) = line.strip_prefix(&opening).and_then(|rest| rest.split_once(" {")) {
            let body = lines.by_ref().take_while(|line| line.trim_end() != "\t}").map(str::trim).collect();
            blocks.push((name.trim_matches('"'), body));
        }
    }
    blocks
}

pub fn chains(text: &str) -> Vec<Chain> {
    let chain = |(name, body): (&str, Vec<&str>)| {
        let mut chain = Chain { name: name.to_owned(), ..Chain::default() };
        for line in body {
            if let Some((text, handle)) = line.rsplit_once(" # handle ") {
                chain.rules.push(Rule { handle: handle.parse().ok(), text: text.to_owned() });
            } else if line.starts_with("type ") {
                chain.policy =
                    line.split_once("policy ").map(|(_, policy)| policy.trim_end_matches(';').to_owned());
            }
        }
        chain
    };
    blocks(text, "chain").into_iter().map(chain).collect()
}

/// The elements of one map, each as `key : value`.
pub fn map_elements(text: &str, map: &str) -> Vec<String> {
    let body = blocks(text, "map").into_iter().find(|(name, _)| *name == map).map(|(_, body)| body.join(" "));
    let body = body.unwrap_or_default();
    let elements = body.split_once("elements = {").map_or("", |(_, rest)| rest.trim_end_matches(['}', ' ']));
    elements
        .split(',')
        .map(|element| element.trim().to_owned())
        .filter(|element| !element.is_empty())
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_comment_cannot_forge_a_handle() {
        let text = "table inet t { # handle 1\n\tchain in { # handle 1\n\
                    \t\ttype filter hook input priority filter; policy drop;\n\
                    \t\ttcp dport 22 accept comment \"x # handle 9\" # handle 4\n\t}\n}\n";
        let rule = Rule { handle: Some(4), text: "tcp dport 22 accept comment \"x # handle 9\"".to_owned() };
        assert_eq!(
            chains(text),
            [Chain { name: "in".to_owned(), policy: Some("drop".to_owned()), rules: vec![rule] }]
        );
    }
}
