//! The size of a B-tree whose keys repeat.

use harness::Cluster;

use crate::indexes::{merges, twin_of};

#[test]
fn long_keys_that_repeat_leave_an_index_of_stocks_size() {
    let cluster = Cluster::start(&["autovacuum = off"]);
    let twin = &mut twin_of(&cluster);
    for width in [200, 400, 600, 800, 1000, 1300] {
        for keys in [1, 7] {
            twin.run(&format!(
                "CREATE TABLE words AS SELECT n, left(noise(n, 1300), {width}) AS word
                    FROM generate_series(0, {keys} - 1) AS n;
                 CREATE TABLE t (id int, v int, word text COLLATE \"C\");
                 CREATE INDEX words_of_t ON t (word); CREATE INDEX ON t (v)"
            ));
            let insert = format!(
                "INSERT INTO t SELECT id, 0, (SELECT array_agg(word) FROM words)[1 + id % {keys}]
                 FROM generate_series(1, 10000) AS id"
            );
            for sql in [&insert, &insert, &insert, "UPDATE t SET v = v + 1"] {
                merges(twin, sql, 2);
            }
            twin.same_rows("t");
            let case = format!("{keys} keys of {width} bytes");
            twin.about_as_small("SELECT pg_relation_size('words_of_t')", &case);
            twin.run("DROP TABLE t, words");
        }
    }
}

#[test]
fn tids_that_come_back_inside_posting_lists_split_no_more_leaves_than_in_stock() {
    let cluster = Cluster::start(&["autovacuum = off"]);
    let twin = &mut twin_of(&cluster);
    for width in [36, 80, 120, 400, 660] {
        twin.run(
            "CREATE TABLE t (id int, v int, word text);
             CREATE INDEX words_of_t ON t (word); CREATE INDEX ON t (v)",
        );
        let insert = format!(
            "INSERT INTO t SELECT n, 0, noise(0, {width}) FROM generate_series(1, 15000) AS n"
        );
        merges(twin, &insert, 2);
        merges(twin, &insert, 2);
        for round in 0..5 {
            let part = format!("hashint8extended(id, {round}) & 3 = 0");
            merges(twin, &format!("UPDATE t SET v = v + 1 WHERE {part}"), 2);
            twin.run("VACUUM t");
        }
        twin.same_rows("t");
        twin.about_as_small("SELECT pg_relation_size('words_of_t')", &format!("{width} bytes"));
        twin.run("DROP TABLE t");
    }
}

#[test]
fn stock_can_put_tids_back_into_the_leaves_of_a_load() {
    let cluster = Cluster::start(&["autovacuum = off"]);
    let twin = &mut twin_of(&cluster);
    for key in ["true", "id % 3", "md5('')", "repeat(md5(''), 2)", "noise(0, 120)"] {
        twin.run(&format!(
            "CREATE TABLE t AS SELECT id, {key} AS k FROM generate_series(1, 0) AS id; CREATE INDEX keys ON t (k)"
        ));
        let insert = |series: &str| {
            format!("INSERT INTO t SELECT id, {key} FROM generate_series({series}) AS id")
        };
        for from in (0..20_000).step_by(1000) {
            merges(twin, &insert(&format!("{from} + 1, {from} + 1000")), 1);
        }
        twin.about_as_small("SELECT pg_relation_size('keys')", &format!("batches of {key}"));
        merges(twin, &insert("20001, 60000"), 1);
        twin.run("DELETE FROM t WHERE id % 19 = 0");
        twin.run("VACUUM (INDEX_CLEANUP ON) t");
        // Each leaf gets too few of these for an image.
        merges(twin, &insert("19, 60000, 19"), 1);
        twin.same_rows("t");
        twin.about_as_small("SELECT pg_relation_size('keys')", &format!("a refill of {key}"));
        twin.run("DROP TABLE t");
    }
}

#[test]
fn a_key_that_gains_tids_all_over_has_its_leaves_halved() {
    let cluster = Cluster::start(&["autovacuum = off"]);
    let twin = &mut twin_of(&cluster);
    twin.run(
        "CREATE TABLE t WITH (fillfactor = 70) AS SELECT id, 0 AS v, 1 AS k FROM generate_series(1, 60000) AS id;
         CREATE INDEX keys ON t (k)",
    );
    for round in 0..20 {
        merges(twin, &format!("UPDATE t SET k = 2 WHERE (hashint8(id) & 65535) % 40 = {round}"), 1);
        twin.run("VACUUM (INDEX_CLEANUP ON) t");
        twin.about_as_small("SELECT pg_relation_size('keys')", &format!("round {round}"));
    }
    twin.same_rows("t");
}

#[test]
fn a_leaf_is_split_by_the_merge_even_where_only_old_tuples_stay() {
    let cluster = Cluster::start(&[]);
    let twin = &mut twin_of(&cluster);
    twin.run("CREATE TABLE t (k int); CREATE INDEX keys ON t (k) WITH (fillfactor = 10)");
    merges(twin, "INSERT INTO t SELECT n % 600 FROM generate_series(1, 10000) AS n", 1);
    twin.same_rows("t");
    twin.about_as_small("SELECT pg_relation_size('keys')", "one load");
}
