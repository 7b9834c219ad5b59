//! Debian packages.

use std::path::PathBuf;

use anyhow::{Context as _, Result, ensure};
use sha2::{Digest as _, Sha256};
use xshell::{Shell, cmd};

use crate::{cache, has_program, sudo};

/// Installs the packages of those programs and files that are missing.
pub fn provide(sh: &Shell, needs: &[(&str, &str)]) -> Result<()> {
    // One package can push out another that came from a different suite.
    install_missing(sh, needs).and_then(|()| install_missing(sh, needs))
}

fn install_missing(sh: &Shell, needs: &[(&str, &str)]) -> Result<()> {
    let is_there =
        |need: &str| if need.starts_with('/') { sh.path_exists(need) } else { has_program(sh, need) };
    let missing: Vec<&str> =
        needs.iter().filter(|(need, _)| !is_there(need)).map(|(_, package)| *package).collect();
    if missing.is_empty() {
        return Ok(());
    }
    let names = missing.join(" ");
    ensure!(
        has_program(sh, "apt-get"),
        "install your distribution's equivalents of these Debian packages: {names}"
    );
    eprintln!("Installing the Debian packages {names}");
    let sudo = sudo(sh)?;
    // One unreachable third-party source must not stop it: the install says if a package is not to be had.
    cmd!(sh, "env {sudo...} apt-get update -qq").quiet().ignore_status().run()?;
    let install = cmd!(
        sh,
        "env {sudo...} env DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends {missing...}"
    );
    install.quiet().ignore_stdout().run().with_context(|| format!("cannot install {names}"))
}

/// Unpacks a package of any release and architecture into the cache, and returns its root. Of a
/// kernel's metapackage it takes the kernel.
pub fn unpack(sh: &Shell, package: &str, release: &str, architecture: &str) -> Result<PathBuf> {
    fetch(sh, package, release, architecture, |options| {
        let depends = cmd!(sh, "apt-cache {options...} depends {package}").read()?;
        let kernel = depends.split_whitespace().skip(1).find(|word| word.starts_with("linux-image-"));
        let package = kernel.unwrap_or(package);
        Ok(cmd!(sh, "apt-get -qq {options...} download {package}").quiet().run()?)
    })
}

/// The same for several packages and all that they depend on. None of their scripts run.
pub fn unpack_system(sh: &Shell, packages: &[&str], release: &str, architecture: &str) -> Result<PathBuf> {
    let name = format!("system-{:.8x}", Sha256::digest(packages.join(" ")));
    fetch(sh, &name, release, architecture, |options| {
        let download = cmd!(
            sh,
            "apt-get -qq {options...} -oDir::Cache::archives=. install --download-only --no-install-recommends {packages...}"
        );
        Ok(download.quiet().run()?)
    })
}

/// The same for the upstream part of a source package.
pub fn unpack_source(sh: &Shell, package: &str, release: &str) -> Result<PathBuf> {
    fetch(sh, &format!("{package}-source"), release, "amd64", |options| {
        cmd!(sh, "apt-get -qq {options...} source --download-only {package}").quiet().run()?;
        Ok(cmd!(sh, "sh -ec 'tar --extract --file ./*.orig.tar.* --strip-components=1 --directory root'")
            .quiet()
            .run()?)
    })
}

/// `download` gets the options for an apt configuration of its own, which leaves this machine's alone.
fn fetch(
    sh: &Shell,
    name: &str,
    release: &str,
    architecture: &str,
    download: impl FnOnce(&[String]) -> Result<()>,
) -> Result<PathBuf> {
    const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";
    let root = cache(sh)?.join(format!("{name}-{release}-{architecture}"));
    if root.is_dir() {
        return Ok(root);
    }
    provide(sh, &[(KEYRING, "debian-archive-keyring")])?;
    eprintln!("Downloading {name} of Debian {release} into {}", root.display());
    let work = root.with_added_extension("partial");
    sh.remove_path(&work)?;
    let _directory = sh.push_dir(sh.create_dir(&work)?);
    let source = format!("[signed-by={KEYRING}] http://deb.debian.org/debian {release} main");
    sh.write_file("sources.list", format!("deb {source}\ndeb-src {source}\n"))?;
    sh.write_file("status", "")?;
    sh.create_dir("lists/partial")?;
    sh.create_dir("root")?;
    let directories = [
        ("Etc::sourcelist", "sources.list"),
        ("Etc::sourceparts", "none"),
        ("State::lists", "lists"),
        ("State::status", "status"),
        ("Cache", "."),
    ];
    let options: &Vec<String> = &directories
        .map(|(name, file)| format!("-oDir::{name}={}", work.join(file).display()))
        .into_iter()
        .chain(["Architecture", "Architectures"].map(|name| format!("-oAPT::{name}={architecture}")))
        .chain(["-oAPT::Sandbox::User=root".to_owned()])
        .collect();
    cmd!(sh, "apt-get -qq {options...} update").quiet().run()?;
    download(options)?;
    for package in sh.read_dir(".")?.iter().filter(|file| file.extension().is_some_and(|end| end == "deb")) {
        cmd!(sh, "dpkg-deb --extract {package} root").quiet().run()?;
    }
    std::fs::rename(work.join("root"), &root)?;
    sh.remove_path(&work)?;
    Ok(root)
}
