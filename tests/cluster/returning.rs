//! INSERT with RETURNING, and inside a CTE.

use harness::{Cluster, Twin, Way, each_way};

use crate::fixtures::*;

#[test]
fn rows_come_back_in_stocks_order() {
    each_way(|twin| {
        twin.run(&format!("{MIXED}; CREATE SEQUENCE s"));
        for definition in [TABLE.to_owned(), hash_partitions(3)] {
            twin.run(&format!(
                "{definition}; ALTER TABLE t ADD gone int, ADD n serial, ADD twice int GENERATED ALWAYS AS (id * 2) STORED;
                 ALTER TABLE t DROP gone; CREATE INDEX ON t (id)"
            ));
            let mut lists = vec![
                "n, twice, md5(v), tableoid::regclass",
                "md5(t::text), pg_column_size(v), nextval('s'), (SELECT count(*) FROM t WHERE id = 1)",
            ];
            lists.extend((definition == TABLE).then_some("n, age(xmin), length(v)"));
            if twin.ours.major_version() >= 18 {
                lists.extend(["old.id, new.id, old IS NULL", "new.id, old.ctid"]);
            }
            for list in lists {
                twin.load(&format!(
                    "INSERT INTO t SELECT * FROM mixed ORDER BY hashint4(id) RETURNING {list}"
                ));
            }
            twin.same_rows("t");
            twin.run("DROP TABLE t");
        }
    });
}

#[test]
fn ctid_is_where_the_row_lies() {
    each_way(|twin| {
        twin.run(MIXED);
        twin.ours.run("SET bulkheap.buffer_size = 256");
        for definition in [TABLE.to_owned(), hash_partitions(5)] {
            twin.run(&format!("{definition}; ALTER TABLE t ADD PRIMARY KEY (id)"));
            let load = "INSERT INTO t SELECT * FROM mixed UNION ALL SELECT generate_series(7000, 30000), '' ORDER BY 1";
            let returned = twin.ours.run(&format!("{load} RETURNING id, tableoid, ctid"));
            assert_eq!(twin.was_batched().rows, 29_001);
            assert!(returned == twin.ours.run("SELECT id, tableoid, ctid FROM t ORDER BY id"));
            twin.run("DROP TABLE t");
        }
    });
}

#[test]
fn rows_that_the_server_takes_keep_their_place() {
    let cluster = Cluster::start(&[]);
    let twin = &mut Twin::new(&cluster, Way::ALL);
    twin.run(&format!(
        "{}; {ANNOUNCE}; CREATE FUNCTION odd(id int) RETURNS bool STABLE LANGUAGE plpgsql AS 'BEGIN RETURN id % 501 = 0; END';
         CREATE TRIGGER late AFTER INSERT ON t_1 FOR EACH ROW WHEN (odd(NEW.id)) EXECUTE FUNCTION announce();
         CREATE FUNCTION skip() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';
         CREATE TRIGGER skip BEFORE INSERT ON t FOR EACH ROW WHEN (NEW.id % 7 < 2) EXECUTE FUNCTION skip()",
        hash_partitions(8)
    ));
    for list in ["id", "id, ctid IS NULL"] {
        twin.run(&format!("{LOAD} RETURNING {list}"));
        assert!(twin.ours.last_load().flushes > 0);
        // However early its reader stops, a CTE inserts every row.
        for limit in 100..112 {
            twin.run(&format!("WITH new AS ({LOAD} RETURNING {list}) TABLE new LIMIT {limit}"));
        }
    }
    twin.same_rows("t");
}

#[test]
fn a_cte_is_batched_however_it_is_read() {
    each_way(|twin| {
        twin.run(&format!(
            "{TABLE}; CREATE INDEX ON t (id); CREATE TABLE log (id int); CREATE SEQUENCE s"
        ));
        let new = format!("WITH new AS ({LOAD} RETURNING id)");
        for sql in [
            format!("{new} SELECT count(*), (SELECT count(*) FROM t) FROM new"),
            format!("{new} TABLE new LIMIT 1"),
            format!("{new} SELECT id, nextval('s') FROM new LIMIT 2500"),
            format!("{new} SELECT count(*) FROM new AS a JOIN new AS b USING (id)"),
            format!("WITH new AS ({LOAD}) SELECT 1"),
            format!("WITH new AS ({LOAD} RETURNING id, ctid) SELECT id FROM new LIMIT 900"),
            format!(
                "DO $$ DECLARE r int; BEGIN {new} SELECT id INTO r FROM new OFFSET 99; RAISE NOTICE '%', r; END $$"
            ),
        ] {
            let load = twin.load(&sql);
            assert_eq!(
                (load.table.as_str(), load.rows, load.batched_indexes),
                ("t", 5000, 1),
                "{sql}"
            );
        }
        assert_eq!(twin.load(&format!("{new} INSERT INTO log TABLE new")).table, "log");
        assert_eq!(
            twin.changes("WITH old AS (UPDATE t SET id = -id RETURNING 1) TABLE old LIMIT 300", 1)
                .rows,
            40_000
        );
        ["t", "log"].iter().for_each(|table| twin.same_rows(table));
    });
}

#[test]
fn parents_and_their_children_load_in_one_statement() {
    each_way(|twin| {
        twin.run("CREATE TABLE parent (id serial PRIMARY KEY, v int); CREATE TABLE t (id int REFERENCES parent, n int)");
        let load = |id| {
            format!(
                "WITH new AS (INSERT INTO parent (v) SELECT generate_series(1, 2000) RETURNING *)
             INSERT INTO t SELECT {id}, n FROM new, generate_series(1, 3) AS n"
            )
        };
        assert_eq!(twin.load(&load("id")).batched_foreign_keys, 1);
        twin.fails(&load("CASE v WHEN 1900 THEN 0 ELSE id END"), "23503");
        ["t", "parent"].iter().for_each(|table| twin.same_rows(table));
    });
}

#[test]
fn what_could_tell_takes_the_stock_path() {
    let cluster = Cluster::start(&[]);
    let twin = &mut Twin::new(&cluster, Way::ALL);
    twin.run(&format!("{TABLE}; {ROWS_SO_FAR}"));
    twin.falls_back(&format!("{LOAD} RETURNING xmax, cmin"), "RETURNING");
    twin.falls_back(
        &format!("WITH new AS ({LOAD} RETURNING id) INSERT INTO t SELECT -id FROM new"),
        "CTE",
    );
    let new = format!("WITH new AS ({LOAD} RETURNING id, ctid)");
    twin.run("CREATE TABLE side AS SELECT generate_series(1, 5000) AS id; CREATE SEQUENCE s");
    twin.falls_back(&format!("{new} SELECT sum(nextval('s')) FROM new"), "RETURNING");
    let gone = "gone AS (DELETE FROM side WHERE id IN (SELECT id FROM new))";
    twin.falls_back(
        &format!("{new}, {gone} SELECT id FROM new LIMIT 100; TABLE side"),
        "RETURNING",
    );
    // The function ends the statement at its second row.
    twin.run(&format!(
        "DO $$ DECLARE r int; BEGIN {} RETURNING id INTO r; EXCEPTION WHEN too_many_rows THEN END $$",
        "INSERT INTO t SELECT 1 / (3 - n) FROM generate_series(1, 9) AS n"
    ));
    twin.run("TRUNCATE t; CREATE FUNCTION so_far() RETURNS int8 LANGUAGE plpgsql AS 'BEGIN RETURN (SELECT count(*) FROM t); END'");
    twin.load(&format!("{LOAD} RETURNING CASE WHEN id % 2000 = 0 THEN so_far() END"));
    twin.load(&format!(
        "WITH new AS ({LOAD} RETURNING id) SELECT so_far() FROM new WHERE id % 2000 = 0"
    ));
    twin.same_rows("t");
}
