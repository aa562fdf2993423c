//! Loads that are one connection's statements.

use crate::Scenario;
use crate::measure::{Bench, RELEASED, Sample, Variant};
use crate::shape::Shape;

const CTAS: &str = "CREATE TABLE t AS SELECT * FROM source";
const INSERT: &str = "INSERT INTO t SELECT * FROM source";
const EMPTY_TABLE: &str = "CREATE TABLE t (LIKE source)";
const VIEW: &str = "CREATE MATERIALIZED VIEW t AS SELECT * FROM source";

struct Load {
    title: String,
    rows: u32,
    prepare: String,
    timed: Vec<String>,
    variants: Vec<Variant>,
}

fn describe(bench: &Bench<'_>, scenario: Scenario) -> Load {
    let rows = bench.options.rows;
    let (stock, pages) = (Variant::stock("stock", ""), Variant::ours("pages", ""));
    let load = |title: &str, prepare: &str, timed: &str| Load {
        title: title.to_owned(),
        rows,
        prepare: prepare.to_owned(),
        timed: vec![timed.to_owned()],
        variants: vec![
            stock.clone(),
            Variant::ours("multi", "SET bulkheap.writer = multi"),
            pages.clone(),
        ],
    };
    let partitioned = |count: u32| {
        let prepare = format!(
            "CREATE TABLE t (LIKE source) PARTITION BY HASH (id);
             DO $$ BEGIN FOR n IN 0..{count} - 1 LOOP EXECUTE format(
                 'CREATE TABLE t_%s PARTITION OF t FOR VALUES WITH (MODULUS {count}, REMAINDER %1$s)', n);
             END LOOP; END $$"
        );
        load(&format!("INSERT into {count} hash partitions"), &prepare, INSERT)
    };
    let reload = |title: &str, index: &str| Load {
        rows: rows.div_ceil(2),
        variants: vec![
            stock.clone(),
            Variant::ours("not-deferred", "SET bulkheap.defer_indexes = off"),
            pages.clone(),
        ],
        ..load(
            title,
            &format!("{EMPTY_TABLE}; {index}"),
            &format!("BEGIN; TRUNCATE t; {INSERT} LIMIT {}; COMMIT", rows.div_ceil(2)),
        )
    };
    let file = bench.cluster.directory().join("rows.txt").display().to_string().replace('\'', "''");
    let workers = format!("SET max_parallel_workers_per_gather = {}", bench.options.workers);
    match scenario {
        Scenario::Ctas => load("CREATE TABLE AS", "", CTAS),
        Scenario::Matview => load("CREATE MATERIALIZED VIEW", "", VIEW),
        Scenario::Refresh => load(
            "REFRESH MATERIALIZED VIEW",
            &format!("{VIEW} WITH NO DATA"),
            "REFRESH MATERIALIZED VIEW t",
        ),
        Scenario::Parallel => Load {
            variants: vec![
                Variant::stock("stock", &workers),
                pages.clone(),
                Variant::ours("parallel", &workers),
            ],
            ..load(
                &format!("CREATE TABLE AS, leader + {}", bench.options.workers),
                &format!("ALTER TABLE source SET (parallel_workers = {})", bench.options.workers),
                CTAS,
            )
        },
        Scenario::Freeze => Load {
            timed: [CTAS, "SELECT count(*) FROM t", "VACUUM t"].map(str::to_owned).into(),
            variants: vec![
                stock.clone(),
                pages.clone(),
                Variant::ours("frozen", "SET bulkheap.freeze_rows = on"),
            ],
            ..load("Frozen load, scan and VACUUM", "", "")
        },
        Scenario::Insert => load("INSERT ... SELECT", EMPTY_TABLE, INSERT),
        Scenario::Partitions => partitioned(64),
        Scenario::ManyPartitions => partitioned(1000),
        Scenario::Append => load(
            "INSERT after a primary key's rows",
            &format!(
                "{CTAS} LIMIT {}; UPDATE t SET id = -id; ALTER TABLE t ADD PRIMARY KEY (id); CLUSTER t USING t_pkey",
                rows / 10
            ),
            INSERT,
        ),
        Scenario::ReloadKey => {
            reload("Reload with a primary key", "ALTER TABLE t ADD PRIMARY KEY (id)")
        }
        Scenario::ReloadRandom => reload("Reload with a random index", "CREATE INDEX ON t (v)"),
        Scenario::Rewrite => load("ALTER COLUMN TYPE", CTAS, "ALTER TABLE t ALTER id TYPE int8"),
        Scenario::Copy => load(
            "COPY FROM",
            &format!("{EMPTY_TABLE}; COPY source TO '{file}'"),
            &format!("COPY t FROM '{file}'"),
        ),
        Scenario::Citus
        | Scenario::Small
        | Scenario::Sweep
        | Scenario::OnCommit
        | Scenario::Bystanders
        | Scenario::IndexSizes
        | Scenario::Bloat => {
            unreachable!("these are not single loads")
        }
    }
}

pub fn run(bench: &mut Bench<'_>, scenario: Scenario, shape: Shape) {
    bench.prepare_source(shape);
    let mut load = describe(bench, scenario);
    if bench.options.released {
        let last = load.variants.len() - 1;
        load.variants.insert(last, Variant { label: RELEASED, ..load.variants[last].clone() });
    }
    bench.compare(
        format!("{}, {}", load.title, shape.title()),
        load.rows,
        &load.variants,
        |bench, variant| {
            if bench.options.released {
                let version = if variant.label == RELEASED { "VERSION measured" } else { "" };
                bench.cluster.connect().run(&format!("DROP EXTENSION bulkheap; CREATE EXTENSION bulkheap {version}"));
            }
            let session = &mut bench.session(variant);
            session.run(&load.prepare);
            if scenario == Scenario::Rewrite {
                // The old table is the source here, so it too is frozen and cached.
                session.run("VACUUM FREEZE t");
                session.run("SELECT pg_prewarm('t')");
            }
            session.run("CHECKPOINT");
            let mut sample = Sample::of(session, |session| {
                load.timed.iter().for_each(|sql| drop(session.run(sql)))
            });
            if variant.access_method == "bulkheap" {
                assert_eq!(session.number("SELECT rows FROM bulkheap.last_load"), load.rows.into());
                sample.note = session.text(
                    "SELECT format('writer %s, %s whole pages, %s kB buffered', writer, pages, peak_memory / 1024) FROM bulkheap.last_load",
                );
            }
            let kind = if load.prepare.contains(VIEW) || load.timed[0] == VIEW {
                "MATERIALIZED VIEW"
            } else {
                "TABLE"
            };
            session.run(&format!("DROP {kind} t"));
            sample
        },
    );
}
