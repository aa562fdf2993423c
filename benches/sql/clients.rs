//! Real clients, running their ordinary code. `scripts/clients` installs them.

use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use harness::{Cluster, digest_query, succeed, wait_until};

use crate::Options;
use crate::applications::Applications;
use crate::measure::{busy_seconds_of_ended, median_by};

struct Client {
    name: &'static str,
    command: &'static str,
    table: &'static str,
    sends_batches: bool,
}

const fn batches(name: &'static str, command: &'static str) -> Client {
    Client { name, command, table: "orders", sends_batches: true }
}

const fn single_rows(name: &'static str, command: &'static str) -> Client {
    Client { sends_batches: false, ..batches(name, command) }
}

#[rustfmt::skip]
const CLIENTS: &[Client] = &[
    batches("django-create", "python with_django.py create {rows}"),
    batches("django-upsert", "python with_django.py upsert {rows}"),
    batches("django-update", "python with_django.py update {rows}"),
    batches("sqlalchemy", "python with_sqlalchemy.py orm {rows}"),
    single_rows("pandas", "python with_sqlalchemy.py pandas {rows}"),
    batches("pandas-multi", "python with_sqlalchemy.py pandas-multi {rows}"),
    batches("psycopg-copy", "python with_drivers.py psycopg copy {rows}"),
    single_rows("psycopg-executemany", "python with_drivers.py psycopg executemany {rows}"),
    batches("asyncpg-copy", "python with_drivers.py asyncpg copy {rows}"),
    single_rows("asyncpg-executemany", "python with_drivers.py asyncpg executemany {rows}"),
    single_rows("pgjdbc", "java WithJdbc false {rows}"),
    batches("pgjdbc-rewriting", "java WithJdbc true {rows}"),
    Client { table: "all_orders", ..batches("dbt-table", "dbt run --select all_orders") },
    Client { table: "latest_orders", ..batches("dbt-incremental", "dbt run --select latest_orders") },
    Client { table: "pgbench_accounts", ..batches("pgbench-init", "pgbench --initialize --scale=20") },
];

const PREPARE: &str = "CREATE TABLE latest_orders AS SELECT reference, account_id, amount, payload, created_at FROM orders;
    ALTER TABLE latest_orders ADD UNIQUE (reference)";
const TURN_ON: &str = "ALTER DATABASE run SET session_preload_libraries = bulkheap;
    ALTER DATABASE run SET bulkheap.tables = 'all'; ALTER DATABASE run SET bulkheap.log_min_rows = 2";

struct Run {
    seconds: f64,
    /// The processor time of its backends.
    server_seconds: f64,
    digest: Vec<String>,
    batched_rows: i64,
}

impl Client {
    /// Returns the seconds that it says it has taken, or else those of its whole process.
    fn execute(&self, cluster: &Cluster, rows: u32) -> f64 {
        let (line, tool) =
            (self.command.replace("{rows}", &rows.to_string()), cluster.tool("pgbench"));
        let mut words = line.split(' ');
        let mut command = match words.next().unwrap() {
            "pgbench" => Command::new(tool.get_program()),
            other => Command::new(other),
        };
        for (name, value) in tool.get_envs() {
            match value {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
        let programs = Path::new(env!("CARGO_MANIFEST_DIR")).join("../clients");
        let start = Instant::now();
        let output = succeed(command.args(words).env("PGDATABASE", "run").current_dir(programs));
        output
            .strip_prefix("seconds:")
            .map_or(start.elapsed().as_secs_f64(), |it| it.trim().parse().unwrap())
    }

    fn run(&self, server: &Applications<'_>, is_ours: bool) -> Run {
        let cluster = &server.bench.cluster;
        let admin = &mut cluster.connect();
        let mut backend_time = || {
            // A backend's time goes to the postmaster's account once that has seen it end.
            wait_until("the clients have gone", || {
                admin.number("SELECT count(*) FROM pg_stat_activity WHERE datname = 'run'") == 0
            });
            std::thread::sleep(Duration::from_millis(200));
            busy_seconds_of_ended(cluster)
        };
        server.reset();
        if is_ours {
            cluster.connect().run(TURN_ON);
        }
        let (logged, before) = (cluster.log().len(), backend_time());
        let seconds = self.execute(cluster, server.rows / 10);
        let (server_seconds, session) = (backend_time() - before, &mut cluster.connect_to("run"));
        let (log, table) = (cluster.log(), format!("table=\"public.{}", self.table));
        let loads = log[logged..]
            .lines()
            .filter(|it| it.contains(&table) && it.contains("writer=\"pages\""));
        let batched_rows = loads
            .flat_map(|it| it.split_once(" rows=")?.1.split(' ').next()?.parse::<i64>().ok())
            .sum();
        Run {
            seconds,
            server_seconds,
            digest: session.run(&digest_query(self.table)),
            batched_rows,
        }
    }
}

pub fn run(options: &Options) {
    let server = Applications::start(options);
    server.prepare(true, PREPARE);
    println!(
        "{:<22}{:>9}{:>10}{:>8}{:>15}{:>14}",
        "", "stock s", "bulkheap", "speed", "in the server", "batched rows"
    );
    for client in
        CLIENTS.iter().filter(|it| options.wants(CLIENTS.iter().map(|it| it.name), it.name))
    {
        let pair = |_| {
            let (stock, ours) = (client.run(&server, false), client.run(&server, true));
            assert_eq!(stock.digest, ours.digest, "{} has left other rows", client.name);
            assert_eq!(
                (stock.batched_rows, ours.batched_rows > 0),
                (0, client.sends_batches),
                "{}",
                client.name
            );
            (stock, ours)
        };
        let (stock, ours): (Vec<_>, Vec<_>) = (0..options.runs).map(pair).unzip();
        let [stock, ours] = [stock, ours].map(|runs| median_by(runs, |it| it.seconds));
        println!(
            "{:<22}{:>9.2}{:>10.2}{:>7.2}x{:>14.2}x{:>14}",
            client.name,
            stock.seconds,
            ours.seconds,
            stock.seconds / ours.seconds,
            stock.server_seconds / ours.server_seconds,
            ours.batched_rows
        );
    }
}
