//! Loaders, checkpoints and VACUUM, killed together at random moments.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread::{scope, sleep};
use std::time::Duration;

use fastrand::Rng;
use harness::{Cluster, Session, from_env, wait_until};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::fixtures::*;

const ROWS_PER_LOAD: i64 = 20_000;
const SHARED: &str =
    "CREATE TABLE shared (load int8, id int, v text, PRIMARY KEY (load, id)) USING bulkheap";

/// What became of a load's COMMIT.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Fate {
    NotSent,
    Unanswered,
    Acknowledged,
}

#[derive(Default)]
struct Ledger {
    next: AtomicU64,
    fates: Mutex<BTreeMap<u64, Fate>>,
}

#[derive(Clone, Copy)]
enum Loader {
    Insert {
        workers: u32,
    },
    Copy,
    /// Each of these two first inserts half the rows, with another value.
    Upsert,
    Merge,
    /// It first inserts twice as many rows, and gives half of them to parents that it then deletes.
    Delete,
    /// It then builds two indexes.
    Create {
        workers: u32,
    },
}

impl Ledger {
    /// Loads until the connection is lost.
    fn run_loader(&self, session: &mut Session, loader: Loader) {
        loop {
            let load = self.next.fetch_add(1, Relaxed);
            let rows = format!("SELECT {load}::int8 AS load, * FROM source");
            let half =
                format!("INSERT INTO shared SELECT {load}, id, '' FROM source WHERE id % 2 = 0");
            let sql = match loader {
                Loader::Upsert => format!(
                    "{half}; INSERT INTO shared {rows} ON CONFLICT (load, id) DO UPDATE SET v = 'stale';
                     UPDATE shared SET v = source.v FROM source WHERE (load, shared.id, shared.v) = ({load}, source.id, 'stale')"
                ),
                Loader::Delete => format!(
                    "INSERT INTO shared SELECT {load}, id, v FROM source UNION ALL SELECT -{load} - 2, id, '' FROM source;
                     INSERT INTO notes SELECT -{load} - 2, id FROM source WHERE id % 4 = 0; DELETE FROM shared WHERE load BETWEEN -{load} - 2 AND -{load} - 2 OR id % 7 > 8"
                ),
                Loader::Merge => format!(
                    "{half}; MERGE INTO shared USING source ON (load, shared.id) = ({load}, source.id)
                     WHEN MATCHED THEN UPDATE SET v = source.v WHEN NOT MATCHED THEN INSERT VALUES ({load}, source.*)"
                ),
                Loader::Insert { workers: count } => format!(
                    "{}; SET parallel_leader_participation = {}; INSERT INTO shared {rows}",
                    workers(count),
                    load.is_multiple_of(3)
                ),
                Loader::Copy => {
                    format!("COPY ({rows}) TO PROGRAM 'cat > rows'; {}; COPY shared FROM 'rows'", workers(load as u32 % 2))
                }
                Loader::Create { workers: count } => format!(
                    "{}; SET bulkheap.freeze_rows = {}; CREATE TABLE load_{load} USING bulkheap AS {rows};
                     SET maintenance_work_mem = '1MB'; CREATE INDEX ON load_{load} (left(v, 40)); ALTER TABLE load_{load} SET (parallel_workers = {count}), ADD UNIQUE (id)",
                    workers(count),
                    load.is_multiple_of(4)
                ),
            };
            let set = |fate| self.fates.lock().unwrap().insert(load, fate);
            let mut send = |sql: &str| match session.outcome(sql).result {
                Ok((rows, _)) => Some(rows),
                // The connection is lost, or a worker's is.
                Err(failure)
                    if failure.code.is_empty()
                        || failure.code.starts_with("57")
                        || failure.code == "55000" =>
                {
                    None
                }
                Err(failure) => panic!("{sql}: {failure:?}"),
            };
            set(Fate::NotSent);
            let Some(batched) =
                send(&format!("BEGIN; {sql}; SELECT writer FROM bulkheap.last_load"))
            else {
                return;
            };
            assert_eq!(batched, ["pages"]);
            let commits = load % 5 != 1;
            if commits {
                set(Fate::Unanswered);
            }
            if send(if commits { "COMMIT" } else { "ROLLBACK" }).is_none() {
                return;
            }
            if commits {
                set(Fate::Acknowledged);
            }
        }
    }
}

fn tables_in(session: &mut Session) -> Vec<String> {
    session.run("SELECT relname FROM pg_class WHERE relname ~ '^(load_[0-9]+|shared)$'")
}

/// Each load that is present, with its rows' count and hash.
fn loads_in(session: &mut Session) -> BTreeMap<u64, String> {
    let tables = tables_in(session);
    let rows = tables.iter().flat_map(|table| {
        session.run(&format!(
            "SELECT load, count(*), sum(hashtext(concat(id, v))) FROM {table} GROUP BY load"
        ))
    });
    rows.map(|row| {
        row.split_once('|').map(|(load, rest)| (load.parse().unwrap(), rest.to_owned())).unwrap()
    })
    .collect()
}

#[test]
fn every_acknowledged_commit_is_whole_and_every_other_load_absent() {
    let mut primary =
        Cluster::start(&[LOGICAL, "shared_buffers = 16MB", "restart_after_crash = off"]);
    let mut session = primary.with_extension();
    session.run(&format!(
        "{MIXED}; CREATE TABLE source AS SELECT n AS id, coalesce(v, 'small') AS v
             FROM generate_series(1, {ROWS_PER_LOAD}) AS n LEFT JOIN mixed ON id = n AND n < 1000;
         {SHARED}; CREATE INDEX ON shared (id);
         CREATE INDEX ON shared (md5(v)); CREATE INDEX ON shared USING gin ((ARRAY[id % 9, id % 500])) WITH (gin_pending_list_limit = 64); ALTER TABLE source ADD PRIMARY KEY (id);
         ALTER TABLE shared ADD FOREIGN KEY (id) REFERENCES source; CREATE PUBLICATION p FOR TABLE shared;
         CREATE TABLE notes (load int8, id int, FOREIGN KEY (load, id) REFERENCES shared ON DELETE CASCADE) USING bulkheap; CREATE INDEX ON notes (load, id)"
    ));
    let has_merge = session.major_version() >= 15;
    let whole = session.text("SELECT count(*), sum(hashtext(concat(id, v))) FROM source");
    let (standby, subscriber) = (primary.standby(), Cluster::preloaded(&[]));
    subscriber.with_extension().run(SHARED);
    let connection = primary.connection_string("postgres");
    subscriber.connect().run(&format!("CREATE SUBSCRIPTION s CONNECTION '{connection}' PUBLICATION p WITH (copy_data = false, streaming = off)"));

    let (ledger, mut random) =
        (Ledger::default(), Rng::with_seed(from_env("BULKHEAP_CRASH_SEED", 1)));
    let (rounds, mut acknowledged) = (from_env("BULKHEAP_CRASH_ROUNDS", 3), 0);
    for round in 0..rounds {
        let loaders = [
            Loader::Insert { workers: 0 },
            Loader::Insert { workers: 2 },
            Loader::Upsert,
            if has_merge { Loader::Merge } else { Loader::Insert { workers: 0 } },
            Loader::Copy,
            Loader::Delete,
            Loader::Create { workers: 0 },
            Loader::Create { workers: 2 },
        ];
        let mut loaders = loaders.map(|loader| (primary.connect(), loader));
        let victim = loaders[random.usize(..loaders.len())].0.pid();
        scope(|threads| {
            for (session, loader) in &mut loaders {
                threads.spawn(|| ledger.run_loader(session, *loader));
            }
            for chore in ["CHECKPOINT", "VACUUM shared"] {
                let mut session = primary.connect();
                threads.spawn(move || {
                    while session.outcome(chore).result.is_ok() {
                        sleep(Duration::from_millis(20));
                    }
                });
            }
            wait_until("a load commits", || {
                ledger.fates.lock().unwrap().values().any(|&fate| fate == Fate::Acknowledged)
            });
            sleep(Duration::from_millis(random.u64(0..500)));
            if random.bool() {
                kill(Pid::from_raw(victim as i32), Signal::SIGKILL).unwrap();
            }
            primary.stop_immediately();
        });
        primary.resume();

        let mut session = primary.connect();
        let present = loads_in(&mut session);
        let fates = std::mem::take(&mut *ledger.fates.lock().unwrap());
        for (load, fate) in &fates {
            acknowledged += u64::from(*fate == Fate::Acknowledged);
            match present.get(load) {
                Some(rows) => assert!(
                    *rows == whole && *fate != Fate::NotSent,
                    "round {round}, load {load}: {fate:?}, {rows}"
                ),
                None => assert!(*fate != Fate::Acknowledged, "round {round}: load {load} is lost"),
            }
        }
        assert!(
            present.keys().all(|load| fates.contains_key(load)),
            "round {round}: an old load is back"
        );
        for table in tables_in(&mut session) {
            session.check_integrity(&table);
        }
        assert_eq!(
            session.number("SELECT count(*) FROM notes"),
            0,
            "round {round}: a child is left"
        );
        let sum = |condition| format!("SELECT count(*), sum(id) FROM shared WHERE {condition}");
        let by_index = session.text(&format!(
            "SET enable_seqscan = off; {}",
            sum("ARRAY[id % 9, id % 500] && '{3, 77}'")
        ));
        assert_eq!(
            by_index,
            session.text(&format!(
                "RESET enable_seqscan; {}",
                sum("id % 9 = 3 OR id % 500 IN (3, 77)")
            ))
        );

        let mut replica = standby.connect();
        catch_up(&mut session, &mut replica);
        assert_eq!(loads_in(&mut replica), present, "round {round}: the standby differs");
        session.run("INSERT INTO shared VALUES (-1, 1)");
        let mut follower = subscriber.connect();
        follower.wait_for("EXISTS (SELECT FROM shared WHERE load = -1)");
        assert_eq!(
            follower.digest("shared"),
            session.digest("shared"),
            "round {round}: the subscriber differs"
        );

        present
            .keys()
            .for_each(|load| drop(session.run(&format!("DROP TABLE IF EXISTS load_{load}"))));
        session.run("TRUNCATE shared, notes");
        follower.wait_for("NOT EXISTS (TABLE shared)");
    }
    println!("{rounds} rounds: {} loads, {acknowledged} acknowledged", ledger.next.into_inner());
}
