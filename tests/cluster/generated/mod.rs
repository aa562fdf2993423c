//! Seeded random schemas and loads, each compared with stock through every writer.

mod builds;
mod case;
mod choices;
mod families;
mod plans;
mod schedules;
mod streams;
mod subscriptions;

use harness::{Cluster, Outcome, Session, Twin, Way, from_env};

use self::case::Case;
use crate::fixtures::{LOGICAL, NOISE};

const WRITERS: [&str; 3] = ["pages", "multi", "single"];
/// The catalogs fill with dead rows, so the databases are replaced now and then.
const CASES_PER_DATABASE: u64 = 200;

/// `hidden` is marked immutable, and so keeps from the search whatever `act` does.
const PRELUDE: &str = "
    CREATE EXTENSION amcheck;
    CREATE FUNCTION record(event text) RETURNS bool IMMUTABLE LANGUAGE plpgsql AS $$ BEGIN
        RETURN set_config('test.calls', md5(concat(current_setting('test.calls'), event)), false) <> '';
    END $$;
    CREATE FUNCTION record_call() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        PERFORM record(concat(TG_NAME, TG_OP, TG_TABLE_NAME, NEW));
        RETURN coalesce(NEW, OLD);
    END $$;
    CREATE FUNCTION skip_row() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';
    CREATE FUNCTION act(n int, action text) RETURNS int LANGUAGE plpgsql AS $$ DECLARE rows int; BEGIN
        EXECUTE format(action, n); GET DIAGNOSTICS rows = ROW_COUNT; PERFORM record(rows::text);
        RETURN 0;
    END $$;
    CREATE FUNCTION hidden(n int, is_due bool, action text) RETURNS int IMMUTABLE LANGUAGE plpgsql
        AS 'BEGIN IF is_due THEN RETURN act(n, action); END IF; RETURN 0; END';
    CREATE FUNCTION catching(n int, action text) RETURNS int LANGUAGE plpgsql
        AS 'BEGIN RETURN act(n, action); EXCEPTION WHEN no_data_found THEN RETURN 0; END';
    CREATE FUNCTION overt(n int, is_due bool, action text) RETURNS int LANGUAGE plpgsql AS $$ BEGIN
        IF NOT is_due THEN RETURN 0; ELSIF n % 2 = 0 THEN RETURN act(n, action); END IF;
        RETURN catching(n, action);
    END $$;
    CREATE FUNCTION run_argument() RETURNS trigger LANGUAGE plpgsql
        AS 'BEGIN EXECUTE TG_ARGV[0]; RETURN NULL; END';
    CREATE TABLE parent (id int8 PRIMARY KEY) USING heap;
    INSERT INTO parent SELECT generate_series(0, 160000);
    CREATE DOMAIN positive AS int CHECK (VALUE > 0)";

/// Runs a case in an empty schema. Its last outcomes are the rows, the trigger calls and amcheck's verdict.
fn outcomes(session: &mut Session, settings: &str, statements: &[String]) -> Vec<Outcome> {
    session.run(&format!(
        "RESET ALL; SET client_min_messages = error;
         DROP SCHEMA IF EXISTS c CASCADE; CREATE SCHEMA c; DISCARD TEMP;
         SET search_path = c, public; SET test.calls = ''; SET max_parallel_workers_per_gather = 0; {settings}"
    ));
    let mut all: Vec<_> = statements.iter().map(|sql| session.outcome(sql)).collect();
    all.push(session.outcome("COMMIT"));
    for table in ["t", "made", "side"] {
        if session.text(&format!("SELECT to_regclass('{table}') IS NOT NULL")) == "t" {
            all.push(session.outcome(&harness::digest_query(table)));
            all.push(session.outcome(&harness::integrity_script(table)));
        }
    }
    all.push(session.outcome("SHOW test.calls"));
    // Each side numbers its temporary schema differently.
    all.iter_mut().filter_map(|outcome| outcome.result.as_mut().err()).for_each(|failure| {
        failure.schema.take_if(|schema| schema.starts_with("pg_temp"));
    });
    all
}

#[derive(Default)]
struct Tally {
    cases_with_errors: u64,
    /// Those whose last load, through `pages`, wrote whole pages.
    cases_with_pages: u64,
    /// Those whose last load, through `pages`, was batched until hidden code used its table.
    cases_with_readers: u64,
    /// Last loads, through any writer, that merged an index or batched a foreign key.
    loads_with_keys: u64,
    /// Those of them that were an UPDATE or a MERGE, or had an arbiter.
    changes_with_keys: u64,
    /// Last loads with workers that wrote, or threads that parsed.
    loads_with_workers: u64,
}

/// The first writer whose outcomes differ from stock's, with the difference.
fn difference(
    twin: &mut Twin,
    case: &Case,
    statements: &[String],
    tally: &mut Tally,
) -> Option<String> {
    let stock = outcomes(&mut twin.stock, "", statements);
    tally.cases_with_errors += u64::from(stock.iter().any(|outcome| outcome.result.is_err()));
    WRITERS.into_iter().find_map(|writer| {
        let settings = format!("{}; {}", Way { writer, ..case.way }.settings(), case.settings);
        let ours = outcomes(&mut twin.ours, &settings, statements);
        let last_load = "SELECT count(*) FROM bulkheap.last_load WHERE";
        let own = "writer = current_setting('bulkheap.writer')";
        let mut count = |condition| twin.ours.number(&format!("{last_load} {own} AND {condition}"));
        tally.cases_with_pages += count("pages > 0") as u64;
        tally.loads_with_workers += count("workers > 0") as u64;
        tally.cases_with_readers += count("reason LIKE 'a function used%'") as u64;
        tally.loads_with_keys += count("batched_indexes + batched_foreign_keys > 0") as u64;
        tally.changes_with_keys += count(
            "batched_indexes + batched_foreign_keys > 0 AND (command IN ('UPDATE', 'MERGE') OR index_reason ~ 'arbiter')",
        ) as u64;
        let mut steps = stock.iter().zip(&ours).enumerate();
        let (step, (stock, ours)) = steps.find(|(_, (stock, ours))| stock != ours)?;
        Some(format!("{settings};\n-- at step {step}\n-- stock: {stock:?}\n-- ours:  {ours:?}"))
    })
}

/// Drops statements for as long as the rest still `fails`.
fn shrink(mut statements: Vec<String>, mut fails: impl FnMut(&[String]) -> bool) -> Vec<String> {
    let without = |statements: &[String], n| [&statements[..n], &statements[n + 1..]].concat();
    while let Some(smaller) =
        (0..statements.len()).rev().map(|n| without(&statements, n)).find(|rest| fails(rest))
    {
        statements = smaller;
    }
    statements
}

#[test]
fn generated_cases_match_stock() {
    let (first, count) = (from_env("BULKHEAP_FIRST_CASE", 0), from_env("BULKHEAP_CASES", 60));
    let tally = &mut Tally::default();
    for start in (first..first + count).step_by(CASES_PER_DATABASE as usize) {
        let level = ["wal_level = replica", LOGICAL][(start / CASES_PER_DATABASE % 2) as usize];
        let cluster =
            Cluster::start(&[level, "synchronous_commit = off", "full_page_writes = off"]);
        let twin = &mut Twin::new(&cluster, Way::ALL);
        twin.run(&format!("{NOISE}; {PRELUDE}"));
        for seed in start..(start + CASES_PER_DATABASE).min(first + count) {
            let case = Case::generate(seed);
            if let Some(unshrunk) = difference(twin, &case, &case.statements, tally) {
                let script = shrink(case.statements.clone(), |rest| {
                    difference(twin, &case, rest, tally).is_some()
                });
                let found = difference(twin, &case, &script, tally).unwrap_or(unshrunk);
                panic!("case {seed} differs from stock:\n{found}\n{};", script.join(";\n"));
            }
        }
    }
    let Tally {
        cases_with_errors,
        cases_with_pages,
        cases_with_readers,
        loads_with_keys,
        changes_with_keys,
        loads_with_workers,
    } = *tally;
    println!(
        "{count} cases: {cases_with_errors} with an error, {cases_with_pages} ending in whole pages, \
         {cases_with_readers} with a reader in the last batch; {loads_with_keys} last loads with batched keys, \
         {changes_with_keys} of them changing rows; {loads_with_workers} with workers"
    );
    assert!(
        count < 50
            || (cases_with_errors.min(changes_with_keys).min(loads_with_workers) > 0
                && cases_with_pages.min(loads_with_keys) > count / 4)
    );
}

#[test]
fn a_failing_script_shrinks_to_what_matters() {
    let script = ["a", "b", "c", "d", "e"].map(str::to_owned).to_vec();
    let needs_b_and_d =
        |rest: &[String]| ["b", "d"].iter().all(|needed| rest.iter().any(|s| s == needed));
    assert_eq!(shrink(script, needs_b_and_d), ["b", "d"]);
}
