//! SQL that several tests share.

use harness::{Cluster, Session};

pub const TABLE: &str = "CREATE TABLE t (id int, v text)";
pub const ROWS: &str = "SELECT n AS id, 'v' || n AS v FROM generate_series(1, 5000) AS n";
pub const LOAD: &str = "INSERT INTO t SELECT n, 'v' || n FROM generate_series(1, 5000) AS n";

/// 5,000 rows with a primary key and one more index.
pub const KEYED: &str = "CREATE TABLE t (id int PRIMARY KEY, k int, v text); CREATE INDEX ON t (k);
    INSERT INTO t SELECT n, n % 100, 'v' || n FROM generate_series(1, 5000) AS n";
/// Makes a join give its rows in the order of their keys, wherever they lie.
pub const IN_ORDER: &str = "SET LOCAL enable_hashjoin = off; SET LOCAL enable_nestloop = off;";
/// After an UPDATE's SET clause, such a join.
pub const BY_ID: &str = "FROM generate_series(0, 5000) AS n WHERE id = n";

/// Marks a table as Citus does one that it has distributed.
pub fn distributed(table: &str) -> String {
    format!(
        "CREATE OR REPLACE FUNCTION idle() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';
         CREATE TRIGGER mark AFTER TRUNCATE ON {table} EXECUTE FUNCTION idle();
         UPDATE pg_trigger SET tgisinternal = true WHERE tgname = 'mark'"
    )
}

macro_rules! noise {
    () => {
        "CREATE FUNCTION noise(seed int, bytes int) RETURNS text IMMUTABLE PARALLEL SAFE LANGUAGE sql
         AS 'SELECT left(string_agg(md5(seed || ''.'' || n), ''''), bytes) FROM generate_series(1, bytes / 32 + 1) AS n'"
    };
}

/// `noise(seed, bytes)` is text that does not compress.
pub const NOISE: &str = noise!();

/// That function, and the table `mixed`: small rows, rows that compress, and rows with 100 kB out
/// of line.
pub const MIXED: &str = concat!(noise!(), ";
    CREATE TABLE mixed USING heap AS
        SELECT n AS id, CASE WHEN n % 997 IN (0, 1) THEN noise(n, 100000) WHEN n % 611 = 0 THEN repeat('z', 9000)
            WHEN n % 13 <> 0 THEN noise(n, n % 150) END AS v
        FROM generate_series(1, 6000) AS n");

/// A row trigger function that raises a notice, so that the order of calls is compared.
pub const ANNOUNCE: &str = "
    CREATE FUNCTION announce() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        RAISE NOTICE '% % % % % %', TG_NAME, TG_WHEN, TG_OP, TG_TABLE_NAME, OLD, NEW;
        RETURN coalesce(NEW, OLD);
    END $$";

/// A volatile function that sees the rows loaded into `t` so far.
pub const ROWS_SO_FAR: &str = "
    CREATE FUNCTION rows_so_far() RETURNS int LANGUAGE plpgsql
        AS $$ BEGIN RETURN (SELECT count(*) FROM public.t); EXCEPTION WHEN division_by_zero THEN RETURN 0; END $$";

pub fn hash_partitions(count: u32) -> String {
    format!(
        "CREATE TABLE t (id int, v text) PARTITION BY HASH (id);
         DO $$ BEGIN FOR n IN 0..{count} - 1 LOOP EXECUTE format(
             'CREATE TABLE t_%s PARTITION OF t FOR VALUES WITH (MODULUS {count}, REMAINDER %1$s)', n);
         END LOOP; END $$"
    )
}

/// Makes small tables worth this many workers.
pub fn workers(count: u32) -> String {
    format!(
        "SET max_parallel_workers_per_gather = {count}; SET parallel_setup_cost = 0; SET min_parallel_table_scan_size = 0"
    )
}

/// Makes stock's own plan end in a Gather, given [`workers`].
pub const GATHER: &str = "SET parallel_tuple_cost = 0";

pub const LOGICAL: &str = "wal_level = logical";
pub const CREATE_SLOT: &str =
    "SELECT FROM pg_create_logical_replication_slot('slot', 'test_decoding')";

/// Every row of the `(id int, v text)` table `t` is decoded from WAL exactly once, and whole.
#[track_caller]
pub fn assert_decoded(session: &mut Session) {
    let decoded = session.text(
        "SELECT count(*), sum(hashtext(data)) FROM pg_logical_slot_get_changes('slot', NULL, NULL)
         WHERE data LIKE 'table public.t: %'",
    );
    let stored = session.text(
        "SELECT count(*), sum(hashtext(format('table public.t: INSERT: id[integer]:%s v[text]:%s',
             id, coalesce(quote_literal(v), 'null')))) FROM t",
    );
    assert_eq!(decoded, stored);
}

/// Waits until a standby has replayed all that the primary has written.
pub fn catch_up(primary: &mut Session, standby: &mut Session) {
    let position = primary.text("SELECT FROM pg_switch_wal(); SELECT pg_current_wal_flush_lsn()");
    standby.wait_for(&format!("pg_last_wal_replay_lsn() >= '{}'", position.trim()));
}

/// Waits until the backend `pid` is waiting for a lock, or sleeping.
pub fn wait_until_blocked(watcher: &mut Session, pid: i64) {
    watcher.wait_for(&format!(
        "SELECT wait_event_type IN ('Lock', 'Timeout') FROM pg_stat_activity WHERE pid = {pid}"
    ));
}

/// The seeds of a fuzz test: one, unless `BULKHEAP_FUZZ_ROUNDS` asks for more.
pub fn fuzz_rounds() -> std::ops::Range<u64> {
    0..std::env::var("BULKHEAP_FUZZ_ROUNDS").map_or(1, |rounds| rounds.parse().unwrap())
}

/// Rows of [`TABLE`] in COPY's text format.
pub fn lines(rows: u32) -> String {
    (1..=rows).map(|n| format!("{n}\tv{n}\n")).collect()
}

pub const ALL: &str = "bulkheap.tables = 'all'";

/// A table access method that is not ours, and not quite heap: a copy of its routine.
pub const OTHER_METHOD: &str = "
    CREATE FUNCTION other_handler(internal) RETURNS table_am_handler LANGUAGE c AS 'probe', 'other_handler_wrapper';
    CREATE ACCESS METHOD other TYPE TABLE HANDLER other_handler";

/// The foreign server `self`, which is the same database.
pub fn loopback(cluster: &Cluster) -> String {
    format!(
        "CREATE EXTENSION postgres_fdw;
         DO $$ BEGIN EXECUTE format('CREATE SERVER self FOREIGN DATA WRAPPER postgres_fdw OPTIONS (host %L, port %L, dbname %L)',
             '127.0.0.1', current_setting('port'), current_database()); END $$;
         CREATE USER MAPPING FOR postgres SERVER self OPTIONS (password '{}')",
        cluster.password()
    )
}

/// What `sql` gives, once it has waited for a transaction that ends with `end`. Meanwhile `probe` runs.
pub fn beside(
    cluster: &Cluster,
    session: &mut Session,
    [change, sql, probe, end]: [&str; 4],
) -> String {
    let (database, pid) = (session.text("SELECT current_database()"), session.pid());
    let [mut other, mut watcher] = [(); 2].map(|()| cluster.connect_to(&database));
    other.run(&format!("BEGIN; {change}"));
    std::thread::scope(|threads| {
        let deleter = threads.spawn(|| session.outcome(sql));
        wait_until_blocked(&mut watcher, pid);
        let seen = watcher.run(probe);
        other.run(end);
        format!("{seen:?} {:?}", deleter.join().unwrap())
    })
}
