//! Whether this machine is a node, and whether an agent may run on it.

use anyhow::Result;
use itertools::Itertools as _;
use nettrace_core::{model::Cluster, words::quote};

use crate::{
    LINE_BREAK, agent,
    cluster::{in_pod::is_in_pod, local_node::Machine},
};

pub fn local_node(cluster: &Cluster) -> Option<String> {
    let machine = Machine::this();
    match std::env::var("NODE_NAME").ok().filter(|name| !name.trim().is_empty()) {
        Some(name) => Some(name.trim().to_lowercase()),
        None if cluster.nodes.is_empty() => Some(machine.hostname),
        None => machine.among(&cluster.nodes).map(|node| node.name.clone()),
    }
}

/// As they were typed, with `SECRET` for a header and for a URL's user and query.
pub fn arguments() -> String {
    let words = std::env::args_os().map(|word| word.to_string_lossy().into_owned());
    words.tuple_windows().map(|(before, word)| quote(&without_secrets(&before, &word))).join(" ")
}

fn without_secrets(before: &str, word: &str) -> String {
    match word.split_once("://") {
        _ if ["-H", "--header"].contains(&before) => "NAME: SECRET".to_owned(),
        _ if (word.starts_with("-H") && word.len() > 2) || word.starts_with("--header=") => {
            "--header=NAME: SECRET".to_owned()
        }
        _ if word.contains(char::is_whitespace) && before == "--via" => word.to_owned(),
        parts => {
            let (scheme, rest) =
                parts.map_or((String::new(), word), |(scheme, rest)| (format!("{scheme}://"), rest));
            let (rest, query) = rest.split_once('?').map_or((rest, ""), |(rest, _)| (rest, "?SECRET"));
            let user = rest
                .split('/')
                .next()
                .and_then(|authority| authority.rfind('@'))
                .filter(|_| parts.is_some() || before == "request");
            format!("{scheme}{}{query}", user.map_or(rest.to_owned(), |at| format!("SECRET{}", &rest[at..])))
        }
    }
}

/// The message ends with what to type.
pub fn require_root() -> Result<()> {
    agent::privileges::require().map_err(|error| {
        if cfg!(not(target_os = "linux")) {
            return error;
        }
        if is_in_pod() || nix::unistd::geteuid().is_root() {
            return anyhow::anyhow!(
                "{error}. In a debug pod only --profile=sysadmin has them:{LINE_BREAK}  \
                 kubectl debug node/NAME -it --profile=sysadmin --image=IMAGE -- nettrace {}",
                arguments()
            );
        }
        // sudo has a PATH of its own, without the user's directories, and drops KUBECONFIG.
        let program =
            std::env::current_exe().map_or("nettrace".to_owned(), |path| quote(&path.to_string_lossy()));
        let keep = if std::env::var_os("KUBECONFIG").is_some() { " --preserve-env=KUBECONFIG" } else { "" };
        anyhow::anyhow!("{error}. Run:{LINE_BREAK}  sudo{keep} {program} {}", arguments())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_command_that_is_repeated_holds_no_header_user_or_query() {
        for (before, word, shown) in [
            ("-H", "Authorization: Bearer x", "NAME: SECRET"),
            ("request", "-HCookie:x", "--header=NAME: SECRET"),
            ("request", "https://ann:x@shop.example/a@b?token=x", "https://SECRET@shop.example/a@b?SECRET"),
            ("request", "ann:x@shop.example", "SECRET@shop.example"),
            ("--context", "admin@prod", "admin@prod"),
        ] {
            assert_eq!(without_secrets(before, word), shown);
        }
    }
}
