//! The binary that is sent to a node that has none, packed once for each architecture.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context as _, Result, anyhow, ensure};
use flate2::{Compression, write::GzEncoder};
use itertools::Itertools as _;
use nettrace_core::words::list;
use object::{Architecture, BinaryFormat, Object as _, ReadCache};
use tokio::sync::OnceCell;

use crate::small_agent;

/// As `uname -m` has them.
const MACHINES: [(Architecture, &str); 3] =
    [(Architecture::X86_64, "x86_64"), (Architecture::Aarch64, "aarch64"), (Architecture::Arm, "armv7")];

pub struct Bundle {
    pub archive: Vec<u8>,
    /// Runs nettrace from the directory that the archive was unpacked in.
    pub command: String,
}

struct Binary {
    path: PathBuf,
    machine: &'static str,
    has_our_libraries: bool,
    packed: OnceCell<Arc<Bundle>>,
}

pub struct Bundles(Vec<Binary>);

impl Bundles {
    /// The named files, then the small agents beside the running binary, then that itself, then those of a release beside it.
    pub fn of(named: &[PathBuf]) -> Result<Self> {
        let mut binaries: Vec<Binary> = named
            .iter()
            .map(|path| Binary::at(path, false).with_context(|| format!("--agent-binary {}", path.display())))
            .try_collect()?;
        let released = MACHINES.iter().filter_map(|(_, machine)| small_agent::released(machine));
        binaries.extend(released.filter_map(|path| Binary::at(&path, false).ok()));
        if let Ok(running) = std::env::current_exe() {
            let own = small_agent::own().into_iter().chain([running.clone()]);
            binaries.extend(own.filter_map(|path| Binary::at(&path, true).ok()));
            let beside =
                MACHINES.map(|(_, machine)| running.with_file_name(format!("nettrace-linux-{machine}")));
            binaries.extend(beside.iter().filter_map(|path| Binary::at(path, false).ok()));
        }
        Ok(Self(binaries))
    }

    pub async fn for_machine(&self, machine: &str) -> Result<Arc<Bundle>> {
        // A 32-bit system calls itself either, by its kernel.
        let machine = if ["armv7l", "armv8l"].contains(&machine) { "armv7" } else { machine };
        let binary = self.0.iter().find(|binary| binary.machine == machine).ok_or_else(|| {
            if !MACHINES.iter().any(|(_, known)| *known == machine) {
                return anyhow!("its processor is {machine}, for which nettrace has no agent");
            }
            anyhow!(
                "its processor is {machine}, and the available Linux binaries are for {}: name \
                 nettrace-agent-linux-{machine} with --agent-binary",
                list(self.0.iter().map(|binary| binary.machine).unique())
            )
        })?;
        let (path, has_our_libraries) = (binary.path.clone(), binary.has_our_libraries);
        let pack = || async {
            tokio::task::spawn_blocking(move || pack(&path, has_our_libraries).map(Arc::new)).await?
        };
        binary.packed.get_or_try_init(pack).await.cloned().context("cannot pack the agent")
    }
}

impl Binary {
    fn at(path: &Path, has_our_libraries: bool) -> Result<Self> {
        let data = ReadCache::new(File::open(path)?);
        let file = object::File::parse(&data).ok().filter(|file| file.format() == BinaryFormat::Elf);
        let architecture = file.context("it is not a Linux program")?.architecture();
        let machine = MACHINES.iter().find(|(each, _)| *each == architecture);
        let (_, machine) =
            machine.with_context(|| format!("it is for {architecture:?}, not x86_64, aarch64 or armv7"))?;
        Ok(Self { path: path.to_owned(), machine, has_our_libraries, packed: OnceCell::new() })
    }
}

fn pack(program: &Path, has_our_libraries: bool) -> Result<Bundle> {
    let mut archive = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::fast()));
    let mut add = |name: &str, path: &Path| {
        let (file, mut header) = (File::open(path)?, tar::Header::new_gnu());
        header.set_size(file.metadata()?.len());
        header.set_mode(0o700);
        header.set_uid(0);
        header.set_gid(0);
        archive.append_data(&mut header, name, file)
    };
    add("nettrace", program)?;

    // `cargo install` links to this machine's C library, which a stock image or an older node lacks.
    let mut command = "./nettrace".to_owned();
    for (name, path) in if has_our_libraries { shared_libraries()? } else { Vec::new() } {
        ensure!(name == nettrace_core::words::quote(&name), "the library {name:?} has an odd name");
        add(&name, &path)?;
        if name.starts_with("ld-") {
            command = format!("./{name} --library-path . ./nettrace");
        }
    }
    Ok(Bundle { archive: archive.into_inner()?.finish()?, command })
}

/// Those that this process has mapped, each by the name that the loader looks for.
fn shared_libraries() -> Result<Vec<(String, PathBuf)>> {
    let maps = fs::read_to_string("/proc/self/maps")?;
    let files = maps.lines().filter_map(|line| Some(Path::new(&line[line.find('/')?..]))).unique();
    let libraries = files.filter_map(|path| Some((soname(path)?, path.to_owned())));
    Ok(libraries.collect())
}

fn soname(path: &Path) -> Option<String> {
    use object::read::elf::Dyn as _;
    #[cfg(target_pointer_width = "64")]
    type Header = object::elf::FileHeader64<object::Endianness>;
    #[cfg(target_pointer_width = "32")]
    type Header = object::elf::FileHeader32<object::Endianness>;

    let data = ReadCache::new(File::open(path).ok()?);
    let file = object::read::elf::ElfFile::<Header, _>::parse(&data).ok()?;
    let (endian, sections) = (file.endian(), file.elf_section_table());
    let (entries, strings) = sections.dynamic(endian, &data).ok()??;
    let entry = entries.iter().find(|entry| entry.tag(endian) == object::elf::DT_SONAME)?;
    let name = entry.string(endian, sections.strings(endian, &data, strings).ok()?).ok()?;
    Some(String::from_utf8_lossy(name).into_owned())
}
