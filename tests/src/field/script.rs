//! A scenario's script, and what the comments at its top state.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context as _, Result, bail, ensure};
use clap::ValueEnum as _;
use itertools::Itertools as _;

use crate::{
    answer::{Answer, contains},
    world::{Mode, World},
};

/// The folders of `tests/field` that hold scripts.
const FOLDERS: [&str; 8] = ["own", "owners", "connections", "kinds", "meshes", "cilium", "first", "second"];

pub struct Script {
    pub path: PathBuf,
    pub world: World,
    pub pods: Vec<ExtraPod>,
    /// The variables that name the binaries which it runs.
    pub needs: Vec<String>,
    /// The function that sets up a lab in a guest, which the scripts that name it use in turn.
    pub shared_setup: Option<String>,
    /// The arguments of nettrace.
    pub ask: String,
    /// The true answer, as [`Answer::headline`] puts it.
    answer: String,
    /// Words that the answer must have.
    says: Vec<String>,
    /// Words that it must not have.
    never_says: Vec<String>,
    /// The answer to the same question once the fault is mended.
    pub afterwards: String,
    /// Why nettrace does not give the true answer yet.
    pub known_failure: Option<String>,
}

pub struct ExtraPod {
    pub name: String,
    pub node: String,
    pub app: String,
}

/// A guest has the host's files, and so this checkout, under a directory of its own.
pub fn directory() -> PathBuf {
    let root = std::env::var("LAB_HOSTS_FILES").unwrap_or_default();
    format!("{root}{}/field", env!("CARGO_MANIFEST_DIR")).into()
}

impl Script {
    pub fn all() -> Result<Vec<Self>> {
        let mut scripts = Vec::new();
        for folder in FOLDERS {
            let paths: Vec<PathBuf> =
                fs::read_dir(directory().join(folder))?.map_ok(|entry| entry.path()).try_collect()?;
            for path in paths.iter().sorted() {
                scripts.push(Self::read(path)?);
            }
        }
        Ok(scripts)
    }

    pub fn read(path: &Path) -> Result<Self> {
        let read = || Self::parse(path.canonicalize()?, &fs::read_to_string(path)?);
        read().with_context(|| path.display().to_string())
    }

    fn parse(path: PathBuf, text: &str) -> Result<Self> {
        let mut script = Self {
            path,
            world: World::jira(Mode::IptablesNft).with_dns(),
            pods: Vec::new(),
            needs: Vec::new(),
            shared_setup: None,
            ask: String::new(),
            answer: String::new(),
            says: Vec::new(),
            never_says: Vec::new(),
            afterwards: "healthy".to_owned(),
            known_failure: None,
        };
        let mut has_truth = false;
        let header = text.lines().map_while(|line| line.strip_prefix("# "));
        for line in header.filter(|line| !line.starts_with("shellcheck ")) {
            let (key, value) =
                line.split_once(": ").with_context(|| format!("not `# KEY: VALUE`: {line}"))?;
            match key {
                "report" => {}
                "truth" => has_truth = true,
                "world" => value.split(' ').try_for_each(|word| shape(&mut script.world, word))?,
                "pod" => script.pods.push(ExtraPod::parse(value)?),
                "needs" => script.needs.push(value.to_owned()),
                "shares" => script.shared_setup = Some(value.to_owned()),
                "ask" => value.clone_into(&mut script.ask),
                "answer" => value.clone_into(&mut script.answer),
                "says" => script.says.push(value.to_owned()),
                "never says" => script.never_says.push(value.to_owned()),
                "afterwards" => value.clone_into(&mut script.afterwards),
                "known failure" => script.known_failure = Some(value.to_owned()),
                _ => bail!("a script has no `# {key}:`"),
            }
        }
        ensure!(
            has_truth && !script.ask.is_empty() && !script.answer.is_empty(),
            "a script needs `# truth:`, `# ask:` and `# answer:`"
        );
        Ok(script)
    }

    pub fn unset_variable(&self) -> Option<&String> {
        self.needs.iter().find(|name| std::env::var_os(name).is_none())
    }

    pub fn name(&self) -> String {
        self.path.file_stem().unwrap_or_default().display().to_string()
    }

    /// With its folder, as in `own::low-ttl`.
    pub fn test_name(&self) -> String {
        let folder = self.path.parent().and_then(Path::file_name).unwrap_or_default();
        format!("{}::{}", folder.display(), self.name())
    }

    /// Where its gzipped recording is kept.
    pub fn recording(&self) -> PathBuf {
        directory().join(format!("recordings/{}.ntr.gz", self.name()))
    }

    /// Fails unless this is the answer that the script states.
    pub fn judge(&self, answer: &Answer) -> Result<()> {
        ensure!(answer.headline() == self.answer, "expected {}, got {}", self.answer, answer.digest());
        let text = answer.digest();
        if let Some(words) = self.never_says.iter().find(|words| text.contains(*words)) {
            bail!("{words:?} is in:\n{text}");
        }
        contains(&text, &self.says)
    }
}

impl ExtraPod {
    fn parse(words: &str) -> Result<Self> {
        let (name, node, app) =
            words.split(' ').map(str::to_owned).collect_tuple().context("a pod is NAME NODE APP")?;
        Ok(Self { name, node, app })
    }
}

fn shape(world: &mut World, word: &str) -> Result<()> {
    match word {
        "routed" => world.bridged = false,
        "no-overlay" => world.overlay = false,
        "dual-stack" => world.dual_stack = true,
        "two-backends" => world.backends = vec![2, 1],
        mode => {
            world.mode = Mode::from_str(mode, false).ok().with_context(|| format!("no world has {mode}"))?;
        }
    }
    Ok(())
}
