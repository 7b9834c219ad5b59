//! Keeps aya from parsing the kernel's BTF, which takes it longer than all else that attaching does.

use std::collections::BTreeMap;

use anyhow::Result;
use aya::{Btf, EbpfLoader, Endianness};
use nix::{
    sched::{CloneFlags, unshare},
    sys::resource::{RLIM_INFINITY, Resource, setrlimit},
    unistd::chroot,
};

use super::type_table::kind;

/// aya's constructor reads `/sys/kernel/btf` if it is there, so it runs on a thread whose root has no such
/// directory. Where that is refused, it only takes longer.
pub fn loader<'a>() -> EbpfLoader<'a> {
    // Before Linux 5.11 maps count against this limit. Later kernels work without, so a refusal is no error.
    let _ = setrlimit(Resource::RLIMIT_MEMLOCK, RLIM_INFINITY, RLIM_INFINITY);
    let construct = || {
        let _ = unshare(CloneFlags::CLONE_FS).and_then(|()| chroot("/proc/self/ns"));
        EbpfLoader::new()
    };
    let mut loader = std::thread::scope(|scope| scope.spawn(construct).join())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic));
    // The object has no relocations against the kernel's types.
    loader.btf(None);
    loader
}

/// BTF in which these tracepoints' types have these ids, which is all that aya looks for to load a program on one.
pub fn of_tracepoints(ids: &BTreeMap<u32, &str>) -> Result<Btf> {
    const HEADER_WORDS: u32 = 6;
    let last = ids.keys().last().copied().unwrap_or(0);
    let mut words: Vec<u32> = vec![0x0001_eb9f, 4 * HEADER_WORDS, 0, 12 * last, 12 * last, 0];
    words.extend([0, kind::POINTER << 24, 0].repeat(last as usize));
    let mut names = String::from("\0");
    for (&id, name) in ids {
        let start = (HEADER_WORDS + 3 * (id - 1)) as usize;
        (words[start], words[start + 1]) = (names.len().try_into()?, kind::TYPEDEF << 24);
        names.extend(["btf_trace_", name, "\0"]);
    }
    words[5] = names.len().try_into()?;
    Ok(Btf::parse(&[bytemuck::cast_slice(&words), names.as_bytes()].concat(), Endianness::default())?)
}
