//! A file that is proven writable before the trace, and emptied only once there is something to put in it.

use std::{
    fs::{File, Permissions, TryLockError},
    io::{self, Write as _},
    os::unix::fs::{FileExt as _, OpenOptionsExt as _, PermissionsExt as _, fchown},
    path::{Path, PathBuf},
};

use anyhow::{Result, ensure};

const PRIVATE: u32 = 0o600;

pub struct OutputFile {
    pub path: PathBuf,
    file: File,
    /// We made it, and have written nothing yet.
    is_unused: bool,
}

impl OutputFile {
    pub fn open(path: &Path) -> Result<Self> {
        let is_new = path.symlink_metadata().is_err();
        let file = File::options().write(true).create(true).create_new(is_new).mode(PRIVATE).open(path)?;
        let mut opened = Self { path: path.to_owned(), file, is_unused: is_new };
        let is_taken = opened.is_regular() && matches!(opened.file.try_lock(), Err(TryLockError::WouldBlock));
        ensure!(!is_taken, "another trace is writing it");
        if is_new {
            // Whatever opens it next does not run under sudo.
            let id = |name: &str| std::env::var(name).ok()?.parse().ok();
            let _ = fchown(&opened.file, id("SUDO_UID"), id("SUDO_GID"));
            // A full disk still lets a file be made.
            opened.file.write_all_at(&[0], 0).and_then(|()| opened.file.set_len(0))?;
        }
        opened.file.write(&[]).map(drop)?;
        Ok(opened)
    }

    fn is_regular(&self) -> bool {
        self.file.metadata().is_ok_and(|file| file.is_file())
    }

    pub fn make_private(&self) -> io::Result<()> {
        if self.is_regular() { self.file.set_permissions(Permissions::from_mode(PRIVATE)) } else { Ok(()) }
    }

    pub fn replace(&mut self, bytes: &[u8]) -> io::Result<()> {
        if self.is_regular() {
            self.file.set_len(0)?;
        }
        self.append(bytes)
    }

    pub fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.file.write_all(bytes)?;
        self.is_unused = false;
        Ok(())
    }
}

impl Drop for OutputFile {
    fn drop(&mut self) {
        if self.is_unused {
            let _ = std::fs::remove_file(&self.path);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_traces_cannot_write_one_file() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let first = OutputFile::open(file.path()).unwrap();
        let refusal = OutputFile::open(file.path()).err().unwrap().to_string();
        assert!(refusal.contains("another trace is writing it"), "{refusal}");
        drop(first);
        OutputFile::open(file.path()).unwrap();
    }
}
