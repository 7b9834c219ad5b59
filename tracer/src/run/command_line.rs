//! The commands that an answer tells the user to run next.

use itertools::Itertools as _;
use nettrace_core::{recording::Mode, target::Target, words::quote};

use crate::{collector::spec, flags::Flags, program};

/// The flags that pick the cluster, each after a space.
fn cluster_flags(flags: &Flags) -> String {
    let path = flags.kubeconfig.as_ref().map(|path| path.to_string_lossy().into_owned());
    let given = [("--kubeconfig", &path), ("--context", &flags.context)];
    given.iter().filter_map(|(flag, value)| Some(format!(" {flag} {}", quote(value.as_ref()?)))).join("")
}

/// What to type for this target, with the flags that still apply. Those that reach the nodes are left to the caller.
pub fn nettrace(mode: Mode, target: &Target, flags: &Flags) -> String {
    let words = match mode {
        Mode::Trace => target.to_string(),
        Mode::Check => "check".to_owned(),
        Mode::Watch => format!("watch {target}"),
        Mode::App => "app".to_owned(),
    };
    with_flags(&words, flags)
}

pub fn with_flags(words: &str, flags: &Flags) -> String {
    let probe_flags = flags
        .from
        .iter()
        .map(|origin| format!(" --from {}", quote(&origin.to_string())))
        .chain(flags.udp.then(|| " --udp".to_owned()));
    let image = Some(&flags.image).filter(|image| *image != spec::STOCK_IMAGE).cloned();
    let binaries =
        flags.agent_binary.iter().map(|path| ("--agent-binary", Some(path.to_string_lossy().into_owned())));
    let agent_flags = [
        ("--image", image),
        ("--agent-namespace", flags.agent_namespace.clone()),
        ("--btf", flags.btf.clone()),
    ]
    .into_iter()
    .chain(binaries);
    let agent_flags = agent_flags.filter_map(|(flag, value)| Some(format!(" {flag} {}", quote(&value?))));

    format!(
        "{} {}{}{}",
        program(),
        words.trim_end(),
        cluster_flags(flags),
        probe_flags.chain(agent_flags).format("")
    )
}

pub fn kubectl(flags: &Flags) -> String {
    format!("kubectl{}", cluster_flags(flags))
}
