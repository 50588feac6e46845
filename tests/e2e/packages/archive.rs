//! Building an image, and reading it back as a runtime would.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use fairlead_testkit::{MissingPrerequisite, Netns, repo_root, run, tool};
use serde_json::Value;
use tempfile::TempDir;

pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// An archive whose sizes and digests were all found right, with its layers unpacked.
pub struct Image {
    pub name: String,
    /// The platform, such as `linux/amd64`.
    pub platform: String,
    pub config: Value,
    pub compressed_size: u64,
    /// The names in each layer.
    pub layers: Vec<Vec<String>>,
    dir: TempDir,
}

impl Image {
    pub fn open(archive: &Path) -> Self {
        let dir = TempDir::new().unwrap();
        let layout = dir.path().join("layout");
        let root = dir.path().join("root");
        unpack(archive, &layout);
        assert_eq!(
            read_json(&layout.join("oci-layout"))["imageLayoutVersion"],
            "1.0.0"
        );
        let index = read_json(&layout.join("index.json"));
        let [entry] = index["manifests"].as_array().unwrap().as_slice() else {
            panic!("not one image: {index}")
        };
        let manifest = read_json(&blob(&layout, entry));
        let config = read_json(&blob(&layout, &manifest["config"]));
        let platform = |of: &Value| format!("{}/{}", text(&of["os"]), text(&of["architecture"]));
        assert_eq!(platform(&entry["platform"]), platform(&config));

        let blobs: Vec<_> = manifest["layers"]
            .as_array()
            .unwrap()
            .iter()
            .map(|layer| blob(&layout, layer))
            .collect();
        let diff_ids: Value = blobs.iter().map(|blob| digest("gzip -dc", blob)).collect();
        assert_eq!(config["rootfs"]["diff_ids"], diff_ids);
        Self {
            name: text(&entry["annotations"]["io.containerd.image.name"]).to_owned(),
            platform: platform(&config),
            compressed_size: blobs.iter().map(|blob| blob.metadata().unwrap().len()).sum(),
            layers: blobs.iter().map(|blob| unpack(blob, &root)).collect(),
            config,
            dir,
        }
    }

    pub fn path(&self, inside: &str) -> PathBuf {
        self.dir.path().join("root").join(inside)
    }

    /// A program of the image, which sees only the image's files and environment.
    pub fn command(&self, netns: &Netns, program: &str) -> Command {
        const ENTER: &str = r#"
            mkdir -p "$1/proc"; mount -n --rbind /proc "$1/proc"
            root=$1 variable=$2; shift 2
            exec env -i "$variable" "$(command -v chroot)" "$root" "$@""#;
        let mut command = netns.command("unshare");
        command
            .args(["--mount", "sh", "-ec", ENTER, "enter"])
            .arg(self.path(""));
        command.args([text(&self.config["config"]["Env"][0]), program]);
        command
    }

    pub fn entrypoint(&self) -> &str {
        text(&self.config["config"]["Entrypoint"][0])
    }
}

pub fn script(name: &str) -> Result<Command, MissingPrerequisite> {
    tool("jq")?;
    tool("readelf")?;
    // The tests cannot reach the network to download them.
    let packages = env::var_os("FAIRLEAD_IMAGE_PACKAGES").filter(|dir| Path::new(dir).is_dir());
    packages.ok_or_else(|| {
        MissingPrerequisite("the image's packages are missing; `make test` fetches them".into())
    })?;
    Ok(Command::new(repo_root().join("scripts").join(name)))
}

pub fn build(os: &str, binary: &Path, archive: &Path) -> Result<Image, MissingPrerequisite> {
    run(script("image.sh")?.arg(os).arg(binary).arg(archive));
    Ok(Image::open(archive))
}

/// The debug binary, unless `FAIRLEAD_PACKAGED_BINARY` names a release's.
pub fn linux_binary() -> PathBuf {
    env::var_os("FAIRLEAD_PACKAGED_BINARY").map_or(env!("CARGO_BIN_EXE_fairlead").into(), PathBuf::from)
}

pub fn windows_build(file: &str) -> Result<PathBuf, MissingPrerequisite> {
    let path = env::var_os("FAIRLEAD_WINDOWS_DIR").map(|dir| Path::new(&dir).join(file));
    path.filter(|path| path.is_file())
        .ok_or_else(|| MissingPrerequisite(format!("no {file}; `make test` builds it")))
}

/// Compiles C, for tests that need some program but not fairlead, which takes seconds to compress.
pub fn small_program(compiler: &str, output: &Path) -> Result<(), MissingPrerequisite> {
    let mut command = Command::new(tool(compiler)?);
    fairlead_testkit::run_with_input(
        command.args(["-xc", "-", "-o"]).arg(output),
        "int main() { return 0; }",
    );
    Ok(())
}

#[track_caller]
pub fn assert_refuses(command: &mut Command, cause: &str) {
    let output = command.output().unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(
        !output.status.success() && stderr.contains(cause),
        "{command:?}: {}: {stderr}",
        output.status
    );
}

fn blob(layout: &Path, descriptor: &Value) -> PathBuf {
    let path = layout
        .join("blobs")
        .join(text(&descriptor["digest"]).replace(':', "/"));
    assert_eq!(descriptor["size"], path.metadata().unwrap().len());
    assert_eq!(descriptor["digest"], digest("cat", &path));
    path
}

fn digest(reader: &str, file: &Path) -> String {
    let sum = run(Command::new("sh")
        .arg("-c")
        .arg(format!("{reader} \"$0\" | sha256sum"))
        .arg(file));
    format!("sha256:{}", &sum[..64])
}

fn unpack(archive: &Path, into: &Path) -> Vec<String> {
    fs::create_dir_all(into).unwrap();
    let names = run(Command::new("tar").arg("-xvf").arg(archive).arg("-C").arg(into));
    names.lines().map(Into::into).collect()
}

fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}
