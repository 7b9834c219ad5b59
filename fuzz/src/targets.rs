//! A target is printed in the commands that an answer suggests, and must mean the same when typed again.

use nettrace_core::{
    target::{LoggedCall, Origin, Target},
    via::Via,
};

fn read(command: &str, text: &str) -> Option<Target> {
    match command {
        "svc" => Target::service(text, None),
        "pod" => Target::pod(text, None),
        "dns" => Target::dns(text),
        "node" => Target::node(text),
        _ => Target::address(text),
    }
    .ok()
}

pub fn check(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let _ = Target::command_for(&text);
    for target in ["svc", "pod", "node", "addr", "dns"].iter().filter_map(|command| read(command, &text)) {
        let printed = target.to_string();
        assert!(printed.chars().all(|c| c.is_ascii_alphanumeric() || " -_./:[]'".contains(c)), "{printed:?}");
        let [command, typed]: [String; 2] = shlex::split(&printed).unwrap().try_into().unwrap();
        assert_eq!(read(&command, &typed), Some(target), "{text:?}");
    }
    if let Ok(call) = LoggedCall::find(&text) {
        let is_plain = |c: char| c.is_alphanumeric() || "-_./:[]".contains(c);
        assert!(call.others.iter().chain([&call.target]).all(|name| name.chars().all(is_plain)), "{call:?}");
    }
    if let Ok(origin) = text.parse::<Origin>() {
        assert_eq!(origin.to_string().parse::<Origin>().ok(), Some(origin), "{text:?}");
    }
    let _ = text.parse::<Via>().map(|via| via.to_string());
    if let Ok(prefix) = "ssh {node}".parse::<Via>().unwrap().to(&text, None) {
        assert_eq!(
            shlex::split(prefix.words[1].expose()),
            Some(vec![text.into_owned()]),
            "the far shell would read more into it"
        );
    }
}
