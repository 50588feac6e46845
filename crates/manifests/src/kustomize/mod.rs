//! Finds kustomizations, and renders them with kubectl or kustomize.

mod sources;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::thread::{self, ScopedJoinHandle};
use std::{env, io, panic};

use serde_json::Value;

pub(crate) use self::sources::Sources;
use crate::parse::Source;
use crate::{files, shape};

const FILE_NAMES: [&str; 3] = ["kustomization.yaml", "kustomization.yml", "Kustomization"];
/// Neither gets a flag that enables plugins or Helm, since those run what the repository says.
const PROGRAMS: [(&str, &str); 2] = [("kubectl", "kustomize"), ("kustomize", "build")];
/// kustomize hands a remote base's `ref` to git, which may take it for an option. Over `file` and `ssh`, such
/// an option can name a program to run.
const GIT_PROTOCOLS: &str = "https:http:git";
/// The entries of these lists may be directories with kustomizations of their own.
const INCLUDING_FIELDS: [&str; 6] = [
    "resources",
    "bases",
    "components",
    "generators",
    "transformers",
    "validators",
];

#[derive(Debug, thiserror::Error)]
pub(crate) enum RenderError {
    #[error(
        "a kustomization must be rendered, and neither kubectl nor kustomize is in PATH; \
         install one, or give the rendered manifests"
    )]
    NoProgram,
    #[error(
        "it has a remote base over {0}, which can run a program; if you trust it, set GIT_ALLOW_PROTOCOL=https:{0}"
    )]
    Protocol(&'static str),
    #[error("cannot run {0}: {1}")]
    Start(&'static str, io::Error),
    #[error(
        "`{program} {command}` cannot render it: {message}; if it needs options, render it yourself and give the result"
    )]
    Failed {
        program: &'static str,
        command: &'static str,
        message: String,
    },
}

pub(crate) fn is_kustomization(file: &Path) -> bool {
    FILE_NAMES
        .iter()
        .any(|name| file.file_name() == Some(name.as_ref()))
}

pub(crate) fn file_in(directory: &Path) -> Option<PathBuf> {
    FILE_NAMES
        .iter()
        .map(|name| directory.join(name))
        .find(|file| file.is_file())
}

pub(crate) fn directory_of(file: &Path) -> &Path {
    let parent = file.parent().filter(|parent| !parent.as_os_str().is_empty());
    parent.unwrap_or(Path::new("."))
}

/// A repository may have hundreds, and each takes a new process. So they are rendered a few at a time.
pub(crate) fn render_all(files: &[&Path]) -> impl Iterator<Item = Result<String, RenderError>> {
    let at_once = thread::available_parallelism().map_or(1, usize::from);
    files.chunks(at_once).flat_map(|files| {
        thread::scope(|scope| {
            let threads: Vec<_> = files.iter().map(|file| scope.spawn(|| render(file))).collect();
            let results = threads.into_iter().map(ScopedJoinHandle::join);
            results
                .map(|result| result.unwrap_or_else(|payload| panic::resume_unwind(payload)))
                .collect::<Vec<_>>()
        })
    })
}

fn render(file: &Path) -> Result<String, RenderError> {
    let protocols = env::var_os("GIT_ALLOW_PROTOCOL").unwrap_or_else(|| GIT_PROTOCOLS.into());
    for (program, command) in PROGRAMS {
        // A relative path could pass for an option or for a repository's URL.
        let output = std::path::absolute(directory_of(file)).and_then(|directory| {
            Command::new(program)
                .arg(command)
                .arg(directory)
                .env("GIT_TERMINAL_PROMPT", "0")
                .env("GIT_ALLOW_PROTOCOL", &protocols)
                .stdin(Stdio::null())
                .output()
        });
        match output {
            Ok(output) if output.status.success() => {
                return Ok(String::from_utf8_lossy(&output.stdout).into());
            }
            Ok(output) => {
                let printed = String::from_utf8_lossy(&output.stderr);
                let is_refused =
                    |protocol: &&str| printed.contains(&format!("transport '{protocol}' not allowed"));
                if let Some(protocol) = ["file", "ssh"].into_iter().find(is_refused) {
                    return Err(RenderError::Protocol(protocol));
                }
                // Its notices of deprecated fields are comments.
                let lines: Vec<_> = printed
                    .lines()
                    .map(str::trim)
                    .filter(|line| !line.starts_with('#'))
                    .collect();
                let message = match lines.join(" ").trim().trim_start_matches("error: ") {
                    "" => output.status.to_string(),
                    message => message.into(),
                };
                return Err(RenderError::Failed {
                    program,
                    command,
                    message,
                });
            }
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => return Err(RenderError::Start(program, error)),
        }
    }
    Err(RenderError::NoProgram)
}

/// Returns the kustomizations that no other includes, and then those that none of these leads to.
pub(crate) fn overlays_and_unused<'a>(all: &[&'a Path]) -> (Vec<&'a Path>, Vec<&'a Path>) {
    let included: BTreeSet<_> = (all.iter())
        .flat_map(|file| Kustomization::read(file).includes())
        .map(|file| real_path(&file))
        .collect();
    let is_overlay = |file: &&Path| {
        !included.contains(&real_path(file)) && Kustomization::read(file).content["kind"] != "Component"
    };
    let overlays: Vec<_> = all.iter().copied().filter(is_overlay).collect();
    let used: BTreeSet<_> = (overlays.iter())
        .flat_map(|file| Kustomization::with_all_included(file))
        .map(|kustomization| real_path(&kustomization.file))
        .collect();
    let unused = all
        .iter()
        .copied()
        .filter(|file| !used.contains(&real_path(file)));
    (overlays, unused.collect())
}

/// Returns those of `files` that neither the `kustomizations` nor those that they include mention in any field.
pub(crate) fn unlisted<'a>(kustomizations: &[&Path], mut files: Vec<&'a Path>) -> Vec<&'a Path> {
    let mut listed = BTreeSet::new();
    for each in kustomizations
        .iter()
        .flat_map(|file| Kustomization::with_all_included(file))
    {
        // A generator's file may be written as KEY=PATH.
        let paths = shape::descendants(&each.content).filter_map(|value| value.as_str()?.rsplit('=').next());
        listed.extend(paths.map(|path| real_path(&each.file.with_file_name(path))));
    }
    files.retain(|file| !listed.contains(&real_path(file)));
    files
}

/// It is read only to find other files. Whatever is wrong with it, the rendering program reports.
struct Kustomization {
    file: PathBuf,
    content: Value,
}

impl Kustomization {
    fn read(file: &Path) -> Self {
        let first = |text: &str| Some(Source::new("", text).documents().ok()?.into_iter().next()?.value);
        Self {
            file: file.into(),
            content: files::read(file, first).ok().flatten().unwrap_or_default(),
        }
    }

    /// Returns the kustomization in `file` first, and then all that it leads to.
    fn with_all_included(file: &Path) -> Vec<Self> {
        let mut seen = BTreeSet::new();
        let mut pending = vec![file.to_owned()];
        let mut found = Vec::new();
        while let Some(file) = pending.pop() {
            if seen.insert(real_path(&file)) {
                let kustomization = Self::read(&file);
                pending.extend(kustomization.includes());
                found.push(kustomization);
            }
        }
        found
    }

    fn includes(&self) -> Vec<PathBuf> {
        self.paths(&INCLUDING_FIELDS)
            .iter()
            .filter_map(|path| file_in(path))
            .collect()
    }

    /// A remote entry gives a path that does not exist.
    fn paths(&self, fields: &[&str]) -> Vec<PathBuf> {
        let entries = fields
            .iter()
            .filter_map(|field| self.content[field].as_array())
            .flatten();
        let paths = entries.filter_map(|entry| entry.as_str().or(entry["path"].as_str()));
        paths.map(|path| self.file.with_file_name(path)).collect()
    }
}

fn real_path(path: &Path) -> PathBuf {
    path.canonicalize().unwrap_or_else(|_| path.into())
}
