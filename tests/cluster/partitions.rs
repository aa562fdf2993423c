//! INSERT through a partitioned table.

use harness::{Cluster, Twin, Way, each_way};

use crate::fixtures::*;

/// Two levels, with columns in another order, a dropped column, and another access method.
const TREE: &str = "
    CREATE TABLE t (id int NOT NULL, v text CHECK (v <> 'bad')) PARTITION BY RANGE (id);
    CREATE TABLE low PARTITION OF t FOR VALUES FROM (1) TO (2000);
    CREATE TABLE middle (v text CONSTRAINT t_v_check CHECK (v <> 'bad'), id int NOT NULL) PARTITION BY LIST ((id % 2));
    CREATE TABLE even (gone int, LIKE t INCLUDING ALL);
    ALTER TABLE even DROP gone;
    ALTER TABLE middle ATTACH PARTITION even FOR VALUES IN (0);
    CREATE TABLE odd PARTITION OF middle DEFAULT USING heap;
    ALTER TABLE t ATTACH PARTITION middle FOR VALUES FROM (2000) TO (5001);
    CREATE INDEX ON t (id)";
const SHUFFLED: &str =
    "INSERT INTO t SELECT n, 'v' || n FROM generate_series(1, 5000) AS n ORDER BY hashint4(n)";
const PLACES: &str =
    "SELECT tableoid::regclass::text, count(*), sum(id) FROM t GROUP BY 1 ORDER BY 1";

#[test]
fn rows_reach_their_partitions_with_stocks_errors() {
    each_way(|twin| {
        twin.run(TREE);
        twin.load(SHUFFLED);
        twin.run(PLACES);
        twin.fails("INSERT INTO t SELECT generate_series(1, 5001)", "23514");
        twin.fails("INSERT INTO low SELECT generate_series(1, 2000)", "23514");
        twin.fails("INSERT INTO middle (id) SELECT generate_series(5000, 1999, -1)", "23514");
        let failure = twin.fails("INSERT INTO t SELECT n, CASE n WHEN 4000 THEN 'bad' END FROM generate_series(1, 5000) AS n", "23514");
        assert_eq!(failure.table.unwrap(), "even");
        twin.same_rows("t");
    });
}

#[test]
fn after_triggers_fire_in_input_order_across_partitions() {
    each_way(|twin| {
        twin.run(&format!("{TREE}; {ANNOUNCE}; CREATE TRIGGER a AFTER INSERT ON t FOR EACH ROW EXECUTE FUNCTION announce()"));
        for size in ["16MB", "64kB"] {
            twin.ours.run(&format!("SET bulkheap.buffer_size = '{size}'"));
            assert_eq!(twin.same(SHUFFLED).notices.len(), 5000);
            twin.was_batched();
        }
        twin.run("TRUNCATE t; ALTER TABLE low ADD UNIQUE (id, v) DEFERRABLE");
        twin.fails(&format!("{LOAD} UNION ALL SELECT 1999, 'v1999'"), "23505");
    });
}

#[test]
fn a_partitions_before_trigger_sees_every_earlier_row() {
    each_way(|twin| {
        twin.run(&format!(
            "{TREE}; {ROWS_SO_FAR};
             CREATE FUNCTION fill() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NEW.v := rows_so_far(); RETURN NEW; END';
             CREATE TRIGGER b BEFORE INSERT ON even FOR EACH ROW EXECUTE FUNCTION fill()"
        ));
        twin.load("INSERT INTO t SELECT CASE n % 500 WHEN 0 THEN 2000 ELSE n % 1999 + 1 END FROM generate_series(1, 3000) AS n");
        twin.run(&format!("{SHUFFLED} LIMIT 1000"));
        twin.same_rows("t");
    });
}

#[test]
fn a_transition_table_on_the_root_takes_the_stock_path() {
    each_way(|twin| {
        twin.run(&format!(
            "{TREE};
             CREATE FUNCTION sum_up() RETURNS trigger LANGUAGE plpgsql
                 AS $$ BEGIN RAISE NOTICE '%', (SELECT md5(string_agg(v, '')) FROM new); RETURN NULL; END $$;
             CREATE TRIGGER d AFTER INSERT ON t REFERENCING NEW TABLE AS new EXECUTE FUNCTION sum_up()"
        ));
        twin.falls_back(SHUFFLED, "transition");
    });
}

#[test]
fn many_partitions_share_one_buffer_size() {
    let cluster = Cluster::start(&["max_locks_per_transaction = 256"]);
    let twin = &mut Twin::new(&cluster, Way::USING);
    for (partitions, kilobytes) in [(200, 2048), (1000, 16_384)] {
        twin.run(&hash_partitions(partitions));
        twin.ours.run(&format!("SET bulkheap.buffer_size = {kilobytes}"));
        let load = twin
            .load("INSERT INTO t SELECT n, repeat('v', 100) FROM generate_series(1, 200000) AS n");
        assert!(load.peak_memory <= kilobytes * 1024 && load.flushes < 20_000, "{load:?}");
        twin.ours.run("SET bulkheap.buffer_size = 64; SET bulkheap.min_rows = 1");
        twin.run(LOAD);
        twin.ours.run("RESET bulkheap.min_rows");
        assert!(twin.ours.last_load().reason.contains("too small"));
        twin.run(PLACES);
        twin.run("SELECT sum(hashtext(id || v)) FROM t; DROP TABLE t");
    }
}

#[test]
fn a_tree_of_plain_tables_is_left_alone() {
    let cluster = Cluster::preloaded(&[]);
    let mut session = cluster.with_extension();
    session.run(&format!("{}; {LOAD}", hash_partitions(4)));
    assert_eq!(session.number("SELECT count(*) FROM bulkheap.last_load"), 0);
    assert!(
        session
            .load(&format!("SELECT bulkheap.adopt('t_3'); {LOAD}"))
            .reason
            .contains("not covered")
    );
    assert_eq!(session.number("SELECT count(*) FROM t"), 10_000);
}

#[test]
fn a_key_that_comes_again_goes_where_stock_sends_it() {
    let cluster = Cluster::start(&[]);
    let twin = &mut Twin::new(&cluster, Way::ALL);
    // Keys 4,096 apart share a place in the cache, and below `deep` another column decides.
    twin.run(
        "CREATE TABLE t (id int, key int) PARTITION BY RANGE (key);
         CREATE TABLE low PARTITION OF t FOR VALUES FROM (-10) TO (3);
         CREATE TABLE high PARTITION OF t FOR VALUES FROM (4096) TO (4099);
         CREATE TABLE rest PARTITION OF t DEFAULT;
         CREATE TABLE deep PARTITION OF t FOR VALUES FROM (3) TO (5) PARTITION BY HASH (id);
         CREATE TABLE a PARTITION OF deep FOR VALUES WITH (MODULUS 2, REMAINDER 0);
         CREATE TABLE b PARTITION OF deep FOR VALUES WITH (MODULUS 2, REMAINDER 1)",
    );
    twin.load(
        "INSERT INTO t SELECT n, nullif(n % 11 - 3 + n / 100 % 2 * 4096, 2) FROM generate_series(1, 20000) AS n",
    );
    ["low", "high", "rest", "a", "b"].into_iter().for_each(|table| twin.same_rows(table));
}
