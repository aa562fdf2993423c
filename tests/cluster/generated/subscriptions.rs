//! Random transactions, for random tables of a subscriber.

use fastrand::Rng;

use super::choices::{Choices, seeds};
use crate::fixtures::{CREATE_SLOT, LOGICAL};
use crate::subscribers::Subscribers;

const TABLES: [&str; 2] = ["a", "b"];

fn table(choices: &mut Choices, name: &str) -> String {
    let columns = choices.pick(&[
        "id int, k int, v text",
        "v text, k numeric, id int8",
        "id int, own text DEFAULT 'x', k int2, v varchar",
    ]);
    let generated = choices.maybe(25, ", twice int8 GENERATED ALWAYS AS (k * 2) STORED");
    let mut sql = format!("CREATE TABLE {name} ({columns} {generated})");
    if choices.chance(35) {
        sql += &format!(
            " PARTITION BY RANGE (id); CREATE TABLE {name}_0 PARTITION OF {name} FOR VALUES FROM (0) TO (900);
             CREATE TABLE {name}_1 PARTITION OF {name} DEFAULT"
        );
    }
    for index in [
        "(k)",
        "(left(v, 9), k)",
        "(k) WHERE id % 2 = 0",
        "USING gin ((ARRAY[k, id]))",
        "USING hash (k)",
        "USING brin (k)",
    ] {
        sql += choices.maybe(30, &format!("; CREATE INDEX ON {name} {index}"));
    }
    if name == "a" {
        sql += "; ALTER TABLE a ADD PRIMARY KEY (id)";
        sql += choices.maybe(40, "; CREATE UNIQUE INDEX ON a (k, id)");
    }
    sql
}

fn statement(choices: &mut Choices) -> String {
    let (count, some) = (choices.pick(&[1, 40, 70, 300, 3000]), choices.pick(&[1, 2, 7]));
    let value = choices.pick(&[
        "'v' || n",
        "NULL",
        "noise(n, n % 101 / 100 * 7000)",
        "repeat('é', n % 300)",
    ]);
    match choices.0.u8(0..12) {
        0..5 => format!(
            "INSERT INTO {} SELECT nextval('ids'), n % 50, {value} FROM generate_series(1, {count}) AS n",
            choices.pick(&TABLES)
        ),
        5..9 => {
            let set = choices.pick(&[
                "k = k + 1",
                "v = v || '+'",
                "id = nextval('ids')",
                "k = k",
                "v = NULL, k = 3",
            ]);
            format!(
                "UPDATE a SET {set} WHERE id IN (SELECT id FROM a WHERE id % {some} = 0 ORDER BY id LIMIT {count})"
            )
        }
        9 => format!("DELETE FROM a WHERE id % 9 = {some}"),
        10 => "SAVEPOINT s".to_owned(),
        _ => choices.pick(&["ROLLBACK TO s", "ROLLBACK TO s", "TRUNCATE b"]).to_owned(),
    }
}

#[test]
fn random_transactions_are_applied_as_stock_applies_them() {
    let (mut all, mut batched) = (Subscribers::start(&[LOGICAL, "track_commit_timestamp = on"]), 0);
    all.publish("CREATE TABLE a (id int PRIMARY KEY, k int, v text); CREATE TABLE b (LIKE a); CREATE SEQUENCE ids; CREATE PUBLICATION p FOR TABLE a, b");
    all.on_subscribers(CREATE_SLOT);
    let decoded = "SELECT count(*), md5(string_agg(data, ',')) FROM pg_logical_slot_get_changes('slot', NULL, NULL) WHERE data ~ '^table public.[ab]'";
    for seed in seeds(10) {
        println!("case {seed}");
        let choices = &mut Choices(Rng::with_seed(seed));
        all.unsubscribe();
        all.publish(&format!(
            "TRUNCATE a, b; ALTER SEQUENCE ids RESTART; ALTER TABLE a REPLICA IDENTITY {}",
            choices.pick(&["DEFAULT", "FULL"])
        ));
        all.on_subscribers(&format!(
            "DROP TABLE IF EXISTS a, b; {}",
            TABLES.map(|name| table(choices, name)).join(";")
        ));
        all.ours.session.run(&format!(
            "ALTER DATABASE postgres SET bulkheap.min_rows = {}",
            choices.pick(&[0, 50])
        ));
        let ways = all.ways();
        all.subscribe(&format!("copy_data = off, streaming = {}", choices.pick(ways)));
        for _ in 0..3 {
            let statements = Vec::from_iter((0..choices.0.u8(1..9)).map(|_| statement(choices)));
            all.publish(&format!("BEGIN; SAVEPOINT s; {}; COMMIT", statements.join(";")));
            all.assert_same(&TABLES);
            all.on_subscribers(choices.pick(&[
                "",
                "DELETE FROM a WHERE id % 777 = 0",
                "UPDATE a SET k = 0 WHERE id % 555 = 0",
            ]));
        }
        all.on_subscribers("CHECKPOINT");
        assert_eq!(all.ours.session.text(decoded), all.stock.session.text(decoded), "case {seed}");
        batched += all.batched().0;
    }
    assert!(batched > 1000);
}
