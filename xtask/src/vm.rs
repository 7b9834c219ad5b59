//! Runs the test suite under QEMU, on kernels that this machine's is not.
//!
//! The guest has no network card. It sees this machine's files read-only, so it runs the very
//! binaries and tools that the other tests do.

use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, ensure};
use xshell::{Shell, cmd};

use crate::{cache, debian, lab, target_directory};

struct Kernel {
    version: &'static str,
    /// The Debian release that has it.
    release: &'static str,
    /// Which of the suite's tests run on it.
    filter: &'static str,
}

const KERNELS: [Kernel; 2] = [
    Kernel { version: "5.10", release: "bullseye", filter: "vm::any_kernel::" },
    Kernel { version: "6.1", release: "bookworm", filter: "vm::" },
];

const PASSED: &str = "guest exit status 0";

pub fn run(sh: &Shell, only: Option<&str>) -> Result<()> {
    let kernels: Vec<&Kernel> =
        KERNELS.iter().filter(|kernel| only.is_none_or(|only| only == kernel.version)).collect();
    ensure!(!kernels.is_empty(), "the kernels are 5.10 and 6.1");
    ensure!(
        std::env::consts::ARCH == "x86_64",
        "the guest runs this machine's binaries, which must be for x86_64"
    );
    let tools = [
        ("qemu-system-x86_64", "qemu-system-x86"),
        ("/usr/share/doc/busybox-static", "busybox-static"),
        ("cpio", "cpio"),
        ("depmod", "kmod"),
    ];
    debian::provide(sh, &tools)?;
    let built = lab::prepare(sh)?;
    for kernel in kernels {
        eprintln!("Booting Linux {}", kernel.version);
        let job = format!(
            "PATH='{}' NETTRACE_BIN='{}' '{}' --ignored --test-threads 1 {}\n",
            sh.var("PATH")?,
            built.nettrace.display(),
            built.suite.display(),
            kernel.filter
        );
        boot(sh, &unpack(sh, kernel)?, &job).with_context(|| format!("on Linux {}", kernel.version))?;
    }
    Ok(())
}

/// Downloads the release's kernel with an apt configuration of its own, and returns its root.
fn unpack(sh: &Shell, kernel: &Kernel) -> Result<PathBuf> {
    let root = cache(sh)?.join(format!("linux-{}", kernel.version));
    if root.is_dir() {
        return Ok(root);
    }
    eprintln!("Downloading Debian's Linux {} into {}", kernel.version, root.display());
    let work = sh.create_dir(root.with_extension("partial"))?;
    let _directory = sh.push_dir(&work);
    debian::provide(sh, &[("/usr/share/keyrings/debian-archive-keyring.gpg", "debian-archive-keyring")])?;
    let source = format!(
        "deb [arch=amd64 signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] http://deb.debian.org/debian {} main\n",
        kernel.release
    );
    sh.write_file("sources.list", source)?;
    sh.write_file("status", "")?;
    sh.create_dir("lists/partial")?;
    let settings = [
        ("Etc::sourcelist", "sources.list"),
        ("Etc::sourceparts", "none"),
        ("State::lists", "lists"),
        ("State::status", "status"),
        ("Cache", "."),
    ];
    let options: &[String] =
        &settings.map(|(name, file)| format!("-oDir::{name}={}", work.join(file).display()));
    cmd!(sh, "apt-get -qq -oAPT::Sandbox::User=root {options...} update").quiet().run()?;
    let depends = cmd!(sh, "apt-cache {options...} depends linux-image-amd64").read()?;
    let package = depends
        .split_whitespace()
        .skip_while(|word| *word != "Depends:")
        .nth(1)
        .context("the release lists no kernel")?;
    cmd!(sh, "apt-get -qq -oAPT::Sandbox::User=root {options...} download {package}").quiet().run()?;
    cmd!(sh, "sh -ec 'dpkg-deb --extract linux-image-*.deb root; [ -e root/lib ] || ln -s usr/lib root/lib'")
        .quiet()
        .run()?;
    let release = package.trim_start_matches("linux-image-");
    cmd!(sh, "depmod --basedir root {release}").quiet().run()?;
    std::fs::rename(work.join("root"), &root)?;
    sh.remove_path(&work)?;
    Ok(root)
}

fn boot(sh: &Shell, root: &Path, job: &str) -> Result<()> {
    let modules = sh.read_dir(root.join("lib/modules"))?.pop().context("the kernel has no modules")?;
    let release = modules.file_name().context("no release")?.to_string_lossy().into_owned();
    let work = target_directory(sh).join("vm");
    sh.remove_path(&work)?;
    let image = sh.create_dir(work.join("image"))?;
    cmd!(sh, "install -D /bin/busybox {image}/bin/busybox").quiet().run()?;
    cmd!(sh, "install xtask/vm/init {image}/init").quiet().run()?;
    sh.write_file(image.join("job"), job)?;
    sh.write_file(image.join("kernel-root"), root.display().to_string())?;
    // Only the modules that mount this machine's files. The guest loads the rest from there.
    let needed = cmd!(
        sh,
        "modprobe --dirname {root} --set-version {release} --all --show-depends virtio_pci 9pnet_virtio 9p"
    )
    .read()?;
    for (index, module) in needed.lines().filter_map(|line| line.strip_prefix("insmod ")).enumerate() {
        sh.copy_file(module.trim(), image.join(format!("{index:02}.ko")))?;
    }
    let (initramfs, console, kernel) =
        (work.join("initramfs"), work.join("console.log"), root.join(format!("boot/vmlinuz-{release}")));
    let pack =
        format!("cd '{}' && find . | cpio --quiet --create --format newc > ../initramfs", image.display());
    cmd!(sh, "sh -ec {pack}").quiet().run()?;

    let accelerator =
        if std::fs::File::options().write(true).open("/dev/kvm").is_ok() { "kvm" } else { "tcg" };
    cmd!(sh, "timeout 3600 qemu-system-x86_64 -accel {accelerator} -cpu max -smp 2 -m 3072 -nic none -display none -no-reboot")
        .args(["-virtfs", "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap"])
        .args(["-chardev", &format!("stdio,id=console,logfile={}", console.display()), "-serial", "chardev:console"])
        .args(["-append", "console=ttyS0 quiet panic=-1 mitigations=off", "-kernel"])
        .arg(kernel)
        .arg("-initrd")
        .arg(initramfs)
        .quiet()
        .run()?;
    ensure!(String::from_utf8_lossy(&sh.read_binary_file(&console)?).contains(PASSED), "the tests failed");
    Ok(())
}
