//! A Service's address that is translated wrongly, or not at all.

use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;

use crate::{
    case::{
        Case, pod_ranges,
        proposal::{Edits, Opens, Proposal},
    },
    dataplane::{NodeView, Problem},
    diagnose::{
        suspects::Suspect,
        translate::{
            TranslationFault, WrongRange,
            diverted::{self, Author, Diversion},
            local_policy::{self, NoLocalPod},
            missing::{Fate, Reason, Untranslated},
            shares::UnevenShares,
            stale::{Sender, Stale, StaleEntry, State},
        },
    },
    explain::{Words, inconclusive},
    journey::{Hop, HopKind, Journey, Origin, Translation, rules},
    model::{Aim, Pod, Service},
    words::{count, list, quote},
};

pub fn describe(case: &Case, journey: &Journey, fault: &TranslationFault) -> Words {
    match *fault {
        TranslationFault::Diverted(ref diversion) => diversion.describe(case, journey),
        TranslationFault::UntrackedReply(hop, ref exemptions) => {
            untracked_reply(case, journey, hop, exemptions)
        }
        TranslationFault::OtherReplySource { node, from } => other_reply_source(case, journey, node, from),
        TranslationFault::NoLocalPod(ref no_pod) => no_local_pod(case, journey, no_pod),
        TranslationFault::OutsideSourceRanges { service, client } => {
            source_ranges(case, journey, service, client)
        }
        TranslationFault::NoSuchPort => no_such_port(journey),
        TranslationFault::LoopbackNodePort(node) => loopback_node_port(case, journey, node),
        TranslationFault::StaleConntrack(ref stale) => stale.describe(case, journey),
        TranslationFault::StaleRules(ref stale) => stale.describe(case, journey),
        TranslationFault::StaleHostPort { hop, pod } => stale_host_port(case, journey, hop, pod),
        TranslationFault::Untranslated(ref untranslated) => untranslated.describe(case, journey),
        TranslationFault::FormerEndpoint(service) => {
            let summary = format!(
                "Packets for {} were lost, and that is not a ready endpoint of {}. A few such losses are normal while a pod \
                 starts or stops.",
                case.named(journey.destination()),
                service.full_name()
            );
            Words::note("former-endpoint", summary)
        }
        TranslationFault::Unmasqueraded(hop, ref markers) => unmasqueraded(case, journey, hop, markers),
        TranslationFault::WrongPodRange(ref range) => range.describe(case, journey),
    }
}

impl Diversion<'_> {
    fn describe(&self, case: &Case, journey: &Journey) -> Words {
        let after = self.hop.packet.flow;
        let backend = case.named(after.destination);
        let does = match self.hop.kind {
            HopKind::Translate(Translation::Dnat, before) => {
                format!("sends packets for {} to {backend}", case.named(before.destination))
            }
            _ => format!(
                "gives packets for {backend} the source {}, which that node does not have, so no reply comes back",
                after.source.ip()
            ),
        };
        let end = journey.has_failed().then(|| case.describe_end(journey));
        let rule = match &self.author {
            Author::Rule(rule) => rule,
            Author::Unnamed(setters) => {
                let words =
                    Words::on(self.hop.node, format!("something that is not the Service proxy {does}."))
                        .evidence(end)
                        .could_be("A program on one of its devices.", "`bpftool net` lists it.");
                return super::suspects::as_candidates(case, setters, words);
            }
        };
        let words = Words::on(
            self.hop.node,
            format!("a rule{} that is not the Service proxy's {does}.", case.inside(self.hop)),
        )
        .evidence([rule.to_string()])
        .evidence(end);
        match self.claimant {
            Some(pod) => words.advice(format!(
                "That is the rule for the hostPort of pod {}, and it should match only the node's own addresses. Upgrade \
                 the CNI's portmap plugin and recreate the pod, or give the hostPort a hostIP.",
                pod.full_name()
            )),
            None if diverted::leads_nowhere(case, journey) && journey.is_redirected_to_node(self.hop) => words.advice(format!(
                "Nothing listens on {backend}. If a proxy is meant to, start it. Otherwise remove that rule, in whatever writes it."
            )),
            None => words.advice("Remove that rule, or make it leave this traffic alone, in whatever writes it."),
        }
    }
}

fn untracked_reply(case: &Case, journey: &Journey, hop: &Hop, exemptions: &[Suspect]) -> Words {
    let what = format!(
        "conntrack{} does not match the replies from {} to their requests, so they are neither accepted nor translated back.",
        case.inside(hop),
        case.named(journey.destination())
    );
    let words = Words::on(hop.node, what)
        .evidence([case.describe_end(journey)])
        .evidence(rules::rule_behind(case.recording, journey.end()).map(|rule| rule.to_string()))
        .could_be(
            "Something on the way alters the replies, or the entries are flushed.",
            "`conntrack -E` there shows whether an entry lasts until its reply.",
        );
    super::suspects::as_candidates(case, exemptions, words)
}

fn other_reply_source(case: &Case, journey: &Journey, node: &str, from: SocketAddr) -> Words {
    let called = journey.destination();
    let what = format!(
        "the server on {called} answers from {}, the address of the device that its reply leaves by. The client does not \
         know that address, and discards the reply.",
        from.ip()
    );
    Words::on(node, what).evidence([case.describe_end(journey)]).advice(format!(
        "Bind the server to {}, and not to every address. Or have it answer from the address that was called, with \
         IP_PKTINFO.",
        called.ip()
    ))
}

fn no_local_pod(case: &Case, journey: &Journey, no_pod: &NoLocalPod) -> Words {
    let &NoLocalPod { service, node, field, .. } = no_pod;
    let name = service.full_name();
    let end = case.describe_end(journey);
    let answering = if no_pod.answering.is_empty() {
        "none of the traced nodes".to_owned()
    } else {
        list(&no_pod.answering)
    };
    let only_some = format!(
        "Service {name} has {field}: Local, so only the nodes that run one of its pods answer: {answering}."
    );
    let to_cluster = case
        .replacement(&service.namespace, "service", &service.name, &format!("/spec/{field}"), "Cluster")
        .opening(Opens::new(format!("Service {name}"), "its clients on every node"));
    match no_pod.reason {
        local_policy::Reason::OwnPodUnready(endpoint) => {
            Words::on(node, format!("Service {name} has {field}: Local, and its pod there is not ready, so that node's clients get no answer."))
                .evidence([format!("{} is not ready", case.named(endpoint.address)), end])
                .advice("Fix what keeps that pod from being ready; the network is not at fault.")
        }
        local_policy::Reason::EndpointWithoutNode(endpoint) => {
            Words::new(format!("Service {name} has {field}: Local, and its endpoints have no nodeName, so no node finds a local endpoint."))
                .evidence([format!("the EndpointSlice lists {} without a node", case.named(endpoint.address))])
                .advice(
                    "Have whatever writes the EndpointSlice fill in nodeName. Or let every node forward, though the pods \
                     then no longer see their clients' addresses:",
                )
                .run(case, [to_cluster])
        }
        local_policy::Reason::PodTakenForOutsider => {
            let what = format!(
                "the Service proxy treats its pods as outside clients, and drops their calls to {} since Service {name} \
                 has {field}: Local. Pods are meant to be exempt.",
                journey.probe.to
            );
            Words::on(node, what).evidence([end]).advice(
                "Tell kube-proxy how to know its pods: clusterCIDR, or a detectLocalMode that fits the CNI. Until then, \
                 have pods call the Service by its name.",
            )
        }
        local_policy::Reason::AskedAbout => {
            let cost = match journey.probe.aim {
                Aim::ClusterIp => "traffic then crosses nodes",
                _ => "the pods then no longer see their clients' addresses",
            };
            Words::new(only_some)
                .evidence([format!("{node} runs none of its pods"), end])
                .advice(format!("Send clients to those nodes, or run a pod on every node. Or let every node forward, though {cost}:"))
                .run(case, [to_cluster])
        }
        local_policy::Reason::Intended if journey.probe.aim != Aim::ClusterIp => {
            let nodes = case.cluster().nodes.iter().map(|node| node.name.as_str()).filter(|name| !no_pod.answering.contains(name));
            let failing = list(nodes.chain([node]));
            Words::note(
                "no-local-endpoints",
                format!("{only_some} Outside clients fail on {failing}. That is by design; with {field}: Cluster every node forwards."),
            )
        }
        local_policy::Reason::Intended => Words::note("no-local-endpoints", format!("{only_some} That is by design.")),
    }
}

fn source_ranges(case: &Case, journey: &Journey, service: &Service, client: IpAddr) -> Words {
    let name = service.full_name();
    let what = format!(
        "Service {name} admits only {} to its load balancer's address, through loadBalancerSourceRanges.",
        list(&service.source_ranges)
    );
    if !journey.probe.source.requested {
        return Words::note("source-ranges", format!("{what} That is by design."));
    }
    let ranges: Vec<IpNet> = service.source_ranges.iter().copied().chain([client.into()]).collect();
    let patch = case
        .replacement(&service.namespace, "service", &service.name, "/spec/loadBalancerSourceRanges", ranges)
        .opening(Opens::new(
            format!("the load balancer of Service {name}"),
            format!("{client}{}", case.whose(client)),
        ));
    Words::new(what)
        .evidence([case.describe_end(journey)])
        .advice(format!("If {client} should get in, add it:"))
        .run(case, [patch])
}

fn no_such_port(journey: &Journey) -> Words {
    let node = NodeView::at_end_of(journey);
    let to = journey.probe.to;
    Words::new(format!(
        "No Service has {} {to}, so {} turns its packets away.",
        journey.probe.protocol,
        node.service_proxy()
    ))
    .evidence(node.rule.map(|rule| rule.to_string()))
    .advice(format!(
        "Call the Service's port, and not its targetPort. `nettrace svc {}` finds the Service.",
        to.ip()
    ))
}

fn loopback_node_port(case: &Case, journey: &Journey, node: &str) -> Words {
    let to = journey.probe.to;
    let address = case.cluster().node(node).and_then(|node| node.addresses.first());
    let example = address.map_or(String::new(), |&address| {
        format!(", as in `nettrace addr {}`", quote(&SocketAddr::new(address, to.port()).to_string()))
    });
    let what = format!(
        "NodePort {} is not served on loopback, so nothing answers on {to}. Only kube-proxy's iptables mode \
         serves it there, over IPv4, and only with localhostNodePorts.",
        to.port()
    );
    Words::on(node, what)
        .evidence([case.describe_end(journey)])
        .advice(format!("Use the node's address{example}."))
}

impl StaleEntry<'_> {
    fn describe(&self, case: &Case, journey: &Journey) -> Words {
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
            .evidence(journey.drop().map(|_| case.describe_end(journey)))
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
    fn describe(&self, case: &Case, journey: &Journey) -> Words {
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
                        .advice(
                            "The CNI's agent there has stopped following the Service. Read its log, and \
                             restart it.",
                        ),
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
                fault(what).remedy(case, remedy).evidence([listed])
            }
        };
        words.evidence([case.describe_end(journey)]).evidence(node.evidence(journey))
    }
}

fn stale_host_port(case: &Case, journey: &Journey, hop: &Hop, pod: &Pod) -> Words {
    let what = format!(
        "a rule sends hostPort {} to {}, and not to pod {}, which has that port.",
        journey.probe.to.port(),
        case.named(hop.packet.flow.destination),
        pod.name
    );
    let words =
        Words::on(hop.node, what).evidence(case.translation(journey)).evidence([case.describe_end(journey)]);
    let node =
        NodeView { rule: rules::rule_behind(case.recording, hop), ..NodeView::of(case.recording, hop.node) };
    match node.rule.as_ref().map(|rule| node.remedy(case, &Problem::StaleHostPort(rule))) {
        Some(remedy) if !remedy.advice.is_empty() => words.remedy(case, remedy),
        _ => words.advice("Remove the rule that translates it, through whatever added it."),
    }
}

impl Untranslated<'_> {
    fn describe(&self, case: &Case, journey: &Journey) -> Words {
        let (node, to, name) = (self.node, journey.probe.to, self.service.full_name());
        let seen = match self.fate {
            Fate::LeftThrough(device) => {
                format!("the packet for {to} left {node} untranslated, through {device}")
            }
            Fate::RefusedByNode => {
                format!("the packet for {to} stayed untranslated, and {node} itself refused it")
            }
            Fate::Dropped => case.describe_end(journey),
        };
        let what = format!("nothing translates the addresses of Service {name} to a pod's.");
        let words = Words::on(node, what).evidence([seen]);
        let remedy = |problem| NodeView::of(case.recording, node).remedy(case, &problem);
        match &self.reason {
            Reason::LeftToProxy(proxy) => words.remedy(case, remedy(Problem::LeftToProxy(proxy))),
            Reason::UnregisteredAddress => words
                .evidence([format!("{} is not the address that {node} has registered", to.ip())])
                .remedy(case, remedy(Problem::UnregisteredNodePort)),
            Reason::Opaque { balancers, programs } => {
                let programs = programs.iter().map(|program| format!("the TC program {program}"));
                let handler = list(balancers.iter().cloned().chain(programs));
                words
                    .evidence([format!(
                        "Services on {node} are left to {handler}, whose tables cannot be read"
                    )])
                    .advice(
                        "That data path does not know the Service. Read the log of the CNI's agent there, \
                         and restart it.",
                    )
            }
            Reason::PerhapsExempt(exemptions) => {
                let proxy = NodeView::of(case.recording, node).service_proxy();
                let words = words
                    .evidence([format!(
                        "{node} has a rule for it, which a packet skips if it is not tracked, or is accepted earlier"
                    )])
                    .could_be(
                        format!("The jump to the chains of {proxy} is gone."),
                        format!("Restarting {proxy} there mends it."),
                    );
                super::suspects::as_candidates(case, exemptions, words)
            }
            &Reason::NotProgrammed { found, ref in_place_on, is_proxy_running } => {
                words.remedy(case, remedy(Problem::MissingServiceRules { found, is_proxy_running })).evidence(
                    (!in_place_on.is_empty())
                        .then(|| format!("the rules are in place on {}", list(in_place_on))),
                )
            }
        }
    }
}

impl WrongRange<'_> {
    fn describe(&self, case: &Case, journey: &Journey) -> Words {
        let &Self { node, configured, client, is_pod } = self;
        let (far, backend) = (journey.last_of_request(), journey.destination());
        let actual = pod_ranges::actual_range(case, backend.ip());
        let mistake = if is_pod {
            "masquerades pods as if they were outsiders"
        } else {
            "treats the node as a pod and does not masquerade it"
        };
        let remedy =
            NodeView::of(case.recording, node).remedy(case, &Problem::WrongPodRange { configured, actual });
        let what = format!(
            "{}, but the pods are in {actual}. It {mistake}, and the reply cannot get back.",
            remedy.detail
        );
        Words::on(node, what)
            .evidence([
                format!(
                    "the request from {client} reached {} with the source {}",
                    far.node,
                    far.packet.flow.source.ip()
                ),
                case.describe_end(journey),
            ])
            .evidence(
                (journey.origin() == Origin::Sent)
                    .then(|| format!("the same client reaches {} directly", case.named(backend))),
            )
            .remedy(case, remedy)
    }
}

fn unmasqueraded(case: &Case, journey: &Journey, hop: &Hop, markers: &[Suspect]) -> Words {
    let to = journey.probe.to;
    let what = if journey.last_of_request().node == hop.node {
        format!(
            "a pod's calls to {to} are sent back to it without being masqueraded, so it discards them as its own."
        )
    } else {
        format!(
            "calls to {to} are sent on to another node's pod without being masqueraded, so their replies do not come back that way."
        )
    };
    let proxy = NodeView::of(case.recording, hop.node).service_proxy();
    let words = Words::on(hop.node, what).evidence(case.translation(journey)).evidence([case.describe_end(journey)]).could_be(
                format!("The masquerading rule of {proxy} is gone, or something else has cleared the mark that it goes by."),
                "The rule's counter in the nat table does not grow with a try.",
            );
    super::suspects::as_candidates(case, markers, words)
}

pub fn uneven_shares(case: &Case, shares: &UnevenShares) -> Words {
    let UnevenShares { frontend, favoured, calls, is_steady } = shares;
    let total: u32 = calls.values().sum();
    let what = format!(
        "{} of {total} calls to {} go to {}, where each of {} backends should get an equal share.",
        calls[favoured],
        frontend.address,
        case.named(*favoured),
        calls.len()
    );
    if !is_steady {
        return Words::new(format!(
            "On {}, {what} A backend may have come or gone meanwhile.",
            frontend.node
        ))
        .next(inconclusive::again(case, "-v"));
    }
    Words::on(frontend.node, what)
        .evidence(calls.iter().map(|(&backend, count)| format!("{} got {count}", case.named(backend))))
        .could_be(
            "Another NAT rule takes some calls before the Service proxy's rules do.",
            "With `-v`, the dnat hop of a probe to that backend names a rule that is not the proxy's.",
        )
        .could_be("The proxy's own rules have the wrong odds.", "That hop names the proxy's rule.")
}
