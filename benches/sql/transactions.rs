//! The cost of small transactions.

use std::fs;
use std::process::Stdio;

use harness::{Cluster, Installation, succeed};

use crate::measure::{Bench, medians};

/// pgbench's rate with `tables` ON COMMIT DELETE ROWS tables, of which it writes `written`.
fn commit_rate(cluster: &Cluster, options: &str, tables: u32, written: u32) -> f64 {
    // Temporary tables must be made by pgbench's own connection, so its first transactions do
    // that. The rate comes from its log of the later ones, and is that of the median.
    const WARM_UP: usize = 3;
    let transactions = (20_000 / tables.max(1))
        .clamp(5, 3000)
        .max(if written <= 1 && !options.is_empty() { 3000 } else { 0 });
    let work = match written {
        0 => "SELECT 1".to_owned(),
        1 => "INSERT INTO t_1 VALUES (1)".to_owned(),
        _ => format!(
            "DO $$ BEGIN FOR n IN 1..{written} LOOP EXECUTE format('INSERT INTO t_%s VALUES (1)', n); END LOOP; END $$"
        ),
    };
    let script = format!(
        "\\if :fresh\n\\set fresh 0\nDO $$ BEGIN FOR n IN 1..{tables} LOOP \
         EXECUTE format('CREATE TEMP TABLE t_%s (id int) ON COMMIT DELETE ROWS', n); END LOOP; END $$;\n\\endif\n{work};\n"
    );
    let logs = tempfile::tempdir_in(cluster.directory()).unwrap();
    fs::set_permissions(&logs, std::os::unix::fs::PermissionsExt::from_mode(0o777)).unwrap();
    fs::write(cluster.directory().join("script.sql"), script).unwrap();
    succeed(
        cluster
            .tool("pgbench")
            .env("PGOPTIONS", options)
            .args(["--no-vacuum", "--define=fresh=1", "--file=script.sql", "--log"])
            .arg(format!("--log-prefix={}/log", logs.path().display()))
            .arg(format!("--transactions={}", transactions as usize + WARM_UP)),
    );
    // The backend is still dropping its tables.
    cluster.connect().wait_for(
        "SELECT count(*) = 1 FROM pg_stat_activity WHERE backend_type = 'client backend'",
    );
    let log =
        fs::read_to_string(fs::read_dir(&logs).unwrap().next().unwrap().unwrap().path()).unwrap();
    let microseconds =
        log.lines().skip(WARM_UP).map(|line| line.split(' ').nth(2).unwrap().parse().unwrap());
    1e6 / crate::measure::median_by(microseconds.collect(), |&time: &f64| time)
}

pub fn run_on_commit(bench: &mut Bench<'_>) {
    let ours = "-c session_preload_libraries=bulkheap -c bulkheap.tables=all";
    println!("\nCommits a second with ON COMMIT DELETE ROWS tables");
    println!(
        "{:>8}{:>9}{:>11}{:>11}{:>9}{:>22}",
        "tables", "written", "stock", "bulkheap", "speed", "of stock with 1 table"
    );
    let few = [(0, 0), (1, 1), (2, 1), (2, 2)];
    let many = [10, 100, 1_000, 10_000];
    for (tables, written) in few.into_iter().chain(many.map(|n| (n, 1))).chain(many.map(|n| (n, n)))
    {
        let [stock, ours, alone] = medians(bench.options.runs, |n| match n {
            0 => commit_rate(&bench.cluster, "", tables, written),
            1 => commit_rate(&bench.cluster, ours, tables, written),
            _ => commit_rate(&bench.cluster, "", 1, 1),
        });
        let against_one =
            if written == 1 { format!("{:.2}x", ours / alone) } else { String::new() };
        println!(
            "{tables:>8}{written:>9}{stock:>11.1}{ours:>11.1}{:>8.2}x{against_one:>22}",
            ours / stock
        );
        bench.cluster.connect().run("VACUUM");
    }
}

/// pgbench's default script, with its random numbers filled in.
fn pgbench_transaction(n: u32) -> String {
    let (account, teller) = (n * 7919 % 100_000 + 1, n % 10 + 1);
    format!(
        "BEGIN\nUPDATE pgbench_accounts SET abalance = abalance + {n} WHERE aid = {account}\n\
         SELECT abalance FROM pgbench_accounts WHERE aid = {account}\n\
         UPDATE pgbench_tellers SET tbalance = tbalance + {n} WHERE tid = {teller}\n\
         UPDATE pgbench_branches SET bbalance = bbalance + {n} WHERE bid = 1\n\
         INSERT INTO pgbench_history VALUES ({teller}, 1, {account}, {n}, CURRENT_TIMESTAMP)\nEND\n"
    )
}

/// Instructions that a single-user server runs for `script`, from start to exit.
fn instructions(settings: &[&str], script: &str) -> f64 {
    let mut cluster = Cluster::start(&[]);
    succeed(cluster.tool("pgbench").args(["--initialize", "--quiet"]));
    cluster.stop();
    cluster.configure(settings);
    let input = cluster.directory().join("input.sql");
    fs::write(&input, script).unwrap();
    let postgres = format!("{}/postgres", Installation::current().config("--bindir"));
    succeed(
        cluster
            .tool("/usr/bin/env")
            .args([
                "valgrind",
                "--tool=callgrind",
                "--callgrind-out-file=counts",
                &postgres,
                "--single",
                "-D",
                "data",
                "postgres",
            ])
            .stdin(Stdio::from(fs::File::open(input).unwrap())),
    );
    let counts = fs::read_to_string(cluster.directory().join("counts"));
    counts
        .unwrap()
        .lines()
        .find_map(|line| line.strip_prefix("summary: "))
        .unwrap()
        .parse()
        .unwrap()
}

/// Prints the instructions for each unit of a script, which is given how many units to have.
fn compare_instructions(title: &str, script: &dyn Fn(u32) -> String) {
    const COUNT: u32 = 1000;
    let ours = ["shared_preload_libraries = bulkheap", "bulkheap.tables = 'all'"];
    // The difference between a long run and a short one leaves out starting and stopping.
    let [stock, ours] = [&[][..], &ours].map(|settings| {
        let [short, long] = [100, 100 + COUNT].map(|count| instructions(settings, &script(count)));
        (long - short) / f64::from(COUNT)
    });
    println!("{title:<28}{stock:>12.0}{ours:>12.0}{:>8.4}", ours / stock);
}

fn print_instructions_header() {
    println!("\n{:<28}{:>12}{:>12}{:>8}", "Instructions for each", "stock", "bulkheap", "ratio");
}

pub fn run_bystanders() {
    let insert = |n| format!("INSERT INTO pgbench_history VALUES (1, 1, 1, {n})\n");
    print_instructions_header();
    compare_instructions("single-row INSERT", &|count| (0..count).map(insert).collect());
    compare_instructions("pgbench transaction", &|count| {
        (0..count).map(pgbench_transaction).collect()
    });
}

/// Statements repeat inside one PL/pgSQL loop, so no parsing or commit hides their cost.
pub fn run_small() {
    let insert = "INSERT INTO t SELECT * FROM few";
    let cascade = "CREATE TABLE child AS SELECT aid FROM pgbench_accounts, few WHERE aid < 2000; CREATE INDEX ON child (aid); \
        ALTER TABLE child ADD FOREIGN KEY (aid) REFERENCES pgbench_accounts ON DELETE CASCADE";
    print_instructions_header();
    for (title, rows, prepare, statement) in [
        ("INSERT of 2 rows", 2, "", insert),
        ("INSERT of 10 rows", 10, "", insert),
        ("INSERT of 50 rows", 50, "", insert),
        ("COPY of 10 rows", 10, "", "EXECUTE format('COPY t FROM %L', file)"),
        (
            "UPDATE of 2 rows",
            0,
            "",
            "UPDATE pgbench_accounts SET abalance = n WHERE aid BETWEEN 2 * n AND 2 * n + 1",
        ),
        ("DELETE that cascades to 3", 3, cascade, "DELETE FROM pgbench_accounts WHERE aid = n"),
    ] {
        compare_instructions(title, &|count| {
            format!(
                "CREATE TABLE few AS SELECT n AS id, n::float8 AS v FROM generate_series(1, {rows}) AS n; \
                 CREATE TABLE t (LIKE few); ANALYZE few; {prepare}\n\
                 DO $$ DECLARE file text = current_setting('data_directory') || '/few'; BEGIN \
                 EXECUTE format('COPY few TO %L', file); FOR n IN 1..{count} LOOP {statement}; END LOOP; END $$\n"
            )
        });
    }
}
