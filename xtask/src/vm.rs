//! Runs the test suite under QEMU, on kernels that this machine's is not.
//!
//! The guest has no network card. It sees this machine's files read-only, so it runs the very
//! binaries and tools that the other tests do.

use std::path::Path;

use anyhow::{Context as _, Result, ensure};
use xshell::{Shell, cmd};

use crate::{debian, lab, target_directory};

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

pub fn run(sh: &Shell, only: Option<&str>, filter: Option<&str>) -> Result<()> {
    let kernels: Vec<&Kernel> =
        KERNELS.iter().filter(|kernel| only.is_none_or(|only| only == kernel.version)).collect();
    ensure!(!kernels.is_empty(), "the choices are 5.10, 6.1 and cluster");
    ensure!(
        std::env::consts::ARCH == "x86_64",
        "the guest runs this machine's binaries, which must be for x86_64"
    );
    let tools = [
        ("qemu-system-x86_64", "qemu-system-x86"),
        ("qemu-img", "qemu-utils"),
        ("/usr/share/doc/busybox-static", "busybox-static"),
        ("cpio", "cpio"),
        ("depmod", "kmod"),
    ];
    debian::provide(sh, &tools)?;
    // Copies, since the guest would read a binary that a build replaces meanwhile as rubbish.
    let lab::Built { lab, nettrace, suite } = lab::prepare(sh)?;
    let programs = sh.create_dir(target_directory(sh).join("vm/programs"))?;
    cmd!(sh, "install {lab} {nettrace} {programs}").quiet().run()?;
    cmd!(sh, "install {suite} {programs}/suite").quiet().run()?;
    for kernel in kernels {
        eprintln!("Booting Linux {}", kernel.version);
        let job = format!(
            "PATH='{}' '{}/suite' --ignored --test-threads 1 '{}'\n",
            sh.var("PATH")?,
            programs.display(),
            filter.unwrap_or(kernel.filter)
        );
        let root = debian::unpack(sh, "linux-image-amd64", kernel.release, "amd64")?;
        boot(sh, &root, &job).with_context(|| format!("on Linux {}", kernel.version))?;
    }
    Ok(())
}

fn boot(sh: &Shell, root: &Path, job: &str) -> Result<()> {
    let modules = sh.read_dir(root.join("lib/modules"))?.pop().context("the kernel has no modules")?;
    let release = modules.file_name().context("no release")?.to_string_lossy().into_owned();
    cmd!(sh, "depmod --basedir {root} {release}").quiet().run()?;
    let work = target_directory(sh).join("vm/boot");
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

    // Inside a VM, /dev/kvm can open and then hang the guest.
    let accelerator = sh.var("LAB_ACCEL").unwrap_or_else(|_| "tcg".to_owned());
    cmd!(sh, "timeout --foreground 3600 qemu-system-x86_64 -accel {accelerator} -cpu max -smp 2 -m 3072 -nic none -display none -no-reboot")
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
