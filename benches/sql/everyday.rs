//! The work that people really run, on plain heap tables under `bulkheap.tables = 'all'`.

use std::fs::File;
use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use harness::{Cluster, Session, succeed};

use crate::Options;
use crate::datasets::Dataset::{self, *};
use crate::measure::{Bench, Sample, Variant};
use crate::measure::{RELEASED, in_directory, memory_of, released_library, restore};

/// Every other setting is PostgreSQL's default.
const SETTINGS: &[&str] = &[
    "fsync = on",
    "wal_level = replica",
    "shared_buffers = 2GB",
    "max_parallel_workers_per_gather = 0",
    "max_parallel_maintenance_workers = 0",
];

const TPCH: &[Dataset] = &[Lineitem, Orders, TpchDump];
const EMPTY: &str = "CREATE TABLE t (LIKE lineitem)";
const EMPTY_EVENTS: &str = "CREATE TABLE t (LIKE events)";
const WITH_KEY: &str =
    "CREATE TABLE t AS TABLE lineitem; ALTER TABLE t ADD PRIMARY KEY (orderkey, linenumber)";
const FILLED: &str =
    "CREATE TABLE t AS TABLE lineitem; ALTER TABLE t ADD PRIMARY KEY (orderkey, linenumber);
    CREATE INDEX ON t (partkey); CREATE INDEX ON t (shipdate)";
const MONTHLY: &str = "CREATE TABLE t (LIKE lineitem) PARTITION BY RANGE (shipdate);
    DO $$ DECLARE month date; BEGIN
        FOR month IN SELECT generate_series(date '1992-01-01', '1998-12-01', '1 month') LOOP
            EXECUTE format('CREATE TABLE %I PARTITION OF t FOR VALUES FROM (%L) TO (%L)',
                't_' || month, month, month + interval '1 month');
        END LOOP;
    END $$";
const CTAS: &str = "CREATE TABLE t AS SELECT * FROM lineitem";
const INSERT: &str = "INSERT INTO t SELECT * FROM lineitem";
const APPEND: &str = "INSERT INTO t SELECT * FROM later";
const COPY: &str = "COPY t FROM '{files}/lineitem.csv' CSV";

pub struct Workload {
    pub name: &'static str,
    datasets: &'static [Dataset],
    prepare: &'static str,
    /// `{files}` is the datasets' directory. A backslash command is run by psql, and
    /// `pg_restore` is that program, with its arguments.
    statement: &'static str,
}

const fn workload(
    name: &'static str,
    datasets: &'static [Dataset],
    prepare: &'static str,
    statement: &'static str,
) -> Workload {
    Workload { name, datasets, prepare, statement }
}

pub const WORKLOADS: &[Workload] = &[
    workload("ctas", &[Lineitem], "", CTAS),
    workload("ctas-2-cores", &[Lineitem], "", CTAS),
    workload("ctas-documents", &[Documents], "", "CREATE TABLE t AS SELECT * FROM documents"),
    workload("insert", &[Lineitem], EMPTY, INSERT),
    workload("insert-2-cores", &[Lineitem], EMPTY, INSERT),
    workload("insert-key", &[Lineitem], WITH_KEY, APPEND),
    workload("insert-indexed", &[Lineitem], FILLED, APPEND),
    workload(
        "insert-uuid",
        &[Events],
        "CREATE TABLE t AS TABLE earlier_events; ALTER TABLE t ADD PRIMARY KEY (id)",
        "INSERT INTO t SELECT * FROM events",
    ),
    workload(
        "insert-foreign-key",
        &[Lineitem, Orders],
        "CREATE TABLE parent AS TABLE orders; ALTER TABLE parent ADD PRIMARY KEY (orderkey);
         CREATE TABLE t (LIKE lineitem, FOREIGN KEY (orderkey) REFERENCES parent)",
        INSERT,
    ),
    workload(
        "insert-deferred-key",
        &[Lineitem, Orders],
        "CREATE TABLE parent AS TABLE orders; ALTER TABLE parent ADD PRIMARY KEY (orderkey);
         CREATE TABLE t (LIKE lineitem, FOREIGN KEY (orderkey) REFERENCES parent DEFERRABLE INITIALLY DEFERRED)",
        INSERT,
    ),
    workload(
        "insert-key-transition",
        &[Lineitem, Orders],
        "CREATE TABLE parent AS TABLE orders; ALTER TABLE parent ADD PRIMARY KEY (orderkey);
         CREATE TABLE t (LIKE lineitem, FOREIGN KEY (orderkey) REFERENCES parent);
         CREATE OR REPLACE FUNCTION count_new() RETURNS trigger LANGUAGE plpgsql
             AS 'BEGIN PERFORM count(*) FROM new_rows; RETURN NULL; END';
         CREATE TRIGGER count_new AFTER INSERT ON t REFERENCING NEW TABLE AS new_rows EXECUTE FUNCTION count_new()",
        INSERT,
    ),
    workload(
        "insert-returning",
        &[Lineitem],
        EMPTY,
        "WITH new AS (INSERT INTO t SELECT * FROM lineitem RETURNING orderkey) SELECT count(*) FROM new",
    ),
    workload(
        "insert-trigger",
        &[Lineitem],
        "CREATE TABLE t (LIKE lineitem, loaded_at timestamptz);
         CREATE OR REPLACE FUNCTION stamp() RETURNS trigger LANGUAGE plpgsql
             AS 'BEGIN NEW.loaded_at := now(); RETURN NEW; END';
         CREATE TRIGGER stamp BEFORE INSERT ON t FOR EACH ROW EXECUTE FUNCTION stamp()",
        INSERT,
    ),
    workload("copy", &[Lineitem], EMPTY, COPY),
    workload("copy-client", &[Lineitem], EMPTY, "\\copy t FROM '{files}/lineitem.csv' CSV"),
    workload("copy-2-cores", &[Lineitem], EMPTY, COPY),
    workload("copy-text", &[Events], EMPTY_EVENTS, "COPY t FROM '{files}/events.txt'"),
    workload("copy-binary", &[Events], EMPTY_EVENTS, "COPY t FROM '{files}/events.bin' BINARY"),
    workload("copy-partitions", &[Lineitem], MONTHLY, COPY),
    workload("copy-indexed", &[Lineitem], FILLED, "COPY t FROM '{files}/later.csv' CSV"),
    workload(
        "upsert-nothing",
        &[Lineitem],
        FILLED,
        "INSERT INTO t SELECT * FROM overlapping ON CONFLICT DO NOTHING",
    ),
    workload(
        "upsert-update",
        &[Lineitem],
        FILLED,
        "INSERT INTO t SELECT * FROM overlapping ON CONFLICT (orderkey, linenumber)
         DO UPDATE SET quantity = excluded.quantity + 1, comment = excluded.comment",
    ),
    workload(
        "merge",
        &[Lineitem],
        FILLED,
        "MERGE INTO t USING overlapping AS new ON (t.orderkey, t.linenumber) = (new.orderkey, new.linenumber)
         WHEN MATCHED THEN UPDATE SET quantity = new.quantity + 1, comment = new.comment
         WHEN NOT MATCHED THEN INSERT VALUES (new.*)",
    ),
    workload("update", &[Lineitem], FILLED, "UPDATE t SET quantity = quantity + 1"),
    workload("delete", &[Lineitem], FILLED, "DELETE FROM t WHERE suppkey % 3 > 0"),
    workload("rewrite", &[Lineitem], CTAS, "ALTER TABLE t ALTER partkey TYPE bigint"),
];

/// More loads with workers, COPY of files as other programs write them, restores and index builds.
pub const OTHERS: &[Workload] = &[
    workload("insert-indexed-2-cores", &[Lineitem], FILLED, APPEND),
    workload("insert-partitions-2-cores", &[Lineitem], MONTHLY, INSERT),
    workload("copy-client-2-cores", &[Lineitem], EMPTY, "\\copy t FROM '{files}/lineitem.csv' CSV"),
    workload(
        "copy-quoted",
        &[Lineitem],
        "CREATE TABLE t (LIKE lineitem); COPY lineitem TO '{files}/other' (FORMAT csv, FORCE_QUOTE *)",
        "COPY t FROM '{files}/other' CSV",
    ),
    workload(
        "copy-windows",
        &[Lineitem],
        r"CREATE TABLE t (LIKE lineitem);
          COPY lineitem TO PROGRAM $$sed 's/$/\r/' >other && mv other ..$$ (FORMAT csv, DELIMITER ';', HEADER)",
        "COPY t FROM '{files}/other' (FORMAT csv, DELIMITER ';', HEADER, ENCODING win1252)",
    ),
    workload(
        "copy-unicode",
        &[Events],
        "CREATE TABLE t (LIKE events);
         COPY (SELECT id, at, device, value, translate(note, 'abcdef', 'äб日é本😀') FROM events) TO '{files}/other' CSV",
        "COPY t FROM '{files}/other' CSV",
    ),
    workload(
        "copy-local-times",
        &[Events],
        "CREATE TABLE t (LIKE events);
         COPY (SELECT id, at::timestamp, device, value, note FROM events) TO '{files}/other' CSV",
        "SET TimeZone = 'America/New_York'; COPY t FROM '{files}/other' CSV",
    ),
    workload("restore", TPCH, "", "pg_restore --jobs=2 --section=pre-data --section=data"),
    workload("restore-keys", TPCH, "", "pg_restore --jobs=1"),
    workload("restore-keys-2-jobs", TPCH, "", "pg_restore --jobs=2"),
    workload("build-lineitem", &[Lineitem], "CREATE TABLE t AS TABLE lineitem UNION ALL TABLE later",
        "ALTER TABLE t ADD PRIMARY KEY (orderkey, linenumber); CREATE INDEX ON t (partkey); CREATE INDEX ON t (shipdate)"),
];

/// A server with the datasets that have been asked for so far.
pub struct Everyday<'a> {
    pub bench: Bench<'a>,
    made: Vec<(Dataset, &'static [&'static str])>,
}

impl<'a> Everyday<'a> {
    pub fn start(options: &'a Options) -> Self {
        let bench = Bench::start(options, SETTINGS);
        bench.cluster.connect().run("CREATE EXTENSION pg_prewarm");
        Self { bench, made: Vec::new() }
    }

    pub fn run(&mut self, workload: &Workload) {
        let (mut session, scale) = (self.bench.cluster.connect(), self.bench.options.scale);
        let mut sources: Vec<&str> = Vec::new();
        for &dataset in workload.datasets {
            if self.made.iter().all(|(made, _)| *made != dataset) {
                self.made.push((dataset, dataset.create(&mut session, &self.bench.cluster, scale)));
            }
            sources.extend(
                self.made.iter().filter(|(made, _)| *made == dataset).flat_map(|made| made.1),
            );
        }
        let rows = session.number(&format!("SELECT count(*) FROM {}", sources[0]));
        let workers = format!(
            "SET max_parallel_workers_per_gather = {}",
            if workload.name.ends_with("-2-cores") { self.bench.options.workers } else { 0 }
        );
        let with = |label, library: &str| {
            let library = library.replace('\'', "''");
            Variant::stock(
                label,
                &format!("{workers}; LOAD '{library}'; SET bulkheap.tables = 'all'"),
            )
        };
        let mut variants = vec![Variant::stock("stock", &workers), with("bulkheap", "bulkheap")];
        if self.bench.options.released && !workload.statement.starts_with("pg_restore") {
            variants.insert(1, with(RELEASED, &released_library()));
        }
        self.bench.compare(workload.name.to_owned(), rows as u32, &variants, |bench, variant| {
            let mut setup = bench.cluster.connect();
            setup.run(&in_directory(&bench.cluster, workload.prepare));
            setup.run("VACUUM (FREEZE, ANALYZE)");
            for table in sources.iter().filter(|&&table| workload.statement.contains(table)) {
                setup.run(&format!("SELECT pg_prewarm('{table}')"));
            }
            setup.run("SELECT pg_prewarm(oid) FROM pg_class WHERE relkind IN ('r', 'i') AND relname ~ '^(t|parent)(_|$)'");
            setup.run("CHECKPOINT");
            let sample = measure(&bench.cluster, &mut bench.session(variant), variant, workload.statement);
            setup.run("DROP TABLE IF EXISTS t, parent; DROP SCHEMA IF EXISTS tpch CASCADE");
            sample
        });
    }
}

fn measure(cluster: &Cluster, session: &mut Session, variant: &Variant, statement: &str) -> Sample {
    let statement = in_directory(cluster, statement);
    let (pid, is_done) = (session.pid(), AtomicBool::new(false));

    let (mut sample, memory) = std::thread::scope(|scope| {
        let watcher = scope.spawn(|| watch_memory(pid, &is_done));
        let stop = StopOnDrop(&is_done);
        let sample = Sample::of(session, |session| {
            if statement.starts_with('\\') {
                let commands = ["-c", &variant.settings, "-c", &statement];
                succeed(
                    cluster
                        .tool("psql")
                        .args(["--no-psqlrc", "--set=ON_ERROR_STOP=1"])
                        .args(commands),
                );
            } else if let Some(arguments) = statement.strip_prefix("pg_restore ") {
                restore(cluster, variant, &format!("{arguments} --dbname=postgres dump"));
            } else {
                session.run(&statement);
            }
        });
        drop(stop);
        (sample, watcher.join().unwrap())
    });
    let busy = sample.busy;
    let indexes = session.number("SELECT coalesce(pg_indexes_size(to_regclass('t')), 0)");
    sample.note = format!(
        "{:.0} MB of memory, {:.1} MB of indexes, leader busy {busy:.2} s",
        memory as f64 / 1e3,
        indexes as f64 / 1e6
    );
    if variant.label != "stock" {
        let disk = disk_seconds(cluster, sample.wal_bytes as usize);
        sample.note += &format!(", {:.0}% of the disk's rate", 100.0 * disk / sample.seconds);
    }
    sample
}

/// What the disk alone takes for so much WAL: one sequential write, and one sync.
fn disk_seconds(cluster: &Cluster, bytes: usize) -> f64 {
    let (path, block) = (cluster.directory().join("probe"), vec![1; 1 << 20]);
    let (mut file, start) = (File::create(&path).unwrap(), Instant::now());
    (0..bytes.div_ceil(block.len())).for_each(|_| file.write_all(&block).unwrap());
    file.sync_data().unwrap();
    let seconds = start.elapsed().as_secs_f64();
    std::fs::remove_file(path).unwrap();
    seconds
}

struct StopOnDrop<'a>(&'a AtomicBool);

impl Drop for StopOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

/// The most kilobytes that a backend's own memory grows by.
fn watch_memory(pid: i64, is_done: &AtomicBool) -> u64 {
    let (before, mut most) = (memory_of(pid), 0);
    while !is_done.load(Relaxed) {
        most = most.max(memory_of(pid));
        std::thread::sleep(Duration::from_millis(20));
    }
    most.saturating_sub(before)
}
