//! Writes the container image as an OCI archive, with no container engine.
//!
//! It holds nettrace, its small agent and `busybox`: agent pods wait in a shell, and a debug pod is of more use with one.

use std::{
    fs::{self, File},
    io::Write as _,
    path::{Path, PathBuf},
};

use anyhow::{Context as _, Result};
use flate2::{Compression, write::GzEncoder};
use serde_json::{Value, json};
use sha2::{Digest as _, Sha256};
use tar::{Builder, EntryType, Header};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const APPLETS: &str =
    "cat chmod chroot env grep gzip head ip ls mktemp nc nsenter nslookup ping ps rm sh sleep tar uname wget";

pub struct Variant {
    pub architecture: &'static str,
    pub nettrace: PathBuf,
    pub agent: PathBuf,
    /// The root of Debian's unpacked package.
    pub busybox: PathBuf,
}

pub fn write(path: &Path, variants: &[Variant]) -> Result<()> {
    let mut archive = Builder::new(File::create(path)?);
    let mut manifests = Vec::new();
    for variant in variants {
        let layer = layer(variant)?;
        let mut compressed = GzEncoder::new(Vec::new(), Compression::default());
        compressed.write_all(&layer)?;
        let platform = json!({"architecture": variant.architecture, "os": "linux"});
        let config = json!({
            "architecture": variant.architecture, "os": "linux",
            "config": {"Env": ["PATH=/bin"], "Entrypoint": ["nettrace"]},
            "rootfs": {"type": "layers", "diff_ids": [digest(&layer)]},
        });
        let manifest = json!({
            "schemaVersion": 2, "mediaType": media_type("manifest.v1+json"),
            "config": blob(&mut archive, "config.v1+json", config.to_string().as_bytes())?,
            "layers": [blob(&mut archive, "layer.v1.tar+gzip", &compressed.finish()?)?],
        });
        let mut descriptor = blob(&mut archive, "manifest.v1+json", manifest.to_string().as_bytes())?;
        descriptor["platform"] = platform;
        manifests.push(descriptor);
    }
    let index = |manifests: &[Value]| {
        json!({"schemaVersion": 2, "mediaType": media_type("index.v1+json"), "manifests": manifests})
            .to_string()
    };
    let mut image = blob(&mut archive, "index.v1+json", index(&manifests).as_bytes())?;
    image["annotations"] = json!({
        "org.opencontainers.image.ref.name": VERSION,
        "io.containerd.image.name": format!("localhost/nettrace:{VERSION}"),
    });
    add(&mut archive, "index.json", 0o644, index(&[image]).as_bytes())?;
    add(&mut archive, "oci-layout", 0o644, br#"{"imageLayoutVersion": "1.0.0"}"#)?;
    Ok(archive.finish()?)
}

fn layer(variant: &Variant) -> Result<Vec<u8>> {
    let mut layer = Builder::new(Vec::new());
    for (directory, mode) in [("bin", 0o755), ("licenses", 0o755), ("tmp", 0o1777)] {
        layer.append_data(&mut header(EntryType::Directory, mode, 0), directory, std::io::empty())?;
    }
    let files = [
        ("bin/nettrace", 0o755, variant.nettrace.clone()),
        ("bin/nettrace-agent", 0o755, variant.agent.clone()),
        ("bin/busybox", 0o755, variant.busybox.join("bin/busybox")),
        ("licenses/busybox", 0o644, variant.busybox.join("usr/share/doc/busybox-static/copyright")),
    ];
    add(&mut layer, "licenses/nettrace", 0o644, include_bytes!("../../LICENSE"))?;
    for (name, mode, path) in files {
        add(
            &mut layer,
            name,
            mode,
            &fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?,
        )?;
    }
    for applet in APPLETS.split(' ') {
        layer.append_link(&mut header(EntryType::Symlink, 0o777, 0), format!("bin/{applet}"), "busybox")?;
    }
    Ok(layer.into_inner()?)
}

/// Returns its descriptor.
fn blob(archive: &mut Builder<File>, kind: &str, bytes: &[u8]) -> Result<Value> {
    let digest = digest(bytes);
    add(archive, &format!("blobs/{}", digest.replace(':', "/")), 0o644, bytes)?;
    Ok(json!({"mediaType": media_type(kind), "digest": digest, "size": bytes.len()}))
}

fn add(archive: &mut Builder<impl std::io::Write>, name: &str, mode: u32, bytes: &[u8]) -> Result<()> {
    Ok(archive.append_data(&mut header(EntryType::Regular, mode, bytes.len()), name, bytes)?)
}

/// Root's, and with no time, so that the same binaries give the same image.
fn header(kind: EntryType, mode: u32, size: usize) -> Header {
    let mut header = Header::new_ustar();
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_size(size as u64);
    header.set_uid(0);
    header.set_gid(0);
    header
}

fn media_type(kind: &str) -> String {
    format!("application/vnd.oci.image.{kind}")
}

fn digest(bytes: &[u8]) -> String {
    format!("sha256:{:x}", Sha256::digest(bytes))
}
