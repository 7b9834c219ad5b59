//! What `--help` and the man pages show. Every command accepts every flag, and shows only those that apply to it.

use clap::{Arg, Command, CommandFactory as _};

use super::commands::Cli;
use crate::program;

/// Flags, by their fields' names.
const CLUSTER: &str = "kubeconfig context";
const AGENTS: &str =
    "launch via nodes all_nodes image agent_namespace agent_binary agent_path setup_timeout debug";
const KERNEL: &str = "btf buffer no_rule_trace";
const PROBES: &str = "namespace from timeout dry_run kprobes no_full_size connect count max_loss max_rtt";
const ANSWER: &str = "output verbose pcap html";
const TRACE: &[&str] = &[CLUSTER, AGENTS, KERNEL, PROBES, ANSWER, "record payload"];
const WITH_UDP: &[&str] = &[CLUSTER, AGENTS, KERNEL, PROBES, ANSWER, "record payload udp"];
const WATCH: &[&str] = &[CLUSTER, AGENTS, KERNEL, ANSWER, "namespace record payload"];

const EXIT_STATUS: &str = "Exit status: 0 healthy, 1 broken, 2 bad usage or could not trace, 3 inconclusive.";

/// A command line, and what it is for.
type Example = (&'static str, &'static str);

const OVERVIEW: &[Example] = &[
    ("sudo nettrace svc jira", "a Service fails; trace from this node"),
    ("nettrace svc jira --launch", "the same from every node, in temporary pods"),
    ("nettrace http://shop.example --from deploy/app --launch", "the URL from an application's log"),
    ("nettrace app deploy/app --launch", "find which of an application's calls fails"),
    ("nettrace history --at 03:12 --launch", "a fault that is over, where monitors run"),
    ("nettrace check --launch", "test a whole cluster"),
];

/// Each command, its flags and its examples.
const COMMANDS: &[(&str, &[&str], &[Example])] = &[
    (
        "svc",
        WITH_UDP,
        &[
            ("sudo nettrace svc jira", "from this node"),
            ("nettrace svc wittlesouth/jira:8082 --via 'ssh {node} sudo'", "from every node, over ssh"),
            ("nettrace svc jira --from deploy/app --count 200 --launch", "measure loss and delay"),
        ],
    ),
    (
        "pod",
        WITH_UDP,
        &[
            ("sudo nettrace pod jira-0", "its declared ports, and its kubelet"),
            ("nettrace pod jira-0:8082 --from pod/app-0 --launch", "one port, from one client"),
        ],
    ),
    (
        "node",
        TRACE,
        &[
            ("nettrace node nuc3 --launch", "kubectl logs or exec fails for that node"),
            ("nettrace node nuc3 --via 'ssh {node} sudo'", "the same, where no pod can be reached"),
        ],
    ),
    (
        "ingress",
        TRACE,
        &[
            ("nettrace ingress front --launch", "every rule of an Ingress"),
            ("nettrace ingress wittlesouth/front --from here --launch", "with this machine as the client"),
        ],
    ),
    (
        "dns",
        TRACE,
        &[
            ("nettrace dns db.prod --from deploy/app --launch", "as that workload's pods resolve it"),
            ("nettrace dns shop.example:A --launch", "one record type, from a pod on each node"),
        ],
    ),
    (
        "addr",
        WITH_UDP,
        &[
            ("sudo nettrace addr 10.10.0.12:32760", "an address, from this machine"),
            ("nettrace addr db.prod:5432 --from deploy/app --launch", "a name, as those pods resolve it"),
        ],
    ),
    (
        "app",
        &[CLUSTER, AGENTS, KERNEL, ANSWER, "namespace timeout kprobes no_full_size connect udp record"],
        &[
            ("nettrace app deploy/app --launch", "it is broken, and you do not know which call fails"),
            (
                "nettrace app pod/app-0 --duration 1m --html app.html --launch",
                "one pod for longer, with a picture",
            ),
        ],
    ),
    (
        "why",
        WITH_UDP,
        &[
            ("nettrace why 'dial tcp 100.64.148.66:8082: i/o timeout' --launch", "a line from a log"),
            (
                "nettrace why - --from deploy/app --launch",
                "the same from standard input, as that workload calls it",
            ),
        ],
    ),
    (
        "request",
        &[CLUSTER, AGENTS, KERNEL, PROBES, ANSWER, "record"],
        &[
            ("nettrace request http://front.example/ --launch", "find where a 502 or 504 comes from"),
            ("nettrace request http://shop.example/ --expect 200 --launch", "accept only status 200"),
        ],
    ),
    (
        "watch",
        WATCH,
        &[
            ("sudo nettrace watch svc jira", "on this node, until Ctrl-C"),
            ("nettrace watch --duration 30s --launch", "all drops, on every node"),
        ],
    ),
    (
        "watch svc",
        WATCH,
        &[
            ("sudo nettrace watch svc jira", "on this node, until Ctrl-C"),
            ("nettrace watch svc jira:8082 --duration 30s --launch", "one port, on every node"),
        ],
    ),
    (
        "watch pod",
        WATCH,
        &[
            ("nettrace watch pod jira-0 --launch", "all that it sends and receives"),
            ("nettrace watch pod jira-0:8082 -o jsonl --launch", "one port, as a stream of events"),
        ],
    ),
    (
        "watch addr",
        WATCH,
        &[
            ("sudo nettrace watch addr 10.10.0.12:32760", "on this machine, until Ctrl-C"),
            ("nettrace watch addr 10.96.0.10:53/udp --launch", "datagrams, on every node"),
        ],
    ),
    (
        "follow",
        &[CLUSTER, AGENTS, KERNEL, "count output verbose pcap payload"],
        &[
            ("sudo nettrace follow 'host 10.96.0.10 and port 53'", "on this node, until Ctrl-C"),
            ("nettrace follow icmp --count 4 --pcap pings.pcapng --launch", "four packets, across all nodes"),
        ],
    ),
    (
        "check",
        WITH_UDP,
        &[
            ("nettrace check --launch --html report.html", "a new cluster, with a page to hand on"),
            ("nettrace check -n wittlesouth -o junit --launch", "one namespace, for a CI server"),
        ],
    ),
    (
        "monitor",
        &["btf no_rule_trace debug"],
        &[
            ("sudo nettrace monitor", "this node, until Ctrl-C"),
            (
                "sudo nettrace monitor --keep 7d --metrics 127.0.0.1:9469",
                "a week, with counters for Prometheus",
            ),
        ],
    ),
    (
        "history",
        &[CLUSTER, AGENTS, "namespace output verbose html record"],
        &[
            ("nettrace history svc/jira --at 03:12 --launch", "why did it fail then?"),
            (
                "nettrace history --since 12h --html night.html --launch",
                "a night's failures and changes, as a page",
            ),
        ],
    ),
    (
        "policy",
        &[CLUSTER, AGENTS, "namespace output verbose html record"],
        &[
            ("nettrace policy -f policy.yaml --launch", "against the last day, where monitors run"),
            (
                "nettrace policy -f policy.yaml --duration 5m --launch",
                "without monitors, after observing for that long",
            ),
        ],
    ),
    (
        "explain",
        &[ANSWER],
        &[
            ("nettrace explain firewall", "what that cause means, and how to fix it"),
            ("nettrace explain jira.ntr --html jira.html", "the answer of a trace that had --record"),
        ],
    ),
    (
        "doctor",
        &[CLUSTER, AGENTS, "btf output"],
        &[("sudo nettrace doctor", "this node"), ("nettrace doctor --launch", "every node")],
    ),
    (
        "cleanup",
        &[CLUSTER, AGENTS, "output"],
        &[("sudo nettrace cleanup", "this node"), ("nettrace cleanup --via 'ssh {node} sudo'", "every node")],
    ),
    (
        "manifest",
        &["image agent_namespace output"],
        &[
            ("nettrace manifest | kubectl apply -f -", "install the agents"),
            ("nettrace manifest --image registry.example/busybox", "with an image from your registry"),
            (
                "nettrace manifest --monitor --image registry.example/nettrace",
                "agents that keep each node's history",
            ),
        ],
    ),
    (
        "completion",
        &[],
        &[
            ("nettrace completion bash >nettrace.bash", "a file for ~/.bashrc to source"),
            ("nettrace completion zsh >_nettrace", "a file for a directory in zsh's fpath"),
        ],
    ),
    (
        "agent",
        &[],
        &[
            ("nettrace svc jira --via 'ssh {node} sudo'", "runs it on each node"),
            ("nettrace svc jira --launch", "runs it in temporary pods"),
        ],
    ),
];

pub fn for_terminal() -> Command {
    let footer = format!("\n\n`{} COMMAND --help` shows a command's flags.\n{EXIT_STATUS}", program());
    let command = tailored_commands(Cli::command()).after_help(examples(OVERVIEW) + &footer);
    only_flags(command, &[])
}

/// The first page has every flag.
pub fn for_man_pages() -> Command {
    let command = tailored_commands(Cli::command().disable_help_subcommand(true));
    command.after_help(format!("{}\n\n{EXIT_STATUS}", examples(OVERVIEW)))
}

fn tailored_commands(command: Command) -> Command {
    let mut command = command.bin_name(program());
    // This copies the flags into each command.
    command.build();
    tailored(command, "")
}

fn tailored(command: Command, path: &str) -> Command {
    let command = match COMMANDS.iter().find(|(name, ..)| *name == path) {
        Some((_, flags, shown)) => only_flags(command, flags).after_help(examples(shown)),
        None => command,
    };
    let command = command.mut_args(|flag| reworded(flag, path));
    command.mut_subcommands(|each| {
        let path = format!("{path} {}", each.get_name());
        tailored(each, path.trim_start())
    })
}

fn only_flags(command: Command, groups: &[&str]) -> Command {
    command.mut_args(|flag| {
        let is_listed = groups.iter().flat_map(|group| group.split(' ')).any(|name| flag.get_id() == name);
        // Those that all commands share are the ones under a heading.
        let is_hidden = flag.get_help_heading().is_some() && !is_listed;
        flag.hide(is_hidden)
    })
}

/// For the flags whose meaning depends on the command.
fn reworded(flag: Arg, path: &str) -> Arg {
    match (flag.get_id().as_str(), path.split(' ').next().unwrap_or_default()) {
        ("count", "follow") => flag.help("End after N packets").help_heading(None),
        ("verbose", "follow") => flag.help("Print every journey, with every hop"),
        ("verbose", "check") => flag.help("List every Service, and every hop of a failing path"),
        ("output", "watch") => flag.help("text, json, or jsonl for one event a line"),
        ("output", "follow" | "doctor" | "cleanup" | "manifest" | "history" | "policy") => {
            flag.help("text or json")
        }
        ("verbose", "history" | "policy") => flag.help("Leave nothing out of the list"),
        ("namespace", "policy") => flag.help("The namespace of the policies that name none"),
        ("namespace", "check") => flag.help("Test only the Services of this namespace"),
        ("no_rule_trace", "watch" | "follow" | "monitor") => flag.help_heading("Agents"),
        _ => flag,
    }
}

fn examples(examples: &[Example]) -> String {
    let lines = examples.iter().map(|(line, purpose)| {
        format!("\n  # {purpose}\n  {}", line.replacen("nettrace ", &format!("{} ", program()), 1))
    });
    std::iter::once("Examples:".to_owned()).chain(lines).collect()
}

#[cfg(test)]
mod tests {
    use clap::Parser as _;

    use super::*;

    fn help(words: &str) -> String {
        let words = ["nettrace"].into_iter().chain(words.split_whitespace()).chain(["--help"]);
        super::super::spelling::parse(&words.map(Into::into).collect::<Vec<_>>()).err().unwrap().to_string()
    }

    #[test]
    fn each_command_describes_its_argument_and_has_examples_that_parse() {
        let root = Cli::command();
        for command in root.get_subcommands().filter(|each| !each.is_hide_set()) {
            let name = command.get_name();
            assert!(help(name).matches("\n  # ").count() >= 2, "{name} lacks examples");
            assert!(command.get_positionals().all(|argument| argument.get_help().is_some()), "{name}");
        }
        for (line, _) in COMMANDS.iter().flat_map(|(.., examples)| *examples) {
            let line = line.trim_start_matches("sudo ").split(['|', '>']).next().unwrap();
            assert!(Cli::try_parse_from(shlex::split(line).unwrap()).is_ok(), "{line}");
        }
        for name in COMMANDS.iter().flat_map(|(_, groups, _)| *groups).flat_map(|group| group.split(' ')) {
            assert!(root.get_arguments().any(|flag| flag.get_id() == name), "there is no flag {name}");
        }
    }

    #[test]
    fn a_flag_that_does_not_apply_is_not_shown_and_is_still_accepted() {
        assert!(help("svc").contains("--connect") && help("watch svc").contains("--duration"));
        for command in ["", "watch svc", "follow", "explain", "manifest"] {
            assert!(!help(command).contains("--connect"), "{command}");
        }
        assert!(Cli::try_parse_from(["nettrace", "manifest", "--connect"]).is_ok());
    }
}
