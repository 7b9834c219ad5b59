//! What real sockets show: a client without ports, a server that accepts nothing, a stall.

use std::{net::SocketAddr, time::Duration};

use crate::{
    case::{
        Case,
        dependencies::{Client, Dependency, State},
        proposal::Proposal,
    },
    diagnose::connections::{CallsFault, ConnectionFault, RECEIVE_BUFFERS},
    explain::Words,
    model::{Backlog, CallFailure, LookupFailure, PortUse, ServerProcess, SourceChange},
    recording::Mode,
    words::{count, list, quote, time},
};

/// Linux's own.
const USUAL_PORTS: (u16, u16) = (32_768, 60_999);
/// A shorter silence is no reason for anything to forget a connection.
const SHORTEST_IDLE_TIME: Duration = Duration::from_secs(1);

pub fn describe(case: &Case, fault: &ConnectionFault) -> Words {
    match *fault {
        ConnectionFault::NotAccepting(node, backlog) => not_accepting(case, node, backlog),
        ConnectionFault::SmallWindow { client, window, own, usual } => {
            small_window(case, client, window, own, usual)
        }
        ConnectionFault::Calls(ref dependency, ref fault) => {
            let words = match *fault {
                CallsFault::NoPorts(client, ports) => no_ports(case, dependency, client, ports),
                CallsFault::SourceChanged(node, change) => source_changed(dependency, node, change),
                CallsFault::DeletedPod(server) => deleted_pod(case, dependency, server),
                CallsFault::DeletedService(server) => deleted_service(case, dependency, server),
                CallsFault::Stalled => stalled(dependency),
                CallsFault::Silent { is_inside } => silent(dependency, is_inside),
                CallsFault::UnknownName => unknown_name(case, dependency),
                CallsFault::Unexplained => return unexplained(case, dependency),
            };
            words.evidence((dependency.failed() > 0).then(|| failures(case, dependency)))
        }
    }
}

fn client_name(case: &Case, (node, netns): Client) -> String {
    case.pod_at(node, netns).unwrap_or_else(|| node.to_owned())
}

/// "pod app-0 (curl)".
fn callers(case: &Case, dependency: &Dependency) -> String {
    let clients = list(dependency.troubled_clients().into_iter().map(|client| client_name(case, client)));
    match &dependency.processes()[..] {
        [] => clients,
        processes => format!("{clients} ({})", processes.join(", ")),
    }
}

/// "3 of 14 connections from pod app-0 (curl) to redis:6379 were refused, over 9.5 s".
fn failures(case: &Case, dependency: &Dependency) -> String {
    let (to, from) = (&dependency.to, callers(case, dependency));
    let (failed, all) = (dependency.failed(), dependency.attempts());
    let lasting = dependency.period().filter(|period| period.length() >= Duration::from_secs(1));
    let lasting = lasting.map_or(String::new(), |period| format!(", over {}", time(period.length())));
    let outcome = match dependency.state() {
        State::Unresolved(failure) => {
            let outcome = match failure {
                LookupFailure::Unknown => "got NXDOMAIN".to_owned(),
                LookupFailure::Error(code) => format!("got {code}"),
                LookupFailure::Unanswered => "got no answer".to_owned(),
            };
            return format!("{failed} of {all} lookups of {to} by {from} {outcome}{lasting}");
        }
        State::Failing(_) if to.ends_with("/udp") => {
            return format!("datagrams from {from} to {to} drew {}{lasting}", count(failed, "ICMP error"));
        }
        State::Failing(CallFailure::NoPort) => "found no free port (EADDRNOTAVAIL)",
        State::Failing(CallFailure::Refused) => "were refused",
        State::Failing(CallFailure::Unreachable) => "found it unreachable",
        State::Failing(CallFailure::TimedOut) => "timed out in the handshake",
        State::Failing(CallFailure::Stalled) => "stalled",
        State::Failing(CallFailure::Reset) => "were reset",
        State::Failing(CallFailure::Closed) => "were closed without an answer",
        State::Failing(CallFailure::Unanswered) => "were given up without an answer",
        _ => "failed",
    };
    format!("{failed} of {all} real connections from {from} to {to} {outcome}{lasting}")
}

/// The command that traces the call from the client that fares worst.
fn trace_command(case: &Case, dependency: &Dependency) -> Option<String> {
    let (node, netns) = *dependency.troubled_clients().first()?;
    let host = case.recording.host(node)?;
    let from = match host.pods.iter().find(|pod| pod.id == netns) {
        Some(pod) => format!(
            "pod/{}",
            pod.addresses().find_map(|own| case.cluster().pod_with(own.addr()))?.full_name()
        ),
        None => format!("node/{node}"),
    };
    // A name from the wire could pass for a flag.
    let target = dependency.target().filter(|_| !dependency.to.starts_with('-'))?;
    Some(format!("nettrace {target} --from {}{}", quote(&from), case.setup.reach().unwrap_or_default()))
}

fn unexplained(case: &Case, dependency: &Dependency) -> Words {
    if dependency.state() == State::Waiting {
        return Words::new(format!(
            "A request from {} to {} is unanswered, and so far nothing else was answered. A long poll looks like \
             that, and so does a server that hangs. Observe for longer than the client waits.",
            callers(case, dependency),
            dependency.to
        ));
    }
    let failures = failures(case, dependency);
    let was_traced = case.setup.mode == Mode::Trace
        || case.recording.sealed.iter().any(|each| each.title.as_ref() == Some(&dependency.to));
    if !was_traced {
        let why = if case.setup.mode == Mode::Watch {
            "their packets showed no cause"
        } else {
            "that was not traced"
        };
        let words = Words::new(format!("{failures}, and {why}."));
        return trace_command(case, dependency).into_iter().fold(words, Words::next);
    }
    let words =
        Words::new(format!("{failures}, and no probe showed a cause. A watch follows the real packets."));
    let watch = dependency.worst_calls().and(dependency.target());
    let reach = case.setup.reach().unwrap_or_default();
    watch.map(|target| format!("nettrace watch {target}{reach}")).into_iter().fold(words, Words::next)
}

fn no_ports(case: &Case, dependency: &Dependency, (node, netns): Client, ports: PortUse) -> Words {
    let PortUse { first, last, open, time_wait } = ports;
    let what = format!(
        "{} has no source port left for calls to {}, so connect() fails with EADDRNOTAVAIL.",
        client_name(case, (node, netns)),
        dependency.to
    );
    let size = u32::from(last.saturating_sub(first)) + 1;
    let holders = Some(dependency.processes()).filter(|all| !all.is_empty());
    let evidence = [
        format!("its net.ipv4.ip_local_port_range is {first} to {last}, which is {}", count(size, "port")),
        format!(
            "toward that server, {open} are held by open connections{} and {time_wait} by TIME_WAIT",
            holders.map_or(String::new(), |processes| format!(" of {}", list(processes)))
        ),
    ];
    let advice = match () {
        () if open.saturating_add(time_wait) < size / 2 => {
            "The other ports are bound, or listed in net.ipv4.ip_local_reserved_ports. Free them."
        }
        () if open > time_wait => {
            "Have the client close the connections that it no longer uses, or pool fewer."
        }
        () => "Have the client keep its connections open and use them again.",
    };
    let (usual_first, usual_last) = USUAL_PORTS;
    let setting = format!("net.ipv4.ip_local_port_range={} {}", first.min(usual_first), last.max(usual_last));
    let widening = Proposal::setting(format!("sysctl -w {}", quote(&setting))).inside(case, node, netns);
    Words::on(node, what).evidence(evidence).advice(advice).stopgap(
        case,
        "The range is also narrower than Linux's own. Widen it, here and in whatever sets it:",
        (last.saturating_sub(first) < usual_last - usual_first).then_some(widening),
    )
}

fn source_changed(
    dependency: &Dependency,
    node: &str,
    SourceChange { before, after }: SourceChange,
) -> Words {
    let what = format!(
        "the source address of open connections to {} changed in mid-connection, so the server no longer knew them.",
        dependency.to
    );
    let now = match after {
        Some(after) => format!("the same connection then left as {after}"),
        None => "has since lost that address, and their conntrack entries".to_owned(),
    };
    Words::on(node, what).evidence([format!("{node} translated their source to {before}, and {now}")]).advice(format!(
        "New connections are not affected, and the server is not at fault. Keep whatever manages the node's \
         addresses and NAT from taking {before} away while connections use it."
    ))
}

fn deleted_pod(case: &Case, dependency: &Dependency, server: SocketAddr) -> Words {
    let what = format!("Calls from {} go to {server}, which no pod has any more.", callers(case, dependency));
    let node = case.node_of(server.ip()).unwrap_or("a node");
    Words::new(what)
        .evidence([format!("{} is in the pod range of {node}, and neither the API nor that node knows it", server.ip())])
        .advice(
            "The client keeps a pod's address after the pod has gone. Have it call the Service, or follow the \
             Service's endpoints. If it does, and is only late, give the server's pods a preStop sleep that outlasts \
             that delay.",
        )
}

fn deleted_service(case: &Case, dependency: &Dependency, server: SocketAddr) -> Words {
    Words::new(format!("Calls from {} go to {server}, which no Service has any more.", callers(case, dependency)))
        .evidence([format!(
            "{} is in the range of the ClusterIPs, and the API lists no Service with it",
            server.ip()
        )])
        .advice(
            "If the Service was deleted by mistake, create it again with that clusterIP. If it has a new address, \
             restart the client, which keeps the old one from a lookup or from its environment.",
        )
}

fn stalled(dependency: &Dependency) -> Words {
    const FORGOTTEN: &str =
        "A NAT gateway, load balancer or firewall on the way silently forgets idle connections.";
    const GONE: &str = "The server's machine has gone, or has moved.";
    let idle = dependency.calls.iter().filter_map(|(_, calls)| calls.idle_before_stall).min();
    let idle = idle.filter(|&idle| idle >= SHORTEST_IDLE_TIME);
    let symptom = if dependency.sum(|calls| calls.retransmits) > 0 {
        "data is retransmitted and never acknowledged"
    } else {
        "a part of the answer never arrives"
    };
    let after = idle.map_or(String::new(), |idle| format!(", after {:.0} s idle", idle.as_secs_f64()));
    let what = format!("On open connections to {}, {symptom}{after}.", dependency.to);
    let words = Words::new(what);
    match idle {
        Some(idle) => words.could_be(
            FORGOTTEN,
            format!(
                "New connections work, and keep-alives well under {:.0} s apart end the stalls.",
                idle.as_secs_f64()
            ),
        ),
        None => words.could_be(
            "Something on the way drops large packets, or packets for what they hold.",
            "The stalls come at the same point of each exchange.",
        ),
    }
    .could_be(GONE, "All its connections stall at one moment.")
}

fn silent(dependency: &Dependency, is_inside: bool) -> Words {
    let words = Words::new(format!("{} accepts connections and answers nothing.", dependency.to))
        .evidence(["each request was acknowledged, and nothing followed".to_owned()]);
    if is_inside {
        return words.advice(
            "The server hangs, or is slower than its clients wait for. Restart it, or mend what it waits for itself. \
             A readiness probe that makes a real request would take it out of its Service.",
        );
    }
    words
        .could_be(
            "The server hangs, or is slower than its clients wait for.",
            "Clients on other networks get no answer either.",
        )
        .could_be(
            "Its answers are too large for a link on the way.",
            "`nettrace request URL` asks again with smaller segments.",
        )
}

fn unknown_name(case: &Case, dependency: &Dependency) -> Words {
    let trace = trace_command(case, dependency);
    Words::new(format!("The name {} does not exist, with any search domain or with none.", dependency.to))
        .advice(format!(
            "Create the Service or the record, or correct the name in the client.{}",
            trace.map_or(String::new(), |command| format!(
                " `{command}` lists the Services that it may mean."
            ))
        ))
}

fn not_accepting(case: &Case, node: &str, backlog: &Backlog) -> Words {
    let server = case.named(backlog.server);
    let queue = format!(
        "{} in its accept queue, the oldest for {}",
        count(backlog.waiting, "connection"),
        time(backlog.longest_wait)
    );
    if let Some(holder) = backlog.holder.as_ref().filter(|holder| holder.is_out_of_files()) {
        return out_of_files(case, node, &server, holder, queue);
    }
    let process = backlog.holder.as_ref().map(|ServerProcess { process, is_stopped, .. }| {
        let state = if *is_stopped { "is stopped" } else { "does not call accept()" };
        format!("{} (pid {}) {state}", process.name, process.pid)
    });
    let what = format!("the server on {server} takes no connection. Only its kernel answers the handshakes.");
    Words::on(node, what).evidence([queue]).evidence(process).advice(
        "The server hangs or is overloaded; the network is not at fault. Restart it, or add replicas. A readiness \
         probe that makes a real request would take it out of its Service.",
    )
}

fn out_of_files(case: &Case, node: &str, server: &str, holder: &ServerProcess, queue: String) -> Words {
    const FEWEST_FILES: u64 = 1024;
    let ServerProcess { process, open_files, file_limit, hard_file_limit, .. } = holder;
    let what =
        format!("the server on {server} is at its limit of open files, so it cannot accept connections.");
    let files = format!(
        "{} (pid {}) has {open_files} files open, and may have {file_limit}",
        process.name, process.pid
    );
    let raised = file_limit.saturating_mul(2).max(FEWEST_FILES);
    let raising = format!("prlimit --pid {} --nofile={raised}:{}", process.pid, raised.max(*hard_file_limit));
    Words::on(node, what)
        .evidence([queue, files])
        .advice("If the server leaks files or connections, mend that. Otherwise raise its limit where it is started. Until then:")
        .run(case, [Proposal::setting(raising)])
}

fn small_window(case: &Case, (node, netns): Client, window: u32, own: &str, usual: &str) -> Words {
    let name = RECEIVE_BUFFERS.replace('/', ".");
    let what = format!(
        "transfers to {} are limited by its receive window, which its {name} keeps small.",
        client_name(case, (node, netns))
    );
    let setting = Proposal::setting(format!("sysctl -w {}", quote(&format!("{name}={usual}"))));
    Words::on(node, what)
        .evidence([
            format!("it offers a window of {window} bytes, so it gets at most that in each round trip"),
            format!("its {name} is {own}, and its siblings' is {usual}"),
        ])
        .advice("Restore the setting, here and in whatever sets it. Only new connections gain from that.")
        .run(case, [setting.inside(case, node, netns)])
}
