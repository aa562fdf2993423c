//! What goes wrong in a subscription: conflicts, other sessions and crashes.

use crate::fixtures::*;
use crate::subscribers::Subscribers;

const BLOCKED: &str =
    "EXISTS (SELECT FROM pg_locks WHERE NOT granted AND locktype = 'transactionid')";

fn keyed(settings: &[&str]) -> Subscribers {
    let mut all = Subscribers::start(settings);
    all.everywhere("CREATE TABLE t (id int PRIMARY KEY, v text)");
    all.on_subscribers("CREATE UNIQUE INDEX ON t (v); CREATE INDEX ON t ((id % 9))");
    all.publish("CREATE PUBLICATION p FOR TABLE t");
    all
}

fn each_way(test: impl Fn(&mut Subscribers, &str)) {
    for way in keyed(&[]).ways() {
        test(&mut keyed(&["track_commit_timestamp = on"]), way);
    }
}

#[test]
fn an_error_is_stocks_and_its_transaction_can_be_skipped() {
    each_way(|all, way| {
        let can_skip = all.version() > 14;
        all.subscribe(&format!(
            "copy_data = off, streaming = {way} {}",
            if can_skip { ", disable_on_error" } else { "" }
        ));
        all.assert_batched(LOAD, &["t"], 4000);
        let more = |first: u32| {
            format!(
                "INSERT INTO t SELECT n, 'v' || n FROM generate_series({first}, {first} + 4999) AS n"
            )
        };
        let cases = [
            (
                "INSERT INTO t VALUES (14000, 'local')",
                more(10_001),
                "ERROR:  ",
                "DELETE FROM t WHERE v = 'local'",
            ),
            (
                "ALTER TABLE t ADD CONSTRAINT c CHECK (id <> 24000)",
                more(20_001),
                "violates check",
                "ALTER TABLE t DROP CONSTRAINT c",
            ),
            (
                "ALTER TABLE t ALTER v TYPE varchar(6)",
                more(96_000),
                "too long",
                "ALTER TABLE t ALTER v TYPE text",
            ),
        ];
        let conflict = if all.version() < 18 { "constraint \"once\"" } else { "index \"once\"" };
        let within_a_run = (
            "CREATE UNIQUE INDEX once ON t (greatest(id, 304000)) WHERE id > 303998",
            more(300_001),
            conflict,
            "DROP INDEX once",
        );
        for (harm, work, error, cure) in cases.into_iter().chain([within_a_run]) {
            all.on_subscribers(harm);
            all.publish(&work);
            let messages = all.assert_same_messages(error);
            let lsn = messages.last().unwrap().split_once("finished at ").map(|it| it.1.to_owned());
            if can_skip {
                for server in [&mut all.stock, &mut all.ours] {
                    server.session.wait_for("SELECT NOT subenabled FROM pg_subscription");
                }
                assert!(lsn.is_some() || way == "parallel", "{messages:?}");
                lsn.inspect(|lsn| {
                    all.on_subscribers(&format!("ALTER SUBSCRIPTION s SKIP (lsn = '{lsn}')"))
                });
            }
            all.on_subscribers(cure);
            all.on_subscribers("ALTER SUBSCRIPTION s ENABLE");
            all.assert_same(&["t"]);
        }
        if can_skip {
            let counters = "SELECT to_jsonb(s) - 'subid' FROM pg_stat_subscription_stats AS s";
            let stock = all.stock.session.text(counters);
            all.ours.session.wait_for(&format!("({counters}) = '{stock}'"));
        }
        all.assert_batched(&more(200_001), &["t"], 4000);
    });
}

#[test]
fn an_updates_conflicts_are_stocks() {
    each_way(|all, way| {
        all.subscribe(&format!("copy_data = off, streaming = {way}"));
        all.assert_batched(LOAD, &["t"], 4000);
        all.on_subscribers(
            "DELETE FROM t WHERE id = 3000; UPDATE t SET v = 'local' WHERE id = 4000",
        );
        all.assert_batched("UPDATE t SET v = v || '+'", &["t"], 2500);
        if all.version() >= 18 {
            all.assert_same_messages("update_missing");
            all.assert_same_messages("update_origin_differs");
        }
        all.on_subscribers("INSERT INTO t VALUES (-1, 'w4500')");
        all.publish("UPDATE t SET v = 'w' || id");
        all.assert_same_messages("ERROR:  ");
        all.on_subscribers("DELETE FROM t WHERE id = -1");
        all.assert_same(&["t"]);
    });
}

#[test]
fn a_row_that_has_waited_for_its_key_keeps_all_its_entries() {
    each_way(|all, way| {
        all.subscribe(&format!("copy_data = off, streaming = {way}"));
        all.ours.session.run("BEGIN; INSERT INTO t VALUES (-1, 'v3000')");
        all.publish(LOAD);
        let (mut builder, mut watcher) = (all.ours.cluster.connect(), all.ours.cluster.connect());
        watcher.wait_for(BLOCKED);
        // The worker has claimed the keys of all earlier rows.
        assert_eq!(
            watcher.failure("SET lock_timeout = 50; INSERT INTO t VALUES (2999)").code,
            "55P03"
        );
        let pid = builder.pid();
        std::thread::scope(|threads| {
            threads.spawn(|| builder.run("CREATE INDEX CONCURRENTLY ON t (v, id)"));
            wait_until_blocked(&mut watcher, pid);
            all.ours.session.run("ROLLBACK");
        });
        all.assert_same(&["t"]);
        assert!(all.batched().0 > 4000);
    });
}

#[test]
fn after_a_crash_of_either_side_each_transaction_is_applied_once() {
    each_way(|all, way| {
        all.everywhere("CREATE TABLE log (id int)");
        all.publish("ALTER PUBLICATION p ADD TABLE log");
        all.subscribe(&format!("copy_data = off, streaming = {way}"));
        for (first, is_publisher) in [(1, false), (10_001, true)] {
            // The worker waits at this key, with entries of earlier rows left to merge.
            all.ours.session.run(&format!("BEGIN; INSERT INTO t VALUES ({first} + 4000)"));
            let rows = format!("SELECT generate_series({first}, {first} + 4999)");
            all.publish(&format!("INSERT INTO log {rows}"));
            all.publish(&format!(
                "INSERT INTO log {rows}; INSERT INTO t {rows}; INSERT INTO log {rows}"
            ));
            all.ours.cluster.connect().wait_for(BLOCKED);
            if is_publisher {
                all.publisher.crash_and_recover();
                all.ours.session.run("ROLLBACK");
            } else {
                all.ours.crash_and_recover();
            }
            all.assert_same(&["t", "log"]);
            assert_eq!(all.ours.session.digest("log"), all.publisher.session.digest("log"));
        }
        assert!(all.batched().0 > 20_000);
    });
}

#[test]
fn changes_are_applied_as_the_tables_owner_and_refused_under_row_security() {
    each_way(|all, way| {
        if all.version() < 16 {
            return;
        }
        all.publish("CREATE TABLE u (id int); ALTER PUBLICATION p ADD TABLE u");
        all.on_subscribers(
            "CREATE ROLE owner; ALTER TABLE t ADD who name DEFAULT current_user, OWNER TO owner;
             CREATE TABLE u (id int) PARTITION BY RANGE (id); CREATE TABLE u_1 PARTITION OF u FOR VALUES FROM (1) TO (4000);
             CREATE TABLE u_2 PARTITION OF u DEFAULT; ALTER TABLE u OWNER TO owner; ALTER TABLE u_1 OWNER TO owner",
        );
        all.subscribe(&format!("copy_data = off, streaming = {way}"));
        all.assert_batched(LOAD, &["t"], 4000);
        assert_eq!(all.ours.session.text("SELECT DISTINCT who FROM t"), "owner");
        all.publish("INSERT INTO u SELECT generate_series(1, 5000)");
        all.assert_same_messages("permission denied");
        all.on_subscribers("GRANT ALL ON u_2 TO owner; ALTER TABLE u_2 ENABLE ROW LEVEL SECURITY");
        all.assert_same_messages("row-level security");
        all.on_subscribers("ALTER TABLE u_2 DISABLE ROW LEVEL SECURITY");
        all.assert_same(&["u"]);
    });
}

#[test]
fn changes_that_come_while_a_table_is_copied_are_applied_once() {
    each_way(|all, way| {
        all.publish("CREATE TABLE u (id int); ALTER PUBLICATION p ADD TABLE u");
        all.on_subscribers("CREATE TABLE u (id int)");
        all.publish("INSERT INTO u SELECT generate_series(1, 5000); INSERT INTO t VALUES (0)");
        // The copy of `t` waits at this key.
        let mut blocker = all.ours.cluster.connect();
        blocker.run("BEGIN; INSERT INTO t VALUES (0)");
        all.begin_subscription(&format!("streaming = {way}"));
        all.ours.session.wait_for(BLOCKED);
        all.ours
            .session
            .wait_for("SELECT count(*) = 2 FROM pg_subscription_rel WHERE srsubstate = 'r'");
        all.publish(&format!("{LOAD}; INSERT INTO u SELECT generate_series(1, 5000)"));
        all.assert_same(&["u"]);
        blocker.run("ROLLBACK");
        for server in [&mut all.stock, &mut all.ours] {
            server
                .session
                .wait_for("SELECT bool_and(srsubstate IN ('s', 'r')) FROM pg_subscription_rel");
        }
        all.assert_batched("UPDATE t SET v = v || '+'", &["t"], 0);
        assert_eq!(all.ours.session.number("SELECT count(*) FROM t"), 5001);
    });
}

#[test]
fn a_parallel_worker_takes_parcels_from_a_file_when_its_queue_is_full() {
    let mut all = keyed(&[]);
    if all.version() >= 16 {
        all.on_subscribers("ALTER SYSTEM SET debug_logical_replication_streaming = immediate");
        all.on_subscribers("SELECT pg_reload_conf()");
        all.subscribe("copy_data = off, streaming = parallel");
        all.assert_batched(
            &format!("BEGIN; SAVEPOINT s; {LOAD}; ROLLBACK TO s; {LOAD}; COMMIT"),
            &["t"],
            4000,
        );
        assert!(all.ours.cluster.log().contains("will serialize the remaining changes"));
    }
}

#[test]
fn a_worker_that_is_told_to_exit_in_a_run_drops_its_temporary_tables() {
    let mut all = keyed(&[]);
    all.on_subscribers(
        "CREATE FUNCTION make() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN CREATE TEMP TABLE IF NOT EXISTS own (); RETURN NULL; END';
         CREATE TRIGGER make AFTER INSERT ON marks FOR EACH ROW EXECUTE FUNCTION make(); ALTER TABLE marks ENABLE ALWAYS TRIGGER make",
    );
    all.subscribe("copy_data = off, streaming = off");
    all.ours.session.run("BEGIN; INSERT INTO t VALUES (3000)");
    all.publish(LOAD);
    let mut watcher = all.ours.cluster.connect();
    watcher.wait_for(BLOCKED);
    watcher.run("SELECT pg_terminate_backend(pid) FROM pg_stat_subscription");
    watcher.wait_for("NOT EXISTS (SELECT FROM pg_class WHERE relname = 'own')");
    all.ours.session.run("ROLLBACK");
    all.assert_same(&["t"]);
}
