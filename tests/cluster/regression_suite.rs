//! PostgreSQL's own regression and isolation suites, with every load batched. `scripts/regress` runs
//! these.

use std::fs;
use std::path::{Path, PathBuf};

use harness::Cluster;

/// The tests whose output may differ once the extension is created, and why.
const LISTINGS: &[(&str, &str)] = &[
    ("create_am", "it lists access methods"),
    ("create_index", "it lists tables' dependencies, now also on our access method"),
    ("event_trigger", "it lists event triggers"),
    ("psql", "\\dA lists access methods"),
];

/// The rows that a diff adds or removes, without the padding, rules and counts of their tables.
fn changed_rows(difference: &str, sign: char) -> Vec<String> {
    (difference.lines().skip(3))
        .filter_map(|line| line.strip_prefix(sign))
        .map(|line| line.replace(' ', ""))
        .filter(|row| !row.starts_with("--") && !row.ends_with("rows)"))
        .collect()
}

struct Suite {
    directory: &'static str,
    program: &'static str,
    schedule: &'static str,
    database: &'static str,
    /// It has more than so many of each.
    tests: usize,
    batched_statements: u32,
}

const REGRESSION: Suite = Suite {
    directory: "regress",
    program: "pg_regress",
    schedule: "parallel_schedule",
    database: "regression",
    tests: 200,
    batched_statements: 3000,
};
const ISOLATION: Suite = Suite {
    directory: "isolation",
    program: "pg_isolation_regress",
    schedule: "isolation_schedule",
    database: "isolation_regression",
    tests: 100,
    batched_statements: 1000,
};

fn run_suite(suite: Suite, settings: &[&str], prepare: &str) {
    let suites =
        std::env::var_os("PG_SUITES_DIR").expect("PG_SUITES_DIR is set, as scripts/regress does");
    let (build, database) = (PathBuf::from(suites).join(suite.directory), suite.database);
    let cluster = Cluster::preloaded(
        &[
            &[
                "bulkheap.min_rows = 0",
                "bulkheap.explain = off",
                "autovacuum = on",
                "wal_level = replica",
                "max_prepared_transactions = 2",
            ],
            settings,
        ]
        .concat(),
    );
    let mut session = cluster.with_extension();
    assert_eq!(session.text("SHOW debug_assertions"), "on");
    session.run(&format!("CREATE DATABASE {database}"));
    // What pg_regress sets in a database that it creates itself.
    session.run(&format!(
        "ALTER DATABASE {database} SET bytea_output = hex;
         ALTER DATABASE {database} SET timezone_abbreviations = 'Default'"
    ));
    cluster.connect_to(database).run(prepare);

    let option = |name: &str, path: &Path| format!("--{name}={}", path.display());
    let output = cluster
        .tool(build.join(suite.program))
        .args(["--use-existing", &format!("--dbname={database}"), "--max-connections=4"])
        .args([
            option("inputdir", &build),
            option("dlpath", &build),
            option("outputdir", cluster.directory()),
        ])
        .arg(option("schedule", &build.join(suite.schedule)))
        .output()
        .unwrap();
    let summary = String::from_utf8_lossy(&output.stdout);
    let tests = summary.lines().filter(|line| line.ends_with(" ms")).count();
    assert!(tests > suite.tests, "{summary}{}", String::from_utf8_lossy(&output.stderr));

    let differences = fs::read(cluster.directory().join("regression.diffs")).unwrap_or_default();
    for difference in String::from_utf8_lossy(&differences).split("diff -U3 ").skip(1) {
        let test = Path::new(difference.lines().next().unwrap()).file_stem().unwrap();
        let listing = LISTINGS.iter().find(|(name, _)| *name == test && !prepare.is_empty());
        let Some((name, reason)) = listing else { panic!("{test:?} differs:\n{difference}") };
        let mut added = changed_rows(difference, '+');
        added.retain(|row| !row.contains("bulkheap"));
        assert!(added == changed_rows(difference, '-'), "more than our objects:\n{difference}");
        println!("{name} shows our objects: {reason}");
    }
    let batched = session.text("SELECT sum(loads), sum(rows) FROM bulkheap.stats WHERE reason IS NULL OR reason LIKE '%TOAST%'");
    let (loads, rows) = batched.split_once('|').unwrap();
    println!("{tests} tests: {loads} statements batched, with {rows} rows");
    assert!(loads.parse::<u32>().unwrap() > suite.batched_statements);
}

#[test]
#[ignore = "needs a server built from source: run scripts/regress"]
fn passes_on_plain_heap_tables() {
    run_suite(REGRESSION, &["bulkheap.tables = 'all'"], "");
}

#[test]
#[ignore = "needs a server built from source: run scripts/regress"]
fn passes_with_bulkheap_as_the_default_access_method() {
    run_suite(
        REGRESSION,
        &[],
        "CREATE EXTENSION bulkheap; ALTER DATABASE regression SET default_table_access_method = bulkheap",
    );
}

#[test]
#[ignore = "needs a server built from source: run scripts/regress"]
fn the_isolation_suite_passes_on_plain_heap_tables() {
    run_suite(ISOLATION, &["bulkheap.tables = 'all'"], "");
}
