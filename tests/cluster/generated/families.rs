//! Random families of tables, whose parents are deleted or get other keys. Errors, the calls of triggers, the
//! decoded changes and the rows must all be stock's.

use fastrand::Rng;
use harness::{Cluster, Twin, Way, digest_query, integrity_script};

use super::choices::{Choices, assert_none, seeds};
use super::streams::CHANGES;
use crate::fixtures::{LOGICAL, NOISE};

const PRELUDE: &str = "
    CREATE EXTENSION amcheck; CREATE EXTENSION citext; CREATE DOMAIN number AS int;
    CREATE FUNCTION record_call() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        PERFORM set_config('test.calls', md5(concat(current_setting('test.calls'), TG_NAME, TG_OP, TG_TABLE_NAME, current_user, OLD, NEW)), false);
        RETURN coalesce(NEW, OLD);
    END $$";

const TABLES: usize = 4;

/// The types of a key and of a reference to it, and how each is made from a number.
const KEYS: [[&str; 4]; 8] = [
    ["int", "int", "$", "$"],
    ["int", "int", "$", "$"],
    ["int8", "int2", "$", "$"],
    ["int", "number", "$", "$"],
    ["text", "varchar(9)", "'k' || $", "'k' || $"],
    ["citext", "citext", "'k' || $", "'K' || $"],
    ["numeric", "numeric", "$", "$ * 1.00"],
    ["numeric", "int", "$", "$"],
];

fn tables(
    choices: &mut Choices,
    [key, reference, of_key, of_reference]: [&str; 4],
    has_lists: bool,
) -> Vec<String> {
    let (mut script, pair) = (Vec::new(), choices.maybe(30, ", tenant"));
    for number in 0..TABLES {
        let (name, parent) = (format!("t{number}"), choices.0.usize(..=number));
        let default = of_reference.replace('$', choices.pick(&["0", "0", "NULL::int", "7"]));
        let columns = format!(
            "n int, id {key} NOT NULL, tenant int DEFAULT 1, k {reference} DEFAULT ({default})::{reference}, v text"
        );
        // A table that is partitioned by its reference has no key of its own.
        let by = choices.pick(&[
            "",
            "",
            "",
            "id",
            if number == TABLES - 1 && parent < number { "k" } else { "id" },
        ]);
        script.push(match by {
            "" => format!("CREATE TABLE {name} ({columns})"),
            _ => format!(
                "CREATE TABLE {name} ({columns}) PARTITION BY HASH ({by}); CREATE TABLE {name}_0 PARTITION OF {name} FOR VALUES WITH (MODULUS 2, REMAINDER 0);
                 CREATE TABLE {name}_1 ({} {columns}); ALTER TABLE {name}_1 DROP IF EXISTS gone; ALTER TABLE {name} ATTACH PARTITION {name}_1 FOR VALUES WITH (MODULUS 2, REMAINDER 1)",
                choices.maybe(30, "gone int,")
            ),
        });
        let target = choices.pick(&[
            "n / 2",
            "n / 3",
            "n * 7 % 301",
            "n % 5",
            "n - 1",
            "nullif(n / 2, 9)",
            "n / 200 * 200",
        ]);
        script.push(format!(
            "INSERT INTO {name} SELECT n, {}, 1, ({})::{reference}, CASE WHEN n % 97 = 0 THEN noise(n, 3000) END FROM generate_series(0, 300) AS n",
            of_key.replace('$', "n"),
            of_reference.replace('$', &format!("(CASE n WHEN 0 THEN 0 ELSE {target} END)"))
        ));
        script
            .extend((by != "k").then(|| format!("ALTER TABLE {name} ADD PRIMARY KEY (id {pair})")));
        let actions = [
            "CASCADE",
            "CASCADE",
            "CASCADE",
            "CASCADE",
            "SET NULL",
            "SET NULL",
            "SET DEFAULT",
            "NO ACTION",
            "RESTRICT",
        ];
        let (on_update, on_delete) = (choices.pick(&actions), choices.pick(&actions));
        let list = choices.maybe(50 * u8::from(has_lists && on_delete.starts_with("SET")), "(k)");
        let timing = choices.maybe(30, "INITIALLY DEFERRED");
        if number > 0 || choices.chance(20) {
            script.push(format!("ALTER TABLE {name} ADD FOREIGN KEY (k {pair}) REFERENCES t{parent} ON UPDATE {on_update} ON DELETE {on_delete} {list} {timing}"));
        }
        let index = choices.pick(&[
            "(k $)",
            "(k $)",
            "(k $)",
            "(k $, n)",
            "(k DESC $) WHERE k IS NOT NULL",
            "(n)",
            "(n)",
            "(k) WHERE n > 9",
        ]);
        script.push(format!("CREATE INDEX ON {name} {}", index.replace('$', pair)));
        let time = choices.pick(&["AFTER", "AFTER", "AFTER", "BEFORE"]);
        let level = choices.pick(&[
            "FOR EACH ROW",
            "FOR EACH ROW",
            "FOR EACH ROW WHEN (OLD.n % 3 = 0)",
            "",
        ]);
        let extras = [
            (
                35,
                format!(
                    "CREATE TRIGGER {} {time} DELETE OR UPDATE {} ON {name} {level} EXECUTE FUNCTION record_call()",
                    choices.pick(&["a", "\"A\""]),
                    choices.maybe(30, "OF k")
                ),
            ),
            (8, format!("ALTER TABLE {name} ADD CHECK (k IS NOT NULL OR n <> 250) NOT VALID")),
            (20, format!("ALTER TABLE {name} OWNER TO alice")),
            (20, format!("ALTER TABLE {name} REPLICA IDENTITY FULL")),
            (20, format!("ALTER TABLE {name} ADD late int DEFAULT 5")),
            (30, format!("UPDATE {name} SET v = 'v' WHERE n % 40 = 0")),
            (30, format!("VACUUM {name}")),
        ];
        script.extend(extras.into_iter().filter(|it| choices.chance(it.0)).map(|it| it.1));
    }
    script
}

fn change(choices: &mut Choices, of_key: &str) -> String {
    let table = choices.pick(&["t0", "t0", "t0", "t1"]);
    let rows =
        choices.pick(&["n > 0", "n > 100", "n % 2 = 1", "n > 160", "n BETWEEN 1 AND 4", "n > 200"]);
    let key = of_key.replace('$', choices.pick(&["(n + 1000)", "(n + 1000)", "(-n)", "n"]));
    match choices.0.u8(0..10) {
        0..=2 => format!("UPDATE {table} SET id = {key} WHERE {rows}"),
        3 => format!(
            "WITH gone AS (DELETE FROM {table} WHERE {rows} RETURNING n) SELECT sum(n) FROM gone"
        ),
        4 => format!(
            "MERGE INTO {table} USING (SELECT 1) AS s ON {rows} WHEN MATCHED AND n % 9 = 0 THEN {} WHEN MATCHED THEN DELETE",
            choices.pick(&["DO NOTHING", "UPDATE SET v = ''"])
        ),
        _ => format!("DELETE FROM {table} WHERE {rows}"),
    }
}

#[test]
fn generated_cascades_match_stock() {
    let cluster = Cluster::start(&[LOGICAL]);
    let twin = &mut Twin::new(&cluster, Way::ALL);
    twin.run(&format!(
        "{NOISE}; {PRELUDE}; SET search_path = c, public; SET client_min_messages = error"
    ));
    twin.run("SELECT FROM pg_create_logical_replication_slot(current_database(), 'test_decoding')");
    let (mut differences, mut batched, has_lists) =
        (Vec::new(), 0, twin.stock.major_version() > 14);
    for seed in seeds(80) {
        let choices = &mut Choices(Rng::with_seed(seed));
        let (settings, key) = (choices.way().settings(), choices.pick(&KEYS));
        twin.ours.run(&settings);
        let mut script = vec!["DROP SCHEMA IF EXISTS c CASCADE; CREATE SCHEMA c; GRANT ALL ON SCHEMA c TO alice; SET test.calls = ''".to_owned()];
        script.extend(tables(choices, key, has_lists));
        script
            .iter()
            .chain(["ANALYZE t0, t1, t2, t3".to_owned()].iter())
            .for_each(|sql| _ = twin.run(sql));
        let level =
            choices.pick(&["READ COMMITTED", "READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"]);
        let mut steps = Vec::new();
        for _ in 0..2 {
            steps.extend([
                format!("BEGIN ISOLATION LEVEL {level}"),
                change(choices, key[2]),
                "COMMIT".to_owned(),
            ]);
        }
        steps.extend(["SHOW test.calls".to_owned(), CHANGES.to_owned()]);
        steps.extend(
            (0..TABLES)
                .map(|n| format!("t{n}"))
                .flat_map(|it| [digest_query(&it), integrity_script(&it)]),
        );
        let [stock, ours] = [&mut twin.stock, &mut twin.ours]
            .map(|session| Vec::from_iter(steps.iter().map(|sql| session.outcome(sql))));
        if let Some(step) = (0..steps.len()).find(|&step| stock[step] != ours[step]) {
            let script = [&script[..], &steps[..=step]].concat().join(";\n");
            differences.push(format!(
                "case {seed}: {:.30}\n{settings};\n{script};\nstock: {:?}\nours:  {:?}",
                steps[step].trim(),
                stock[step],
                ours[step]
            ));
        }
        let load = twin.ours.last_load();
        batched += u64::from(load.batched_foreign_keys > 0 && load.cascaded_rows > 0);
    }
    assert_none(&differences);
    println!("{batched} cases ending in a batched cascade");
    assert!(batched >= seeds(80).count() as u64 / 8);
}
