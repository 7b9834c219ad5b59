//! The files of one kind, which never take more than their share of the room.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, Write as _},
    os::unix::fs::OpenOptionsExt as _,
    path::{Path, PathBuf},
};

use super::Kind;

/// A file takes whole blocks of the disk.
const BLOCK_BYTES: u64 = 4096;

pub struct Lane {
    directory: PathBuf,
    kind: Kind,
    pub capacity: u64,
    /// Their sizes, by their numbers.
    files: BTreeMap<u64, u64>,
    /// The one that is appended to. A monitor never appends to another's, whose end may be torn.
    current: Option<(u64, File)>,
    /// How many bytes may be written now. It grows so that all that is written in the time to keep has room.
    allowance: u64,
    refilled_ms: Option<u64>,
}

impl Lane {
    pub fn open(directory: &Path, kind: Kind, capacity: u64) -> io::Result<Self> {
        let size = |number: u64| Ok((number, fs::metadata(kind.path(directory, number))?.len()));
        let files = kind.numbers(directory)?.into_iter().map(size).collect::<io::Result<_>>()?;
        let mut lane = Self {
            directory: directory.to_owned(),
            kind,
            capacity,
            files,
            current: None,
            allowance: 0,
            refilled_ms: None,
        };
        lane.allowance = lane.burst().min(capacity.saturating_sub(lane.used()));
        Ok(lane)
    }

    const fn burst(&self) -> u64 {
        self.capacity / 4
    }

    fn used(&self) -> u64 {
        self.files.values().map(|size| size.next_multiple_of(BLOCK_BYTES)).sum()
    }

    pub const fn allowance(&self) -> u64 {
        self.allowance
    }

    pub fn numbers(&self) -> Vec<u64> {
        self.files.keys().copied().collect()
    }

    pub fn path(&self, number: u64) -> PathBuf {
        self.kind.path(&self.directory, number)
    }

    /// The number and the size of the file that is appended to.
    pub fn current(&self) -> Option<(u64, u64)> {
        self.current.as_ref().map(|&(number, _)| (number, self.files[&number]))
    }

    /// Removes the files whose numbers are more than `keep_ms` behind, and adds to the allowance.
    pub fn age(&mut self, now_ms: u64, keep_ms: u64) -> io::Result<()> {
        let passed_ms = now_ms.saturating_sub(*self.refilled_ms.get_or_insert(now_ms));
        let earned = u128::from(self.capacity - self.burst()) * u128::from(passed_ms) / u128::from(keep_ms);
        if earned >= BLOCK_BYTES.into() {
            self.allowance =
                self.burst().min(self.allowance.saturating_add(earned.try_into().unwrap_or(u64::MAX)));
            self.refilled_ms = Some(now_ms);
        }
        while let Some(&oldest) =
            self.files.keys().next().filter(|&&number| number.saturating_add(keep_ms) < now_ms)
        {
            self.remove(oldest)?;
        }
        Ok(())
    }

    /// Removes the oldest files until so many more bytes fit.
    pub fn make_room(&mut self, bytes: u64) -> io::Result<()> {
        let mut excess = (self.used() + bytes.next_multiple_of(BLOCK_BYTES)).saturating_sub(self.capacity);
        while excess > 0 {
            let is_spare =
                |number: &u64| bytes <= self.capacity && Some(*number) != self.current().map(|(own, _)| own);
            let (&oldest, &size) = self
                .files
                .iter()
                .next()
                .filter(|(number, _)| is_spare(number))
                .ok_or_else(|| io::Error::other("--max-size has no room for it"))?;
            excess = excess.saturating_sub(size.next_multiple_of(BLOCK_BYTES));
            self.remove(oldest)?;
        }
        Ok(())
    }

    pub fn remove(&mut self, number: u64) -> io::Result<()> {
        self.current.take_if(|(own, _)| *own == number);
        self.files.remove(&number);
        fs::remove_file(self.path(number))
            .or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
    }

    /// Begins a file with these bytes, in place of any of that number.
    pub fn create(&mut self, number: u64, bytes: &[u8]) -> io::Result<()> {
        self.current = None;
        self.remove(number)?;
        self.make_room(bytes.len() as u64)?;
        let file = File::options().append(true).create_new(true).mode(0o600).open(self.path(number))?;
        self.files.insert(number, 0);
        self.current = Some((number, file));
        self.write(bytes).inspect_err(|_| drop(self.remove(number)))?;
        File::open(&self.directory)?.sync_all()
    }

    pub fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.make_room(bytes.len() as u64)?;
        self.write(bytes)
    }

    /// A write that fails leaves nothing of itself.
    fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        let (number, file) = self.current.as_mut().ok_or(io::ErrorKind::NotFound)?;
        let size = self.files.entry(*number).or_default();
        file.write_all(bytes).and_then(|()| file.sync_data()).inspect_err(|_| drop(file.set_len(*size)))?;
        let before = size.next_multiple_of(BLOCK_BYTES);
        *size += bytes.len() as u64;
        self.allowance = self.allowance.saturating_sub(size.next_multiple_of(BLOCK_BYTES) - before);
        Ok(())
    }
}
