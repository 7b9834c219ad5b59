//! A full queue, a dead proxy, and a server that resets or ignores its clients.

use super::not_listening;
use crate::{
    case::{Case, routing::sysctl},
    diagnose::socket::{ESTABLISHED_TIMEOUT, ResetSender, SocketFault},
    explain::Words,
    journey::{Hop, Journey, redirects::Redirect, rules},
    model::{Listener, Protocol},
    words::list,
};

/// The time-out that kube-proxy sets, in seconds.
const USUAL_TIMEOUT: u64 = 86_400;

pub fn describe(case: &Case, journey: &Journey, fault: &SocketFault) -> Words {
    match *fault {
        SocketFault::NotListening(listeners) => not_listening::describe(case, journey, listeners),
        SocketFault::OwnAddress => {
            let summary = format!(
                "The calls of {} to its own address {} skip its proxy, and are refused. Other clients go through the proxy.",
                journey.probe.source.label(),
                journey.probe.to
            );
            Words::note("own-address", summary)
        }
        SocketFault::FullQueue { listener, .. } => full_queue(case, journey, listener),
        SocketFault::NoProxy(redirect) => no_proxy(case, journey, redirect),
        SocketFault::NothingBehindProxy(redirect) => nothing_behind_proxy(case, journey, redirect),
        SocketFault::Silent => silent(case, journey),
        SocketFault::Reset { first, sender } => reset(case, first, sender),
        SocketFault::Forgotten { hop, seconds } => forgotten(case, journey, hop, seconds),
    }
}

fn full_queue(case: &Case, journey: &Journey, listener: &Listener) -> Words {
    let server = listener
        .process
        .as_ref()
        .map_or("the server".to_owned(), |process| format!("{} (pid {})", process.name, process.pid));
    let what = format!(
        "the server on {} does not accept connections, and its queue is full, so the kernel ignores new ones.",
        case.named(journey.destination())
    );
    let queue = format!(
        "{} connections wait for {server}, and the limit is {}",
        listener.queued, listener.queue_limit
    );
    Words::on(journey.last_of_request().node, what).evidence([queue]).advice(
        "The server hangs or is overloaded; the network is not at fault. Restart it, or add replicas. If it is only slow \
         in bursts, raise its listen backlog and net.core.somaxconn.",
    )
}

fn no_proxy(case: &Case, journey: &Journey, redirect: Redirect) -> Words {
    let rule = if journey.dropped_by_netfilter() {
        rules::prime_suspect(case.recording, journey.end()).map(|rule| rule.to_string())
    } else {
        redirect.rule(case.recording).map(|(rule, _)| rule)
    };
    let (port, inside) = (redirect.proxy.port(), case.inside(journey.end()));
    let which = if redirect.is_outbound { "outgoing" } else { "incoming" };
    let traffic = if journey.probe.protocol == Protocol::Tcp { "connections" } else { "datagrams" };
    let what = if journey.mesh_tunnel(journey.end()).is_some() {
        format!("the mesh sends its calls to the proxy on port {port}{inside}, and nothing listens there.")
    } else {
        format!(
            "the firewall{inside} redirects {which} {traffic} to a proxy on port {port}, and nothing listens there."
        )
    };
    let advice = if redirect.is_outbound {
        "Get the sidecar running, or the mesh's proxy on that node. If an init \
         container makes this call, run the proxy as a native sidecar, which starts before it, or have the \
         mesh leave out that port."
    } else {
        "Get the sidecar running, or the mesh's proxy on that node. If the pod \
         has left the mesh, recreate it, which removes the redirect. The Service's ports are not at fault."
    };
    Words::on(redirect.node, what).evidence(rule).advice(advice)
}

fn nothing_behind_proxy(case: &Case, journey: &Journey, redirect: Redirect) -> Words {
    let recording = case.recording;
    let what = format!(
        "nothing{} listens on TCP {}. The proxy on {} there accepts every connection, so the probes say ok, but real \
         clients get a reset or a 503.",
        case.inside(journey.last_of_request()),
        redirect.called,
        redirect.proxy_in_words(recording)
    );
    let listeners = recording.listeners(redirect.node, redirect.netns).into_iter().flatten();
    let sockets =
        list(listeners.filter(|each| each.protocol == journey.probe.protocol).map(not_listening::described));
    Words::on(redirect.node, what)
        .evidence(redirect.rule(recording).map(|(rule, _)| rule))
        .evidence([format!("TCP sockets that do listen there: {sockets}")])
        .advice(format!(
            "Get the application listening on port {}. If it uses another port, make that the \
             Service's targetPort.",
            redirect.called.port()
        ))
}

fn silent(case: &Case, journey: &Journey) -> Words {
    let (to, node) = (journey.destination(), journey.end().node);
    let what = format!(
        "the backend {} accepts connections and takes requests, and answers none. The Service's other \
         backends answer.",
        case.named(to)
    );
    Words::on(node, what)
        .evidence([format!("data of several clients got to {to}, and for three seconds none left it")])
        .advice(
            "The network delivers the requests, so the application hangs or is very slow. Restart it. A readiness probe that makes a real request would take it out of the Service.",
        )
}

fn reset(case: &Case, first: &Hop, sender: ResetSender) -> Words {
    const IN_BETWEEN: &str =
        "A firewall, NAT gateway or load balancer on the way ends idle or long connections.";
    const BY_AGE: &str =
        "The resets come at one age or idle time. Then raise its time-out, or send keep-alives.";
    let node = first.node;
    let server = case.named(first.packet.flow.source);
    let client = case.named(first.packet.flow.destination);
    match sender {
        ResetSender::Server => Words::on(node, format!("the server on {server} resets open connections."))
            .evidence([format!("the reset for {client} came from the server's own host")])
            .could_be("The server exits or is killed.", "Its process or pod restarts at those times.")
            .could_be(
                "It closes connections before it has read all that was sent.",
                "The resets come at one age, or after one amount of data.",
            ),
        ResetSender::Middlebox { servers_node } => {
            Words::new(format!("Something between {servers_node} and {node} resets open connections, using the address of {server}."))
                .evidence([format!("the reset for {client} reached {node}, and never left {servers_node}")])
                .could_be(IN_BETWEEN, BY_AGE)
                .could_be("A firewall on the way objects to what is sent.", "Its log has these connections.")
        }
        ResetSender::Outside => {
            Words::new(format!("Open connections to {server} are reset from outside the cluster, by that server or by something on the way."))
                .evidence([format!("the reset for {client} came in on {node}")])
                .could_be("That server closes them.", "Its log has these connections.")
                .could_be(IN_BETWEEN, BY_AGE)
        }
    }
}

fn forgotten(case: &Case, journey: &Journey, hop: &Hop, seconds: u64) -> Words {
    let flow = journey.hops[0].packet.flow;
    let what = format!(
        "conntrack forgets a connection after {seconds} s without a packet. The next packet is translated \
         as if it were new, so {} does not recognise the connection and resets it.",
        case.named(flow.source)
    );
    Words::on(hop.node, what)
        .evidence([
            format!("on {}, nf_conntrack_tcp_timeout_established is {seconds}", hop.node),
            format!(
                "the server had no socket for {}, and {} translates that connection",
                flow.destination, hop.node
            ),
        ])
        .advice(
            "Raise the time-out, here and in whatever sets it, such as kube-proxy's \
             conntrack.tcpEstablishedTimeout. Or have the clients send keep-alives more often.",
        )
        .run(case, [sysctl(ESTABLISHED_TIMEOUT, USUAL_TIMEOUT).inside(case, hop.node, hop.netns)])
}
