//! The server's own COPY into a table USING bulkheap.

use std::io::Write;

use harness::{Cluster, Twin, Way};

use crate::fixtures::*;

const OFF: &[&str] = &["bulkheap.copy = off"];

#[test]
fn errors_keep_their_line_numbers() {
    let cluster = Cluster::start(OFF);
    let twin = &mut Twin::new(&cluster, Way::USING);
    twin.run("CREATE TABLE t (id int PRIMARY KEY CHECK (id > 0), v text)");
    for bad in ["17\tduplicate", "x\tsyntax", "0\tcheck", "\\N\tnull", "1"] {
        let data = format!("{}{bad}\n9000\tlast\n", lines(4321));
        let failure = twin.copy("COPY t FROM STDIN", data.as_bytes()).unwrap_err();
        assert!(failure.context.unwrap().contains("line 4322"));
    }
    twin.copy("COPY t FROM STDIN", lines(5000).as_bytes()).unwrap();
    assert_eq!(twin.ours.last_load().writer, "multi");
    twin.same_rows("t");
    // Without the index, earlier rows are held when the error comes.
    twin.run("ALTER TABLE t DROP CONSTRAINT t_pkey; TRUNCATE t");
    twin.run("VACUUM t");
    let failure = twin.copy("COPY t FROM STDIN", format!("{}0\tcheck\n", lines(4321)).as_bytes());
    assert!(failure.unwrap_err().context.unwrap().contains("line 4322"));
    twin.copy("COPY t FROM STDIN", lines(5000).as_bytes()).unwrap();
    twin.was_batched();
    twin.same_rows("t");
}

#[test]
fn triggers_defaults_and_partitions_lose_nothing() {
    let cluster = Cluster::start(OFF);
    let trigger =
        |when: &str| format!("{TABLE}; CREATE TRIGGER a {when} EXECUTE FUNCTION announce()");
    let (off, own) = ("bulkheap.copy is off", Some("loaded during the COPY"));
    // A connection's first command is seen only by the access method, which cannot count single rows.
    for (setup, reason, as_first_command) in [
        (trigger("AFTER INSERT ON t FOR EACH ROW"), off, own),
        (trigger("AFTER INSERT ON t FOR EACH ROW WHEN (age(NEW.xmin) = 0)"), off, own),
        (trigger("BEFORE INSERT ON t FOR EACH ROW"), off, None),
        (format!("{TABLE}; ALTER TABLE t ADD seen int DEFAULT rows_so_far()"), off, None),
        (hash_partitions(3), off, own),
        (
            format!("{TABLE}; ALTER TABLE t ADD CHECK (rows_so_far() = (id - 1) / 1000 * 1000)"),
            "volatile",
            Some("volatile"),
        ),
        (
            format!(
                "{TABLE}; ALTER FUNCTION rows_so_far STABLE; ALTER TABLE t ADD seen int DEFAULT rows_so_far()"
            ),
            "",
            None,
        ),
    ] {
        let twin = &mut Twin::new(&cluster, Way::USING);
        twin.run(&format!("{ANNOUNCE}; {ROWS_SO_FAR}; {setup}"));
        twin.copy("COPY t (id, v) FROM STDIN", lines(2500).as_bytes()).unwrap();
        let load = if reason.is_empty() { twin.was_batched() } else { twin.ours.last_load() };
        assert!(load.table == "t" && load.rows == 2500 && load.reason.contains(reason), "{load:?}");
        twin.same_rows("t");

        twin.run("TRUNCATE t");
        twin.ours = cluster.connect_to(&twin.database);
        twin.copy("COPY t (id, v) FROM STDIN", lines(2500).as_bytes()).unwrap();
        if let Some(reason) = as_first_command {
            let load = twin.ours.last_load();
            assert!(load.reason.contains(reason), "{load:?}");
        }
        twin.same_rows("t");
    }
}

#[test]
fn the_servers_progress_view_keeps_counting() {
    let cluster = Cluster::start(OFF);
    let mut watcher = cluster.with_extension();
    watcher.run(&format!("{TABLE} USING bulkheap"));
    // As its connection's first statement.
    let mut session = cluster.connect();
    let mut writer = session.client.copy_in("COPY t FROM STDIN").unwrap();
    harness::wait_until("COPY has counted rows", || {
        writer.write_all(lines(20_000).as_bytes()).unwrap();
        watcher.text("SELECT tuples_processed >= 10000 FROM pg_stat_progress_copy") == "t"
    });
    let rows = writer.finish().unwrap() as i64;
    let load = session.last_load();
    assert!(load.rows == rows && load.pages > 0, "{load:?}");
}

#[test]
fn an_index_that_appears_during_a_copy_gets_every_row() {
    let cluster = Cluster::preloaded(OFF);
    let (mut watcher, mut builder) = (cluster.with_extension(), cluster.connect());
    watcher.run(&format!("{TABLE} USING bulkheap; CREATE TABLE other ()"));
    // The function takes a new lock for each row, and so hears of the index.
    watcher.run(
        "CREATE FUNCTION listens(int) RETURNS bool IMMUTABLE LANGUAGE plpgsql
             AS $$ BEGIN RETURN pg_relation_size('other') >= 0; END $$;
         ALTER TABLE t ADD CHECK (listens(id))",
    );
    let mut session = cluster.connect();
    let mut writer = session.client.copy_in("COPY t FROM STDIN").unwrap();
    harness::wait_until("rows are held", || {
        writer.write_all(lines(5000).as_bytes()).unwrap();
        watcher.text("SELECT bool_or(rows > 0) FROM bulkheap.progress") == "t"
    });
    let pid = builder.pid();
    let rows = std::thread::scope(|threads| {
        threads.spawn(|| builder.run("CREATE INDEX CONCURRENTLY ON t (id)"));
        wait_until_blocked(&mut watcher, pid);
        writer.write_all(lines(5000).as_bytes()).unwrap();
        writer.finish().unwrap() as i64
    });
    let load = session.last_load();
    assert!(load.rows == rows && load.reason.contains("own batches"), "{load:?}");
    assert_eq!(
        session.number("SET enable_seqscan = off; SELECT count(*) FROM t WHERE id > 0"),
        rows
    );
    session.check_integrity("t");
}

#[test]
fn a_trigger_that_is_dropped_during_a_copy_still_gets_its_rows() {
    let cluster = Cluster::start(OFF);
    let twin = &mut Twin::new(&cluster, Way::USING);
    twin.run(&format!(
        "{TABLE}; {ANNOUNCE};
         CREATE FUNCTION drop_both() RETURNS trigger LANGUAGE plpgsql
             AS 'BEGIN DROP TRIGGER a ON t; DROP TRIGGER b ON t; RETURN NULL; END';
         CREATE TRIGGER b BEFORE INSERT ON t EXECUTE FUNCTION drop_both();
         CREATE TRIGGER a AFTER INSERT ON t FOR EACH ROW EXECUTE FUNCTION announce()"
    ));
    assert_eq!(twin.copy("COPY t FROM STDIN", lines(2500).as_bytes()), Ok(2500));
    twin.same_rows("t");
}
