//! What a command is to test, besides the target and the sources in its recording. A task may hold secrets, and is
//! never recorded.

use std::time::Duration;

use itertools::Itertools as _;

use super::{calls::Audience, check::CheckTask};
use crate::{
    model::{DnsSetup, Expected, IngressName, Pod, Routing, Service},
    target::TypedUrl,
};

pub enum Task {
    Trace(Box<TraceTask>),
    Check(CheckTask),
    /// The whole trace inside `app` that has been begun.
    Dependency(Box<TraceTask>),
}

#[derive(Default)]
pub struct TraceTask {
    /// The names that the sources are to resolve. It has no clients yet.
    pub dns: Option<DnsSetup>,
    pub routes: Routes,
    pub url: Option<TypedUrl>,
    /// `None` for a trace that stops at the handshake.
    pub request: Option<RequestOptions>,
    pub timeout: Duration,
    pub is_dry_run: bool,
}

/// What the flags of `request` say, besides the headers and the authorities.
#[derive(Clone)]
pub struct RequestOptions {
    pub expected: Expected,
    pub is_head: bool,
    pub is_insecure: bool,
    pub audience: Audience,
}

/// The Ingresses and HTTPRoutes that a call may meet.
#[derive(Clone, Default)]
pub struct Routes {
    pub matching: Vec<Route>,
    /// Every address that some controller serves.
    pub addresses: Vec<String>,
    /// Why some could not be read, as a clause.
    pub unread: Option<String>,
    pub is_looked_up: bool,
}

/// One controller's rules for the call.
#[derive(Clone)]
pub struct Route {
    /// Its `controller` is filled in once the call has shown which pods answer.
    pub routing: Routing,
    pub backends: Vec<(IngressName, Service)>,
    /// The controller's, by the addresses in the objects' status.
    pub service: Option<Service>,
    pub pods: Vec<Pod>,
}

impl Routes {
    /// Those whose nodes are worth an agent.
    pub fn services(&self) -> impl Iterator<Item = &Service> {
        self.matching
            .iter()
            .flat_map(|route| route.service.iter().chain(route.backends.iter().map(|(_, service)| service)))
    }

    pub fn pods(&self) -> impl Iterator<Item = &Pod> {
        self.matching.iter().flat_map(|route| &route.pods)
    }
}

impl Route {
    /// The addresses and host names at which its controller serves it.
    pub(super) fn addresses(&self) -> impl Iterator<Item = &String> {
        self.routing.rules.iter().flat_map(|rule| &rule.addresses).unique()
    }

    pub(super) fn serves(&self, address: &str) -> bool {
        self.addresses().any(|own| own == address)
    }

    pub(super) fn names_host(&self) -> bool {
        self.routing.rules.iter().any(|rule| !rule.hosts.is_empty())
    }
}
