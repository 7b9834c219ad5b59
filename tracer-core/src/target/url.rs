//! URLs, with the parts that may be secret set apart.

use anyhow::{Context as _, Result, ensure};
use base64::{Engine as _, prelude::BASE64_STANDARD};
use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};

use super::{Call, Pasted, Target, schemes, typed::Typed};
use crate::{
    model::{Private, Protocol, Url},
    secret::Secret,
};

/// What a browser would encode of a pasted URL.
const UNSAFE: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'<').add(b'>').add(b'`');

#[derive(Clone, Debug, PartialEq)]
pub struct TypedUrl {
    pub url: Url,
    pub private: Private,
    /// The request is HEAD, and not GET.
    pub is_head: bool,
}

impl TypedUrl {
    /// `None` unless it is an HTTP or HTTPS URL with a port number or none.
    pub(super) fn of(pasted: &Pasted) -> Option<Self> {
        let scheme = pasted.scheme.as_deref().filter(|scheme| schemes::is_web(scheme))?;
        let target = Typed::of(pasted, &[]).and_then(Target::at_port).ok()?;
        let Target::Address { host, port, protocol: Protocol::Tcp } = target else { return None };
        let path = if pasted.path.is_empty() { "/".to_owned() } else { encoded(&pasted.path) };
        let authorization = pasted.login.as_ref().map(|login| basic_authorization(login.expose()));
        Some(Self {
            url: Url { is_tls: scheme == "https", host, port, path },
            private: Private {
                query: pasted.query.as_ref().map(|query| encoded(query.expose()).into()),
                headers: authorization.map(|value| ("authorization".to_owned(), value)).into_iter().collect(),
                authorities: None,
            },
            is_head: false,
        })
    }
}

fn encoded(text: &str) -> String {
    utf8_percent_encode(text, UNSAFE).to_string()
}

/// The header's value for a URL's `USER[:PASSWORD]`.
pub fn basic_authorization(login: &str) -> Secret {
    let mut pair: Vec<u8> = percent_decode_str(login).collect();
    if !login.contains(':') {
        pair.push(b':');
    }
    format!("Basic {}", BASE64_STANDARD.encode(pair)).into()
}

impl Call {
    /// For `request`. Without a scheme it is HTTP, or HTTPS on port 443.
    pub fn request(text: &str) -> Result<Self> {
        let pasted = Pasted::url(text)?;
        ensure!(
            pasted.scheme.as_deref().is_some_and(schemes::is_web),
            "request speaks only http:// and https://. `nettrace addr` tests the handshake of any other protocol"
        );
        let target = Target::at_port(Typed::of(&pasted, &[])?)?;
        let url = TypedUrl::of(&pasted).context("a URL's port is a number, as in http://shop:8080/")?;
        Ok(Self { target, name: None, url: Some(url), is_proxy_url: false })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> TypedUrl {
        Call::request(text).unwrap().url.unwrap()
    }

    #[test]
    fn a_url_keeps_its_paths_case_and_sets_its_secrets_apart() {
        let typed = read(" HTTPS://ann:p%40ss@Shop.Example:8443/Cart/a b?token=T#top ");
        assert_eq!(typed.url.to_string(), "https://shop.example:8443/Cart/a%20b");
        assert_eq!(typed.private.query, Some("?token=T".into()));
        assert_eq!(typed.private.headers, [("authorization".to_owned(), "Basic YW5uOnBAc3M=".into())]);
        assert!(!format!("{typed:?}").contains("token"));
    }

    #[test]
    fn a_scheme_and_a_path_may_be_left_out() {
        for (text, whole) in [
            ("shop.example", "http://shop.example/"),
            ("shop.example:443/a", "https://shop.example/a"),
            ("shop.example/?next=http://other", "http://shop.example/"),
            ("'https://Bücher.example:/a;jsessionid=1'", "https://xn--bcher-kva.example/a"),
            ("https://registry.example:8443/@scope/name", "https://registry.example:8443/@scope/name"),
            ("http://shop.example/users/ann@corp.example", "http://shop.example/users/ann@corp.example"),
            ("ann:x@shop:81/find?mail=ann@corp.example", "http://shop:81/find"),
            ("http://[fd00::1]:81", "http://[fd00::1]:81/"),
            ("http://jira.prod.svc:8082?x", "http://jira.prod.svc:8082/"),
        ] {
            assert_eq!(read(text).url.to_string(), whole);
        }
    }

    #[test]
    fn what_is_no_http_url_is_refused_with_the_reason() {
        for (text, words) in [
            ("redis://db:6379", "only http://"),
            ("http://", "no host"),
            ("http://a:web", "not a port number"),
        ] {
            let error = Call::request(text).unwrap_err().to_string();
            assert!(error.contains(words), "{text}: {error}");
        }
    }
}
