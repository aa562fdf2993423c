//! The server, and running variants in turn.

use std::time::{Duration, Instant};

use harness::{Cluster, Session, succeed};

use crate::Options;
use crate::shape::Shape;

/// Durable commits, and no checkpoint or new WAL file in the middle of a run.
pub const SETTINGS: &[&str] = &[
    "fsync = on",
    "wal_level = logical",
    "shared_buffers = 2GB",
    "min_wal_size = 16GB",
    "max_wal_size = 32GB",
    "checkpoint_timeout = 1d",
    "max_parallel_workers_per_gather = 0",
    "max_worker_processes = 72",
    "max_parallel_workers = 64",
    "max_locks_per_transaction = 512",
];

/// One way of doing a scenario's work.
#[derive(Clone)]
pub struct Variant {
    pub label: &'static str,
    pub access_method: &'static str,
    pub settings: String,
}

impl Variant {
    pub fn stock(label: &'static str, settings: &str) -> Self {
        Self { label, access_method: "heap", settings: settings.to_owned() }
    }

    pub fn ours(label: &'static str, settings: &str) -> Self {
        Self { access_method: "bulkheap", ..Self::stock(label, settings) }
    }
}

/// The label of the last release, which `scripts/bench` builds and gives the SQL version `measured`.
pub const RELEASED: &str = "released";

pub fn released_library() -> String {
    std::env::var("RELEASED_LIBRARY").expect("scripts/bench has set RELEASED_LIBRARY")
}

pub struct Sample {
    pub seconds: f64,
    /// The processor time of the session's backend.
    pub busy: f64,
    pub wal_bytes: i64,
    pub note: String,
}

impl Sample {
    /// Times `work`, and counts the WAL that the session's server writes meanwhile.
    pub fn of(session: &mut Session, work: impl FnOnce(&mut Session)) -> Self {
        let pid = session.pid();
        let (wal, busy, start) = (session.wal_position(), busy_seconds(pid), Instant::now());
        work(session);
        let seconds = start.elapsed().as_secs_f64();
        // A process gets its time added when it goes to sleep.
        std::thread::sleep(Duration::from_millis(1));
        Self {
            seconds,
            busy: busy_seconds(pid) - busy,
            wal_bytes: session.wal_position() - wal,
            note: String::new(),
        }
    }
}

pub struct Bench<'a> {
    pub options: &'a Options,
    pub cluster: Cluster,
    source: Option<Shape>,
    /// For the chart: each comparison's title, and its last variant's speed against its first.
    pub speedups: Vec<(String, f64)>,
}

impl<'a> Bench<'a> {
    pub fn start(options: &'a Options, settings: &[&str]) -> Self {
        let own: Vec<&str> = options.settings.iter().map(String::as_str).collect();
        let cluster = Cluster::start(&[settings, &own].concat());
        let version = cluster.connect().text("SHOW server_version");
        let cores = std::thread::available_parallelism().map_or(0, usize::from);
        println!("PostgreSQL {version}, {cores} cores, median of {}", options.runs);
        Self { options, cluster, source: None, speedups: Vec::new() }
    }

    pub fn server(options: &Options, extra: &[&str]) -> Cluster {
        let own: Vec<&str> = options.settings.iter().map(String::as_str).collect();
        Cluster::start(&[SETTINGS, extra, &own].concat())
    }

    /// Makes the table `source`, frozen and cached.
    pub fn prepare_source(&mut self, shape: Shape) {
        if self.source.replace(shape) != Some(shape) {
            let mut session = self.cluster.connect();
            session.run(&format!(
                "CREATE EXTENSION IF NOT EXISTS pg_prewarm; DROP TABLE IF EXISTS source CASCADE;
                 CREATE TABLE source AS SELECT {} FROM (SELECT generate_series(1, {}) AS n) AS series",
                shape.columns(),
                self.options.rows
            ));
            session.run("VACUUM (FREEZE, ANALYZE) source");
            session.run("SELECT pg_prewarm('source')");
        }
    }

    /// A new connection, whose tables are of the variant's kind.
    pub fn session(&self, variant: &Variant) -> Session {
        let mut session = self.cluster.connect();
        session.run(&format!(
            "SET default_table_access_method = {}; {}",
            variant.access_method, variant.settings
        ));
        session
    }

    /// Takes the variants in turn, run after run, and prints each one's median.
    pub fn compare(
        &mut self,
        title: String,
        rows: u32,
        variants: &[Variant],
        sample: impl FnMut(&Self, &Variant) -> Sample,
    ) {
        let medians = self.sample(variants, sample);
        self.print(title, rows, medians);
    }

    /// Each variant's label, with its median.
    pub fn sample(
        &self,
        variants: &[Variant],
        mut sample: impl FnMut(&Self, &Variant) -> Sample,
    ) -> Vec<(&'static str, Sample)> {
        let only = &self.options.only;
        let variants: Vec<_> = variants
            .iter()
            .filter(|v| only.is_empty() || only.iter().any(|l| l == v.label))
            .collect();
        let mut samples: Vec<Vec<Sample>> = variants.iter().map(|_| Vec::new()).collect();
        for _ in 0..self.options.runs {
            variants
                .iter()
                .zip(&mut samples)
                .for_each(|(variant, taken)| taken.push(sample(self, variant)));
        }
        let medians = samples.into_iter().map(|taken| median_by(taken, |sample| sample.seconds));
        variants.iter().map(|variant| variant.label).zip(medians).collect()
    }

    pub fn print(&mut self, title: String, rows: u32, medians: Vec<(&str, Sample)>) {
        let (Some((_, first)), Some((_, last))) = (medians.first(), medians.last()) else { return };
        println!("\n{title}, {rows} rows");
        println!(
            "{:<16}{:>9}{:>8}{:>10}{:>11}{:>10}",
            "", "seconds", "speed", "WAL MB", "bytes/row", "less WAL"
        );
        for (label, Sample { seconds, wal_bytes, note, .. }) in &medians {
            let wal = *wal_bytes as f64;
            println!(
                "{label:<16}{seconds:>9.3}{:>7.2}x{:>10.1}{:>11.1}{:>9.2}x  {note}",
                first.seconds / seconds,
                wal / 1e6,
                wal / f64::from(rows),
                first.wal_bytes as f64 / wal,
            );
        }
        self.speedups.push((title, first.seconds / last.seconds));
    }
}

pub fn median_by<T>(mut samples: Vec<T>, key: impl Fn(&T) -> f64) -> T {
    samples.sort_by(|a, b| key(a).total_cmp(&key(b)));
    samples.swap_remove(samples.len() / 2)
}

/// The median of each of several measurements, taken in turn.
pub fn medians<const N: usize>(runs: u32, mut measure: impl FnMut(usize) -> f64) -> [f64; N] {
    let rounds: Vec<[f64; N]> = (0..runs).map(|_| std::array::from_fn(&mut measure)).collect();
    std::array::from_fn(|n| {
        median_by(rounds.iter().map(|round| round[n]).collect(), |&value| value)
    })
}

/// The processor time of a backend's main thread.
fn busy_seconds(pid: i64) -> f64 {
    let counters = std::fs::read_to_string(format!("/proc/{pid}/schedstat")).unwrap();
    counters.split(' ').next().unwrap().parse::<f64>().unwrap() / 1e9
}

pub fn in_directory(cluster: &Cluster, sql: &str) -> String {
    sql.replace("{files}", &cluster.directory().display().to_string().replace('\'', "''"))
}

/// Runs `pg_restore`, whose sessions have the library unless the variant is stock.
pub fn restore(cluster: &Cluster, variant: &Variant, arguments: &str) {
    let ours = "-c session_preload_libraries=bulkheap -c bulkheap.tables=all";
    let options = if variant.label == "stock" { "" } else { ours };
    let arguments = arguments.split(' ').chain(["--exit-on-error"]);
    succeed(cluster.tool("pg_restore").env("PGOPTIONS", options).args(arguments));
}

/// A backend's own memory, in kilobytes.
pub fn memory_of(pid: i64) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
    let size = || status.split_once("RssAnon:")?.1.split_whitespace().next()?.parse().ok();
    size().unwrap_or(0)
}

/// The processor time of all the server's processes that have ended.
pub fn busy_seconds_of_ended(cluster: &Cluster) -> f64 {
    const TICKS_PER_SECOND: f64 = 100.0;
    let lock_file = std::fs::read_to_string(cluster.data().join("postmaster.pid")).unwrap();
    let postmaster = lock_file.lines().next().unwrap();
    let fields = std::fs::read_to_string(format!("/proc/{postmaster}/stat")).unwrap();
    fields.split(' ').skip(15).take(2).map(|ticks| ticks.parse::<f64>().unwrap()).sum::<f64>()
        / TICKS_PER_SECOND
}
