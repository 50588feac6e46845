//! Running `fairlead.exe` under Wine, beside the stand-in for `computenetwork.dll`.

use std::ffi::OsString;
use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, io};

use crate::{MissingPrerequisite, Netns, run, tool};

/// These overrides prevent prompts to install .NET or a browser, and entries in the user's own menus.
const NEVER_LOADED: &str = "mscoree=;mshtml=;winemenubuilder.exe=";
/// A finished prefix runs a console program without them, and starts three times as fast.
const NOT_NEEDED: &str = "services.exe=;explorer.exe=";

/// A Wine prefix of one namespace's own. Sockets are opened by the prefix's server, so a shared prefix
/// would put them in whichever namespace happened to start it.
#[derive(Debug)]
pub struct Wine {
    netns: Netns,
    exe: PathBuf,
    dlls: PathBuf,
}

impl Wine {
    /// For `WINEDLLOVERRIDES`, to list network adapters: that takes a driver, which only the services load.
    pub const WITH_SERVICES: &str = NEVER_LOADED;

    pub fn new(netns: &Netns) -> Result<Self, MissingPrerequisite> {
        tool("wine")?;
        tool("wineserver")?;
        built("FAIRLEAD_WINDOWS_DIR", "computenetwork.dll")?;
        let exe = built("FAIRLEAD_WINDOWS_DIR", "fairlead.exe")?.join("fairlead.exe");
        let dlls = built("FAIRLEAD_WINE_DLLS", "bcryptprimitives.dll")?;
        let wine = Self {
            netns: netns.clone(),
            exe,
            dlls,
        };
        let template = template(netns).expect("make the template of a Wine prefix");
        clone_prefix(&template, &wine.prefix()).expect("clone the Wine prefix");
        // Without `-p` the server exits with its last client, and drops a program that starts just then.
        let mut server = command(netns, "wineserver", &wine.prefix());
        let started = server
            .arg("-p")
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .status();
        assert!(
            started.is_ok_and(|status| status.success()),
            "cannot start wineserver"
        );
        Ok(wine)
    }

    /// `wine fairlead.exe`, in the namespace. Wine takes Unix paths as arguments.
    pub fn fairlead(&self) -> Command {
        self.program(&self.exe)
    }

    /// Runs another program, such as a copy of `fairlead.exe`.
    pub fn program(&self, exe: &Path) -> Command {
        let mut command = command(&self.netns, "wine", &self.prefix());
        command.env("WINEDLLOVERRIDES", format!("{NEVER_LOADED};{NOT_NEEDED}"));
        // A copy in another directory needs the stand-in too, since the program cannot load without it.
        let stand_in = self.exe.parent().unwrap_or(&self.dlls);
        let search_path = format!("{};{}", self.dlls.display(), stand_in.display());
        command.env("WINEPATH", search_path).arg(exe);
        command
    }

    pub fn exe(&self) -> &Path {
        &self.exe
    }

    pub fn drive_c(&self) -> PathBuf {
        self.prefix().join("drive_c")
    }

    fn prefix(&self) -> PathBuf {
        self.netns.dir().join("wine")
    }
}

impl Drop for Wine {
    fn drop(&mut self) {
        let _ = command(&self.netns, "wineserver", &self.prefix())
            .arg("-k9")
            .stderr(Stdio::null())
            .status();
    }
}

fn command(netns: &Netns, program: &str, prefix: &Path) -> Command {
    let mut command = netns.command(program);
    // Only the `module` channel says which DLL is missing. The server's socket goes under TMPDIR.
    command
        .env("WINEDEBUG", "-all,err+module")
        .env("WINEPREFIX", prefix)
        .env("TMPDIR", netns.dir());
    command.env("WINEDLLOVERRIDES", NEVER_LOADED).env("DISPLAY", "");
    command
}

/// The directory that `variable` names, if it holds `file`.
fn built(variable: &str, file: &str) -> Result<PathBuf, MissingPrerequisite> {
    let dir = env::var_os(variable)
        .map(PathBuf::from)
        .filter(|dir| dir.join(file).is_file());
    dir.ok_or_else(|| {
        MissingPrerequisite(format!(
            "there is no {file} in ${variable}; `make test` builds it"
        ))
    })
}

/// A prefix takes many seconds and 700 MB to make, so each version of Wine gets one, in the cache.
fn template(netns: &Netns) -> io::Result<PathBuf> {
    let cache = PathBuf::from(env::var_os("FAIRLEAD_CACHE").unwrap_or_else(default_cache));
    let version = run(netns.command("wine").env("WINEDEBUG", "-all").arg("--version"));
    let template = cache.join(format!(
        "{}-prefix",
        version.split_whitespace().next().unwrap_or("wine")
    ));

    fs::create_dir_all(&cache)?;
    let lock = File::create(cache.join("wine-prefix.lock"))?;
    lock.lock()?;
    if !template.exists() {
        let temporary = tempfile::tempdir_in(&cache)?;
        let prefix = temporary.path().join("prefix");
        run(command(netns, "wine", &prefix).args(["wineboot", "--init"]));
        // The server writes the registry as it exits.
        run(command(netns, "wineserver", &prefix).arg("--wait"));
        fs::rename(prefix, &template)?;
    }
    // Closing would not do: a child that another test is starting may share the descriptor.
    lock.unlock()?;
    Ok(template)
}

fn default_cache() -> OsString {
    env::home_dir()
        .unwrap_or_else(env::temp_dir)
        .join(".cache/fairlead")
        .into()
}

/// The registry is copied, since the server rewrites it. Drive C is the prefix's own, but for the
/// system's directories, to which nothing writes.
fn clone_prefix(template: &Path, prefix: &Path) -> io::Result<()> {
    fs::create_dir_all(prefix.join("dosdevices"))?;
    for file in ["system.reg", "user.reg", "userdef.reg"] {
        fs::copy(template.join(file), prefix.join(file))?;
    }
    fs::write(prefix.join(".update-timestamp"), "disable\n")?;
    fs::create_dir_all(prefix.join("drive_c/ProgramData"))?;
    for dir in ["drive_c/windows", "drive_c/users"] {
        symlink(template.join(dir), prefix.join(dir))?;
    }
    symlink("../drive_c", prefix.join("dosdevices/c:"))?;
    symlink("/", prefix.join("dosdevices/z:"))
}
