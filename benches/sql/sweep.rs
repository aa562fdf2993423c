//! Each command against stock, over the rows in a statement and many kinds of table.
//!
//! Statements repeat inside one PL/pgSQL loop, so no parsing, round trip or commit hides their cost.
//! Each side has a table of its own, and both get the same statements in turn.

use harness::Session;

use crate::measure::{self, Bench, Sample, median_by};

const SIZES: [u32; 9] = [1, 2, 10, 50, 60, 100, 300, 1000, 100_000];
const EARLIER_ROWS: u32 = 200_000;
/// A sample has at least so many.
const LEAST_ROWS: u32 = 3000;
/// Below this speed, or above these sizes, a cell is worse than stock.
const LIMITS: (f64, f64, f64) = (0.95, 1.05, 1.1);

#[derive(Clone, Copy)]
struct Kind {
    name: &'static str,
    /// The types and the values of the columns `k` and `payload`, for row `n`.
    key: (&'static str, &'static str),
    payload: (&'static str, &'static str),
    partitions: u32,
    prepare: &'static str,
    settings: &'static str,
}

const PRIMARY_KEY: &str = "ALTER TABLE t ADD PRIMARY KEY (id)";
const INDEXES: &str =
    "ALTER TABLE t ADD PRIMARY KEY (id); CREATE INDEX ON t (k); CREATE INDEX ON t (v)";
const KEYED: Kind = Kind {
    name: "key",
    key: ("int", "hashint4(n)"),
    payload: ("float8", "n"),
    partitions: 0,
    prepare: PRIMARY_KEY,
    settings: "",
};
const INDEXED: Kind = Kind { name: "indexes", prepare: INDEXES, ..KEYED };

#[rustfmt::skip]
const KINDS: &[Kind] = &[
    Kind { name: "bare", prepare: "", ..KEYED },
    KEYED,
    INDEXED,
    Kind { name: "uuid", key: ("uuid", "md5(n::text)::uuid"), ..INDEXED },
    Kind { name: "text", key: ("text", "md5(n::text)"), ..INDEXED },
    Kind { name: "five-values", key: ("int", "n % 5"), ..INDEXED },
    Kind { name: "hash-index", prepare: "ALTER TABLE t ADD PRIMARY KEY (id); CREATE INDEX ON t USING hash (k)", ..KEYED },
    Kind { name: "gin", key: ("int[]", "ARRAY[n % 10, n % 1000, n]"), prepare: "ALTER TABLE t ADD PRIMARY KEY (id); CREATE INDEX ON t USING gin (k)", ..KEYED },
    Kind { name: "foreign-key", prepare: "ALTER TABLE t ADD PRIMARY KEY (id); CREATE TABLE parent (id int PRIMARY KEY);
        INSERT INTO parent SELECT generate_series(0, 9999); ALTER TABLE t ADD FOREIGN KEY (v) REFERENCES parent", ..KEYED },
    Kind { name: "1kB", payload: ("text", "repeat('x', 1000)"), ..KEYED },
    Kind { name: "toast", payload: ("text", "repeat('x', 3000)"), ..KEYED },
    Kind { name: "16-partitions", partitions: 16, ..INDEXED },
    Kind { name: "256-partitions", partitions: 256, ..INDEXED },
    Kind { name: "pglz", settings: "SET wal_compression = on", ..INDEXED },
];

/// Each has the rows `n` from `a` to `b`. With a share, those are among the earlier rows.
#[rustfmt::skip]
const COMMANDS: &[(&str, f64, &str)] = &[
    ("insert", 0.0, "INSERT INTO t {rows}"),
    ("copy", 0.0, "COPY t (k, v, payload) FROM '{files}/rows'"),
    ("create-as", 0.0, "EXECUTE format('CREATE TABLE created_%s AS TABLE few', a)"),
    ("update", 1.0, "UPDATE t SET v = (v + 1) % 10000 WHERE id BETWEEN a AND b"),
    ("upsert", 0.5, "INSERT INTO t {rows} ON CONFLICT (id) DO UPDATE SET v = (t.v + 1) % 10000"),
    ("merge", 0.5, "MERGE INTO t USING ({rows}) AS s (id, k, v, payload) ON t.id = s.id
        WHEN MATCHED THEN UPDATE SET v = (t.v + 1) % 10000 WHEN NOT MATCHED THEN INSERT VALUES (s.*)"),
    ("delete", 1.0, "DELETE FROM t WHERE id BETWEEN a AND b"),
];

/// Counts with each cell's WAL. Otherwise the sides would pay for their pending lists in different cells.
const FLUSH: &str =
    "SELECT gin_clean_pending_list(c.oid) FROM pg_class AS c JOIN pg_am ON pg_am.oid = relam
    WHERE amname = 'gin' AND relnamespace = current_schema::regnamespace";
/// A virtual machine may take ten times as long for memory that it has not used yet, so each sample frees its own.
const DROP_CREATED: &str = "DO $$ DECLARE it regclass; BEGIN
    FOR it IN SELECT oid FROM pg_class WHERE relname ~ '^created_' AND relnamespace = current_schema::regnamespace
    LOOP EXECUTE format('DROP TABLE %s', it); END LOOP; END $$";

impl Kind {
    fn rows(&self, id: &str, range: &str) -> String {
        format!(
            "SELECT {id}, {}, n % 10000, {} FROM generate_series({range}) AS n",
            self.key.1, self.payload.1
        )
    }

    fn connect(&self, bench: &Bench<'_>, side: &str) -> Session {
        let (mut session, count) = (bench.cluster.connect(), self.partitions);
        let divided = if count > 0 { "PARTITION BY HASH (id)" } else { "" };
        session.run(&format!(
            "DROP SCHEMA IF EXISTS {side} CASCADE; CREATE SCHEMA {side}; SET search_path = {side}; SET synchronous_commit = off;
             CREATE SEQUENCE ids AS int START 1000000000;
             CREATE TABLE t (id int DEFAULT nextval('ids'), k {}, v int, payload {}) {divided};
             DO $$ BEGIN FOR n IN 0..{count} - 1 LOOP
                 EXECUTE format('CREATE TABLE part_%s PARTITION OF t FOR VALUES WITH (MODULUS {count}, REMAINDER %1$s)', n);
             END LOOP; END $$;
             INSERT INTO t {}; {}; {}",
            self.key.0, self.payload.0, self.rows("n", &format!("1, {EARLIER_ROWS}")), self.prepare, self.settings
        ));
        session.run("VACUUM ANALYZE t");
        session.run(if side == "ours" {
            "LOAD 'bulkheap'; SET bulkheap.tables = 'all'"
        } else {
            ""
        });
        session
    }
}

/// Returns how many cells are worse than stock.
fn sweep(bench: &Bench<'_>, kind: &Kind) -> usize {
    let mut sides = ["stock", "ours"].map(|side| kind.connect(bench, side));
    sides[0].run("CHECKPOINT");
    let (mut new, mut old, mut worse) = (EARLIER_ROWS + 1, 0, 0);
    let has_merge = sides[0].major_version() > 14;
    let is_possible = |&&(name, share, _): &&(&str, f64, &str)| {
        (share == 0.0 || !kind.prepare.is_empty())
            && (name != "merge" || has_merge)
            && (name != "create-as" || kind.prepare == PRIMARY_KEY)
    };
    for &(name, share, statement) in COMMANDS
        .iter()
        .filter(is_possible)
        .filter(|it| bench.options.wants(COMMANDS.iter().map(|it| it.0), it.0))
    {
        let id = if share == 0.5 {
            format!("CASE n % 2 WHEN 0 THEN n ELSE n % {EARLIER_ROWS} END")
        } else {
            "n".to_owned()
        };
        let statement = measure::in_directory(
            &bench.cluster,
            &statement.replace("{rows}", &kind.rows(&id, "a, b")),
        );
        print!("{:<16}{name:<10}", kind.name);
        for size in SIZES {
            let few = format!(
                "DROP TABLE IF EXISTS few; CREATE TABLE few (id, k, v, payload) AS {}; COPY few (k, v, payload) TO '{{files}}/rows'",
                kind.rows("n", &format!("1, {size}"))
            );
            sides
                .iter_mut()
                .for_each(|it| _ = it.run(&measure::in_directory(&bench.cluster, &few)));
            let is_slow = name == "create-as" || (kind.partitions > 100 && share > 0.0);
            let count = (LEAST_ROWS / size).clamp(1, if is_slow { 20 } else { 1000 });
            let (mut speeds, mut wal) = (Vec::new(), [0; 2]);
            for run in 0..if size > LEAST_ROWS { 1 } else { 2 * bench.options.runs + 1 } {
                let (first, end) =
                    if share == 1.0 { (&mut old, EARLIER_ROWS) } else { (&mut new, u32::MAX) };
                let start = if *first + count * size > end { 0 } else { *first };
                *first = start + count * size;
                let work = format!(
                    "DO $$ DECLARE b int; BEGIN FOR a IN {start}..{} BY {size} LOOP b = a + {size} - 1; {statement}; END LOOP; END $$",
                    *first - 1
                );
                let mut busy = [0.0; 2];
                for side in [run as usize % 2, 1 - run as usize % 2] {
                    let sample = Sample::of(&mut sides[side], |session| _ = session.run(&work));
                    (busy[side], wal[side]) = (sample.busy, wal[side] + sample.wal_bytes);
                    if name == "create-as" {
                        sides[side].run(DROP_CREATED);
                    }
                }
                speeds.push(busy[0] / busy[1]);
            }
            for (side, wal) in sides.iter_mut().zip(&mut wal) {
                *wal += Sample::of(side, |session| _ = session.run(FLUSH)).wal_bytes;
            }
            let (speed, wal) = (median_by(speeds, |&it| it), wal[1] as f64 / wal[0] as f64);
            let [slow, large] =
                [speed < LIMITS.0, wal > LIMITS.1].map(|is_worse| if is_worse { '!' } else { ' ' });
            worse += usize::from([slow, large] != [' '; 2]);
            print!("{speed:>6.2}{slow}{wal:>4.2}{large}");
        }
        let size = "SELECT sum(pg_indexes_size(oid)) + 1 FROM pg_class WHERE relnamespace = current_schema::regnamespace";
        let [stock, ours] = sides.each_mut().map(|it| it.number(size) as f64);
        worse += usize::from(ours / stock > LIMITS.2);
        println!("{:>7.2}{}", ours / stock, if ours / stock > LIMITS.2 { "!" } else { "" });
    }
    worse
}

pub fn run(bench: &Bench<'_>) {
    println!(
        "\nSpeed by processor time, and WAL, against stock's. A cell that is worse has a mark."
    );
    let sizes: String = SIZES.iter().map(|size| format!("{size:>11} ")).collect();
    println!("{:<26}{sizes}indexes", "Rows in a statement");
    let kinds =
        KINDS.iter().filter(|kind| bench.options.wants(KINDS.iter().map(|it| it.name), kind.name));
    println!("{} cells are worse than stock.", kinds.map(|kind| sweep(bench, kind)).sum::<usize>());
}
