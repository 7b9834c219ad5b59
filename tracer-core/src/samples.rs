//! Recordings taken in the lab, for the tests.
#![expect(clippy::disallowed_types, reason = "only tests read files")]

use std::{fs::File, io, path::Path};

use flate2::read::GzDecoder;
use itertools::Itertools as _;

use crate::recording::format::VERSION;

/// Each one's name, and its text as it was written. Every version of the format has some.
pub fn all() -> impl Iterator<Item = (String, String)> {
    let directory = |version: u32| Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("samples/v{version}"));
    let files = (1..=VERSION).flat_map(move |version| {
        directory(version).read_dir().unwrap().map(move |entry| (version, entry.unwrap().path()))
    });
    files.sorted().map(|(version, path)| {
        let text = io::read_to_string(GzDecoder::new(File::open(&path).unwrap())).unwrap();
        assert!(
            text.lines().next().unwrap().ends_with(&format!(":{version}}}")),
            "{} is misfiled",
            path.display()
        );
        (path.file_prefix().unwrap().display().to_string(), text)
    })
}
