//! etcd, `CoreDNS`, Traefik and the Kubernetes programs that the lab runs.

use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, bail, ensure};
use sha2::{Digest as _, Sha256};
use xshell::{Shell, cmd};

use crate::{cache, has_program};

const KUBERNETES: &str = "1.34.3";
const ETCD: &str = "3.6.5";
/// The only release that conda-forge has.
const COREDNS: &str = "1.8.4";
const TRAEFIK: &str = "3.6.12";
pub const PROGRAMS: [&str; 7] = [
    "kube-apiserver",
    "kube-controller-manager",
    "kube-proxy",
    "kube-scheduler",
    "kubeadm",
    "kubectl",
    "kubelet",
];

/// The directory that holds them.
pub fn provide(sh: &Shell) -> Result<PathBuf> {
    let prefix = cache(sh)?.join("kubernetes");
    let bin = prefix.join("bin");
    if !PROGRAMS.iter().chain(&["etcd"]).all(|name| bin.join(name).is_file()) {
        install(sh, &prefix)?;
    }
    if !bin.join("coredns").is_file() {
        install_one(sh, &bin, ("coredns", COREDNS), || {
            download_coredns(sh, &bin, "https://github.com/coredns/coredns/releases/download")
        })?;
    }
    if !bin.join("traefik").is_file() {
        install_one(sh, &bin, ("traefik", TRAEFIK), || {
            download_traefik(sh, &bin, "https://github.com/traefik/traefik/releases/download")
        })?;
    }
    Ok(bin)
}

fn install(sh: &Shell, prefix: &Path) -> Result<()> {
    sh.remove_path(prefix)?;
    if has_program(sh, "micromamba") {
        eprintln!("Installing etcd and Kubernetes {KUBERNETES} from conda-forge into {}", prefix.display());
        let packages = ["server", "node", "client"].map(|part| format!("kubernetes-{part}={KUBERNETES}"));
        cmd!(
            sh,
            "micromamba create --yes --quiet --prefix {prefix} --channel conda-forge etcd {packages...}"
        )
        .quiet()
        .run()?;
    } else {
        eprintln!(
            "Downloading etcd {ETCD} and Kubernetes {KUBERNETES} from their makers into {}",
            prefix.display()
        );
        download(
            sh,
            &sh.create_dir(prefix.join("bin"))?,
            "https://dl.k8s.io/release",
            "https://github.com/etcd-io/etcd/releases/download",
        )?;
    }
    Ok(())
}

fn install_one(
    sh: &Shell,
    bin: &Path,
    (name, version): (&str, &str),
    download: impl FnOnce() -> Result<()>,
) -> Result<()> {
    if !has_program(sh, "micromamba") {
        eprintln!("Downloading {name} {version} from its makers into {}", bin.display());
        return download();
    }
    eprintln!("Installing {name} {version} from conda-forge into {}", bin.display());
    // A prefix of its own, since the other may not be micromamba's.
    let scratch = sh.create_temp_dir()?;
    let prefix = scratch.path().join(name);
    cmd!(sh, "micromamba create --yes --quiet --prefix {prefix} --channel conda-forge {name}={version}")
        .quiet()
        .run()?;
    Ok(cmd!(sh, "install {prefix}/bin/{name} {bin}").quiet().run()?)
}

fn download_traefik(sh: &Shell, bin: &Path, releases: &str) -> Result<()> {
    let stem = format!("{releases}/v{TRAEFIK}/traefik_v{TRAEFIK}");
    let scratch = sh.create_temp_dir()?;
    let archive = verified(
        sh,
        &format!("{stem}_linux_{}.tar.gz", architecture()?),
        &format!("{stem}_checksums.txt"),
        scratch.path(),
    )?;
    Ok(cmd!(sh, "tar --extract --no-same-owner --file {archive} --directory {bin} traefik").quiet().run()?)
}

fn download_coredns(sh: &Shell, bin: &Path, releases: &str) -> Result<()> {
    let url = format!("{releases}/v{COREDNS}/coredns_{COREDNS}_linux_{}.tgz", architecture()?);
    let scratch = sh.create_temp_dir()?;
    let archive = verified(sh, &url, &format!("{url}.sha256"), scratch.path())?;
    Ok(cmd!(sh, "tar --extract --no-same-owner --file {archive} --directory {bin} coredns").quiet().run()?)
}

/// As Go names it.
fn architecture() -> Result<&'static str> {
    match std::env::consts::ARCH {
        "x86_64" => Ok("amd64"),
        "aarch64" => Ok("arm64"),
        other => bail!("Kubernetes has no server release for {other}"),
    }
}

fn download(sh: &Shell, bin: &Path, kubernetes_releases: &str, etcd_releases: &str) -> Result<()> {
    let architecture = architecture()?;
    let scratch = sh.create_temp_dir()?;
    for name in PROGRAMS {
        let url = format!("{kubernetes_releases}/v{KUBERNETES}/bin/linux/{architecture}/{name}");
        let file = verified(sh, &url, &format!("{url}.sha256"), scratch.path())?;
        cmd!(sh, "install {file} {bin}").quiet().run()?;
    }
    let (release, name) = (format!("{etcd_releases}/v{ETCD}"), format!("etcd-v{ETCD}-linux-{architecture}"));
    let archive =
        verified(sh, &format!("{release}/{name}.tar.gz"), &format!("{release}/SHA256SUMS"), scratch.path())?;
    Ok(cmd!(
        sh,
        "tar --extract --no-same-owner --file {archive} --directory {bin} --strip-components=1 {name}/etcd"
    )
    .quiet()
    .run()?)
}

/// `sums` holds one bare checksum, or a list of checksums and names.
fn verified(sh: &Shell, url: &str, sums: &str, directory: &Path) -> Result<PathBuf> {
    let name = url.rsplit('/').next().unwrap_or(url);
    let file = directory.join(name);
    cmd!(sh, "curl --fail --silent --show-error --location --output {file} {url}").quiet().run()?;
    let sums = cmd!(sh, "curl --fail --silent --show-error --location {sums}").read()?;
    let expected = sums.lines().find_map(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [sum] => Some(sum),
        [sum, listed] if listed.trim_start_matches('*') == name => Some(sum),
        _ => None,
    });
    let actual = format!("{:x}", Sha256::digest(sh.read_binary_file(&file)?));
    ensure!(
        actual == expected.with_context(|| format!("no checksum is published for {name}"))?,
        "{url} does not match its published checksum"
    );
    Ok(file)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[cfg(target_arch = "x86_64")]
    fn a_release_is_installed_only_if_its_checksums_match() -> Result<()> {
        let sh = &Shell::new()?;
        let site = sh.create_temp_dir()?;
        sh.change_dir(site.path());
        let (programs, etcd) =
            (format!("v{KUBERNETES}/bin/linux/amd64"), format!("etcd-v{ETCD}-linux-amd64"));
        for name in PROGRAMS {
            sh.write_file(format!("{programs}/{name}"), name)?;
            sh.write_file(format!("{programs}/{name}.sha256"), format!("{:x}", Sha256::digest(name)))?;
        }
        sh.write_file(format!("v{ETCD}/{etcd}/etcd"), "etcd")?;
        let script = format!(
            "cd v{ETCD}; tar czf {etcd}.tar.gz {etcd}; sha256sum {etcd}/etcd {etcd}.tar.gz > SHA256SUMS"
        );
        cmd!(sh, "sh -ec {script}").run()?;
        let url = format!("file://{}", site.path().display());

        download(sh, &sh.create_dir("good")?, &url, &url)?;
        assert_eq!(
            (sh.read_file("good/kube-proxy")?.as_str(), sh.read_file("good/etcd")?.as_str()),
            ("kube-proxy", "etcd")
        );

        sh.write_file(format!("{programs}/kube-proxy"), "tampered")?;
        let error = download(sh, &sh.create_dir("bad")?, &url, &url).unwrap_err();
        assert!(error.to_string().contains("does not match") && !sh.path_exists("bad/kube-proxy"), "{error}");
        Ok(())
    }

    #[test]
    fn coredns_is_installed_only_if_its_checksum_matches() -> Result<()> {
        let sh = &Shell::new()?;
        let site = sh.create_temp_dir()?;
        sh.change_dir(site.path());
        let archive = format!("coredns_{COREDNS}_linux_{}.tgz", architecture()?);
        sh.write_file(format!("v{COREDNS}/coredns"), "coredns")?;
        let script =
            format!("cd v{COREDNS}; tar czf {archive} coredns; sha256sum {archive} > {archive}.sha256");
        cmd!(sh, "sh -ec {script}").run()?;
        let url = format!("file://{}", site.path().display());

        download_coredns(sh, &sh.create_dir("good")?, &url)?;
        assert_eq!(sh.read_file("good/coredns")?, "coredns");

        sh.write_file(format!("v{COREDNS}/{archive}"), "tampered")?;
        let error = download_coredns(sh, &sh.create_dir("bad")?, &url).unwrap_err();
        assert!(error.to_string().contains("does not match") && !sh.path_exists("bad/coredns"), "{error}");
        Ok(())
    }
}
