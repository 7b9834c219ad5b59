//! Where only a site's HTTP proxy may go out, images are pulled through it and pods know nothing of it.

use super::words::Words;
use crate::{
    journey::{Journey, needs::http_proxies},
    model::{Fact, HttpProxy},
};

/// Adds to the account of blocked egress that the runtime has a proxy, or that the client has one.
pub fn mention(journey: &Journey, words: Words) -> Words {
    let source = &journey.probe.source;
    let read = |query| match journey.recording.fact(&source.host, &query)? {
        Fact::HttpProxy(proxy) => Some(proxy.as_ref()),
        _ => None,
    };
    let setting = |proxy: &HttpProxy| format!("{}={proxy}", proxy.variable);
    let who = source.label();
    match http_proxies(journey).map(|queries| queries.map(read)) {
        Some([Some(None), Some(Some(proxy))]) => words
            .evidence([format!(
                "{} on {} has {}, and {who} has no proxy for this address",
                proxy.process,
                source.host,
                setting(proxy)
            )])
            .advising_first(&format!(
                "This site seems to let traffic out only through the proxy {proxy}. Give the client {} too, \
                 with the cluster's own ranges and names in NO_PROXY. Otherwise:",
                proxy.variable
            )),
        Some([Some(Some(proxy)), _]) => words
            .evidence([format!("{who} has {}, which the probes did not use", setting(proxy))])
            .advising_first(
                "An HTTP client there goes through its proxy, which `nettrace request URL` tests. For any \
                 other client:",
            ),
        _ => words,
    }
}
