//! The programs of one PostgreSQL version.

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{LazyLock, OnceLock};

use nix::unistd::{Uid, User};
use tempfile::TempDir;

/// Other users of the machine can reach loopback too.
pub(crate) static PASSWORD: LazyLock<String> = LazyLock::new(|| uuid::Uuid::new_v4().to_string());

/// PostgreSQL refuses to run as root.
static SERVER_USER: LazyLock<Option<User>> = LazyLock::new(|| {
    Uid::effective()
        .is_root()
        .then(|| User::from_name("nobody").unwrap().expect("a user named nobody"))
});

pub struct Installation {
    pg_config: PathBuf,
    programs: PathBuf,
    /// A fresh data directory as a tar archive: unpacking is much quicker than `initdb`.
    template: OnceLock<Vec<u8>>,
}

impl Installation {
    pub fn new(pg_config: impl Into<PathBuf>) -> Self {
        let pg_config = pg_config.into();
        let programs = succeed(Command::new(&pg_config).arg("--bindir")).trim().into();
        Self { pg_config, programs, template: OnceLock::new() }
    }

    /// The one under test.
    pub fn current() -> &'static Self {
        static CURRENT: LazyLock<Installation> = LazyLock::new(|| {
            Installation::new(
                std::env::var_os("PG_CONFIG").expect("PG_CONFIG is set, as scripts/test does"),
            )
        });
        &CURRENT
    }

    pub fn config(&self, option: &str) -> String {
        succeed(Command::new(&self.pg_config).arg(option)).trim().to_owned()
    }

    /// One of its programs, or any by an absolute path, to be run as the servers' user.
    pub fn program(&self, name: impl AsRef<Path>) -> Command {
        let mut command = as_server_user(Command::new(self.programs.join(name)));
        command.env("PGPASSWORD", &*PASSWORD).env("PGUSER", "postgres").env("PGHOST", "127.0.0.1");
        command
    }

    /// Creates the data directory `data` inside `directory`.
    pub(crate) fn create_data_directory(&self, directory: &Path) {
        let archive = directory.join("template.tar");
        std::fs::write(&archive, self.template.get_or_init(|| self.run_initdb())).unwrap();
        succeed(
            as_server_user(Command::new("tar")).arg("-xf").arg(&archive).arg("-C").arg(directory),
        );
        std::fs::remove_file(archive).unwrap();
    }

    fn run_initdb(&self) -> Vec<u8> {
        let directory = private_directory();
        std::fs::write(directory.path().join("password"), &*PASSWORD).unwrap();
        succeed(self.program("initdb").current_dir(&directory).args([
            "--pgdata=data",
            "--username=postgres",
            "--auth=password",
            "--pwfile=password",
            "--data-checksums",
            "--encoding=UTF8",
            "--locale=C",
            "--no-sync",
        ]));
        let archive =
            Command::new("tar").args(["-cf", "-", "data"]).current_dir(&directory).output();
        archive.unwrap().stdout
    }
}

fn as_server_user(mut command: Command) -> Command {
    if let Some(user) = &*SERVER_USER {
        command.uid(user.uid.as_raw()).gid(user.gid.as_raw());
    }
    // The caller's own PG* variables could point a program at a real cluster.
    for (name, _) in
        std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"PG"))
    {
        command.env_remove(name);
    }
    command.current_dir("/").stdin(Stdio::null());
    command
}

/// A temporary directory that only the servers' user can enter.
pub(crate) fn private_directory() -> TempDir {
    let mut builder = tempfile::Builder::new();
    builder.prefix("bulkheap-").permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700));
    let directory = builder.tempdir().unwrap();
    if let Some(user) = &*SERVER_USER {
        nix::unistd::chown(directory.path(), Some(user.uid), Some(user.gid)).unwrap();
    }
    directory
}

/// Runs a command that must succeed, and returns its output.
#[track_caller]
pub fn succeed(command: &mut Command) -> String {
    let output =
        command.output().unwrap_or_else(|error| panic!("{:?}: {error}", command.get_program()));
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    assert!(output.status.success(), "{:?} failed:\n{stdout}{stderr}", command.get_program());
    stdout
}
