//! PostgreSQL's own regression suite, with every load batched. `scripts/regress` runs this.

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

fn run_suite(settings: &[&str], prepare: &str) {
    let build = PathBuf::from(
        std::env::var_os("PG_REGRESS_DIR").expect("PG_REGRESS_DIR is set, as scripts/regress does"),
    );
    let cluster = Cluster::preloaded(
        &[
            &[
                "bulkheap.min_rows = 0",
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
    session.run("CREATE DATABASE regression");
    // What pg_regress sets in a database that it creates itself.
    session.run(
        "ALTER DATABASE regression SET bytea_output = hex;
         ALTER DATABASE regression SET timezone_abbreviations = 'Default'",
    );
    cluster.connect_to("regression").run(prepare);

    let option = |name: &str, path: &Path| format!("--{name}={}", path.display());
    let output = cluster
        .tool(build.join("pg_regress"))
        .args(["--use-existing", "--dbname=regression", "--max-connections=4"])
        .args([
            option("inputdir", &build),
            option("dlpath", &build),
            option("outputdir", cluster.directory()),
        ])
        .arg(option("schedule", &build.join("parallel_schedule")))
        .output()
        .unwrap();
    let summary = String::from_utf8_lossy(&output.stdout);
    let tests = summary.lines().filter(|line| line.ends_with(" ms")).count();
    assert!(tests > 200, "{summary}{}", String::from_utf8_lossy(&output.stderr));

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
    assert!(loads.parse::<u32>().unwrap() > 3000);
}

#[test]
#[ignore = "needs a server built from source: run scripts/regress"]
fn passes_on_plain_heap_tables() {
    run_suite(&["bulkheap.tables = 'all'"], "");
}

#[test]
#[ignore = "needs a server built from source: run scripts/regress"]
fn passes_with_bulkheap_as_the_default_access_method() {
    run_suite(
        &[],
        "CREATE EXTENSION bulkheap; ALTER DATABASE regression SET default_table_access_method = bulkheap",
    );
}
