//! Logical replication into tables USING bulkheap.

use harness::{Cluster, Session};

use crate::fixtures::*;

const SCHEMA: &str = "
    CREATE TABLE t (id int, v text); CREATE TABLE u (id int, v text); CREATE TABLE keyed (id int PRIMARY KEY, v text);
    CREATE TABLE parted (id int, v text) PARTITION BY HASH (id);
    CREATE TABLE parted_0 PARTITION OF parted FOR VALUES WITH (MODULUS 2, REMAINDER 0);
    CREATE TABLE parted_1 PARTITION OF parted FOR VALUES WITH (MODULUS 2, REMAINDER 1);
    ALTER TABLE t REPLICA IDENTITY FULL; ALTER TABLE u REPLICA IDENTITY FULL;
    CREATE PUBLICATION everything FOR TABLE t, u, keyed, parted";
const TABLES: [&str; 4] = ["t", "u", "keyed", "parted"];

struct Server {
    session: Session,
    cluster: Cluster,
}

impl Server {
    fn new(cluster: Cluster, access_method: &str) -> Self {
        let mut session = cluster.with_extension();
        session.run(&format!("SET default_table_access_method = {access_method}; {SCHEMA}"));
        Self { session, cluster }
    }

    /// Streams any transaction of more than a few hundred rows, if the subscriber asks.
    fn publisher() -> Self {
        let mut server =
            Self::new(Cluster::start(&[LOGICAL, "logical_decoding_work_mem = 64kB"]), "heap");
        server.session.run(MIXED);
        server
    }

    fn subscriber() -> Self {
        Self::new(Cluster::preloaded(&[LOGICAL, "bulkheap.min_rows = 0"]), "bulkheap")
    }

    fn subscribe(&mut self, publisher: &Self, options: &str) {
        let connection = publisher.cluster.connection_string("postgres");
        self.session.run(&format!("CREATE SUBSCRIPTION s CONNECTION '{connection}' PUBLICATION everything WITH ({options})"));
        self.session.wait_for("SELECT bool_and(srsubstate = 'r') FROM pg_subscription_rel");
    }

    /// Waits for a marker row, which arrives after all that was committed before it.
    #[track_caller]
    fn assert_follows(&mut self, publisher: &mut Self) {
        let marker = publisher
            .session
            .number("INSERT INTO keyed SELECT least(min(id), 0) - 1 FROM keyed RETURNING id");
        self.session.wait_for(&format!("EXISTS (SELECT FROM keyed WHERE id = {marker})"));
        for table in TABLES {
            assert_eq!(self.session.digest(table), publisher.session.digest(table), "{table}");
        }
    }

    fn rows_with_reason(&mut self, condition: &str) -> i64 {
        self.session.number(&format!(
            "SELECT coalesce(sum(rows), 0) FROM bulkheap.stats WHERE reason {condition}"
        ))
    }

    /// Those of the loads that have written whole pages.
    fn batched_rows(&mut self) -> i64 {
        self.session.number("SELECT coalesce(sum(rows), 0) FROM bulkheap.history WHERE pages > 0")
    }
}

#[test]
fn later_changes_and_a_third_server_see_every_row() {
    let (mut first, mut second, mut third) =
        (Server::publisher(), Server::subscriber(), Server::subscriber());
    first.session.run("INSERT INTO t TABLE mixed");
    second.subscribe(&first, "streaming = off");
    assert_eq!(second.batched_rows(), 6000, "the initial sync");
    third.subscribe(&second, "streaming = on");
    for transaction in [
        format!("{LOAD}; UPDATE t SET v = 'last' WHERE id = 5000"),
        format!("{LOAD}; DELETE FROM t WHERE id = 4999; {LOAD}"),
        format!("{LOAD}; TRUNCATE t; {LOAD}; TRUNCATE t; INSERT INTO t TABLE mixed"),
        "DO $$ BEGIN FOR n IN 1..2000 LOOP
             INSERT INTO t VALUES (n); INSERT INTO u VALUES (n); INSERT INTO keyed VALUES (n); INSERT INTO parted VALUES (n);
         END LOOP; INSERT INTO u SELECT generate_series(1, 5000); END $$"
            .to_owned(),
    ] {
        let before = second.batched_rows();
        first.session.run(&transaction);
        second.assert_follows(&mut first);
        third.assert_follows(&mut first);
        assert!(second.batched_rows() >= before + 5000);
    }
    assert!(second.rows_with_reason("LIKE '%index%'") >= 2000);
    TABLES.iter().for_each(|table| second.session.check_integrity(table));
}

#[test]
fn streamed_parallel_and_prepared_transactions_drop_their_rolled_back_savepoints() {
    let work = format!(
        "BEGIN; {LOAD}; SAVEPOINT s; {LOAD}; ROLLBACK TO s; SAVEPOINT s; INSERT INTO u TABLE mixed; RELEASE s; {LOAD}"
    );
    for (since, options, is_batched) in [
        (14, "streaming = on", true),
        (15, "streaming = off, two_phase = on", true),
        (15, "streaming = on, two_phase = on", true),
        (16, "streaming = parallel, two_phase = on", false),
    ] {
        let (mut publisher, mut subscriber) = (Server::publisher(), Server::subscriber());
        if publisher.session.major_version() < since {
            break;
        }
        subscriber.subscribe(&publisher, options);
        subscriber.session.wait_for("SELECT to_jsonb(s) ->> 'subtwophasestate' IS DISTINCT FROM 'p' FROM pg_subscription AS s");
        subscriber.assert_follows(&mut publisher);
        publisher.session.run(&format!("{work}; COMMIT"));
        for ending in ["COMMIT", "ROLLBACK"] {
            publisher.session.run(&format!("{work}; PREPARE TRANSACTION 'p'"));
            publisher.session.run(&format!("{ending} PREPARED 'p'"));
        }
        subscriber.assert_follows(&mut publisher);
        assert!(if is_batched {
            subscriber.batched_rows() >= 32_000
        } else {
            subscriber.rows_with_reason("LIKE '%parallel%'") > 0
        });
    }
}

#[test]
fn a_replica_trigger_can_read_and_alter_a_table_in_mid_transaction() {
    let (mut publisher, mut subscriber) = (Server::publisher(), Server::subscriber());
    subscriber.session.run(
        "CREATE TABLE seen (rows int8);
         CREATE FUNCTION look() RETURNS trigger LANGUAGE plpgsql AS $$ DECLARE rows int8; BEGIN
             BEGIN
                 SELECT count(*) INTO rows FROM public.t;
                 INSERT INTO public.t VALUES (-1);
                 RAISE division_by_zero;
             EXCEPTION WHEN division_by_zero THEN END;
             INSERT INTO public.seen VALUES (rows);
             IF NEW.v IS NOT NULL THEN EXECUTE NEW.v; END IF;
             RETURN NULL;
         END $$;
         CREATE TRIGGER look AFTER INSERT ON u FOR EACH ROW EXECUTE FUNCTION look();
         ALTER TABLE u ENABLE REPLICA TRIGGER look",
    );
    subscriber.subscribe(&publisher, "streaming = off");
    let widen = "ALTER TABLE public.t ALTER id TYPE int8";
    publisher.session.run(&format!(
        "{LOAD}; INSERT INTO u VALUES (1); {LOAD}; {widen}; INSERT INTO u VALUES (2, '{widen}');
         INSERT INTO t SELECT generate_series(5000000001, 5000001000)"
    ));
    subscriber.assert_follows(&mut publisher);
    assert_eq!(subscriber.session.run("TABLE seen"), ["5000", "10000"]);
    assert!(subscriber.batched_rows() >= 11_000);
}

#[test]
fn a_subscriber_stopped_in_mid_apply_gets_every_row_once() {
    let mut publisher = Server::publisher();
    // With no preloading, and the default bulkheap.min_rows.
    let mut subscriber = Server::new(Cluster::start(&[]), "bulkheap");
    subscriber.subscribe(&publisher, "streaming = off");
    publisher.session.run(LOAD);
    subscriber.assert_follows(&mut publisher);
    // The apply worker waits at this key, with rows of `t` written and more held.
    subscriber.session.run("BEGIN; INSERT INTO keyed VALUES (1)");
    let before = subscriber.session.wal_position();
    publisher.session.run(&format!(
        "INSERT INTO t SELECT generate_series(1, 100000); INSERT INTO keyed VALUES (1); {LOAD}"
    ));
    subscriber.cluster.connect().wait_for("EXISTS (SELECT FROM pg_locks WHERE NOT granted)");
    assert!(subscriber.session.wal_position() - before < 30 * 100_000, "the rows were not batched");

    subscriber.cluster.crash_and_recover();
    subscriber.session = subscriber.cluster.connect();
    subscriber.assert_follows(&mut publisher);
    subscriber.session.check_integrity("t");
}

#[test]
fn an_index_that_appears_in_mid_apply_gets_every_row() {
    let (mut publisher, mut subscriber) = (Server::publisher(), Server::subscriber());
    subscriber.subscribe(&publisher, "streaming = off");
    subscriber.assert_follows(&mut publisher);
    // The apply worker waits at this key, with rows of `t` held.
    subscriber.session.run("BEGIN; INSERT INTO keyed VALUES (1)");
    publisher
        .session
        .run(&format!("{LOAD}; INSERT INTO keyed VALUES (1); INSERT INTO u VALUES (1); {LOAD}"));
    let (mut builder, mut watcher) = (subscriber.cluster.connect(), subscriber.cluster.connect());
    watcher.wait_for("EXISTS (SELECT FROM pg_locks WHERE NOT granted)");
    let pid = builder.pid();
    std::thread::scope(|threads| {
        threads.spawn(|| builder.run("CREATE INDEX CONCURRENTLY ON t (id)"));
        wait_until_blocked(&mut watcher, pid);
        subscriber.session.run("ROLLBACK");
    });
    subscriber.assert_follows(&mut publisher);
    assert_eq!(subscriber.rows_with_reason("LIKE '%index%'"), 10_000 + 3);
    assert_eq!(
        watcher.number("SET enable_seqscan = off; SELECT count(*) FROM t WHERE id > 0"),
        10_000
    );
    watcher.check_integrity("t");
}

#[test]
fn changes_that_are_not_batched_are_reported() {
    let (mut publisher, mut subscriber) =
        (Server::publisher(), Server::new(Cluster::preloaded(&[ALL]), "heap"));
    subscriber.session.run("SELECT bulkheap.adopt('keyed')");
    publisher.session.run("INSERT INTO u TABLE mixed");
    subscriber.subscribe(&publisher, "streaming = off");
    publisher.session.run(&format!("{LOAD}; INSERT INTO keyed {ROWS}; INSERT INTO u VALUES (0)"));
    publisher
        .session
        .run("UPDATE keyed SET v = '' WHERE id <= 300; DELETE FROM keyed WHERE id > 4900");
    subscriber.assert_follows(&mut publisher);
    let reported = subscriber.session.run(
        "SELECT table_name, rows, outcome, wal_bytes > 20 * rows FROM bulkheap.history
         WHERE command = 'LOGICAL APPLY' AND reason ~ CASE table_name WHEN 'keyed' THEN 'updates' ELSE 'only inserts' END ORDER BY id",
    );
    assert_eq!(reported, ["u|6000|committed|t", "t|5000|committed|t", "keyed|400|committed|t"]);

    let seen = subscriber.session.number(
        "DO 'BEGIN PERFORM bulkheap.adopt(''u''); END'; CREATE TABLE audit (n int);
         CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql
             AS 'BEGIN INSERT INTO public.audit SELECT generate_series(1, 100); RETURN NULL; END';
         CREATE TRIGGER a AFTER INSERT ON u FOR EACH ROW WHEN (NEW.id = 1) EXECUTE FUNCTION audit();
         ALTER TABLE u ENABLE ALWAYS TRIGGER a; SELECT max(id) FROM bulkheap.history",
    );
    publisher
        .session
        .run("INSERT INTO u SELECT generate_series(1, 40) UNION ALL SELECT generate_series(1, 40)");
    publisher.session.run("INSERT INTO u SELECT generate_series(2, 61)");
    publisher.session.run("INSERT INTO keyed SELECT generate_series(20001, 21000)");
    subscriber.assert_follows(&mut publisher);
    let reported = format!(
        "SELECT table_name, command, rows FROM bulkheap.history WHERE id > {seen} ORDER BY id"
    );
    assert_eq!(
        subscriber.session.run(&reported),
        [
            "audit|INSERT|100",
            "audit|INSERT|100",
            "u|LOGICAL APPLY|80",
            "u|LOGICAL APPLY|60",
            "keyed|LOGICAL APPLY|1000"
        ]
    );
}

#[test]
fn a_subscribers_decoder_sees_the_publishers_order() {
    let changes = "SELECT count(*), md5(string_agg(data, ',')) FROM pg_logical_slot_get_changes('slot', NULL, NULL)
                   WHERE data LIKE 'table public.%'";
    for (conversion, reason) in
        [("", "short runs"), ("SELECT bulkheap.release('keyed')", "could reorder")]
    {
        let (mut publisher, mut subscriber) = (Server::publisher(), Server::subscriber());
        subscriber.session.run(conversion);
        subscriber.subscribe(&publisher, "streaming = off");
        subscriber.assert_follows(&mut publisher);
        [&mut publisher, &mut subscriber]
            .into_iter()
            .for_each(|server| _ = server.session.run(CREATE_SLOT));
        publisher.session.run(
            "DO $$ BEGIN FOR n IN 1..60 LOOP
                 INSERT INTO t SELECT generate_series(1, n); INSERT INTO keyed VALUES (n);
                 INSERT INTO u SELECT generate_series(1, 40); UPDATE keyed SET v = 'new' WHERE id = n;
                 INSERT INTO t SELECT generate_series(1, 40); INSERT INTO parted SELECT generate_series(1, 9);
                 INSERT INTO u SELECT generate_series(1, 40); DELETE FROM keyed WHERE id = n - 1;
             END LOOP; END $$",
        );
        subscriber.assert_follows(&mut publisher);
        // The worker commits without waiting for its WAL.
        subscriber.session.run("CHECKPOINT");
        assert_eq!(subscriber.session.text(changes), publisher.session.text(changes));
        assert!(subscriber.rows_with_reason(&format!("~ '{reason}'")) > 4000, "{reason}");
    }
}
