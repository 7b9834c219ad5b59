//! Rules and conntrack entries that translate as the Service once was.

use crate::{
    case::{
        Case,
        proposal::{Edits, Proposal},
    },
    dataplane::{NodeView, Problem},
    diagnose::translate::stale::{Sender, Stale, StaleEntry, State},
    explain::Words,
    journey::{Hop, Journey, rules},
    model::Pod,
    words::{count, list},
};

impl StaleEntry<'_> {
    pub(super) fn describe(&self, case: &Case) -> Words {
        let &Self { service, node, entry, .. } = self;
        let proxy = NodeView::of(case.recording, node).service_proxy();
        let (name, frontend, backend) = (service.full_name(), entry.frontend, entry.backend);
        let what = if backend == frontend {
            format!(
                "an old conntrack entry keeps a client's packets for {name} from being translated at all."
            )
        } else {
            format!(
                "an old conntrack entry still sends a client's packets for {name} to {backend}, which is no \
                 longer its endpoint."
            )
        };
        let family = if frontend.is_ipv6() { " -f ipv6" } else { "" };
        Words::on(node, format!("{what} New clients are not affected."))
            .evidence([
                format!(
                    "{node} has the entry UDP {} -> {frontend}, with replies from {backend}",
                    case.named(entry.client)
                ),
                format!(
                    "its rules now send to {}",
                    list(self.backends.iter().map(|&backend| case.named(backend)))
                ),
            ])
            .advice(format!(
                "The entry lasts for as long as the client keeps sending from that port. {proxy} should \
                 have removed it when the endpoint went. Remove it:"
            ))
            .run(
                case,
                [Proposal::repair(
                    Edits::Cache,
                    format!(
                        "conntrack -D{family} -p udp --orig-dst {} --orig-port-dst {} --reply-src {}",
                        frontend.ip(),
                        frontend.port(),
                        backend.ip()
                    ),
                )],
            )
    }
}

impl Stale<'_> {
    pub(super) fn describe(&self, case: &Case, journey: &Journey) -> Words {
        let (node, name) = (NodeView::of(case.recording, self.node), self.service.full_name());
        let outdated = format!("{}'s rules are out of date: they", node.service_proxy());
        let fault = |what: String| Words::on(self.node, what);
        let listed =
            format!("the API lists {}", list(self.port.serving().map(|each| case.named(each.address))));
        let words = match self.state {
            State::OldBackend { backend, ref sender, better_informed, .. } => {
                let stale = |what: &str| {
                    fault(format!("{what} {name} to {backend}, which is no longer its endpoint."))
                };
                let words = match sender {
                    Sender::LeftOver(rule) => {
                        let tool = rule.backend();
                        stale(&format!(
                            "kube-proxy has rules in two back ends. Those in {tool} are left over from an \
                             earlier mode, come first, and send"
                        ))
                        .advice(format!(
                            "A restart does not remove them. Delete the KUBE- chains of {tool}, and the \
                             rules that jump to them, or reboot the node."
                        ))
                    }
                    Sender::Rules => {
                        let (what, remedy) = node.stale_sender(case, backend);
                        stale(&what).remedy(case, remedy)
                    }
                    Sender::KeptServer(real) => {
                        stale("a client that uses a source port again makes IPVS send")
                            .evidence([format!(
                                "IPVS keeps the real server {backend} with weight {} for {}, and \
                                 net.ipv4.vs.conn_reuse_mode is 0",
                                real.weight,
                                count(real.connections as usize, "connection")
                            )])
                            .remedy(case, node.remedy(case, &Problem::ReusedPorts))
                    }
                    Sender::Opaque => stale(&format!("{} still sends", list(node.opaque_balancers())))
                        .advice("The CNI's agent there has stopped following the Service. Restart it."),
                };
                let current = better_informed.map_or(listed, |(other, to)| {
                    format!("{other} sends it to {to} instead, and gets an answer")
                });
                words.evidence(case.translation(journey)).evidence([current])
            }
            State::NoBackends => {
                let current = if self.service.from_rules {
                    "other nodes have endpoints for it".to_owned()
                } else {
                    listed
                };
                fault(format!("{outdated} refuse connections to {name} as having no endpoints."))
                    .remedy(case, node.remedy(case, &Problem::StaleServiceRules))
                    .evidence([current])
            }
            State::LocalPodOverlooked => {
                let remedy = node.remedy(case, &Problem::LocalPodOverlooked);
                let what = format!(
                    "{outdated} drop connections to {name} as having no pod on this node. {}",
                    remedy.detail
                );
                fault(what.trim_end().to_owned()).remedy(case, remedy).evidence([listed])
            }
        };
        words.evidence(node.evidence(journey))
    }
}

pub fn stale_host_port(case: &Case, journey: &Journey, hop: &Hop, pod: &Pod) -> Words {
    let what = format!(
        "a rule sends hostPort {} to {}, and not to pod {}, which has that port.",
        journey.probe.to.port(),
        case.named(hop.packet.flow.destination),
        pod.name
    );
    let words = Words::on(hop.node, what).evidence(case.translation(journey));
    let node =
        NodeView { rule: rules::rule_behind(case.recording, hop), ..NodeView::of(case.recording, hop.node) };
    match node.rule.as_ref().map(|rule| node.remedy(case, &Problem::StaleHostPort(rule))) {
        Some(remedy) if !remedy.advice.is_empty() => words.remedy(case, remedy),
        _ => words.advice("Remove the rule that translates it, through whatever added it."),
    }
}
