//! What a data plane is asked to mend, and the answer.

use std::net::IpAddr;

use ipnet::IpNet;

use crate::{
    case::proposal::Proposal,
    journey::{Journey, rules::NamedRule},
    model::AttachedProgram,
};

pub enum Problem<'p> {
    /// The Service rules no longer follow the API.
    StaleServiceRules,
    /// They have no local backend, though the node runs one.
    LocalPodOverlooked,
    /// IPVS sends a client that uses a port again to a server that has been removed.
    ReusedPorts,
    /// `is_proxy_running` if it has written rules, on this node or on another.
    MissingServiceRules {
        found: Option<ServiceRules>,
        is_proxy_running: bool,
    },
    /// The Service is labelled as this proxy's.
    LeftToProxy(&'p str),
    /// A NodePort was called at an address that the node has not registered.
    UnregisteredNodePort,
    /// The proxy takes `configured` for the pods' range.
    WrongPodRange {
        configured: IpNet,
        actual: IpNet,
    },
    ConntrackFull,
    FirewallDrop(&'p Journey<'p>, &'p NamedRule<'p>),
    RefusedInConnect,
    /// One of these dropped it.
    ProgramDrop(&'p [&'p AttachedProgram]),
    SwitchDrop(&'p Journey<'p>),
    /// Tunnels lead to an address that several nodes have.
    SharedTunnelAddress,
    /// The node announces a wrong address to the others. With the right one, if that is known.
    WrongAnnouncedAddress(Option<IpNet>),
    /// The pod's packets leave for this outside address with its own.
    Unmasqueraded {
        pod: IpAddr,
        to: IpAddr,
    },
    /// This rule sends a hostPort to a pod that is gone.
    StaleHostPort(&'p NamedRule<'p>),
}

/// What a node has of a Service that it did not translate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ServiceRules {
    /// A rule that the packet did not get to.
    Unreached,
    OnlyForOthers,
    NoneAtAll,
}

#[derive(Debug, Default)]
pub struct Remedy {
    /// What is wrong in the data plane's own terms, for the problems whose summary quotes that.
    pub detail: String,
    pub evidence: Vec<String>,
    pub advice: String,
    pub commands: Vec<Proposal>,
    /// Why it has no command, in sentences, where the reader would expect one.
    pub withheld: Option<String>,
}

impl Remedy {
    pub(super) fn advice(advice: impl Into<String>) -> Self {
        Self { advice: advice.into(), ..Self::default() }
    }

    pub(super) fn withheld(advice: impl Into<String>, why: impl Into<String>) -> Self {
        Self { withheld: Some(why.into()), ..Self::advice(advice) }
    }
}
