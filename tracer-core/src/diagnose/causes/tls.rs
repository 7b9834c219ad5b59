//! The connection opens, and the TLS handshake fails.

use super::{Cause, CauseRule, Hypothesis, Of};
use crate::{
    diagnose::later_steps::Fetch,
    model::{HttpFailure, Stage},
};

pub const RULE: CauseRule = CauseRule::of_steps(Of(Cause::Tls), |steps| {
    let own = steps.fetches().filter(|fetch| !fetch.is_behind_controller());
    own.filter_map(|fetch| Some(fetch.conclusion(describe(steps, &fetch)?))).collect()
});

fn describe(steps: &super::LaterSteps, fetch: &Fetch) -> Option<Hypothesis> {
    let Some((Stage::Tls, failure)) = &fetch.result.failure else { return None };
    let (host, routing) = (&fetch.request.url.host, fetch.case.recording.steps.routing.as_ref());
    let of_controller = routing.and_then(|routing| routing.rules.first()).map_or(String::new(), |rule| {
        format!(
            " A controller shows a certificate of its own unless the TLS settings for {} name this host and \
             a Secret that exists.",
            rule.object
        )
    });
    let advice = match failure {
        HttpFailure::WrongName(_) => format!(
            "Give the server a certificate for {host}, or call it by a name that this one \
             has.{of_controller}"
        ),
        HttpFailure::Expired(_) => "Renew the certificate, and have the server load it. If that date is \
                                    still to come, set the client's clock."
            .to_owned(),
        HttpFailure::NotYetValid(_) => {
            "Check the clocks of the client's node and of whatever issued the certificate.".to_owned()
        }
        HttpFailure::Untrusted => format!(
            "Have the server send its whole chain, or give the client the authority that signed it. If the \
             application has that authority already, name it with --cacert.{of_controller}"
        ),
        HttpFailure::Error(_) if let Some(advice) = super::http_error::skipped_balancer(steps) => advice,
        HttpFailure::Error(_) => "Check that this port speaks TLS 1.2 or 1.3. A firewall that reads the server's name can also end a \
                                  handshake."
            .to_owned(),
        HttpFailure::TimedOut | HttpFailure::Refused(_) | HttpFailure::NotSent(_) => return None,
    };
    let server = if fetch.request.is_proxied {
        "the server behind the proxy".to_owned()
    } else {
        fetch.server_in_words()
    };
    let what = format!("TLS for {host} fails at {server}: {failure}. The connection itself opens.");
    let trust = fetch.result.trust.as_ref().filter(|_| *failure == HttpFailure::Untrusted);
    let hypothesis = Hypothesis::elsewhere(Cause::Tls, what)
        .key(failure)
        .involving(fetch.node())
        .evidence([fetch.describe()]);
    Some(
        hypothesis
            .evidence(trust.map(|trust| format!("the authorities are those of {trust}")))
            .advice(advice),
    )
}
