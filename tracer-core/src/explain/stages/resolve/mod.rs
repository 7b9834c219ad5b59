//! Lookups that fail: at the client's resolver, at a server, or at its upstream.

mod on_the_way;
mod resolver;
mod server;
mod unknown_name;
mod upstream;

use crate::{diagnose::resolve::LookupFault, explain::Words, path::DnsStep};

pub fn describe(step: &DnsStep, fault: &LookupFault) -> Words {
    match fault {
        LookupFault::Resolver(resolution, mistake) => resolver::describe(step, resolution, mistake),
        LookupFault::OnTheWay(resolution, refusal) => on_the_way::describe(step, resolution, refusal),
        LookupFault::Server(check, fault) => server::describe(step, check, fault),
        LookupFault::UnknownName(resolution, unknown) => unknown.describe(step, resolution),
        LookupFault::Upstream(check, exchange, state) => upstream::describe(step, check, exchange, *state),
        LookupFault::UpstreamsDiffer { check, knowing, denying } => {
            upstream::differing(check, knowing, denying)
        }
    }
}
