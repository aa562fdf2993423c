//! What a subscription applies, against a stock subscriber of the same publisher.

use crate::fixtures::*;
use crate::subscribers::Subscribers;

const ORDERS: &str = "
    CREATE TYPE mood AS ENUM ('a', 'b'); CREATE DOMAIN small AS int CHECK (VALUE < 100);
    CREATE TABLE t (id int PRIMARY KEY, code varchar(40) UNIQUE, m mood, n numeric(9, 2), tags text[], j jsonb, at timestamptz,
        p point, s small, v text);
    CREATE INDEX ON t (m, at); CREATE INDEX ON t (lower(code)); CREATE INDEX ON t USING gin (tags); CREATE INDEX ON t USING gist (p);
    CREATE TABLE log (LIKE t); CREATE TABLE indexed_log (LIKE t); CREATE INDEX ON indexed_log (code)";

fn orders(table: &str, first: u32) -> String {
    format!(
        "INSERT INTO {table} SELECT n, md5(n::text), (ARRAY['a', 'b'])[n % 3]::mood, n / 7.0, ARRAY['x' || n % 9, NULL, 'é\"'],
             jsonb_build_object('k', n, 'é', ARRAY[n % 5]), timestamptz '2026-01-01' + n * interval '1.5 s', point(n, 1), n % 100,
             CASE WHEN n % 1999 = 0 THEN noise(n, 2000000) WHEN n % 299 = 0 THEN noise(n, 9000) ELSE E'\\t\\\\' || n END
         FROM generate_series({first}, {first} + 4999) AS n"
    )
}

#[test]
fn every_way_of_streaming_gives_stocks_rows_in_text_and_binary() {
    let mut all = Subscribers::start(&[]);
    let tables = &["t", "log", "indexed_log"];
    all.everywhere(ORDERS);
    all.publish("CREATE PUBLICATION p FOR TABLE t, log, indexed_log");
    for (number, way) in all.ways().iter().chain(&["off"]).enumerate() {
        all.unsubscribe();
        all.everywhere("TRUNCATE t, log, indexed_log");
        tables.iter().for_each(|table| all.publish(&orders(table, 1)));
        all.subscribe(&format!("streaming = {way}, binary = {}", number % 2 == 1));
        all.assert_same(tables);
        assert!(all.batched().0 > 13_000, "the initial sync");
        all.assert_batched(&tables.map(|table| orders(table, 5001)).join(";"), tables, 5000);
        // Each finds rows that the run before it has written, and the second finds its own.
        all.assert_batched(
            &format!(
                "{}; UPDATE t SET m = 'b', at = at + '1 day' WHERE id > 9000; UPDATE t SET n = 0 WHERE id > 14000;
                 UPDATE t SET id = -id, code = code || '!' WHERE id % 5 = 0; DELETE FROM t WHERE id % 7 = 0",
                orders("t", 10_001)
            ),
            tables,
            5000,
        );
        all.assert_batched("DO 'BEGIN FOR k IN 1..900 LOOP UPDATE t SET n = k, tags = ARRAY[k] WHERE id = k % 2 + 1; END LOOP; END'", tables, 700);
        all.assert_batched(
            &format!("{}; TRUNCATE log; {}", orders("log", 1), orders("log", 9)),
            tables,
            2500,
        );
    }
    let [pages, indexes] =
        ["pages", "batched_indexes"].map(|it| format!("count(*) FILTER (WHERE {it} > 0) > 0"));
    let gains = format!(
        "SELECT table_name, {pages}, {indexes} FROM bulkheap.history WHERE command ~ 'APPLY' AND table_name <> 'marks' GROUP BY 1 ORDER BY 1"
    );
    assert_eq!(all.ours.session.run(&gains), ["indexed_log|t|t", "log|t|f", "t|f|t"]);
}

#[test]
fn savepoints_and_prepared_transactions_keep_only_what_was_not_rolled_back() {
    let mut all = Subscribers::start(&[]);
    all.everywhere("CREATE TABLE t (id int, v text); CREATE TABLE u (id serial PRIMARY KEY, v text); CREATE INDEX ON u (v)");
    all.publish("CREATE PUBLICATION p FOR TABLE t, u");
    let both = format!("{LOAD}; INSERT INTO u (v) SELECT generate_series(1, 5000)");
    let work = format!(
        "BEGIN; {both}; SAVEPOINT a; {both}; SAVEPOINT b; {both}; ROLLBACK TO a; SAVEPOINT c; {LOAD}; RELEASE c; {both};
         DO 'BEGIN FOR n IN 1..40 LOOP BEGIN
             INSERT INTO u (v) SELECT generate_series(1, n * 9); PERFORM 1 / (n % 3);
         EXCEPTION WHEN division_by_zero THEN END; END LOOP; END'"
    );
    let two_phase = if all.version() > 14 { ", two_phase = on" } else { "" };
    for way in all.ways() {
        all.subscribe(&format!("copy_data = off, streaming = {way} {two_phase}"));
        all.assert_batched(&format!("{work}; COMMIT"), &["t", "u"], 22_000);
        // Stock 18 crashes on savepoints of a transaction that was rolled back before it was decoded.
        all.assert_batched(&format!("BEGIN; {both}; ROLLBACK"), &["t", "u"], 0);
        for (ending, least) in [("COMMIT", 22_000), ("ROLLBACK", 0)] {
            all.publish(&format!("{work}; PREPARE TRANSACTION 'p'"));
            all.catch_up();
            all.publish(&format!("{ending} PREPARED 'p'"));
            all.assert_same(&["t", "u"]);
            assert!(all.batched().0 >= least);
        }
        all.publish(&format!("BEGIN; INSERT INTO t VALUES (0); SAVEPOINT s; {LOAD}; {LOAD}"));
        all.publisher.cluster.connect().run("INSERT INTO u DEFAULT VALUES");
        let count = all.publisher.session.number("SELECT count(*) FROM u");
        all.ours.session.wait_for(&format!("(SELECT count(*) = {count} FROM u)"));
        all.publish("ROLLBACK TO s; COMMIT");
        all.assert_same(&["t", "u"]);
        assert_eq!(all.batched().0, 0, "rows that were rolled back are not reported");
        assert_eq!(all.ours.session.digest("u"), all.publisher.session.digest("u"));
    }
}

#[test]
fn a_subscribers_table_may_have_other_columns_rows_and_partitions() {
    let mut all = Subscribers::start(&[]);
    let is_old = all.version() < 15;
    all.publish(&format!(
        "CREATE TABLE t (id int PRIMARY KEY, v text {}); CREATE TABLE u (id int PRIMARY KEY, v text) PARTITION BY RANGE (id);
         CREATE TABLE u_all PARTITION OF u DEFAULT; CREATE TABLE w (id int, v text);
         CREATE PUBLICATION p FOR TABLE t {}, u, w WITH (publish_via_partition_root)",
        if is_old { "" } else { ", secret text DEFAULT 'x'" },
        if is_old { "" } else { "(id, v) WHERE (id % 10 <> 0)" },
    ));
    all.on_subscribers(
        "CREATE TABLE t (gone int, own serial, v varchar(20) NOT NULL, id int8 PRIMARY KEY, fixed text DEFAULT 'f', none int,
             long text GENERATED ALWAYS AS (v || id) STORED UNIQUE, counted int GENERATED ALWAYS AS IDENTITY, CHECK (length(v) > 0));
         ALTER TABLE t DROP gone;
         CREATE TABLE u (id int PRIMARY KEY, v text, fixed int DEFAULT 7) PARTITION BY HASH (id); CREATE INDEX ON u (v);
         CREATE TABLE u_0 PARTITION OF u FOR VALUES WITH (MODULUS 2, REMAINDER 0);
         CREATE TABLE u_1 (gone int, fixed int, v text, id int NOT NULL); ALTER TABLE u_1 DROP gone;
         ALTER TABLE u ATTACH PARTITION u_1 FOR VALUES WITH (MODULUS 2, REMAINDER 1);
         CREATE TABLE w (v text, id int) PARTITION BY RANGE (id); CREATE TABLE w_1 PARTITION OF w FOR VALUES FROM (0) TO (4000);
         CREATE TABLE w_2 PARTITION OF w DEFAULT; CREATE UNIQUE INDEX ON w_2 (id)",
    );
    let tables = &["t", "u", "w"];
    let load = |first| {
        tables.map(|it| format!("INSERT INTO {it} SELECT n, 'v' || n FROM generate_series({first}, {first} + 4999) AS n")).join(";")
    };
    for way in all.ways() {
        all.unsubscribe();
        all.everywhere("TRUNCATE t, u, w");
        all.publish(&load(10_001));
        all.subscribe(&format!("streaming = {way}"));
        assert!(all.batched().0 > 13_000, "the initial sync");
        all.assert_batched(&load(1), tables, 12_000);
        all.assert_batched("UPDATE t SET v = v || '+'; UPDATE u SET v = v || '+'", tables, 17_000);
        all.assert_batched(
            "UPDATE u SET id = id + 50000 * (id % 500 = 0)::int, v = ''",
            tables,
            400,
        );
    }
}

#[test]
fn a_schema_may_change_in_the_middle_of_a_transaction() {
    let mut all = Subscribers::start(&[]);
    all.publish(&format!("{TABLE}; CREATE PUBLICATION p FOR TABLE t"));
    all.on_subscribers(
        "CREATE TABLE t (extra int8 DEFAULT 5, v text, id int8); CREATE INDEX ON t (extra)",
    );
    for way in all.ways() {
        all.subscribe(&format!("copy_data = off, streaming = {way}"));
        all.assert_batched(
            &format!(
                "{LOAD}; ALTER TABLE t ADD extra int8 DEFAULT 9; {LOAD}; ALTER TABLE t ALTER id TYPE int8, DROP v;
                 INSERT INTO t SELECT generate_series(5000000001, 5000005000); ALTER TABLE t ADD v text, DROP extra; {LOAD}"
            ),
            &["t"],
            18_000,
        );
    }
}

#[test]
fn code_that_could_see_the_rows_leaves_them_to_the_server() {
    let mut all = Subscribers::start(&[]);
    all.everywhere(&format!(
        "{TABLE}; CREATE TABLE u (LIKE t); ALTER TABLE t REPLICA IDENTITY FULL"
    ));
    all.publish("CREATE PUBLICATION p FOR TABLE t, u");
    all.on_subscribers(&format!(
        "{ROWS_SO_FAR}; CREATE TABLE seen (rows int8); CREATE INDEX ON t (v);
         CREATE FUNCTION look() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
             INSERT INTO public.seen SELECT count(*) FROM public.t WHERE v > ''; RETURN NULL;
         END $$;
         CREATE TRIGGER look AFTER INSERT ON u FOR EACH ROW EXECUTE FUNCTION look()"
    ));
    let (tables, few) = (&["t", "u", "seen"], "INSERT INTO u SELECT generate_series(1, 200)");
    for way in all.ways() {
        all.subscribe(&format!("copy_data = off, streaming = {way}"));
        all.assert_batched(few, tables, 100);
        all.on_subscribers("ALTER TABLE u ENABLE REPLICA TRIGGER look");
        all.assert_batched(&format!("{LOAD}; {few}; {LOAD}"), tables, 9000);
        all.assert_unbatched(few, tables, "triggers fire: look");
        all.on_subscribers(
            "ALTER TABLE u ENABLE TRIGGER look, ADD so_far int DEFAULT public.rows_so_far()",
        );
        all.assert_unbatched(few, tables, "could use a table: rows_so_far");
        all.on_subscribers("ALTER TABLE u DROP so_far");
        all.assert_unbatched("UPDATE t SET id = 0 WHERE id <= 70", tables, "no primary key");
        all.assert_unbatched("DELETE FROM t WHERE id = 0", tables, "deletes");
        all.publish("TRUNCATE t");
        all.catch_up();
    }
}

#[test]
fn a_subscribers_decoder_sees_stocks_order() {
    let mut all = Subscribers::start(&[LOGICAL]);
    all.publish("CREATE TABLE t (id int, v text)");
    all.on_subscribers(&hash_partitions(3));
    all.everywhere(
        "CREATE TABLE u (id int, v text); CREATE TABLE keyed (id serial PRIMARY KEY, v text)",
    );
    all.publish("CREATE PUBLICATION p FOR TABLE t, u, keyed");
    all.on_subscribers(CREATE_SLOT);
    let changes = "SELECT count(*), md5(string_agg(data, ',')) FROM pg_logical_slot_get_changes('slot', NULL, NULL)
                   WHERE data LIKE 'table public.%'";
    for way in all.ways() {
        all.subscribe(&format!("copy_data = off, streaming = {way}"));
        all.assert_batched(
            "DO $$ BEGIN FOR n IN 1..12 LOOP
                 INSERT INTO t SELECT generate_series(1, n * 30); INSERT INTO keyed (v) SELECT generate_series(1, 100);
                 INSERT INTO u SELECT k, noise(k, k % 99 / 98 * 9000) FROM generate_series(1, 300) AS k; UPDATE keyed SET v = n WHERE id % 3 = 0;
                 INSERT INTO t SELECT 1 FROM generate_series(1, 200); DELETE FROM keyed WHERE id = n;
             END LOOP; END $$",
            &["t", "u", "keyed"],
            6000,
        );
        // The worker commits without waiting for its WAL.
        all.on_subscribers("CHECKPOINT");
        assert_eq!(all.ours.session.text(changes), all.stock.session.text(changes));
    }
}

#[test]
fn a_table_using_bulkheap_gains_with_no_preloading_and_others_are_left_alone() {
    let mut all = Subscribers::start(&[]);
    all.ours.cluster.configure(&["shared_preload_libraries = ''", "bulkheap.tables = bulkheap"]);
    all.ours.crash_and_recover();
    all.everywhere(&format!("{TABLE}; CREATE TABLE u (LIKE t)"));
    all.ours.session.run("SELECT bulkheap.adopt('t')");
    all.publish("CREATE PUBLICATION p FOR TABLE t, u");
    let mut bytes_for_each_row = |work: &dyn Fn(&mut Subscribers)| {
        let before = all.ours.session.wal_position();
        work(&mut all);
        all.catch_up();
        (all.ours.session.wal_position() - before) / 5000
    };
    bytes_for_each_row(&|all| all.subscribe("streaming = off"));
    let costs = ["t", "t", "u"].map(|table| {
        bytes_for_each_row(&|all| all.publish(&format!("INSERT INTO {table} {ROWS}")))
    });
    assert_eq!(costs.map(|bytes| bytes < 40), [false, true, false], "{costs:?}");
    all.assert_same(&["t", "u"]);
}

#[test]
fn a_run_of_updates_takes_no_more_room_than_in_stock() {
    let mut all = Subscribers::start(&[]);
    all.everywhere("CREATE TYPE pair AS (a int, b int); CREATE TABLE t (id pair PRIMARY KEY, n int); CREATE TABLE u (id int PRIMARY KEY, n int, v text)");
    all.on_subscribers("ALTER TABLE u ADD backwards text GENERATED ALWAYS AS (reverse(v)) STORED");
    all.publish(
        "INSERT INTO t SELECT (n, n)::pair FROM generate_series(1, 60000) AS n;
         INSERT INTO u SELECT n, 0, noise(n, 5000) FROM generate_series(1, 300) AS n; CREATE PUBLICATION p FOR TABLE t, u",
    );
    all.subscribe("streaming = off");
    let size = "SELECT pg_relation_size(reltoastrelid) FROM pg_class WHERE relname = 'u'";
    let before = all.ours.session.number(size);
    all.assert_unbatched("UPDATE u SET n = 1", &["u"], "the server's own steps");
    assert_eq!(all.ours.session.number(size), before);

    all.ours.session.run("BEGIN; SELECT FROM t WHERE id = (60000, 60000)::pair FOR UPDATE");
    all.publish("UPDATE t SET n = 1");
    let mut watcher = all.ours.cluster.connect();
    watcher.wait_for("EXISTS (SELECT FROM pg_locks WHERE NOT granted)");
    watcher.run("SELECT pg_log_backend_memory_contexts(pid) FROM pg_stat_subscription");
    harness::wait_until("the memory is logged", || all.ours.cluster.log().contains("Grand total"));
    let log = all.ours.cluster.log();
    let taken = log.split_once("ExecutorState: ").unwrap().1.split(' ').next().unwrap();
    assert!(taken.parse::<u32>().unwrap() <= 9 << 20, "{taken}");
    all.ours.session.run("ROLLBACK");
    all.assert_same(&["t"]);
}
