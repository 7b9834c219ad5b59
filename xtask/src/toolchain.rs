//! Rust for targets other than this machine's.

use std::path::{Path, PathBuf};

use anyhow::Result;
use xshell::{Cmd, Shell, cmd};

use crate::{cache, debian, has_program};

/// One kind of processor, as each tool names it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Architecture {
    pub name: &'static str,
    pub debian: &'static str,
    pub go: &'static str,
    pub qemu: &'static str,
    pub rust: &'static str,
    gnu: &'static str,
}

impl Architecture {
    pub const X86_64: Self = Self {
        name: "x86_64",
        debian: "amd64",
        go: "amd64",
        qemu: "x86_64",
        rust: "x86_64-unknown-linux-gnu",
        gnu: "x86_64-linux-gnu",
    };
    pub const AARCH64: Self = Self {
        name: "aarch64",
        debian: "arm64",
        go: "arm64",
        qemu: "aarch64",
        rust: "aarch64-unknown-linux-gnu",
        gnu: "aarch64-linux-gnu",
    };
    pub const ARMV7: Self = Self {
        name: "armv7",
        debian: "armhf",
        go: "arm",
        qemu: "arm",
        rust: "armv7-unknown-linux-gnueabihf",
        gnu: "arm-linux-gnueabihf",
    };

    pub fn is_native(&self) -> bool {
        self.name == std::env::consts::ARCH
    }

    /// `cargo build` for static binaries. It installs the C compiler that links them.
    pub fn build_static<'a>(&self, sh: &'a Shell) -> Result<Cmd<'a>> {
        let compiler = format!("{}-gcc", self.gnu);
        if !self.is_native() {
            let (package, library) =
                (format!("gcc-{}", self.gnu.replace('_', "-")), format!("/usr/{}/lib/libc.a", self.gnu));
            debian::provide(
                sh,
                &[(&compiler, &package), (&library, &format!("libc6-dev-{}-cross", self.debian))],
            )?;
        }
        let mut flags = vec!["-Ctarget-feature=+crt-static".to_owned(), format!("-Clinker={compiler}")];
        if *self == Self::ARMV7 {
            // Past 16 MiB of code, GNU ld loses the Thumb bit of glibc's `memcpy` resolver, and the program crashes at its start.
            let libraries = PathBuf::from(cmd!(sh, "rustc --print target-libdir").read()?);
            let own_linker = libraries.with_file_name("bin/gcc-ld");
            flags.extend([
                "-Clink-arg=-fuse-ld=lld".to_owned(),
                format!("-Clink-arg=-B{}", own_linker.display()),
            ]);
        }
        cargo(sh, "build", self.rust, &flags)
    }
}

/// `cargo SUBCOMMAND` for nettrace, and for any package that is added, on that target.
/// Where rustup has no standard library for it, one is built.
pub fn cargo<'a>(sh: &'a Shell, subcommand: &str, target: &str, flags: &[String]) -> Result<Cmd<'a>> {
    let is_installed = || -> Result<bool> {
        Ok(Path::new(&cmd!(sh, "rustc --print target-libdir --target {target}").read()?).is_dir())
    };
    if !is_installed()? && has_program(sh, "rustup") {
        cmd!(sh, "rustup target add {target}").ignore_status().ignore_stderr().run()?;
    }
    let library = if is_installed()? { None } else { Some(rust_source(sh)?) };
    let flags = [flags.join("\x1f"), without_paths(sh, library.as_deref())?.join("\x1f")].join("\x1f");
    let command = cmd!(sh, "cargo {subcommand} --locked --package nettrace --target {target}")
        .env("CARGO_ENCODED_RUSTFLAGS", flags.trim_start_matches('\x1f'));
    Ok(match library {
        Some(library) => {
            eprintln!("Building the standard library for {target} from its source");
            command.arg("-Zbuild-std").env("RUSTC_BOOTSTRAP", "1").env("__CARGO_TESTS_ONLY_SRC_ROOT", library)
        }
        None => command,
    })
}

/// The flags that keep this machine's paths out of what is built.
pub fn without_paths(sh: &Shell, library: Option<&Path>) -> Result<Vec<String>> {
    let cargo_home = sh.var_os("CARGO_HOME").map(PathBuf::from);
    let cargo_home = cargo_home.or_else(|| Some(std::env::home_dir()?.join(".cargo"))).unwrap_or_default();
    let mut remaps = Vec::from_iter(library.map(|library| (library.to_owned(), "library")));
    remaps.push((sh.current_dir().canonicalize()?, "."));
    remaps.extend(
        sh.read_dir(cargo_home.join("registry/src"))?.into_iter().map(|registry| (registry, "crates")),
    );
    Ok(remaps.iter().map(|(from, to)| format!("--remap-path-prefix={}={to}", from.display())).collect())
}

/// The standard library's source, from the toolchain, conda-forge or rustup.
pub fn rust_source(sh: &Shell) -> Result<PathBuf> {
    const LIBRARY: &str = "lib/rustlib/src/rust/library";
    let own = PathBuf::from(cmd!(sh, "rustc --print sysroot").read()?).join(LIBRARY);
    if own.is_dir() {
        return Ok(own);
    }
    let version = cmd!(sh, "rustc --version").read()?.split(' ').nth(1).unwrap_or_default().to_owned();
    let prefix = cache(sh)?.join(format!("rust-src-{version}"));
    if !prefix.join(LIBRARY).is_dir() && has_program(sh, "micromamba") {
        eprintln!("Installing rust-src {version} from conda-forge into {}", prefix.display());
        // conda-forge can be behind rustup, which is tried next.
        cmd!(
            sh,
            "micromamba create --yes --quiet --no-deps --prefix {prefix} --channel conda-forge rust-src={version}"
        )
        .quiet()
        .ignore_status()
        .run()?;
    }
    if prefix.join(LIBRARY).is_dir() {
        return Ok(prefix.join(LIBRARY));
    }
    cmd!(sh, "rustup component add rust-src").run()?;
    Ok(own)
}
