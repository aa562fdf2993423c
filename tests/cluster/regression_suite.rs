//! PostgreSQL's own regression suite, with every load batched. `scripts/regress` runs this.

use std::fs;
use std::path::{Path, PathBuf};

use harness::Cluster;

/// The lines that a test's output may gain or lose, by a text that each contains, and why.
struct Allowed {
    test: &'static str,
    lines: &'static [&'static str],
    reason: &'static str,
}

const ALLOWED: &[Allowed] = &[];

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
    let tests = summary
        .lines()
        .filter(|line| line.starts_with("ok ") || line.starts_with("not ok "))
        .count();
    assert!(tests > 200, "{summary}{}", String::from_utf8_lossy(&output.stderr));

    let differences = fs::read(cluster.directory().join("regression.diffs")).unwrap_or_default();
    fs::write(format!("/tmp/regress-{}.diffs", settings.len() + prepare.len()), &differences)
        .unwrap();
    for difference in String::from_utf8_lossy(&differences).split("diff -U3 ").skip(1) {
        let test =
            Path::new(difference.lines().next().unwrap()).file_stem().unwrap().to_str().unwrap();
        let allowed = ALLOWED
            .iter()
            .find(|allowed| allowed.test == test)
            .unwrap_or_else(|| panic!("{test} differs:\n{difference}"));
        for line in difference.lines().skip(3).filter(|line| line.starts_with(['+', '-'])) {
            assert!(
                allowed.lines.iter().any(|text| line.contains(text)),
                "{test} differs at {line}\n{difference}"
            );
        }
        println!("{test} differs as expected: {}", allowed.reason);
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
