//! Random B-trees over one table, whose pages must be stock's.

use fastrand::Rng;
use harness::Cluster;

use super::choices::{Choices, seeds};
use crate::builds::Builders;
use crate::fixtures::NOISE;

/// Each is made from a number `x`.
const COLUMNS: &[&str] = &[
    "(x % 30000)::int2",
    "x",
    "x::int8 * 1000003",
    "x % 2 = 0",
    "md5(x::text)::uuid",
    "date '2000-01-01' + x % 9000",
    "timestamptz '2020-01-01' + x * interval '1 ms'",
    "(enum_range(NULL::mood))[1 + abs(x) % 4]",
    "round(x / 7.0, abs(x) % 3)",
    "CASE x % 9 WHEN 0 THEN 'NaN' WHEN 1 THEN '-Infinity' WHEN 2 THEN 1e40 + x WHEN 3 THEN x * 1e-300 ELSE x * 10.0 ^ (x % 99) END",
    "CASE x % 9 WHEN 0 THEN 'NaN' WHEN 1 THEN 'Infinity' WHEN 2 THEN '-0' WHEN 3 THEN 0 ELSE x / 3::float8 END",
    "CASE WHEN x % 5 = 0 THEN '-0' ELSE (x / 7.0)::float4 END",
    "repeat(left(md5(x::text), abs(x) % 4), abs(x) % 300) COLLATE \"C\"",
    "x % 1000 * interval '1 day'",
    "inet '128.0.0.0' + x / 2",
    "int4send(x)",
    "md5(x::text)::name",
    "md5(x::text)::char(35)",
    "translate(left(md5(x::text), abs(x) % 9), '0123abc', 'AB-_ .C') COLLATE english",
    "('https://example.com/a/long/path/that/all/share/' || x % 7 || '/' || x) COLLATE english",
    "translate(left(md5(x::text), 4), '0123456789', 'äÄßéжЖ漢かカ') COLLATE english",
    "translate(left(md5(x::text), 5), '0123456789abcdef', '王李张刘陈杨黄赵周吴徐孙马朱胡郭') COLLATE chinese",
    "translate(left(md5(x::text), 3), 'abc', 'DEF') COLLATE caseless",
    "(left(md5(x::text), 9) || 'Ab')::citext",
    "convert_to(x || repeat(' lorem', CASE WHEN x % 9 < 2 THEN 150 ELSE 1 END), 'UTF8')",
    "CASE WHEN x % 40 = 0 THEN repeat('ab', 100 + abs(x) % 900) WHEN x % 41 = 0 THEN noise(x, 700) ELSE x::text END",
];

fn table(choices: &mut Choices) -> String {
    let column = |(number, value): (usize, &&str)| {
        let hash = format!("hashint4(n + {})", choices.0.u16(..));
        let x = choices.pick(&[
            "n",
            "-n / 300",
            "#",
            "#",
            "# % 3",
            "# % 500",
            "nullif(# % 20, 0)",
            "CASE WHEN n % 9 = 0 THEN # END",
        ]);
        format!("(SELECT {value} FROM (SELECT {} AS x) AS x) AS c{number}", x.replace('#', &hash))
    };
    let columns = Vec::from_iter(COLUMNS.iter().enumerate().map(column)).join(", ");
    format!(
        "DROP TABLE IF EXISTS t; CREATE TABLE t WITH (fillfactor = 90) AS SELECT n, {columns} FROM generate_series(1, {}) AS n;
         UPDATE t SET n = -n WHERE n % {} = 0",
        choices.0.u32(2000..20000),
        choices.pick(&["7", "1000000"])
    )
}

fn index(choices: &mut Choices) -> String {
    let keys = (0..choices.pick(&[1, 1, 1, 2, 2, 3])).map(|_| {
        // Those of fixed width come first, and are packed only if no other is beside them.
        let kinds = if choices.chance(50) { 7 } else { COLUMNS.len() };
        format!(
            "c{} {}",
            choices.0.usize(..kinds),
            choices.pick(&["", "", "DESC", "NULLS FIRST", "DESC NULLS LAST"])
        )
    });
    let keys = Vec::from_iter(keys).join(", ");
    let (kind, last) = if choices.chance(25) { ("UNIQUE", ", n") } else { ("", "") };
    format!(
        "SET LOCAL maintenance_work_mem = '{}'; ALTER TABLE t SET (parallel_workers = {}); SET LOCAL max_parallel_maintenance_workers = 3;
         CREATE {kind} INDEX i ON t ({keys}{last}) {} WITH (fillfactor = {}, deduplicate_items = {}) {}",
        choices.pick(&["1MB", "64MB"]),
        choices.pick(&["0", "0", "1", "3"]),
        choices.pick(&["", "", "", "INCLUDE (c15, c1)"]),
        choices.pick(&["90", "90", "100", "10", "57"]),
        choices.chance(80),
        choices.pick(&["", "", "", "", "WHERE n % 3 = 0", "WHERE n = 1", "WHERE false"]),
    )
}

#[test]
fn random_indexes_have_stocks_pages() {
    const FOR_EACH_TABLE: usize = 20;
    let cluster = Cluster::preloaded(&[]);
    let sides = &mut Builders::new(&cluster);
    let has_icu =
        sides.stock.text("SELECT EXISTS (SELECT FROM pg_collation WHERE collname = 'en-x-icu')")
            == "t";
    let icu = |options| if has_icu { options } else { "locale = 'C'" };
    sides.stock.run(&format!(
        "{NOISE}; CREATE EXTENSION citext; CREATE TYPE mood AS ENUM ('b', 'c', 'd'); CREATE COLLATION english (locale = 'en_US.UTF-8');
         CREATE COLLATION chinese ({}); CREATE COLLATION caseless ({})",
        icu("provider = icu, locale = 'zh'"),
        icu("provider = icu, locale = 'und-u-ks-level2', deterministic = false"),
    ));
    sides.stock.run("ALTER TYPE mood ADD VALUE 'a' BEFORE 'b'");
    sides.ours.run("SET bulkheap.min_rows = 0");
    for seed in seeds(60).step_by(FOR_EACH_TABLE) {
        println!("case {seed}");
        let choices = &mut Choices(Rng::with_seed(seed));
        sides.stock.run(&table(choices));
        // Large groups, within which the guesses are wrong.
        sides.builds("CREATE INDEX i ON t (c3, c21 DESC)");
        (0..FOR_EACH_TABLE).for_each(|_| sides.builds(&index(choices)));
    }
}
