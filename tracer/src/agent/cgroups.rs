//! The cgroup tree, and the programs in it that act on sockets before any packet exists.

use std::{
    fs::{self, File},
    os::fd::AsRawFd as _,
    path::PathBuf,
};

use aya_obj::generated::{bpf_attach_type as Attach, bpf_attr, bpf_cmd};
use itertools::Itertools as _;
use nix::{
    libc,
    sys::statfs::{CGROUP2_SUPER_MAGIC, statfs},
};

use super::facts::device::program_with_id;

/// Where cgroup v2 is mounted. `resolve` says whose paths are meant.
pub fn mount(resolve: impl Fn(&str) -> PathBuf) -> Option<PathBuf> {
    let is_unified =
        |path: &PathBuf| statfs(path).is_ok_and(|mount| mount.filesystem_type() == CGROUP2_SUPER_MAGIC);
    ["/sys/fs/cgroup", "/sys/fs/cgroup/unified"].map(resolve).into_iter().find(is_unified)
}

/// Those that run on this process's `connect()`, and so on every probe's.
pub fn connect_programs() -> Vec<String> {
    let own = || {
        let memberships = fs::read_to_string("/proc/self/cgroup").ok()?;
        let path = memberships.lines().find_map(|line| line.strip_prefix("0::/"))?;
        File::open(mount(|path| path.into())?.join(path)).ok()
    };
    let Some(cgroup) = own() else { return Vec::new() };
    let hooks = [Attach::BPF_CGROUP_INET4_CONNECT, Attach::BPF_CGROUP_INET6_CONNECT];
    let programs =
        hooks.into_iter().flat_map(|hook| in_effect(&cgroup, hook)).unique().filter_map(program_with_id);
    programs.map(|info| format!("{} (id {})", info.name_as_str().unwrap_or_default(), info.id())).collect()
}

/// The ids of the programs on this cgroup and above it. aya has no call for this.
fn in_effect(cgroup: &File, hook: Attach) -> Vec<u32> {
    const WITH_INHERITED: u32 = 1;
    const MAX_PROGRAMS: u32 = 64;
    let mut ids = vec![0_u32; MAX_PROGRAMS as usize];
    // SAFETY: the union holds only integers.
    let mut request: bpf_attr = unsafe { std::mem::zeroed() };
    request.query.__bindgen_anon_1.target_fd = cgroup.as_raw_fd().cast_unsigned();
    request.query.attach_type = hook as u32;
    request.query.query_flags = WITH_INHERITED;
    request.query.prog_ids = ids.as_mut_ptr() as u64;
    request.query.__bindgen_anon_2.prog_cnt = MAX_PROGRAMS;
    // SAFETY: the kernel writes only into `request`, and at most `prog_cnt` ids into `ids`.
    unsafe {
        libc::syscall(libc::SYS_bpf, bpf_cmd::BPF_PROG_QUERY as u32, &raw mut request, size_of::<bpf_attr>())
    };
    ids.retain(|&id| id != 0);
    ids
}
