//! GIN entries that are gathered by key.

use harness::{Cluster, Twin, Way};

use crate::fixtures::*;

const SCHEMA: &str =
    "CREATE EXTENSION pg_trgm; CREATE EXTENSION btree_gin; CREATE EXTENSION pgstattuple;
    CREATE TABLE t (id int PRIMARY KEY, doc jsonb, tags text[], prices numeric[], body text)";

/// Each with conditions that it answers.
const INDEXES: &[(&str, &[&str])] = &[
    ("(doc)", &["doc @> '{\"k\": 3}'", "doc ? 'n5'", "doc @> '{}'"]),
    ("(doc jsonb_path_ops)", &["doc @> '{\"a\": {\"b\": [7]}}'", "doc @? '$.k ? (@ == 1)'"]),
    ("(tags)", &["tags && '{B3, t77}'", "tags = '{}'", "tags <@ '{b1, B1, t1}'"]),
    ("(prices)", &["prices @> '{2.000}'", "prices = '{NULL}'"]),
    ("(body gin_trgm_ops)", &["body LIKE '%ab1%'"]),
    ("(to_tsvector('english', body))", &["to_tsvector('english', body) @@ 'run & w3:*'"]),
    ("(id, body, tags)", &["id BETWEEN 90 AND 7000 AND tags @> '{b2}'", "body > 'running w4'"]),
    ("(tags) WHERE id % 2 = 0", &["tags @> '{b4}' AND id % 2 = 0"]),
];

fn rows(from: u32, to: u32) -> String {
    format!(
        "SELECT n AS id,
            CASE n % 20 WHEN 0 THEN NULL WHEN 1 THEN '{{}}' WHEN 2 THEN 'null' ELSE jsonb_build_object('k', n % 5, 'n' || n % 9, n,
                'a', jsonb_build_object('b', ARRAY[n % 11, n % 11])) END AS doc,
            CASE n % 17 WHEN 0 THEN NULL WHEN 1 THEN '{{}}' ELSE ARRAY['b' || n % 5, 'B' || n % 5, 't' || n % 900, 'b' || n % 5] END AS tags,
            CASE n % 13 WHEN 0 THEN '{{NULL}}' ELSE ARRAY[round(n % 4, n % 3), round(n % 4, 4), NULL] END AS prices,
            CASE n % 19 WHEN 0 THEN NULL WHEN 1 THEN '' ELSE 'running w' || n % 50 || ' ' || left(md5(n::text), 8) END AS body
         FROM generate_series({from}, {to}) AS n"
    )
}

/// Each index gives the rows that a scan of the table does.
#[track_caller]
fn check(twin: &mut Twin) {
    twin.same_rows("t");
    for (number, (_, conditions)) in INDEXES.iter().enumerate() {
        let others: Vec<_> =
            (0..INDEXES.len()).filter(|&it| it != number).map(|it| format!("gin{it}")).collect();
        for condition in *conditions {
            let query = format!("SELECT count(*), sum(id) FROM t WHERE {condition}");
            let scanned =
                twin.ours.text(&format!("BEGIN; SET LOCAL enable_bitmapscan = off; {query}"));
            twin.ours.run(&format!(
                "DROP INDEX {}; ALTER TABLE t DROP CONSTRAINT t_pkey; SET LOCAL enable_bitmapscan = on; SET LOCAL enable_seqscan = off",
                others.join(", ")
            ));
            assert!(
                twin.ours
                    .run(&format!("EXPLAIN {query}"))
                    .concat()
                    .contains(&format!("gin{number}")),
                "{condition}"
            );
            assert!(twin.ours.text(&query) == scanned && !scanned.starts_with('0'), "{condition}");
            twin.ours.run("ROLLBACK");
        }
    }
}

#[test]
fn every_class_finds_the_rows_of_every_command() {
    let cluster = Cluster::start(&[]);
    for options in ["fastupdate = off", "gin_pending_list_limit = 64", "fastupdate = on"] {
        let twin = &mut Twin::new(&cluster, Way::ALL);
        twin.run(SCHEMA);
        for (number, (index, _)) in INDEXES.iter().enumerate() {
            let (keys, predicate) = index.split_at(index.find(" WHERE").unwrap_or(index.len()));
            twin.run(&format!(
                "CREATE INDEX gin{number} ON t USING gin {keys} WITH ({options}) {predicate}"
            ));
        }
        let all = INDEXES.len() as i32 + 1;
        assert_eq!(twin.changes(&format!("INSERT INTO t {}", rows(1, 3000)), all).index_reason, "");
        twin.run("DELETE FROM t WHERE id % 3 = 0 AND id > 1500");
        twin.run("VACUUM t");
        // These fall between the old rows, and take several merges.
        twin.run("SET bulkheap.index_memory = '1MB'");
        let data = twin.stock.copy_out(&format!("COPY ({}) TO STDOUT", rows(3001, 6000)));
        twin.copy("COPY t FROM STDIN", &data).unwrap();
        assert_eq!(twin.was_batched().batched_indexes, all);
        twin.changes(
            "UPDATE t SET tags = tags || '{t77}', body = body || 'ab1' WHERE id % 4 = 0",
            all,
        );
        let set = "doc = new.doc, prices = '{2.0}'";
        twin.changes(
            &format!(
                "INSERT INTO t {} ON CONFLICT (id) DO UPDATE SET {}",
                rows(5500, 6500),
                set.replace("new", "excluded")
            ),
            all - 1,
        );
        if twin.stock.major_version() >= 15 {
            let clauses = format!(
                "WHEN MATCHED THEN UPDATE SET {set} WHEN NOT MATCHED THEN INSERT VALUES (new.*)"
            );
            twin.changes(
                &format!(
                    "MERGE INTO t USING ({}) AS new ON t.id = new.id {clauses}",
                    rows(6000, 7000)
                ),
                all,
            );
        }
        check(twin);
        twin.run("SELECT FROM pg_class WHERE relam = 2742 AND gin_clean_pending_list(oid) < 0");
        check(twin);
    }
}

#[test]
fn a_large_load_bypasses_the_pending_list_and_ends_no_larger() {
    let cluster = Cluster::start(&["gin_pending_list_limit = 256"]);
    let twin = &mut Twin::new(&cluster, Way::ALL);
    twin.run(&format!(
        "{SCHEMA}; CREATE INDEX docs ON t USING gin (doc); CREATE INDEX tags ON t USING gin (tags)"
    ));
    let pending = "SELECT pending_tuples FROM pgstatginindex('docs')";
    twin.changes(&format!("INSERT INTO t {}", rows(1, 300)), 3);
    assert_eq!(twin.run(pending), ["300"]);
    for from in [1000, 30_000, 60_000] {
        twin.changes(&format!("INSERT INTO t {}", rows(from, from + 20_000)), 3);
        assert!(twin.ours.number(pending) <= 350);
        for index in ["docs", "tags"] {
            let size = format!(
                "SELECT pg_relation_size('{index}') FROM gin_clean_pending_list('{index}')"
            );
            assert!(twin.ours.number(&size) <= twin.stock.number(&size), "{index}");
        }
    }
}

#[test]
fn a_key_that_is_too_long_gives_stocks_error() {
    let cluster = Cluster::start(&[]);
    let twin = &mut Twin::new(&cluster, Way::ALL);
    twin.run(&format!("{NOISE}; CREATE TABLE t (id int, tags text[]); CREATE INDEX ON t USING gin (tags); ALTER TABLE t ADD UNIQUE (id)"));
    let lines = |twin: &mut Twin, id, tag| {
        twin.stock.copy_out(&format!(
            "COPY (SELECT CASE n WHEN 600 THEN {id} ELSE n END, ARRAY['a', CASE n WHEN 600 THEN {tag} END] FROM generate_series(1, 900) AS n) TO STDOUT"
        ))
    };
    for (id, tag, code) in [(5, "noise(1, 3000)", "54000"), (5, "noise(1, 2500)", "23505")] {
        let data = lines(twin, id, tag);
        assert_eq!(twin.copy("COPY t FROM STDIN", &data).unwrap_err().code, code);
    }
    // That one is compressed.
    let data = lines(twin, 600, "repeat('x', 9000)");
    twin.copy("COPY t FROM STDIN", &data).unwrap();
    assert_eq!(twin.was_batched().batched_indexes, 2);
    twin.fails(
        "UPDATE t SET tags = ARRAY[noise(id, CASE id WHEN 800 THEN 3000 ELSE 5 END)]",
        "54000",
    );
    assert_eq!(
        twin.run(
            "SET enable_seqscan = off; SELECT id FROM t WHERE tags @> ARRAY[repeat('x', 9000)]"
        ),
        ["600"]
    );
}

#[test]
fn a_serializable_reader_conflicts_with_a_merge() {
    let cluster = Cluster::preloaded(&["bulkheap.tables = 'all'", "enable_seqscan = off"]);
    let (mut reader, mut loader) = (cluster.with_extension(), cluster.connect());
    loader.run("CREATE TABLE t (tags int[]); CREATE INDEX ON t USING gin (tags); CREATE TABLE side (id int)");
    // The key is missing at first, then has a list, and then a tree.
    for _ in 0..3 {
        let begin = "BEGIN ISOLATION LEVEL SERIALIZABLE";
        reader.run(&format!(
            "{begin}; SELECT FROM t WHERE tags @> '{{7}}'; INSERT INTO side VALUES (1)"
        ));
        let load = "INSERT INTO t SELECT ARRAY[CASE WHEN n > 100 THEN 7 END] FROM generate_series(1, 2000) AS n";
        let outcome = loader.outcome(&format!("{begin}; TABLE side; {load}"));
        let ends = [reader.outcome("COMMIT"), loader.outcome("COMMIT"), outcome];
        assert!(
            ends.iter()
                .any(|end| end.result.as_ref().is_err_and(|failure| failure.code == "40001"))
        );
        assert_eq!(loader.load(load).batched_indexes, 1);
    }
}
