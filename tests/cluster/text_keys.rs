//! Keys whose order we can only guess, and must have the index's own comparison prove.

use harness::{Cluster, Twin, Way};

/// The text for `n`.
const TEXTS: &[&str] = &[
    "md5(n::text)",
    "translate(left(md5(n::text), 3), '0123abc', 'AB-_ .C') || n",
    "'https://example.com/a/very/long/path/that/all/of/them/share/' || n % 7 || '/' || hashint4(n)",
    "translate(left(md5(n::text), 4), '0123456789', 'äÄßéжЖ漢かカ' || chr(769)) || n",
    "CASE WHEN n % 100 = 0 THEN repeat('ab', 400) ELSE repeat(' ', n % 3) END || n",
];

/// Some builds lack it.
fn has_icu(twin: &mut Twin) -> bool {
    twin.stock.text("SELECT EXISTS (SELECT FROM pg_collation WHERE collprovider = 'i' AND collname = 'en-x-icu')") == "t"
}

fn collations(twin: &mut Twin) -> Vec<String> {
    let mut all = vec![
        "locale = 'C'",
        "provider = libc, locale = 'en_US.UTF-8'",
        "provider = icu, locale = 'en'",
        "provider = icu, locale = 'da-u-ka-shifted-kn-true'",
        "provider = icu, locale = 'zh-u-co-pinyin'",
        "provider = icu, locale = 'und-u-ks-level1', deterministic = false",
    ];
    all.retain(|it| !it.contains("icu") || has_icu(twin));
    all.extend(
        (twin.stock.major_version() >= 17).then_some("provider = builtin, locale = 'C.UTF-8'"),
    );
    let create = |(options, number): (&str, u32)| {
        twin.run(&format!("CREATE COLLATION c{number} ({options})"));
        format!("c{number}")
    };
    all.into_iter().zip(0..).map(create).collect()
}

/// Loads dense and sparse batches, looks keys up, and adds duplicates. `value` is the key of row `n`.
fn exercise(twin: &mut Twin, kind: &str, value: &str) {
    let rows =
        |series: &str| format!("SELECT n, ({value})::{kind} FROM generate_series({series}) AS n");
    twin.run(&format!(
        "DROP TABLE IF EXISTS t, child; CREATE TABLE t (id int, k {kind} UNIQUE, v int DEFAULT 0);
         CREATE INDEX ON t (v, k DESC) INCLUDE (id); CREATE TABLE child (id int, k {kind} REFERENCES t (k))"
    ));
    for series in ["1, 8000, 2", "2, 8000, 40", "4, 8000, 4"] {
        twin.changes(&format!("INSERT INTO t {}", rows(series)), 2);
    }
    twin.fails(
        &format!("INSERT INTO t {} UNION ALL {}", rows("9001, 9500"), rows("77, 77")),
        "23505",
    );
    twin.fails(
        &format!("INSERT INTO t {} UNION ALL {}", rows("9001, 9500"), rows("9400, 9400")),
        "23505",
    );
    let upsert =
        format!("INSERT INTO t {} ON CONFLICT (k) DO UPDATE SET v = t.v + 1", rows("1, 10000, 3"));
    (0..2).for_each(|_| _ = twin.changes(&upsert, 1));
    twin.run(&format!("INSERT INTO child {}", rows("1, 8000, 14")));
    assert_eq!(twin.ours.last_load().batched_foreign_keys, 1);
    twin.fails(
        &format!("INSERT INTO child {} UNION ALL {}", rows("1, 8000, 14"), rows("6, 6")),
        "23503",
    );
    twin.same_rows("t");
}

#[test]
fn text_is_stored_in_the_order_of_every_collation() {
    let cluster = Cluster::start(&[]);
    let twin = &mut Twin::new(&cluster, Way::ALL);
    for (collation, turn) in collations(twin).into_iter().zip(0..) {
        for (value, kind) in
            TEXTS.iter().zip(["text", "varchar(900)", "bpchar"].iter().cycle().skip(turn))
        {
            twin.run(&format!(
                "DROP DOMAIN IF EXISTS key CASCADE; CREATE DOMAIN key AS {kind} COLLATE {collation}"
            ));
            exercise(twin, "key", &format!("{value} || '/' || n"));
        }
    }
}

#[test]
fn other_types_are_stored_in_their_order() {
    let cluster = Cluster::start(&[]);
    let twin = &mut Twin::new(&cluster, Way::ALL);
    twin.run("CREATE EXTENSION citext");
    for (kind, value) in [
        ("citext", "CASE n % 2 WHEN 0 THEN upper(md5(n::text)) ELSE md5(n::text) END"),
        ("name", "md5(n::text)"),
        ("bytea", "substr(sha256(n::text::bytea), 1, n % 4) || int4send(n) || '\\x00'::bytea"),
        (
            "numeric",
            "CASE n WHEN 5 THEN 'NaN' WHEN 7 THEN '-inf' ELSE (n - 4000) * (CASE n % 3 WHEN 0 THEN 1e-9 WHEN 1 THEN 1.0 ELSE 1e300 END) + n * 1e-40 END",
        ),
        ("float8", "CASE n WHEN 5 THEN 'NaN' WHEN 7 THEN 'inf' ELSE hashint4(n)::float8 / 7 END"),
        ("float4", "(n - 4000) / 8.0"),
        ("interval", "make_interval(months => n % 3, days => -30 * (n % 3), secs => hashint4(n))"),
        (
            "inet",
            "CASE n % 2 WHEN 0 THEN inet '::1' + n ELSE set_masklen(inet '0.0.0.0' + abs(hashint4(n)), 8 + n % 20) END",
        ),
        ("money", "hashint4(n)::numeric"),
        ("int[]", "ARRAY[n % 5, hashint4(n)]"),
    ] {
        exercise(twin, kind, value);
    }
}

#[test]
fn equal_keys_may_differ_in_their_bytes_and_labels_may_come_out_of_order() {
    let cluster = Cluster::start(&[]);
    let twin = &mut Twin::new(&cluster, Way::ALL);
    let has_icu = has_icu(twin);
    let caseless = if has_icu {
        "provider = icu, locale = 'und-u-ks-level1', deterministic = false"
    } else {
        "locale = 'en_US.UTF-8'"
    };
    twin.run(&format!("CREATE COLLATION caseless ({caseless})"));
    twin.run("CREATE TYPE mood AS ENUM ('b', 'd')");
    twin.run("ALTER TYPE mood ADD VALUE 'a' BEFORE 'b'; ALTER TYPE mood ADD VALUE 'c' BEFORE 'd'");
    twin.run(
        "CREATE TABLE t (m mood, n numeric, f float8, v text COLLATE caseless, c bpchar);
         CREATE INDEX ON t (m, n DESC); CREATE INDEX ON t (f); CREATE INDEX ON t (v); CREATE INDEX ON t (c NULLS FIRST, m)",
    );
    // Stock fails an assertion of its own when it splits a leaf between equal keys with other padding.
    let load = "INSERT INTO t SELECT chr(97 + n % 4)::mood, round(n % 50, n % 3), (n % 3 - 1) * (n % 2)::float8,
        (ARRAY['e', 'E', 'é', 'ss', 'ß', NULL])[1 + n % 6] || n % 5,
        nullif(n % 9, 0) || repeat(' ', CASE current_setting('debug_assertions') WHEN 'on' THEN 1 ELSE n % 4 END)
        FROM generate_series(1, 6000) AS n";
    (0..2).for_each(|_| _ = twin.changes(load, 4));
    twin.same_rows("t");
    twin.run("TRUNCATE t; CREATE UNIQUE INDEX ON t (v)");
    let keys = |last| {
        format!(
            "INSERT INTO t (v) SELECT 'e' || n FROM generate_series(1, 900) AS n UNION ALL SELECT '{last}'"
        )
    };
    let twice = keys(if has_icu { "É700" } else { "e700" });
    twin.fails(&twice, "23505");
    twin.fails(&format!("{twice} ON CONFLICT (v) DO UPDATE SET n = 1"), "21000");
}

#[test]
fn lower_and_upper_give_what_the_collation_does() {
    let cluster = Cluster::start(&[]);
    let twin = &mut Twin::new(&cluster, Way::ALL);
    let count = if has_icu(twin) { 3 } else { 1 };
    for collation in &["C", "en-x-icu", "tr-x-icu"][..count] {
        twin.run(&format!(
            "DROP TABLE IF EXISTS t; CREATE TABLE t (id int, v varchar COLLATE \"{collation}\");
             CREATE UNIQUE INDEX ON t (lower(v)); CREATE INDEX ON t (upper(v), lower(v))"
        ));
        twin.changes(
            "INSERT INTO t SELECT n, (ARRAY['Ii@', 'İÄß', NULL, repeat('Ab', 700)])[1 + n % 4] || n FROM generate_series(1, 2000) AS n",
            2,
        );
        twin.changes("UPDATE t SET id = -id, v = v || CASE WHEN id > 1500 THEN 'I' ELSE '' END", 2);
        twin.fails(
            "INSERT INTO t SELECT n, 'İÄß' || n FROM generate_series(-200, 1) AS n",
            "23505",
        );
        // That compares each entry with the server's own.
        twin.same_rows("t");
    }
}

#[test]
fn an_index_that_refuses_no_row_misses_none_of_the_early_merges() {
    let cluster = Cluster::start(&[]);
    let twin = &mut Twin::new(&cluster, Way::ALL);
    twin.run(
        "CREATE TABLE t (id int, v text, w int); CREATE INDEX ON t (w); CREATE INDEX ON t (v); CREATE UNIQUE INDEX ON t (id);
         CREATE INDEX ON t (lower(v)); CREATE INDEX ON t USING hash (id); CREATE INDEX ON t ((1 / w))",
    );
    let lines = |bad: u32, line: &str| -> Vec<u8> {
        let line = |n| {
            if n == bad { line.to_owned() } else { format!("{n}\tV{}\t{}\n", n % 999, 1 + n % 7) }
        };
        (1..=20_000).flat_map(|n| line(n).into_bytes()).collect()
    };
    for (bad, line, code) in [
        (9000, "5\tx\t0\n", "23505"),
        (700, "700\tx\t0\n5\tx\t1\n", "22012"),
        (19_999, "3000\tx\t1\n", "23505"),
    ] {
        assert_eq!(twin.copy("COPY t FROM STDIN", &lines(bad, line)).unwrap_err().code, code);
        twin.run("TRUNCATE t");
    }
    twin.copy("COPY t FROM STDIN", &lines(0, "")).unwrap();
    assert_eq!(twin.was_batched().batched_indexes, 5);
    twin.same_rows("t");
    twin.run("SET enable_seqscan = off; SET enable_indexscan = off; SELECT count(*) FROM generate_series(1, 20000) AS n, LATERAL (SELECT FROM t WHERE id = n OFFSET 0) AS found");
}
