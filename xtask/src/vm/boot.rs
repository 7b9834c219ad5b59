//! Gets one guest ready, and boots it to run the suite.
//!
//! The guest sees this machine's files read-only. The control plane runs outside it, at full speed,
//! in a network namespace that holds the emulator too and has no link to any other.

use std::{
    io::{BufRead as _, BufReader},
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context as _, Result};
use xshell::{Shell, cmd};

use super::{Machine, userland::Userland};
use crate::{debian, kubernetes, lab, target_directory, toolchain::Architecture};

const PASSED: &str = "guest exit status 0";
/// All but the first two save an emulator work: it would translate each new process's code afresh, for one.
const KERNEL_FLAGS: &str = "quiet panic=-1 mitigations=off norandmaps rcupdate.rcu_expedited=1 \
                            init_on_alloc=0 hardened_usercopy=off nowatchdog lsm=lockdown";
/// Where the guest finds this machine's root.
const HOST: &str = "/run/host";

pub struct Guest {
    pub name: &'static str,
    emulator: Command,
}

impl Guest {
    /// Shows its console, with its name before each line.
    pub fn passes(&mut self) -> Result<bool> {
        let mut emulator = self.emulator.stdin(Stdio::null()).stdout(Stdio::piped()).spawn()?;
        let mut has_passed = false;
        for line in BufReader::new(emulator.stdout.take().context("no console")?).split(b'\n') {
            let line = String::from_utf8_lossy(&line?).trim_end().to_owned();
            has_passed |= line == PASSED;
            println!("{}: {line}", self.name);
        }
        Ok(emulator.wait()?.success() && has_passed)
    }
}

pub enum Job<'a> {
    /// Those that these patterns match.
    Tests(&'a str),
    /// With these arguments.
    Bench(&'a str),
    /// The same, with a clock that advances by a nanosecond for each instruction.
    Counted(&'a str),
    /// With these arguments.
    Chaos(&'a str),
}

pub fn prepare(sh: &Shell, machine: &Machine, job: &Job, processors: usize) -> Result<Guest> {
    let architecture = &machine.architecture;
    let (package, board, console) = match *architecture {
        Architecture::X86_64 => ("qemu-system-x86", "-cpu Nehalem", "ttyS0"),
        Architecture::AARCH64 => ("qemu-system-arm", "-machine virt -cpu cortex-a72", "ttyAMA0"),
        _ => ("qemu-system-arm", "-machine virt,highmem=off -cpu cortex-a15", "ttyAMA0"),
    };
    let emulator = format!("qemu-system-{}", architecture.qemu);
    debian::provide(
        sh,
        &[
            (&emulator, package),
            ("qemu-img", "qemu-utils"),
            ("cpio", "cpio"),
            ("depmod", "kmod"),
            ("xz", "xz-utils"),
        ],
    )?;

    let work = target_directory(sh).join("vm").join(machine.name);
    sh.remove_path(&work)?;
    let programs = sh.create_dir(work.join("programs"))?;
    let native = lab::prepare(sh)?;
    let Userland { root, variables, built } = Userland::provide(sh, architecture, &programs)?;
    // Copies, since the guest would read a binary that a build replaces meanwhile as rubbish.
    let lab::Built { lab, nettrace, suite } = built.as_ref().unwrap_or(&native);
    let nettrace =
        sh.var_os("NETTRACE_BIN").filter(|_| built.is_none()).map_or(nettrace.clone(), PathBuf::from);
    cmd!(sh, "install {nettrace} {programs}/nettrace").quiet().run()?;
    let agent = Some(nettrace.with_file_name("nettrace-agent")).filter(|agent| agent.is_file());
    cmd!(sh, "install {lab} {agent...} {programs}").quiet().run()?;
    cmd!(sh, "install {suite} {programs}/suite").quiet().run()?;

    let programs = format!("{HOST}{}", programs.display());
    // Short, since each directory that lacks a program costs the guest a question to this machine.
    let path =
        format!("{programs}:{HOST}{}:/usr/sbin:/usr/bin:/sbin:/bin", kubernetes::provide(sh)?.display());
    let command = match job {
        Job::Tests(tests) => format!(
            "LAB_ONLY='{tests}' '{programs}/suite' --include-ignored --skip cluster:: --test-threads 1 \
             --color never"
        ),
        Job::Chaos(arguments) => format!("'{programs}/lab' chaos --jobs 1 {arguments}"),
        Job::Bench(arguments) | Job::Counted(arguments) => {
            let baseline = sh.var("NETTRACE_BASELINE")?;
            format!("NETTRACE_BASELINE='{HOST}{baseline}' '{programs}/lab' bench {arguments}")
        }
    };
    let has_docker = matches!(job, Job::Tests(tests) if tests.contains("docker"));
    let docker =
        if has_docker { format!("LAB_DOCKER='{}'", super::userland::docker(sh)?) } else { String::new() };
    let cilium =
        sh.var("LAB_CILIUM").map(|directory| format!("LAB_CILIUM='{HOST}{directory}'")).unwrap_or_default();
    let script = format!(
        "PATH='{path}' LAB_MACHINE={} LAB_RECORDINGS=/run/kept {docker} {cilium} {variables} {command}\n",
        machine.name
    );
    let (kernel, initramfs) = images(sh, machine, &work, &root, &script)?;
    let (log, kept) = (work.join("console.log"), sh.create_dir(work.join("kept"))?);
    // Inside a VM, /dev/kvm can open and then hang the guest.
    let is_counted = matches!(job, Job::Counted(_));
    let accelerator = sh.var("LAB_ACCEL").ok().filter(|_| architecture.is_native() && !is_counted);
    let accelerator = accelerator.unwrap_or_else(|| "tcg".to_owned());
    let emulator = lab::as_root(sh, &native.lab)?
        .args(["lend", "--", "timeout", "--foreground", "3h", &emulator, "-accel", &accelerator])
        .args(
            format!(
                "{board} -smp {processors} -m 2048 -display none -no-reboot -netdev user,id=host -device \
                 virtio-net-pci,netdev=host,romfile="
            )
            .split(' '),
        )
        .args(is_counted.then_some(["-icount", "shift=0"]).into_iter().flatten())
        .args(["-virtfs", "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap"])
        .args(["-virtfs", &format!("local,path={},mount_tag=kept,security_model=none", kept.display())])
        .args([
            "-chardev",
            &format!("stdio,id=console,logfile={}", log.display()),
            "-serial",
            "chardev:console",
        ])
        .args(["-append", &format!("console={console} {KERNEL_FLAGS} {}", machine.flags), "-kernel"])
        .arg(kernel)
        .arg("-initrd")
        .arg(initramfs);
    Ok(Guest { name: machine.name, emulator: emulator.into() })
}

/// The kernel, and an initramfs that runs the job under that root.
fn images(sh: &Shell, machine: &Machine, work: &Path, root: &Path, job: &str) -> Result<(PathBuf, PathBuf)> {
    let ((suite, package), architecture) = (machine.kernel, machine.architecture.debian);
    let kernel = debian::unpack(sh, package, suite, architecture)?;
    // Since Debian 13 the modules are under /usr, and this machine's modprobe may not look there.
    if !kernel.join("lib").exists() {
        std::os::unix::fs::symlink("usr/lib", kernel.join("lib"))?;
    }
    let modules = sh.read_dir(kernel.join("lib/modules"))?.pop().context("the kernel has no modules")?;
    let release = modules.file_name().context("no release")?.to_string_lossy().into_owned();
    if !modules.join("modules.dep").exists() {
        cmd!(sh, "depmod --basedir {kernel} {release}").quiet().run()?;
    }

    let image = sh.create_dir(work.join("image"))?;
    let busybox = debian::unpack(sh, "busybox-static", "bookworm", architecture)?;
    cmd!(sh, "install -D {busybox}/bin/busybox {image}/bin/busybox").quiet().run()?;
    cmd!(sh, "install xtask/vm/init {image}/init").quiet().run()?;
    sh.write_file(image.join("job"), job)?;
    sh.write_file(image.join("kernel-root"), kernel.display().to_string())?;
    sh.write_file(image.join("userland"), root.display().to_string())?;
    // Only the modules that reach this machine. The guest loads the rest from there.
    let needed = cmd!(
        sh,
        "modprobe --dirname {kernel} --set-version {release} --all --show-depends virtio_pci virtio_net 9pnet_virtio 9p"
    )
    .read()?;
    for (index, module) in needed.lines().filter_map(|line| line.strip_prefix("insmod ")).enumerate() {
        let module = module.trim();
        let plain = cmd!(sh, "xz --decompress --force --stdout {module}").output()?.stdout;
        sh.write_file(image.join(format!("{index:02}.ko")), plain)?;
    }
    let _directory = sh.push_dir(&image);
    cmd!(sh, "sh -ec 'find . | cpio --quiet --create --format newc > ../initramfs'").quiet().run()?;
    Ok((kernel.join(format!("boot/vmlinuz-{release}")), work.join("initramfs")))
}
