//! Random loads into partitions of several levels, beside writes to other tables. Logical decoding
//! must show stock's changes in stock's order.

use fastrand::Rng;
use harness::{Cluster, Twin, Way};

use super::choices::{Choices, assert_none, seeds};
use crate::fixtures::{LOGICAL, NOISE};

const PRELUDE: &str = "
    CREATE FUNCTION note(n int) RETURNS int LANGUAGE plpgsql
        AS 'BEGIN IF n % 170 = 0 THEN INSERT INTO side VALUES (n); END IF; RETURN n; END';
    CREATE FUNCTION hidden_note(n int) RETURNS int IMMUTABLE LANGUAGE plpgsql AS 'BEGIN RETURN note(n); END';
    CREATE FUNCTION note_row() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM note(NEW.id); RETURN NEW; END'";

pub const CHANGES: &str = "
    SELECT count(*), md5(string_agg(data, ',')) FROM pg_logical_slot_get_changes(current_database(), NULL, NULL,
        'include-xids', 'off', 'skip-empty-xacts', 'on')";

/// `low` takes the years below 2, and has partitions of its own. So has one of those.
fn tables(choices: &mut Choices) -> String {
    let mut sql = format!(
        "CREATE TABLE side (id int); CREATE TABLE flat (id int {key}, year int, k int, v text);
         CREATE TABLE t (id int, year int, k int, v text {}) PARTITION BY RANGE (year);
         CREATE TABLE low PARTITION OF t FOR VALUES FROM (0) TO (2) PARTITION BY {};
         CREATE TABLE high PARTITION OF t {};
         CREATE TABLE inner_part PARTITION OF low DEFAULT PARTITION BY HASH (id);
         CREATE TABLE only_leaf (v text, k int, year int NOT NULL, id int NOT NULL);
         ALTER TABLE only_leaf ALTER k SET NOT NULL;
         ALTER TABLE inner_part ATTACH PARTITION only_leaf FOR VALUES WITH (MODULUS 1, REMAINDER 0);",
        choices.maybe(50, ", PRIMARY KEY (id, year, k)"),
        choices.pick(&[
            "LIST (k); CREATE TABLE zero PARTITION OF low FOR VALUES IN (0)",
            "RANGE (k); CREATE TABLE zero PARTITION OF low FOR VALUES FROM (0) TO (1)",
        ]),
        choices.pick(&["DEFAULT", "FOR VALUES FROM (2) TO (3)", "DEFAULT USING heap"]),
        key = choices.maybe(50, "PRIMARY KEY"),
    );
    for table in ["t", "flat"] {
        let trigger = format!(
            "CREATE TRIGGER it {} INSERT ON {table} FOR EACH ROW EXECUTE FUNCTION note_row();",
            choices.pick(&["BEFORE", "AFTER"])
        );
        sql += choices.maybe(20, &trigger);
        sql += choices.maybe(25, &format!("CREATE INDEX ON {table} (k);"));
    }
    sql + "INSERT INTO flat SELECT n, 0, 0 FROM generate_series(2, 900, 7) AS n;
           INSERT INTO t SELECT n, 0, 0 FROM generate_series(300, 900, 300) AS n"
}

fn load(choices: &mut Choices, first: u32) -> String {
    let rows = choices.pick(&[80, 600, 1500, 2500]);
    let target = choices.pick(&["t", "t", "low", "low", "inner_part", "flat"]);
    // A row of another year must be refused below `t`, however warm any cache is.
    let stray = if choices.chance(25) { first + choices.0.u32(rows / 2..=rows) } else { 0 };
    let year = if target == "t" {
        format!("n / {} % 3", choices.pick(&[1, 40, 700, 9999]))
    } else {
        "1".into()
    };
    let k = if target == "inner_part" {
        "1".into()
    } else {
        format!("n / {} % 2", choices.pick(&[1, 5, 300, 99_999]))
    };
    let id = choices.pick(&[
        "n",
        "n",
        "n",
        "note(n)",
        "hidden_note(n)",
        "CASE WHEN n % 333 = 0 THEN n + 0 * length(pg_logical_emit_message(true, 'p', n::text)::text) ELSE n END",
    ]);
    let v = choices.pick(&["'v'", "'v'", "CASE n % 211 WHEN 0 THEN noise(n, 4000) END"]);
    let query = format!(
        "SELECT {id} AS id, CASE n WHEN {stray} THEN 2 ELSE {year} END AS year, {k} AS k, {v}::text AS v
         FROM generate_series({first} + 1, {first} + {rows}) AS n"
    );
    match choices.0.u8(0..10) {
        9 => format!(
            "CREATE TABLE made_{first} AS WITH new AS (INSERT INTO {target} {query} RETURNING id) TABLE new"
        ),
        0 => format!(
            "WITH new AS (INSERT INTO {target} {query} RETURNING id) INSERT INTO side SELECT id FROM new"
        ),
        1 => format!(
            "WITH new AS (INSERT INTO side SELECT generate_series(1, 700)) INSERT INTO {target} {query}"
        ),
        2 | 3 => format!("COPY ({query}) TO PROGRAM 'cat > rows'; COPY {target} FROM 'rows'"),
        4 | 5 => format!(
            "SET LOCAL enable_hashjoin = off; SET LOCAL enable_nestloop = off;
             MERGE INTO {target} AS old USING ({query}) AS s ON old.id = s.id
             WHEN MATCHED AND s.id % 5 = 0 THEN DELETE WHEN MATCHED THEN UPDATE SET v = 'new'
             WHEN NOT MATCHED THEN INSERT VALUES (s.id, s.year, s.k, s.v)"
        ),
        _ => format!("INSERT INTO {target} {query}"),
    }
}

#[test]
fn generated_loads_are_decoded_as_stocks() {
    let cluster = Cluster::start(&[LOGICAL]);
    let twin = &mut Twin::new(&cluster, Way::ALL);
    twin.run(&format!(
        "{NOISE}; {PRELUDE}; SET search_path = c, public; SET client_min_messages = error"
    ));
    twin.run("SELECT FROM pg_create_logical_replication_slot(current_database(), 'test_decoding')");
    let (mut differences, mut with_pages) = (Vec::new(), 0);
    for seed in seeds(80) {
        let choices = &mut Choices(Rng::with_seed(seed));
        let settings = format!(
            "{}; SET bulkheap.buffer_size = {}",
            choices.way().settings(),
            choices.pick(&[64, 16_384])
        );
        twin.ours.run(&settings);
        let mut script =
            vec![format!("DROP SCHEMA IF EXISTS c CASCADE; CREATE SCHEMA c; {}", tables(choices))];
        for round in 0..2 {
            // Only a MERGE may meet the rows that are there, so that no load has two bad rows.
            let state = choices.0.get_seed();
            let mut sql = load(choices, 10_000 * (round + 1));
            if sql.contains("MERGE") && round == 0 {
                sql = load(&mut Choices(Rng::with_seed(state)), 0);
            }
            script.push(sql);
        }
        script.push(CHANGES.to_owned());
        let [stock, ours] = [&mut twin.stock, &mut twin.ours]
            .map(|session| script.iter().map(|sql| session.outcome(sql)).collect::<Vec<_>>());
        assert!(stock[0].result.is_ok(), "{:?}", stock[0]);
        if let Some(step) = (0..script.len()).find(|&step| stock[step] != ours[step]) {
            let kind = if script[step] == CHANGES { "decoded order" } else { "a load's outcome" };
            differences.push(format!(
                "case {seed}: {kind}\n{settings};\n{};\nstock: {:?}\nours:  {:?}",
                script.join(";\n"),
                stock[step],
                ours[step]
            ));
        }
        with_pages += u64::from(twin.ours.last_load().pages > 0);
    }
    assert_none(&differences);
    println!("{with_pages} cases ending in whole pages");
    assert!(with_pages >= seeds(80).count() as u64 / 8);
}
