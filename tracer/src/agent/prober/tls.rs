//! The TLS of a real request: whom it trusts, and what is wrong with a certificate.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, UNIX_EPOCH},
};

use anyhow::{Context as _, Result};
use nettrace_core::model::{HttpFailure, HttpRequest};
use rustls::{
    CertificateError, ClientConfig, Error, SignatureScheme,
    client::ResolvesClientCert,
    pki_types::{CertificateDer, UnixTime, pem::PemObject as _},
    sign::CertifiedKey,
};

use crate::{
    agent::{clients, node_files, process_files},
    certificates::Verifier,
};

/// Where Debian and Alpine, Red Hat, and SUSE keep the authorities.
const BUNDLES: [&str; 3] =
    ["/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem"];

/// Offers no client certificate, and remembers whether the server asked for one.
#[derive(Debug, Default)]
pub struct NoClientCertificate {
    was_asked_for: AtomicBool,
}

impl ResolvesClientCert for NoClientCertificate {
    fn resolve(&self, _: &[&[u8]], _: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        self.was_asked_for.store(true, Ordering::Relaxed);
        None
    }

    fn has_certs(&self) -> bool {
        false
    }
}

impl NoClientCertificate {
    /// A server that hangs up after asking for a certificate may well serve the real client, which has one.
    pub fn excuse(&self, failure: HttpFailure) -> HttpFailure {
        if matches!(failure, HttpFailure::Error(_)) && self.was_asked_for.load(Ordering::Relaxed) {
            HttpFailure::NotSent("the server asks for a client certificate, and nettrace has none".to_owned())
        } else {
            failure
        }
    }
}

/// With the origin of the authorities in words.
pub fn config(
    request: &HttpRequest,
    identity: Arc<NoClientCertificate>,
) -> Result<(ClientConfig, Option<String>)> {
    #[expect(deprecated, reason = "kube uses ring, and a second provider would make its choice ambiguous")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let (pem, origin) = request.checks_certificate.then(|| authorities(request)).transpose()?.unzip();
    let trusted = pem.map(|pem| CertificateDer::pem_slice_iter(pem.as_bytes()).flatten().collect());
    let verifier = Verifier::new(trusted, provider.clone())?;
    let builder = ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
    let mut config = builder
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier))
        .with_client_cert_resolver(identity);
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    Ok((config, origin))
}

/// Those of `--cacert`, else the client's own, else its node's.
fn authorities(request: &HttpRequest) -> Result<(String, String)> {
    if let Some(given) = request.private.authorities.clone() {
        return Ok((given, "--cacert".to_owned()));
    }
    let own = clients::processes(&request.files)
        .ok()
        .filter(|all| !all.is_empty())
        .map(|all| (clients::root(&all), "the client's"));
    let roots = own.into_iter().chain([(node_files::path("/"), "the node's")]);
    let found = itertools::iproduct!(roots, BUNDLES).find_map(|((root, whose), path)| {
        Some((process_files::read(&root, path).ok()?, format!("{whose} {path}")))
    });
    found.context(
        "neither the client nor its node has a bundle of certificate authorities, so name one with --cacert",
    )
}

pub fn failure(error: &io::Error) -> HttpFailure {
    const MAX_NAMES: usize = 20;
    // The formatter stops at the year 9999.
    const LATEST: u64 = 253_402_300_799;
    let date = |time: &UnixTime| {
        humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_secs(time.as_secs().min(LATEST)))
            .to_string()
    };
    // webpki writes each as `DnsName("a.example")` or `IpAddress(10.0.0.1)`.
    let bare = |name: &String| {
        name.split_once('(').map_or(name.as_str(), |(_, rest)| rest).trim_matches(['"', ')']).to_owned()
    };
    match error.get_ref().and_then(|inner| inner.downcast_ref()) {
        Some(Error::InvalidCertificate(CertificateError::NotValidForNameContext { presented, .. })) => {
            HttpFailure::WrongName(presented.iter().take(MAX_NAMES).map(bare).collect())
        }
        Some(Error::InvalidCertificate(CertificateError::ExpiredContext { not_after, .. })) => {
            HttpFailure::Expired(date(not_after))
        }
        Some(Error::InvalidCertificate(CertificateError::NotValidYetContext { not_before, .. })) => {
            HttpFailure::NotYetValid(date(not_before))
        }
        Some(Error::InvalidCertificate(CertificateError::UnknownIssuer | CertificateError::BadSignature)) => {
            HttpFailure::Untrusted
        }
        Some(Error::InvalidMessage(_)) => HttpFailure::Error("its answer is not TLS".to_owned()),
        _ => HttpFailure::Error(error.to_string()),
    }
}
