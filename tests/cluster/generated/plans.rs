//! Random queries and planner settings, for loads that may get workers. The rows must be stock's,
//! and stored in stock's order.

use fastrand::Rng;
use harness::{Cluster, Twin, Way};

use super::choices::{Choices, assert_none, seeds};
use crate::fixtures::{NOISE, workers};

/// ANALYZE reads every row of each, so both sides make the same plans.
const SOURCES: &str = "
    CREATE TABLE plain USING heap AS SELECT n AS id, n % 50 AS k FROM generate_series(1, 9000) AS n;
    CREATE TABLE holes USING heap AS TABLE plain; DELETE FROM holes WHERE id BETWEEN 1000 AND 6000;
    CREATE TABLE parts (LIKE plain) PARTITION BY RANGE (id);
    CREATE TABLE part_1 PARTITION OF parts FOR VALUES FROM (0) TO (500) USING heap;
    CREATE TABLE part_2 PARTITION OF parts FOR VALUES FROM (500) TO (501) USING heap;
    CREATE TABLE part_3 PARTITION OF parts FOR VALUES FROM (501) TO (7000) USING heap;
    CREATE TABLE part_4 PARTITION OF parts DEFAULT USING heap;
    INSERT INTO parts SELECT * FROM plain WHERE id <> 500;
    CREATE TABLE small USING heap AS SELECT n % 40 AS key, n FROM generate_series(1, 60) AS n;
    CREATE TABLE keyed USING heap AS SELECT n AS key, n FROM generate_series(1, 7000) AS n;
    CREATE INDEX ON keyed (key);
    CREATE TABLE guarded USING heap AS TABLE plain; ALTER TABLE guarded ENABLE ROW LEVEL SECURITY;
    CREATE POLICY p ON guarded USING (current_setting('app.user', true) IN ('', k::text));
    GRANT SELECT ON ALL TABLES IN SCHEMA public TO alice; ANALYZE;
    BEGIN; SET LOCAL app.\"user\" = 'x'; COMMIT";

const SCANS: &[&str] = &[
    "plain",
    "plain",
    "holes",
    "parts",
    "guarded",
    "(TABLE holes UNION ALL TABLE parts UNION ALL TABLE plain)",
    "(SELECT 0 AS id, 0 AS k UNION ALL TABLE plain UNION ALL SELECT -1, 0)",
    "(SELECT * FROM parts WHERE id > extract(year FROM now())::int % 2 + 400 OFFSET 0)",
    "(SELECT * FROM plain TABLESAMPLE system (50) REPEATABLE (1))",
];

const JOINS: &[&str] = &[
    "",
    "",
    "",
    "JOIN small ON key = k",
    "LEFT JOIN small ON key = k AND n > 10",
    "FULL JOIN small ON key = k + 20",
    "JOIN keyed ON key = id",
    "JOIN LATERAL (SELECT FROM small WHERE key = k LIMIT 1) AS l ON true",
    "JOIN (SELECT DISTINCT key FROM small) AS d ON key = k",
];

const FILTERS: &[&str] = &[
    "true",
    "true",
    "id % 3 = 0",
    "id < 300 OR id > 8000",
    "id::text LIKE '%7'",
    "EXISTS (SELECT FROM small AS e WHERE e.key = k)",
    "NOT EXISTS (SELECT FROM keyed AS e WHERE e.key = id * 2)",
    "k < (SELECT max(key) FROM small)",
];

/// Each has one width in all rows, since stock's INSERT puts a short row on an earlier page.
const VALUES: &[&str] = &[
    "'same'",
    "'same'",
    "md5(id::text)",
    "rpad(k::text, 300)",
    "to_char(timestamptz '2020-01-01' + id * interval '1 hour', 'YYYY-MM-DD HH24')",
    "current_setting('app.user', true)",
    "current_user",
    // Which of two bad rows is reported shows the order too.
    "(CASE WHEN id IN (4000, 8500) THEN 'x' || id ELSE '1' END)::int::text",
];

/// Returns the kind of case, and statements whose outcomes must be stock's.
fn generate(choices: &mut Choices) -> (&'static str, String, String) {
    let (scan, join, filter) = (choices.pick(SCANS), choices.pick(JOINS), choices.pick(FILTERS));
    let mut value = choices.pick(VALUES);
    let makes_table = choices.chance(50);
    if makes_table && choices.chance(25) {
        value = "CASE id % 700 WHEN 1 THEN repeat(md5(id::text), 100) || repeat('.', id * 40)
                 WHEN 2 THEN repeat('z', 3000) ELSE repeat('v', k) END";
    }
    let from = format!("FROM {scan} AS s {join} WHERE ({filter})");
    let (kind, query, check) = match choices.0.u8(0..10) {
        0 => (
            "a sample that is joined",
            "WITH c AS (SELECT DISTINCT key FROM small TABLESAMPLE bernoulli (50)),
                 few AS (SELECT key FROM keyed TABLESAMPLE bernoulli (50))
             SELECT id, ''::text AS v FROM plain JOIN few ON key = k"
                .to_owned(),
            "SELECT FROM t GROUP BY id % 50 HAVING count(*) <> 180",
        ),
        1 => (
            "a volatile value above a sort",
            format!("SELECT id, clock_timestamp() AS v {from} AND id % 4 = 0 ORDER BY hashint4(id)"),
            "SELECT count(*) FROM (SELECT v::timestamptz < lag(v::timestamptz) OVER (ORDER BY hashint4(id), v::timestamptz) AS is_back
                 FROM t) AS all_rows WHERE is_back",
        ),
        _ => (
            "rows or their stored order",
            format!("SELECT id, ({value})::text AS v {from}"),
            "SELECT count(*), md5(string_agg(concat(id, quote_nullable(v)), ',' ORDER BY ctid)) FROM t",
        ),
    };
    let mut settings = format!(
        "{}; SET parallel_tuple_cost = {}; SET parallel_leader_participation = {}; SET work_mem = {};
         SET TimeZone = '{}'; SET bulkheap.buffer_size = {};",
        workers(choices.pick(&[1, 2, 3])),
        // A Gather of stock's own gives its rows in any order.
        if kind.starts_with("rows") || makes_table { 1000.0 } else { 0.1 },
        choices.chance(60),
        choices.pick(&[64, 4096, 4096]),
        choices.pick(&["UTC", "Asia/Kolkata"]),
        choices.pick(&[512, 16_384]),
    );
    for method in ["hashjoin", "mergejoin", "nestloop", "memoize"] {
        settings += &format!("SET enable_{method} = {};", choices.chance(80));
    }
    let load = if makes_table {
        format!("CREATE TABLE t AS {query}")
    } else {
        format!(
            "CREATE {} TABLE t (gone int, id int {}, v text {}); ALTER TABLE t DROP gone; {} INSERT INTO t {query}",
            choices.pick(&["", "", "UNLOGGED", "TEMP"]),
            choices.pick(&["", "", "CHECK (id NOT IN (3000, 6500))"]),
            choices.maybe(30, ", twice int GENERATED ALWAYS AS (id * 2) STORED"),
            choices.maybe(30, "CREATE INDEX ON t (id);"),
        )
    };
    (
        kind,
        format!("{settings} SET ROLE alice; {load}"),
        format!("RESET ROLE; {check}; DROP TABLE t"),
    )
}

#[test]
fn generated_plans_store_stocks_rows_in_stocks_order() {
    let cluster = Cluster::start(&[]);
    let twin = &mut Twin::new(&cluster, Way::ALL);
    twin.run(&format!("{NOISE}; {SOURCES}"));
    let (mut differences, mut with_workers) = (Vec::new(), 0);
    for seed in seeds(120) {
        let choices = &mut Choices(Rng::with_seed(seed));
        let ((kind, load, check), way) = (generate(choices), choices.way());
        twin.ours.run(&way.settings());
        let [stock, ours] = [&mut twin.stock, &mut twin.ours].map(|session| {
            let mut loaded = session.outcome(&load);
            // A sample's size, a clock and the number of a temporary schema differ between the sides.
            let is_exact = kind.starts_with("rows");
            match &mut loaded.result {
                Ok((_, counts)) => counts.retain(|_| is_exact),
                Err(failure) => {
                    (failure.schema, failure.detail) =
                        (None, failure.detail.take().filter(|_| is_exact))
                }
            }
            (loaded.result.is_ok().then(|| session.outcome(&check)), loaded)
        });
        if stock != ours {
            differences.push(format!(
                "case {seed}: {kind}\n{};\n{load};\n{check}\nstock: {stock:?}\nours:  {ours:?}",
                way.settings()
            ));
        }
        with_workers += u64::from(ours.0.is_some() && twin.ours.last_load().workers > 0);
    }
    assert_none(&differences);
    println!("{with_workers} loads with workers");
    assert!(with_workers >= seeds(120).count() as u64 / 8);
}
