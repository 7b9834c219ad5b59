//! Gives back the memory that only the start, a flood or a diagnosis needed.

#[cfg(all(target_os = "linux", target_env = "gnu"))]
pub use self::glibc::{prepare, release_unused};

#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
pub const fn prepare() {}

#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
pub const fn release_unused() {}

#[cfg(all(target_os = "linux", target_env = "gnu"))]
mod glibc {
    use nix::libc::{self, c_int, c_void, dl_phdr_info};

    /// Call it before any thread starts. glibc trims only its first arena in full.
    pub fn prepare() {
        // SAFETY: it has no preconditions.
        unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
    }

    /// The program's own pages come back from the page cache when they are next used.
    pub fn release_unused() {
        // SAFETY: the callback takes no data.
        unsafe {
            libc::malloc_trim(0);
            libc::dl_iterate_phdr(Some(unmap_constants), std::ptr::null_mut());
        }
    }

    unsafe extern "C" fn unmap_constants(object: *mut dl_phdr_info, _: usize, _: *mut c_void) -> c_int {
        // SAFETY: glibc passes a whole description of the program. A segment that was never writable is all in its file,
        // and the kernel refuses a start that is not on a page boundary.
        unsafe {
            let object = &*object;
            for segment in std::slice::from_raw_parts(object.dlpi_phdr, object.dlpi_phnum.into()) {
                if segment.p_type == libc::PT_LOAD && segment.p_flags & libc::PF_W == 0 {
                    let start = usize::try_from(object.dlpi_addr + segment.p_vaddr).unwrap_or(0);
                    let length = usize::try_from(segment.p_memsz).unwrap_or(0) & !0xffff;
                    libc::madvise(std::ptr::without_provenance_mut(start), length, libc::MADV_DONTNEED);
                }
            }
        }
        // The program itself comes first, and is enough.
        1
    }
}
