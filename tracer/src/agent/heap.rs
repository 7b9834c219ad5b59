//! Attaching parses the kernel's types, twice, into more memory than the agent ever needs again.

/// While it lives, freed memory is used again without new page faults. Then it goes back to the kernel.
pub struct Burst(());

#[cfg(target_env = "gnu")]
impl Burst {
    pub fn begin() -> Self {
        set_thresholds(32 << 20, 256 << 20);
        Self(())
    }
}

#[cfg(target_env = "gnu")]
impl Drop for Burst {
    fn drop(&mut self) {
        set_thresholds(1 << 20, 2 << 20);
        // SAFETY: it has no preconditions.
        unsafe { nix::libc::malloc_trim(0) };
    }
}

#[cfg(target_env = "gnu")]
fn set_thresholds(own_mapping: i32, trim: i32) {
    use nix::libc::{M_MMAP_THRESHOLD, M_TRIM_THRESHOLD, mallopt};
    // SAFETY: any value is allowed, and glibc locks its arena.
    unsafe { (mallopt(M_MMAP_THRESHOLD, own_mapping), mallopt(M_TRIM_THRESHOLD, trim)) };
}

#[cfg(not(target_env = "gnu"))]
impl Burst {
    pub const fn begin() -> Self {
        Self(())
    }
}
