//! Every sample again, with a hostile ending on each name and comment that the cluster chose.

use std::collections::HashSet;

use itertools::Itertools as _;
use serde_json::Value;

use super::{Answer, html, json, page::Block, terminal};
use crate::{protocol::frame, recording::format, samples, words::is_unprintable};

const HOSTILE: &str = "'\u{1b}[2J\u{9b}\u{202e}\r\n<script>;$(reboot)";
const NAMING_FIELDS: [&str; 10] =
    ["app", "bridge", "chain", "context", "device", "host", "name", "namespace", "path", "pod"];
/// Not the cluster's to choose, though it may name a port alike.
const FIXED_NAMES: [&str; 11] =
    ["", "front", "other", "here", "lo", "filter", "mangle", "nat", "raw", "tcp", "udp"];

fn collect_names(value: &Value, names: &mut HashSet<String>) {
    for (field, value) in value.as_object().into_iter().flatten() {
        let name = value
            .as_str()
            .filter(|name| NAMING_FIELDS.contains(&field.as_str()) && !FIXED_NAMES.contains(name))
            .filter(|name| name.parse::<std::net::IpAddr>().is_err());
        names.extend(name.map(str::to_owned));
        collect_names(value, names);
    }
    value.as_array().into_iter().flatten().for_each(|item| collect_names(item, names));
}

fn poisoned(value: &Value, names: &HashSet<String>) -> Value {
    let poison = |text: &str| if names.contains(text) { format!("{text}{HOSTILE}") } else { text.to_owned() };
    match value {
        Value::String(text) => poison(text).replace("comment \"", &format!("comment \"{HOSTILE}")).into(),
        Value::Array(items) => items.iter().map(|item| poisoned(item, names)).collect(),
        Value::Object(fields) => {
            // A sysctl's path holds a device's name.
            let key = |key: &String| {
                if key.starts_with("net/ipv") { key.split('/').map(poison).join("/") } else { key.clone() }
            };
            // A Deployment may be named as a command is.
            let value = |name: &str, field: &Value| {
                if name == "mode" { field.clone() } else { poisoned(field, names) }
            };
            fields.iter().map(|(name, field)| (key(name), value(name, field))).collect()
        }
        other => other.clone(),
    }
}

/// What a shell would interpret of it.
fn unquoted(command: &str) -> String {
    command.replace(r"'\''", "").split('\'').step_by(2).collect()
}

#[test]
fn text_from_the_cluster_stays_text_in_a_terminal_a_page_and_a_command() {
    let mut poisoned_commands = 0;
    for (sample, text) in samples::all() {
        let lines: Vec<Value> = text.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        let mut names = HashSet::new();
        collect_names(&Value::Array(lines.clone()), &mut names);
        let bytes: Vec<u8> = lines.iter().flat_map(|line| frame(&poisoned(line, &names))).collect();
        let recording = format::read(&bytes[..]).unwrap();
        let answer = Answer::of(&recording).unwrap();
        let page = answer.page(true);

        let (shown, web) =
            (terminal::render(&page, 110), html::render(&page) + &html::of_answer(&answer, true));
        assert!(
            shown.contains("reboot") && !shown.contains("\u{1b}[2J") && !web.contains("<script"),
            "{sample}"
        );
        for form in [shown.replace("\u{1b}[", ""), web, json::document(&answer.json(true))] {
            assert!(
                !form.contains(|c| is_unprintable(c) && c != '\n') && !form.contains("\n<script"),
                "{sample}"
            );
        }
        let commands = page.blocks.iter().flat_map(|block| match block {
            Block::Command(command) => vec![command.as_str()],
            Block::Paragraph { text, .. } => text.split('`').skip(1).step_by(2).collect(),
            _ => Vec::new(),
        });
        for command in commands {
            assert!(!unquoted(command).contains("reboot") && !command.contains('\n'), "{sample}: {command}");
            poisoned_commands += usize::from(command.contains("reboot"));
        }
    }
    assert!(poisoned_commands > 40, "only {poisoned_commands} commands were put to the test");
}

fn sample(name: &str) -> crate::recording::Recording {
    let (_, text) = samples::all().into_iter().find(|(own, _)| own == name).expect(name);
    format::read(text.as_bytes()).unwrap()
}

/// After a comment that names a sample, a block has that run's command, and then lines of its answer with `...` for those left out.
#[test]
fn the_answers_in_the_manual_are_what_nettrace_prints() {
    let pages = [
        include_str!("../../../README.md"),
        include_str!("../../../docs/guide.md"),
        include_str!("../../../docs/app.md"),
    ];
    let examples = pages.iter().flat_map(|page| page.split("<!-- sample: ").skip(1)).collect_vec();
    assert_eq!(examples.len(), 7);
    for example in examples {
        let (name, rest) = example.split_once(" -->\n```\n").unwrap();
        let (command, shown) = rest.split("```").next().unwrap().split_once('\n').unwrap();
        let recording = sample(name);
        let typed = format!("$ {}", recording.setup.as_ref().unwrap().command);
        assert!(command.starts_with(&typed), "{command} is not {typed}");
        let text = terminal::render(&Answer::of(&recording).unwrap().page(false), 110);
        let text = anstream::adapter::strip_str(&text).to_string();
        let mut left = text.as_str();
        for part in shown.split("...\n") {
            left = left.split_once(part).unwrap_or_else(|| panic!("{name} lacks\n{part}\nin\n{text}")).1;
        }
    }
}

#[test]
fn the_page_draws_steps_pairs_and_loss_and_calls_healthy_only_what_is() {
    let cases: [(&str, &[&str], &str); 5] = [
        (
            "ingress-504",
            &["id=\"steps\"", "The name resolves for here", "href=\"#finding-1\""],
            "through from here",
        ),
        ("check-pairs", &["title=\"nuc1 to nuc2: failed\"", "4 of 6 tested directions"], "id=\"loss\""),
        ("packet-loss", &["10 of 200 lost (5.0%)", "nettrace 0.3.0"], "Every probe got through"),
        ("listen-queue-full", &["Affects 1 of 2 backends", "Every probe got through to"], "id=\"steps\""),
        ("guide-webhook", &["Every probe got through from"], "Every probe got through to"),
    ];
    for (name, present, absent) in cases {
        let page = html::of_answer(&Answer::of(&sample(name)).unwrap(), false);
        assert!(present.iter().all(|words| page.contains(words)) && !page.contains(absent), "{name}: {page}");
    }
}
