//! Subscriptions, each to a backlog that a second server has. The two share their cores, so the processor time
//! of the subscriber's workers says more than the clock.

use std::time::{Duration, Instant};

use harness::{Cluster, Session, succeed};

use crate::Options;
use crate::applications::Applications;
use crate::measure::{Bench, busy_seconds_of_ended, median_by};

pub struct Workload {
    pub name: &'static str,
    table: &'static str,
    /// On the publisher. With none, the table is copied.
    work: &'static str,
    options: &'static str,
}

const INSERT: &str = "INSERT INTO orders ({columns}) SELECT {columns} FROM incoming";
const NARROW: &str =
    "INSERT INTO narrow SELECT n, random() FROM generate_series(1, 5 * {rows}) AS n";
const THOUSANDS: &str = "DO $$ BEGIN FOR n IN 0..{rows} / 1000 - 1 LOOP
    INSERT INTO orders ({columns}) SELECT {columns} FROM incoming WHERE i BETWEEN {rows} + n * 1000 + 1 AND {rows} + n * 1000 + 1000;
    COMMIT; END LOOP; END $$";
const UPDATE: &str = "UPDATE orders SET created_at = created_at + '1 day', amount = amount + 1";
const PGBENCH: &str = "pgbench";

const fn workload(
    name: &'static str,
    table: &'static str,
    work: &'static str,
    options: &'static str,
) -> Workload {
    Workload { name, table, work, options }
}

pub const WORKLOADS: &[Workload] = &[
    workload("apply-sync", "orders", "", ""),
    workload("apply-sync-binary", "orders", "", "binary = on,"),
    workload("apply-insert", "orders", INSERT, ""),
    workload("apply-insert-unstreamed", "orders", INSERT, "streaming = off,"),
    workload("apply-insert-spooled", "orders", INSERT, "streaming = on,"),
    workload("apply-1000", "orders", THOUSANDS, ""),
    workload("apply-update", "orders", UPDATE, ""),
    workload("apply-narrow", "narrow", NARROW, ""),
    workload("apply-narrow-unstreamed", "narrow", NARROW, "streaming = off,"),
    workload("apply-narrow-spooled", "narrow", NARROW, "streaming = on,"),
    workload(
        "apply-pgbench",
        "pgbench_accounts, pgbench_branches, pgbench_tellers, pgbench_history",
        PGBENCH,
        "",
    ),
];

const TABLES: &str =
    "CREATE TABLE narrow (n int, x float8); CREATE TABLE done (); CALL add_indexes()";

struct Run {
    seconds: f64,
    busy: f64,
    wal_bytes: i64,
    index_bytes: i64,
}

pub struct Subscriptions<'a> {
    publisher: Cluster,
    subscriber: Applications<'a>,
    /// That whose changes the publisher has, from its slot `start` on.
    backlog: &'static str,
}

fn wait_for(session: &mut Session, condition: &str) {
    while session.text(&format!("SELECT {condition}")) != "t" {
        std::thread::sleep(Duration::from_millis(20));
    }
}

impl<'a> Subscriptions<'a> {
    pub fn start(options: &'a Options) -> Self {
        let (publisher, subscriber) =
            (Bench::server(options, &["synchronous_commit = off"]), Applications::start(options));
        let mut session = publisher.connect();
        session.run(&subscriber.schema_for(&publisher));
        session.run("CREATE TABLE narrow (n int, x float8); CREATE TABLE done (); CREATE INDEX ON incoming (i); ALTER TABLE orders ADD PRIMARY KEY (id)");
        session.run("VACUUM (FREEZE, ANALYZE)");
        for (cluster, database) in [(&publisher, "postgres"), (&subscriber.bench.cluster, "plain")]
        {
            succeed(cluster.tool("pgbench").args(["--initialize", "--scale=2", database]));
        }
        Self { publisher, subscriber, backlog: "" }
    }

    fn make_backlog(&mut self, workload: &Workload) {
        if std::mem::replace(&mut self.backlog, workload.work) == workload.work {
            return;
        }
        let mut session = self.publisher.connect();
        session.run(&self.subscriber.fill_in(
            "DELETE FROM orders WHERE id > {rows}; TRUNCATE narrow; SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots;
             DROP PUBLICATION IF EXISTS p",
        ));
        session.run(&format!("CREATE PUBLICATION p FOR TABLE {}, done", workload.table));
        session.run("SELECT pg_create_logical_replication_slot('start', 'pgoutput')");
        match workload.work {
            PGBENCH => {
                _ = succeed(self.publisher.tool("pgbench").args([
                    "--no-vacuum",
                    "--protocol=prepared",
                    "--transactions=30000",
                    "postgres",
                ]))
            }
            work => _ = session.run(&self.subscriber.fill_in(work)),
        }
        session.run("INSERT INTO done DEFAULT VALUES; CHECKPOINT");
    }

    fn run_once(&mut self, workload: &Workload, is_ours: bool) -> Run {
        let cluster = &mut self.subscriber.bench.cluster;
        cluster.stop();
        cluster.configure(&[
            if is_ours {
                "shared_preload_libraries = bulkheap"
            } else {
                "shared_preload_libraries = ''"
            },
            "bulkheap.tables = 'all'",
        ]);
        cluster.resume();
        self.subscriber.reset();
        let (cluster, is_sync) = (&self.subscriber.bench.cluster, workload.work.is_empty());
        let (session, mut publisher) = (&mut cluster.connect_to("run"), self.publisher.connect());
        match is_sync {
            true => {
                publisher.run("DROP PUBLICATION IF EXISTS p; CREATE PUBLICATION p FOR TABLE orders")
            }
            false => publisher.run("SELECT pg_copy_logical_replication_slot('start', 's')"),
        };
        session.run(&format!(
            "CREATE SUBSCRIPTION s CONNECTION '{}' PUBLICATION p WITH ({} enabled = off, copy_data = {is_sync}, create_slot = {is_sync})",
            self.publisher.connection_string("postgres"),
            workload.options
        ));
        wait_for(
            session,
            "(SELECT count(*) = 1 FROM pg_stat_activity WHERE backend_type = 'client backend')",
        );
        let (busy, wal) = (busy_seconds_of_ended(cluster), session.wal_position());
        session.run("ALTER SUBSCRIPTION s ENABLE");
        wait_for(session, "EXISTS (SELECT FROM pg_stat_subscription WHERE pid > 0)");
        let start = Instant::now();
        wait_for(
            session,
            if is_sync {
                "bool_and(srsubstate IN ('f', 's', 'r')) FROM pg_subscription_rel"
            } else {
                "EXISTS (TABLE done)"
            },
        );
        let (seconds, wal_bytes) = (start.elapsed().as_secs_f64(), session.wal_position() - wal);
        session.run("DROP SUBSCRIPTION s");
        std::thread::sleep(Duration::from_millis(100));
        let busy = busy_seconds_of_ended(cluster) - busy;
        let table = workload.table.split(',').next().unwrap();
        let count = format!("SELECT count(*) FROM {table}");
        assert_eq!(session.number(&count), publisher.number(&count));
        Run {
            seconds,
            busy,
            wal_bytes,
            index_bytes: session.number(&format!("SELECT pg_indexes_size('{table}')")),
        }
    }

    pub fn run(&mut self, workload: &Workload) {
        if !workload.work.is_empty() {
            self.make_backlog(workload);
        }
        let emptied = if workload.work.is_empty() { "TRUNCATE orders;" } else { "" };
        self.subscriber.prepare(false, &format!("{emptied} {TABLES}"));
        let mut runs = [Vec::new(), Vec::new()];
        for turn in 0..2 * self.subscriber.bench.options.runs as usize {
            runs[turn % 2].push(self.run_once(workload, turn % 2 == 1));
        }
        let [stock, ours] = runs.map(|runs| median_by(runs, |run| run.busy));
        println!(
            "\n{}\n{:<16}{:>9}{:>8}{:>9}{:>8}{:>10}{:>12}",
            workload.name, "", "busy", "speed", "seconds", "speed", "WAL MB", "indexes MB"
        );
        for (label, run) in [("stock", &stock), ("bulkheap", &ours)] {
            println!(
                "{label:<16}{:>9.2}{:>7.2}x{:>9.2}{:>7.2}x{:>10.1}{:>12.1}",
                run.busy,
                stock.busy / run.busy,
                run.seconds,
                stock.seconds / run.seconds,
                run.wal_bytes as f64 / 1e6,
                run.index_bytes as f64 / 1e6
            );
        }
    }
}
