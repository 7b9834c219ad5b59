//! The programs that a guest runs: this machine's own, or for another processor, Debian's.

use std::path::{Path, PathBuf};

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::{
    cache, debian,
    lab::{self, Built},
    target_directory,
    toolchain::Architecture,
};

/// For the data paths that only guests can host.
const TOOLS: [(&str, &str); 4] =
    [("ebtables-legacy", "ebtables"), ("ipvsadm", "ipvsadm"), ("ipset", "ipset"), ("wg", "wireguard-tools")];

/// Enough for the founding cases.
const PACKAGES: [&str; 18] = [
    "base-files",
    "base-passwd",
    "bind9-dnsutils",
    "conntrack",
    "coreutils",
    "dash",
    "dnsmasq-base",
    "ethtool",
    "grep",
    "iproute2",
    "iptables",
    "kmod",
    "kubernetes-client",
    "mount",
    "netbase",
    "nftables",
    "procps",
    "util-linux",
];

pub struct Userland {
    pub root: PathBuf,
    /// Assignments for the suite's environment.
    pub variables: String,
    /// `None` where this machine's own binaries will do.
    pub built: Option<Built>,
}

impl Userland {
    /// Puts any program that the root lacks into `programs`.
    pub fn provide(sh: &Shell, architecture: &Architecture, programs: &Path) -> Result<Self> {
        if architecture.is_native() {
            debian::provide(sh, &TOOLS)?;
            // Installed, they would start a switch and its controllers on this machine.
            let packages = ["openvswitch-switch", "ovn-central", "ovn-host"];
            let switch = debian::unpack_system(sh, &packages, "bookworm", architecture.debian)?;
            let variables = format!("LAB_SLOWNESS=5 LAB_OVS='{}'", switch.display());
            return Ok(Self { root: "/".into(), variables, built: None });
        }
        let root = debian::unpack_system(sh, &PACKAGES, "bookworm", architecture.debian)?;
        cmd!(sh, "cp {root}/usr/share/base-passwd/passwd.master {root}/etc/passwd").quiet().run()?;
        cmd!(sh, "cp {root}/usr/share/base-passwd/group.master {root}/etc/group").quiet().run()?;
        // The lab mounts its own over them.
        cmd!(sh, "touch {root}/etc/resolv.conf {root}/etc/hosts").quiet().run()?;
        // Installing the package would make this link.
        cmd!(sh, "ln -sf xtables-nft-multi {root}/usr/sbin/iptables").quiet().run()?;
        sh.copy_file(kube_proxy(sh, architecture)?, programs.join("kube-proxy"))?;
        let cargo = architecture.build_static(sh)?.args(["--package", "nettrace-lab"]);
        let built = lab::build(cargo, &target_directory(sh).join(architecture.rust).join("debug"))?;
        Ok(Self {
            root,
            variables: "LAB_SLOWNESS=10 LAB_OLD_PROXY=1 LAB_NO_COREDNS=1".to_owned(),
            built: Some(built),
        })
    }
}

/// Kubernetes no longer makes 32-bit servers, and Debian's source of 1.20 builds for any processor.
fn kube_proxy(sh: &Shell, architecture: &Architecture) -> Result<PathBuf> {
    const GO: &str = "/usr/lib/go-1.19/bin/go";
    let binary = cache(sh)?.join(format!("kube-proxy-{}", architecture.name));
    if !binary.is_file() {
        debian::provide(sh, &[(GO, "golang-1.19-go")])?;
        let (source, workspace) =
            (debian::unpack_source(sh, "kubernetes", "bookworm")?, cache(sh)?.join("go"));
        // Without modules, since this Go would want to update that source's go.mod.
        let owner = sh.create_dir(workspace.join("src/k8s.io"))?;
        cmd!(sh, "ln --symbolic --force --no-target-directory {source} {owner}/kubernetes").quiet().run()?;
        eprintln!("Building {}", binary.display());
        let build = cmd!(sh, "{GO} build -ldflags=-s -o {binary} k8s.io/kubernetes/cmd/kube-proxy");
        let build = build.env_remove("GOROOT").env("GOPATH", workspace).env("GO111MODULE", "off");
        build.env("GOARCH", architecture.go).env("GOARM", "7").env("CGO_ENABLED", "0").run()?;
    }
    Ok(binary)
}

/// The directories of its programs, as for `PATH`. Installed, it would start a daemon on this machine.
pub fn docker(sh: &Shell) -> Result<String> {
    let mut directories = Vec::new();
    for package in ["docker.io", "containerd", "runc"] {
        let root = debian::unpack(sh, package, "bookworm", Architecture::X86_64.debian)?;
        directories
            .extend(["usr/bin", "usr/sbin"].map(|directory| root.join(directory).display().to_string()));
    }
    Ok(directories.join(":"))
}
