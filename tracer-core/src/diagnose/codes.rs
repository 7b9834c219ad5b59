//! The kinds of fault.

use serde::Serialize;

/// The codes are fixed. Each has an entry in `docs/causes.md`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[cfg_attr(test, derive(clap::ValueEnum))]
#[serde(rename_all = "kebab-case")]
pub enum Cause {
    BadChecksum,
    BpfDrop,
    BridgeNetfilterOff,
    CidrMismatch,
    CidrOverlap,
    ConnectionReset,
    ConntrackClash,
    ConntrackFull,
    Firewall,
    ForwardingOff,
    HairpinOff,
    KernelDrop,
    LinkDown,
    LinkMisconfigured,
    ListenQueueFull,
    LostBetweenNodes,
    Misrouted,
    MissingServiceRules,
    Mtu,
    NeighbourTableFull,
    NeighbourUnreachable,
    NetworkPolicy,
    NoEndpoints,
    NoLocalEndpoints,
    NoRoute,
    NotListening,
    OverlayMisconfigured,
    RpFilter,
    StaleConntrack,
    StaleServiceRules,
    WrongNodeAddress,
    DnsMisconfigured,
    DnsNameUnknown,
    DnsServer,
    DnsUpstream,
    BlockedOutside,
    DuplicateAddress,
    HttpError,
    NoMasquerade,
    NotAnnounced,
    RouteMisconfigured,
    Sidecar,
    Tls,
    CniAgent,
    PacketLoss,
    Slow,
    SilentBackend,
    AsymmetricRoute,
    ConntrackExpired,
    StaleNeighbour,
    StaleEndpoint,
    WrongReplySource,
    UnevenShares,
    NoSuchService,
    NoSuchPort,
    PodNotRunning,
    ConnectionStalled,
    DeletedPod,
    FileLimit,
    PortsExhausted,
    SourceChanged,
}

impl Cause {
    pub const fn is_kube_proxys(self) -> bool {
        matches!(self, Self::MissingServiceRules | Self::StaleServiceRules)
    }

    /// Whether its fix may be to restart kube-proxy or the CNI's agent.
    pub const fn involves_an_agent(self) -> bool {
        self.is_kube_proxys()
            || matches!(
                self,
                Self::CniAgent
                    | Self::Misrouted
                    | Self::NoMasquerade
                    | Self::NoRoute
                    | Self::OverlayMisconfigured
                    | Self::WrongNodeAddress
            )
    }

    pub fn code(self) -> String {
        crate::words::code(&self)
    }
}
