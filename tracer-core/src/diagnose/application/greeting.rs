//! A server speaks first, and a client that calls it through a pod's proxy hears nothing.

use itertools::Itertools as _;

use crate::{
    diagnose::{Blame, Cause, Standing},
    journey::redirects::Redirect,
    model::Purpose,
    path::{Fetch, LaterSteps, fetches, proxies},
};

pub struct WithheldGreeting<'a> {
    pub through: Fetch<'a>,
    pub direct: Fetch<'a>,
    /// The server's, the client's, or both.
    pub proxies: Vec<Redirect<'a>>,
}

pub fn check<'a>(steps: &LaterSteps<'a>, through: Fetch<'a>) -> Option<WithheldGreeting<'a>> {
    let Purpose::Greeting { server, is_direct: false } = through.request.purpose else { return None };
    if through.result.bytes > 0 || !through.journey.outcome.is_success() {
        return None;
    }
    let direct = fetches(steps.parts).find(|each| {
        each.request.purpose == Purpose::Greeting { server, is_direct: true } && each.result.bytes > 0
    })?;
    let cases = steps.parts.iter().map(|part| &part.case).chain([steps.whole]);
    let handshakes = cases
        .flat_map(|case| &case.journeys)
        .filter(|each| each.probe.source == through.journey.probe.source);
    let proxies =
        handshakes.flat_map(proxies::skipped).filter(|proxy| proxy.called == server).unique().collect_vec();
    (!proxies.is_empty()).then_some(WithheldGreeting { through, direct, proxies })
}

impl<'a> WithheldGreeting<'a> {
    /// A mesh may well turn away a source that we chose, and that is not in it.
    pub fn blame(&self) -> Blame<'a> {
        let proxy = self.proxies[0];
        let blame = Blame::on(proxy.node, Cause::Sidecar)
            .key(("greeting", proxy.called.port()))
            .of_server(proxy.called);
        if self.through.journey.probe.source.requested {
            blame.proven_if(self.proxies.len() == 1)
        } else {
            blame.standing(Standing::Unclear)
        }
    }
}
