//! Checks a server's certificate as curl and kubectl do.

use std::sync::Arc;

use anyhow::Result;
use rustls::{
    CertificateError, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
    client::WebPkiServerVerifier,
    client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    crypto::CryptoProvider,
    pki_types::{CertificateDer, ServerName, UnixTime},
};

#[derive(Debug)]
pub struct Verifier {
    /// `None` under `--insecure`.
    usual: Option<Arc<WebPkiServerVerifier>>,
    trusted: Vec<CertificateDer<'static>>,
    provider: Arc<CryptoProvider>,
}

impl Verifier {
    /// With `None` it takes any certificate.
    pub fn new(trusted: Option<Vec<CertificateDer<'static>>>, provider: Arc<CryptoProvider>) -> Result<Self> {
        let usual = trusted.as_ref().map(|trusted| {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(trusted.iter().cloned());
            WebPkiServerVerifier::builder_with_provider(roots.into(), provider.clone()).build()
        });
        Ok(Self { usual: usual.transpose()?, trusted: trusted.unwrap_or_default(), provider })
    }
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
            // They also take a trusted one that some other authority has signed.
            Err(Error::InvalidCertificate(CertificateError::UnknownIssuer))
                if self.trusted.contains(certificate) =>
            {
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
