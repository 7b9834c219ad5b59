//! The flags of `request`. No error about them quotes a header.

use std::{fs::File, io::Read as _, path::PathBuf};

use anyhow::{Context as _, Result, ensure};
use clap::Args;
use http::{HeaderName, HeaderValue};
use nettrace_core::{
    model::Expected,
    plan::{RequestOptions, calls::Audience},
    secret::Secret,
    target::Call,
};
use rustls::pki_types::{CertificateDer, pem::PemObject as _};

use crate::flags::Flags;

/// A request waits for answers and then for repeats, and probes come before both.
pub const TIMEOUT: std::time::Duration = std::time::Duration::from_secs(20);

const MAX_BUNDLE_MIB: u64 = 1;

#[derive(Args)]
pub struct RequestArguments {
    /// An http:// or https:// URL. The response's body is never shown or recorded
    url: Secret,
    /// The status codes that count as success, such as 200,3xx [default: those below 500]
    #[arg(long, value_name = "CODES")]
    expect: Option<Expected>,
    /// Send HEAD in place of GET
    #[arg(short = 'I', long)]
    head: bool,
    /// Add a header, as 'Name: value'. It is never shown or recorded. Repeatable
    #[arg(short = 'H', long, value_name = "HEADER")]
    header: Vec<Secret>,
    /// Also send the query and the headers straight to each backend and controller pod, unencrypted if its port is
    #[arg(long)]
    secrets_to_backends: bool,
    /// Trust only these authorities, in PEM. The default is the source's own bundle
    #[arg(long, value_name = "FILE")]
    cacert: Option<PathBuf>,
    /// Accept any certificate
    #[arg(short = 'k', long, conflicts_with = "cacert")]
    insecure: bool,
}

impl RequestArguments {
    pub fn read(&self, flags: &Flags) -> Result<(Call, RequestOptions)> {
        ensure!(!flags.payload, "request keeps no body and no header, so --payload does not go with it");
        let mut call = Call::request(self.url.expose())?;
        let url = call.url.as_mut().context("it is not a URL")?;
        url.is_head = self.head;
        let private = &mut url.private;
        let given: Vec<(String, Secret)> =
            (1..).zip(&self.header).map(|(number, text)| header(number, text)).collect::<Result<_>>()?;
        // As with curl, a header wins over the URL's user.
        private.headers.retain(|(name, _)| !given.iter().any(|(own, _)| own == name));
        private.headers.extend(given);
        private.authorities = self
            .cacert
            .as_ref()
            .map(|path| authorities(path).with_context(|| format!("--cacert {}", path.display())))
            .transpose()?;
        Ok((
            call,
            RequestOptions {
                expected: self.expect.clone().unwrap_or_default(),
                is_head: self.head,
                is_insecure: self.insecure,
                audience: if self.secrets_to_backends { Audience::Everyone } else { Audience::Front },
            },
        ))
    }
}

fn header(number: usize, text: &Secret) -> Result<(String, Secret)> {
    let valid = text
        .expose()
        .split_once(':')
        .map(|(name, value)| (name.trim().to_lowercase(), Secret::from(value.trim())))
        .filter(|(name, value)| {
            name.parse::<HeaderName>().is_ok() && value.expose().parse::<HeaderValue>().is_ok()
        });
    valid.with_context(|| format!("header {number} is not of the form 'Name: value', on one line"))
}

/// Only its certificates, since a file may hold a key beside them.
fn authorities(path: &PathBuf) -> Result<String> {
    use base64::{Engine as _, prelude::BASE64_STANDARD};
    let mut bytes = Vec::new();
    File::open(path)?.take((MAX_BUNDLE_MIB << 20) + 1).read_to_end(&mut bytes)?;
    ensure!(
        bytes.len() as u64 <= MAX_BUNDLE_MIB << 20,
        "it is larger than the limit of {MAX_BUNDLE_MIB} MiB"
    );
    let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
    let pem = |der: CertificateDer| {
        format!("-----BEGIN CERTIFICATE-----\n{}\n-----END CERTIFICATE-----\n", BASE64_STANDARD.encode(der))
    };
    let found: String = CertificateDer::pem_slice_iter(text).flatten().map(pem).collect();
    ensure!(
        !found.is_empty(),
        "it holds no certificate in PEM, which begins with -----BEGIN CERTIFICATE-----"
    );
    Ok(found)
}
