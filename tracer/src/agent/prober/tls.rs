//! The TLS of a real request: whom it trusts, and what is wrong with a certificate.

use std::{
    io,
    sync::Arc,
    time::{Duration, UNIX_EPOCH},
};

use anyhow::{Context as _, Result};
use nettrace_core::model::{HttpFailure, HttpRequest};
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
    client::WebPkiServerVerifier,
    client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    crypto::CryptoProvider,
    pki_types::{CertificateDer, ServerName, UnixTime, pem::PemObject as _},
};

use crate::agent::{clients, node_files, process_files};

/// Where Debian and Alpine, Red Hat, and SUSE keep the authorities.
const BUNDLES: [&str; 3] =
    ["/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem"];

/// With the origin of the authorities in words.
pub fn config(request: &HttpRequest) -> Result<(ClientConfig, Option<String>)> {
    #[expect(deprecated, reason = "kube uses ring, and a second provider would make its choice ambiguous")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let (pem, origin) = request.checks_certificate.then(|| authorities(request)).transpose()?.unzip();
    let trusted: Vec<CertificateDer> =
        pem.iter().flat_map(|pem| CertificateDer::pem_slice_iter(pem.as_bytes())).flatten().collect();
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(trusted.iter().cloned());
    let usual =
        pem.map(|_| WebPkiServerVerifier::builder_with_provider(roots.into(), provider.clone()).build());
    let verifier = Verifier { usual: usual.transpose()?, trusted, provider: provider.clone() };
    let builder = ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
    let mut config =
        builder.dangerous().with_custom_certificate_verifier(Arc::new(verifier)).with_no_client_auth();
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    Ok((config, origin))
}

/// Those of `--cacert`, else the client's own, else its node's.
fn authorities(request: &HttpRequest) -> Result<(String, String)> {
    if let Some(given) = request.private.as_ref().and_then(|private| private.authorities.clone()) {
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

#[derive(Debug)]
struct Verifier {
    /// `None` under `--insecure`.
    usual: Option<Arc<WebPkiServerVerifier>>,
    trusted: Vec<CertificateDer<'static>>,
    provider: Arc<CryptoProvider>,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer,
        chain: &[CertificateDer],
        name: &ServerName,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let Some(usual) = &self.usual else { return Ok(ServerCertVerified::assertion()) };
        match usual.verify_server_cert(certificate, chain, name, ocsp, now) {
            // `openssl req -x509` makes a certificate that is its own authority. curl and Go take one that they
            // were told to trust, and webpki refuses it once it has checked the dates.
            Err(Error::InvalidCertificate(CertificateError::Other(other)))
                if other.0.downcast_ref() == Some(&webpki::Error::CaUsedAsEndEntity) =>
            {
                if !self.trusted.contains(certificate) {
                    return Err(CertificateError::UnknownIssuer.into());
                }
                rustls::client::verify_server_name(&certificate.try_into()?, name)
                    .map(|()| ServerCertVerified::assertion())
            }
            result => result,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let check =
            |usual: &Arc<WebPkiServerVerifier>| usual.verify_tls12_signature(message, certificate, signed);
        self.usual.as_ref().map_or(Ok(HandshakeSignatureValid::assertion()), check)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let check =
            |usual: &Arc<WebPkiServerVerifier>| usual.verify_tls13_signature(message, certificate, signed);
        self.usual.as_ref().map_or(Ok(HandshakeSignatureValid::assertion()), check)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.provider.signature_verification_algorithms.supported_schemes()
    }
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
