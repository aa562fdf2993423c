//! CREATE TABLE AS, SELECT INTO and materialized views.

use harness::{Cluster, Twin, Way, each_way};

use crate::fixtures::*;

#[test]
fn every_shape_gets_the_pages_of_heap() {
    let wide =
        |value: &str| (1..=1600).map(|c| format!("{value} AS c{c}")).collect::<Vec<_>>().join(",");
    let shapes = [
        "n".to_owned(),
        "n, n / 7.0::float8 AS f".to_owned(),
        String::new(),
        "nullif(n % 3, 0) AS a, nullif(n % 5, 0)::int8 AS b, nullif(n % 7, 0)::text AS c".to_owned(),
        "n % 2 = 0 AS b, n::int2 AS s, repeat('x', n % 300) AS t, n::int8 AS l, md5(n::text)::uuid AS u,
         n::text::name AS name, make_interval(n) AS i, n / 3.0 AS d, ARRAY[n::float8] AS a,
         '1 2'::int2vector AS plain, '(1,2)'::tid AS tid, '08:00:2b:01:02:03'::macaddr AS m, 'c'::\"char\" AS c"
            .to_owned(),
        "ARRAY[n] || n AS expanded, jsonb_build_object('n', n) AS j".to_owned(),
    ];
    each_way(|twin| {
        let queries =
            shapes.iter().map(|list| format!("SELECT {list} FROM generate_series(1, 3000) AS n"));
        let widest = ["n", "nullif(n % 2, 0)"]
            .map(|v| format!("SELECT {} FROM generate_series(1, 70) AS n", wide(v)));
        for query in queries.chain(widest) {
            twin.load(&format!("CREATE TABLE t AS {query}"));

            twin.same_pages("t");
            // These rows arrive as formed tuples, not as values.
            twin.load("CREATE TABLE scanned AS SELECT * FROM t");
            twin.same_pages("scanned");
            twin.run("DROP TABLE t, scanned");
        }
    });
}

#[test]
fn toast_and_storage_options_get_the_pages_of_heap() {
    each_way(|twin| {
        twin.run(MIXED);
        for options in
            ["fillfactor = 100", "fillfactor = 10", "fillfactor = 73, toast_tuple_target = 128"]
        {
            for query in [
                "TABLE mixed",
                "SELECT id, v || '' AS v FROM mixed",
                "TABLE mixed ORDER BY id DESC",
            ] {
                twin.load(&format!("CREATE TABLE t WITH ({options}) AS {query}"));
                // `table_multi_insert` has a rule of its own for nearly empty pages.
                if twin.way.writer == "multi" {
                    twin.same_rows("t")
                } else {
                    twin.same_pages("t")
                }
                twin.run("SELECT md5(string_agg(id::text, ',')) FROM t; DROP TABLE t");
            }
        }
    });
}

#[test]
fn a_source_with_a_history_is_read_as_it_is_now() {
    each_way(|twin| {
        twin.run(&format!(
            "CREATE TABLE s USING heap AS {ROWS}; UPDATE s SET v = 'new' WHERE id % 3 = 0"
        ));
        for change in ["ADD empty int", "ADD missing text DEFAULT 'old'", "DROP v"] {
            twin.load(&format!("ALTER TABLE s {change}; CREATE TABLE t AS TABLE s"));
            twin.same_rows("t");
            twin.run("DROP TABLE t");
        }
    });
}

#[test]
fn every_form_of_the_command_is_batched() {
    each_way(|twin| {
        twin.run(&format!("PREPARE rows AS {ROWS}"));
        for (table, command, sql) in [
            ("a", "CREATE TABLE AS", format!("CREATE TEMP TABLE a AS {ROWS}")),
            ("b", "CREATE TABLE AS", format!("CREATE UNLOGGED TABLE b (x, y) AS {ROWS}")),
            ("c", "CREATE TABLE AS", "CREATE TABLE c AS EXECUTE rows".to_owned()),
            ("d", "SELECT INTO", "SELECT * INTO d FROM c".to_owned()),
            (
                "e",
                "CREATE MATERIALIZED VIEW",
                "CREATE MATERIALIZED VIEW e AS TABLE c ORDER BY id".to_owned(),
            ),
            (
                "e",
                "REFRESH MATERIALIZED VIEW",
                "UPDATE c SET v = 'u'; REFRESH MATERIALIZED VIEW e".to_owned(),
            ),
            ("f", "CREATE TABLE AS", format!("DO $$ BEGIN CREATE TABLE f AS {ROWS}; END $$")),
            (
                "g",
                "CREATE TABLE AS",
                "CREATE TABLE g AS WITH gone AS (DELETE FROM d RETURNING *) TABLE gone".to_owned(),
            ),
        ] {
            let load = twin.load(&sql);
            assert_eq!(
                (load.table.as_str(), load.command.as_str(), load.rows),
                (table, command, 5000)
            );
            twin.same_pages(table);
        }
        twin.run("CREATE UNIQUE INDEX ON e (id); DELETE FROM c WHERE id < 9; REFRESH MATERIALIZED VIEW CONCURRENTLY e");
        twin.same_rows("e");
        twin.run("CREATE TABLE empty AS TABLE c WITH NO DATA; CREATE TABLE IF NOT EXISTS c AS SELECT 1; TABLE empty");
        twin.run("CREATE TABLE none AS EXECUTE rows WITH NO DATA; REFRESH MATERIALIZED VIEW e WITH NO DATA; TABLE none");
        twin.ours.run(&format!("EXPLAIN ANALYZE CREATE TABLE explained AS {ROWS}"));
        assert_eq!(twin.was_batched().table, "explained");
    });
}

#[test]
fn a_connections_first_statement_is_batched_without_preloading() {
    let cluster = Cluster::start(&[]);
    cluster.with_extension().run(&format!("CREATE VIEW rows AS {ROWS}; {ROWS_SO_FAR}"));
    for sql in [
        "CREATE TABLE a USING bulkheap AS TABLE rows",
        "SET default_table_access_method = bulkheap; SELECT * INTO b FROM rows",
        "CREATE MATERIALIZED VIEW c USING bulkheap AS TABLE rows",
        "REFRESH MATERIALIZED VIEW c",
        "EXPLAIN ANALYZE CREATE TABLE d USING bulkheap AS TABLE rows",
        "PREPARE p AS TABLE rows; EXPLAIN ANALYZE CREATE TABLE e USING bulkheap AS EXECUTE p",
        "SET session_replication_role = replica; CREATE TABLE f USING bulkheap AS TABLE rows",
        "SET bulkheap.loaded = ''; CREATE TABLE g USING bulkheap AS TABLE rows",
        "INSERT INTO a TABLE rows",
        "ALTER TABLE b ALTER id TYPE int8",
    ] {
        let mut session = cluster.connect();
        let load = session.load(sql);
        assert_eq!(
            session.number(&format!("SELECT count(DISTINCT id) FROM {}", load.table)),
            5000,
            "{sql}"
        );
    }
    let mut session = cluster.connect();
    session.run("EXPLAIN ANALYZE CREATE TABLE t USING bulkheap AS SELECT rows_so_far() FROM generate_series(1, 300)");
    assert_eq!(session.number("SELECT max(rows_so_far) FROM t"), 299);
}

#[test]
fn what_can_read_the_new_table_sees_every_row_so_far() {
    each_way(|twin| {
        twin.run(&format!(
            "{ROWS_SO_FAR};
             CREATE DOMAIN counted AS int CHECK (VALUE = rows_so_far() + 1);
             CREATE FUNCTION step(int, int) RETURNS int LANGUAGE sql AS 'SELECT rows_so_far()';
             CREATE AGGREGATE seen(int) (sfunc = step, stype = int)"
        ));
        for list in [
            "rows_so_far()",
            "(SELECT rows_so_far() + n)",
            "n::counted",
            "('{' || n || '}')::counted[]",
            "seen(n) OVER (ROWS UNBOUNDED PRECEDING)",
        ] {
            twin.falls_back(
                &format!("CREATE TABLE t AS SELECT {list} FROM generate_series(1, 300) AS n"),
                "subtransaction",
            );
            twin.run("TABLE t; DROP TABLE t");
        }
        twin.falls_back(
            "CREATE TABLE log (n int);
             CREATE FUNCTION fill() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NEW.n := rows_so_far(); RETURN NEW; END';
             CREATE TRIGGER fill BEFORE INSERT ON log FOR EACH ROW EXECUTE FUNCTION fill();
             CREATE TABLE t AS WITH w AS (INSERT INTO log SELECT generate_series(1, 300) RETURNING *) TABLE w; TABLE t",
            "subtransaction",
        );
    });
}

#[test]
fn slower_paths_give_their_reason() {
    let cluster = Cluster::start(&[]);
    let twin = &mut Twin::new(&cluster, Way::USING);
    twin.falls_back("CREATE TABLE few AS SELECT 1", "min_rows");
    twin.falls_back(
        &format!("CREATE TABLE catalog WITH (user_catalog_table) AS {ROWS}"),
        "catalog",
    );
    twin.run(MIXED);
    twin.load("CREATE TABLE large AS TABLE mixed");
    twin.run("DELETE FROM large WHERE id % 2 = 0");
    twin.run("VACUUM large");
    assert!(twin.load("INSERT INTO large TABLE mixed").reason.contains("TOAST"));
    twin.run(&format!("CREATE TABLE bystander USING heap AS {ROWS}"));
    assert_eq!(twin.ours.last_load().table, "large");
    twin.ours.run("SET bulkheap.enabled = off");
    twin.falls_back(&format!("CREATE TABLE off AS {ROWS}"), "enabled");
}

#[test]
fn errors_keep_their_fields_and_leave_nothing_behind() {
    each_way(|twin| {
        twin.run("CREATE DOMAIN small AS int CONSTRAINT below CHECK (VALUE < 90000); CREATE SCHEMA closed; GRANT CREATE ON SCHEMA closed TO alice");
        let failure = twin.fails(
            "CREATE TABLE t AS SELECT n::small FROM generate_series(1, 100000) AS n",
            "23514",
        );
        assert_eq!(
            (failure.constraint.unwrap(), failure.data_type.unwrap()),
            ("below".into(), "small".into())
        );
        twin.fails("TABLE t", "42P01");
        let columns = (1..=1100).map(|c| format!("n::int8 AS c{c}")).collect::<Vec<_>>().join(",");
        twin.fails(
            &format!("CREATE TABLE t AS SELECT {columns} FROM generate_series(1, 2) AS n"),
            "54000",
        );
        twin.run("SET ROLE alice; CREATE TABLE IF NOT EXISTS closed.t AS SELECT 1; RESET ROLE");
        twin.load(&format!("CREATE TABLE t AS {ROWS}"));
    });
}

#[test]
fn rows_are_counted_in_the_statistics() {
    each_way(|twin| {
        twin.load(&format!("BEGIN; CREATE TABLE t AS {ROWS}; {LOAD}"));
        assert_eq!(
            twin.run("SELECT pg_stat_get_xact_tuples_inserted('t'::regclass); COMMIT"),
            ["10000"]
        );
    });
}

#[test]
fn buffers_stay_within_the_setting() {
    let cluster = Cluster::start(&[]);
    let mut session = cluster.with_extension();
    for kilobytes in [64, 16_384] {
        let load = session.load(&format!(
            "SET bulkheap.buffer_size = {kilobytes};
             CREATE TABLE t USING bulkheap AS SELECT generate_series(1, 500000); DROP TABLE t"
        ));
        assert!((1..=kilobytes * 1024).contains(&load.peak_memory), "{load:?}");
    }
}
