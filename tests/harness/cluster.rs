//! One server with its data directory, both gone when it is dropped.

use std::fs::{self, File};
use std::io::Write;
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tempfile::TempDir;

use crate::installation::{PASSWORD, private_directory};
use crate::{Installation, Session, succeed, wait_until};

/// What every server gets first. A process crash loses nothing without `fsync`.
const BASE_SETTINGS: &[&str] = &[
    "listen_addresses = '127.0.0.1'",
    "unix_socket_directories = ''",
    "fsync = off",
    "autovacuum = off",
    "wal_retrieve_retry_interval = 50ms",
    "max_prepared_transactions = 10",
    "max_worker_processes = 16",
];

/// No test expects any of these in a server's log.
const ALARMS: &[&str] = &[
    "PANIC",
    "TRAP:",
    "signal 11",
    "signal 6",
    "reference leak",
    "refcount leak",
    "was not closed",
    "inconsistent page",
];

pub struct Cluster {
    installation: &'static Installation,
    directory: TempDir,
    port: u16,
    server: Option<Child>,
}

impl Cluster {
    /// A running server with these extra lines of configuration, and bulkheap not loaded.
    pub fn start(settings: &[&str]) -> Self {
        let mut cluster = Self::create(Installation::current(), settings);
        cluster.resume();
        cluster
    }

    /// The same, with the library preloaded.
    pub fn preloaded(settings: &[&str]) -> Self {
        Self::start(&[&["shared_preload_libraries = bulkheap"], settings].concat())
    }

    /// A server that is not started yet.
    pub fn create(installation: &'static Installation, settings: &[&str]) -> Self {
        let cluster = Self { installation, directory: private_directory(), port: 0, server: None };
        installation.create_data_directory(cluster.directory());
        cluster.configure(&[BASE_SETTINGS, settings].concat());
        cluster
    }

    /// A running hot standby, made with `pg_basebackup`.
    pub fn standby(&self) -> Self {
        let mut standby = Self { directory: private_directory(), server: None, ..*self };
        let options = [
            "--checkpoint=fast",
            "--write-recovery-conf",
            "--create-slot",
            "--slot=standby",
            "--no-sync",
            "--pgdata",
        ];
        succeed(self.tool("pg_basebackup").args(options).arg(standby.data()));
        standby.port = 0;
        standby.resume();
        standby
    }

    /// A directory that the server and its tools may write to.
    pub fn directory(&self) -> &Path {
        self.directory.path()
    }

    pub fn data(&self) -> PathBuf {
        self.directory().join("data")
    }

    /// Adds lines that apply from the next start.
    pub fn configure(&self, settings: &[&str]) {
        let mut file =
            File::options().append(true).open(self.data().join("postgresql.conf")).unwrap();
        writeln!(file, "{}", settings.join("\n")).unwrap();
    }

    /// Starts the stopped server, on the port it had, and waits for its recovery.
    pub fn resume(&mut self) {
        self.resume_with(self.installation.program("postgres"));
    }

    /// The same, through a command that ends by running `postgres` with any further arguments.
    pub fn resume_with(&mut self, mut postgres: Command) {
        if self.port == 0 {
            self.port = unused_port();
        }
        let log =
            File::options().create(true).append(true).open(self.directory().join("log")).unwrap();
        postgres.arg("-D").arg(self.data()).arg(format!("--port={}", self.port));
        self.server = Some(postgres.stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap());
        wait_until("the server accepts connections", || {
            assert!(
                self.server.as_mut().unwrap().try_wait().unwrap().is_none(),
                "the server exited"
            );
            self.try_connect("postgres").is_some()
        });
    }

    pub fn stop(&mut self) {
        self.signal_and_wait(Signal::SIGINT);
    }

    /// Stops with no checkpoint, so the next start must recover from WAL.
    pub fn stop_immediately(&mut self) {
        self.signal_and_wait(Signal::SIGQUIT);
    }

    pub fn crash_and_recover(&mut self) {
        self.stop_immediately();
        self.resume();
    }

    fn signal_and_wait(&mut self, signal: Signal) {
        if let Some(mut server) = self.server.take() {
            // It may have exited by itself.
            let _ = kill(Pid::from_raw(server.id() as i32), signal);
            server.wait().unwrap();
        }
    }

    pub fn password(&self) -> &'static str {
        &PASSWORD
    }

    pub fn connection_string(&self, database: &str) -> String {
        format!(
            "host=127.0.0.1 port={} user=postgres password={} dbname={database}",
            self.port, *PASSWORD
        )
    }

    pub fn try_connect(&self, database: &str) -> Option<Session> {
        Session::connect(&self.connection_string(database))
    }

    #[track_caller]
    pub fn connect_to(&self, database: &str) -> Session {
        self.try_connect(database).expect("the server accepts the connection")
    }

    #[track_caller]
    pub fn connect(&self) -> Session {
        self.connect_to("postgres")
    }

    /// Creates the extension, and returns a new session that has not used it yet.
    pub fn with_extension(&self) -> Session {
        self.connect().run("CREATE EXTENSION IF NOT EXISTS bulkheap");
        self.connect()
    }

    /// A client program such as `pg_dump`, pointed at this server.
    pub fn tool(&self, name: impl AsRef<Path>) -> Command {
        let mut command = self.installation.program(name);
        command.env("PGPORT", self.port.to_string()).current_dir(self.directory());
        command
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.directory().join("log")).unwrap_or_default())
            .into_owned()
    }
}

/// Below the range that the kernel gives to clients, so it stays free while its server is down.
fn unused_port() -> u16 {
    use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
    static NEXT: AtomicU32 = AtomicU32::new(0);
    let candidates = std::iter::repeat_with(|| {
        (std::process::id() % 20 * 1000 + NEXT.fetch_add(1, Relaxed) % 1000) as u16
    });
    candidates
        .map(|n| 10_000 + n)
        .find(|&port| TcpListener::bind(("127.0.0.1", port)).is_ok())
        .unwrap()
}

impl Drop for Cluster {
    fn drop(&mut self) {
        self.stop_immediately();
        let log = self.log();
        let mut from_alarm =
            log.lines().skip_while(|line| !ALARMS.iter().any(|alarm| line.contains(alarm)));
        if std::thread::panicking() {
            let last = log.lines().skip(log.lines().count().saturating_sub(20));
            from_alarm.take(60).chain(last).for_each(|line| eprintln!("server: {line:.300}"));
        } else if let Some(line) = from_alarm.next() {
            panic!("the server logged: {line}");
        }
    }
}
