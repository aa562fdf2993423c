//! What applications send, to tables like theirs, under a real collation.

use std::error::Error;
use std::time::{Duration, Instant};

use harness::{Cluster, Session, succeed};
use postgres::types::private::BytesMut;
use postgres::types::{Format, IsNull, ToSql, Type, to_sql_checked};

use crate::Options;
use crate::measure::{self, Bench, Sample, Variant};

const COLUMNS: &str = "account_id, reference, email, status, amount, tags, payload, created_at";
const TYPES: [&str; 8] =
    ["bigint", "text", "text", "status", "numeric", "text", "jsonb", "timestamptz"];

pub struct Workload {
    pub name: &'static str,
    /// Whether `orders` has its five B-trees and its foreign key before `prepare` runs.
    has_keys: bool,
    prepare: &'static str,
    work: Work,
    /// They share the statements out.
    clients: usize,
}

#[derive(Clone, Copy)]
enum Work {
    Once(&'static str),
    /// So many times, each in its own transaction, with `{n}` counting from 0.
    Repeated(u32, &'static str),
    /// A quarter of the incoming rows, in statements of so many.
    Batches(usize, Form),
    /// `pg_restore` of the orders and their accounts, with so many jobs.
    Restore(u32),
}

#[derive(Clone, Copy)]
enum Form {
    /// Literal VALUES, and what follows them.
    Values(&'static str),
    /// VALUES of rows of which half exist.
    Upsert,
    Bound,
    Unnest,
    Copy,
    /// An UPDATE with a CASE over the ids for each column, as Django's `bulk_update` sends it.
    Cases,
    /// Prepared, and all in one transaction.
    Single,
}

const ALL_ROWS: &str = "INSERT INTO orders ({columns}) SELECT {columns} FROM incoming";
const INSERT: Work = Work::Once(ALL_ROWS);
const COPY: Work = Work::Once("COPY orders ({columns}) FROM '{files}/incoming.csv' (FORMAT csv)");
const DELETE: Work = Work::Once("DELETE FROM orders WHERE id % 2 = 0");
const RETURNING: Form = Form::Values("RETURNING id");
const ON_CONFLICT: &str =
    "ON CONFLICT (reference) DO UPDATE SET status = excluded.status, amount = excluded.amount";
const DEFERRED: &str =
    "ALTER TABLE orders ALTER CONSTRAINT orders_account_id_fkey DEFERRABLE INITIALLY DEFERRED";
const PARTITIONS: &str = "ALTER TABLE orders RENAME TO old;
    CREATE TABLE orders (LIKE old INCLUDING DEFAULTS) PARTITION BY HASH (account_id);
    CREATE SEQUENCE ids START 1000000; ALTER TABLE orders ALTER id SET DEFAULT nextval('ids');
    DO $$ BEGIN FOR n IN 0..63 LOOP
        EXECUTE format('CREATE TABLE orders_%s PARTITION OF orders FOR VALUES WITH (MODULUS 64, REMAINDER %1$s)', n);
    END LOOP; END $$;
    INSERT INTO orders TABLE old; DROP TABLE old;
    CREATE INDEX ON orders (id); CREATE INDEX ON orders (reference); CREATE INDEX ON orders (account_id)";

macro_rules! children {
    ($of:literal, $action:literal) => {
        concat!(
            "CREATE TABLE lines AS SELECT id AS order_id, n, amount FROM orders, generate_series(1, 3) AS n ", $of,
            "; CREATE INDEX ON lines (order_id); ALTER TABLE lines ADD FOREIGN KEY (order_id) REFERENCES orders ", $action
        )
    };
}

/// A table with a unique key of this type and so many earlier rows, and as many to add.
macro_rules! keys {
    ($name:literal, $kind:literal, $value:literal) => {
        plain(
            $name,
            concat!(
                "CREATE COLLATION caseless (provider = icu, locale = 'und-u-ks-level2', deterministic = false);
                 CREATE COLLATION pinyin (provider = icu, locale = 'zh'); CREATE TABLE t (k ", $kind, ");
                 CREATE TABLE keys AS SELECT n, ", $value, " AS k FROM generate_series(1, 2 * {rows}) AS n, md5(n::text) AS hash;
                 INSERT INTO t SELECT k FROM keys WHERE n <= {rows}; ALTER TABLE t ADD UNIQUE (k)"
            ),
            Work::Once("INSERT INTO t SELECT k FROM keys WHERE n > {rows}"),
        )
    };
}

const fn keyed(name: &'static str, prepare: &'static str, work: Work) -> Workload {
    Workload { name, has_keys: true, prepare, work, clients: 1 }
}

const fn crowded(name: &'static str, work: Work) -> Workload {
    Workload { clients: 8, ..keyed(name, "", work) }
}

const fn plain(name: &'static str, prepare: &'static str, work: Work) -> Workload {
    Workload { name, has_keys: false, prepare, work, clients: 1 }
}

#[rustfmt::skip]
pub const WORKLOADS: &[Workload] = &[
    keyed("orders-copy", "", COPY),
    keyed("orders-insert", "", INSERT),
    plain("orders-copy-bare", "TRUNCATE orders", COPY),
    keyed("orders-upsert", "", Work::Once("INSERT INTO orders ({columns}) SELECT {columns} FROM overlapping {on_conflict}")),
    keyed("orders-deferred-key", DEFERRED, INSERT),
    keyed("orders-transition", "CREATE FUNCTION nothing() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';
        CREATE TRIGGER t AFTER INSERT ON orders REFERENCING NEW TABLE AS new EXECUTE FUNCTION nothing()", INSERT),
    plain("gin-jsonb", "CREATE INDEX ON orders USING gin (payload)", INSERT),
    plain("gin-array", "CREATE INDEX ON orders USING gin (tags)", INSERT),
    plain("gin-trigram", "CREATE INDEX ON orders USING gin (email gin_trgm_ops)", INSERT),
    keys!("keys-mixed-case", "text", "translate(hash, '012345abc', 'ABC-_ .Xy') || n"),
    keys!("keys-urls", "text", "'https://www.example.com/catalog/products/' || n % 9 || '/' || hash"),
    keys!("keys-unicode", "text", "translate(left(hash, 12), '0123456789', 'äÄßéжЖюñøç') || n"),
    keys!("keys-icu", "text COLLATE \"en-x-icu\"", "translate(hash, '012345abc', 'ABC-_ .Xy') || n"),
    keys!("keys-caseless", "text COLLATE caseless", "translate(hash, '012345abc', 'ABC-_ .Xy') || n"),
    keys!("keys-pinyin", "text COLLATE pinyin", "translate(left(hash, 8), '0123456789abcdef', '王李张刘陈杨黄赵周吴徐孙马朱胡郭') || n"),
    plain("build-indexes", ALL_ROWS, Work::Once("CALL add_indexes()")),
    plain("build-indexes-2-cores", ALL_ROWS, Work::Once("SET max_parallel_maintenance_workers = 1; CALL add_indexes()")),
    keyed("restore-orders", ALL_ROWS, Work::Restore(1)),
    keyed("restore-orders-2-jobs", ALL_ROWS, Work::Restore(2)),
    keyed("orders-rewrite", "", Work::Once("ALTER TABLE orders ALTER amount TYPE numeric(14, 3)")),
    keyed("delete-cascade", children!("", "ON DELETE CASCADE"), DELETE),
    keyed("delete-set-null", children!("", "ON DELETE SET NULL"), DELETE),
    keyed("delete-referenced", children!("WHERE id % 2 = 1", ""), DELETE),
    keyed("delete-unindexed", concat!(children!("WHERE id % 2 = 1", ""), "; DROP INDEX lines_order_id_idx"),
        Work::Once("DELETE FROM orders WHERE id % 2 = 0 AND id <= 4000")),
    plain("compressed-wal", "", Work::Once("SET wal_compression = on; CREATE TABLE t AS TABLE incoming")),
    plain("compressed-wal-lz4", "", Work::Once("SET wal_compression = lz4; CREATE TABLE t AS TABLE incoming")),
    plain("compressed-wal-zstd", "", Work::Once("SET wal_compression = zstd; CREATE TABLE t AS TABLE incoming")),
    plain("wide-text", "DO $$ BEGIN EXECUTE format('CREATE TABLE t (%s)',
        (SELECT string_agg(format('c%s text', n), ',') FROM generate_series(1, 40) AS n)); END $$",
        Work::Once("COPY t FROM '{files}/wide.csv' (FORMAT csv)")),
    keyed("values-100", "", Work::Batches(100, RETURNING)),
    keyed("values-1000", "", Work::Batches(1000, RETURNING)),
    plain("values-100-partitions", PARTITIONS, Work::Batches(100, RETURNING)),
    plain("copy-100-partitions", PARTITIONS, Work::Batches(100, Form::Copy)),
    keyed("upsert-100", "", Work::Batches(100, Form::Upsert)),
    keyed("upsert-1000", "", Work::Batches(1000, Form::Upsert)),
    keyed("bound-1000", "", Work::Batches(1000, Form::Bound)),
    keyed("unnest-1000", "", Work::Batches(1000, Form::Unnest)),
    keyed("django-1000", DEFERRED, Work::Batches(1000, Form::Unnest)),
    keyed("bulk-update-1000", "", Work::Batches(1000, Form::Cases)),
    keyed("copy-5000", "", Work::Batches(5000, Form::Copy)),
    crowded("values-100-8-clients", Work::Batches(100, RETURNING)),
    crowded("bound-1000-8-clients", Work::Batches(1000, Form::Bound)),
    crowded("upsert-1000-8-clients", Work::Batches(1000, Form::Upsert)),
    crowded("copy-5000-8-clients", Work::Batches(5000, Form::Copy)),
    keyed("single-rows", "", Work::Batches(1, Form::Single)),
    keyed("copy-10", "ALTER TABLE orders DROP CONSTRAINT orders_reference_key",
        Work::Repeated(5000, "COPY orders ({columns}) FROM '{files}/ten.csv' (FORMAT csv)")),
    plain("copy-skipping", "TRUNCATE orders",
        Work::Once("COPY orders ({columns}) FROM '{files}/mostly-bad.csv' (FORMAT csv, ON_ERROR ignore)")),
    plain("copy-60-five-values", "CREATE TABLE t (v int); CREATE INDEX ON t (v);
        COPY (SELECT n % 5 FROM generate_series(1, 60) AS n) TO '{files}/sixty'", Work::Repeated(5000, "COPY t FROM '{files}/sixty'")),
    keyed("update-500", "", Work::Repeated(200, "UPDATE orders SET status = 'paid', created_at = now() WHERE id BETWEEN {n} * 500 + 1 AND {n} * 500 + 500")),
    plain("update-growth", "CREATE TABLE t (id bigint PRIMARY KEY, v int); CREATE INDEX ON t (v);
        INSERT INTO t SELECT n, 0 FROM generate_series(1, 20000) AS n", Work::Repeated(200, "UPDATE t SET v = v + 1 WHERE id % 10 = {n} % 10")),
    plain("merge-delete-partitions", "CREATE TABLE t (id bigint PRIMARY KEY, v int) PARTITION BY HASH (id);
        DO $$ BEGIN FOR n IN 0..399 LOOP
            EXECUTE format('CREATE TABLE t_%s PARTITION OF t FOR VALUES WITH (MODULUS 400, REMAINDER %1$s)', n);
        END LOOP; END $$; INSERT INTO t SELECT id, 0 FROM orders",
        Work::Repeated(10, "MERGE INTO t USING (SELECT n * 50 + {n} AS id FROM generate_series(1, 16000) AS n) AS s ON t.id = s.id
            WHEN MATCHED AND s.id % 3 = 0 THEN DELETE WHEN MATCHED THEN UPDATE SET v = 1 WHEN NOT MATCHED THEN INSERT VALUES (s.id, 2)")),
];

/// A parameter in the text format, as most drivers send it.
#[derive(Debug)]
struct Text(String);

impl ToSql for Text {
    fn to_sql(&self, _: &Type, out: &mut BytesMut) -> Result<IsNull, Box<dyn Error + Sync + Send>> {
        out.extend_from_slice(self.0.as_bytes());
        Ok(IsNull::No)
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    fn encode_format(&self, _: &Type) -> Format {
        Format::Text
    }

    to_sql_checked!();
}

enum Step {
    Sql(String),
    /// For the workload's one prepared statement.
    Bind(Vec<Text>),
    Copy(String),
}

fn list(items: impl Iterator<Item = String>) -> String {
    items.collect::<Vec<_>>().join(", ")
}

impl Form {
    fn prepared(self, rows: usize) -> Option<String> {
        let row = |row| {
            format!("({})", list((1..=TYPES.len()).map(|n| format!("${}", row * TYPES.len() + n))))
        };
        let source = match self {
            Self::Bound | Self::Single => format!("VALUES {}", list((0..rows).map(row))),
            Self::Unnest => format!(
                "SELECT {} FROM unnest({}) AS u ({COLUMNS})",
                COLUMNS.replace("tags", "tags::text[]"),
                list(TYPES.iter().zip(1..).map(|(kind, n)| format!("${n}::{kind}[]")))
            ),
            _ => return None,
        };
        Some(format!("INSERT INTO orders ({COLUMNS}) {source} RETURNING id"))
    }

    /// No value has a quote of SQL's, a tab or a backslash.
    fn step(self, number: usize, rows: &[Vec<String>]) -> Step {
        let values = || list(rows.iter().map(|row| format!("('{}')", row.join("', '"))));
        let ids = || number * rows.len() + 1..=(number + 1) * rows.len();
        let case = |column: usize| -> String {
            ids()
                .zip(rows)
                .map(|(id, row)| format!("WHEN id = {id} THEN '{}' ", row[column]))
                .collect()
        };
        match self {
            Self::Values(end) => {
                Step::Sql(format!("INSERT INTO orders ({COLUMNS}) VALUES {} {end}", values()))
            }
            Self::Upsert => Step::Sql(format!(
                "INSERT INTO orders ({COLUMNS}) VALUES {} {ON_CONFLICT} RETURNING id",
                values()
            )),
            Self::Bound | Self::Single => {
                Step::Bind(rows.iter().flatten().cloned().map(Text).collect())
            }
            Self::Unnest => {
                let array = |n: usize| list(rows.iter().map(|row| format!("{:?}", row[n])));
                Step::Bind((0..TYPES.len()).map(|n| Text(format!("{{{}}}", array(n)))).collect())
            }
            Self::Copy => Step::Copy(rows.iter().map(|row| row.join("\t") + "\n").collect()),
            Self::Cases => Step::Sql(format!(
                "UPDATE orders SET status = (CASE {}END)::status, amount = (CASE {}END)::numeric WHERE id IN ({})",
                case(3),
                case(4),
                list(ids().map(|id| id.to_string()))
            )),
        }
    }
}

pub struct Applications<'a> {
    pub bench: Bench<'a>,
    pub rows: u32,
}

impl<'a> Applications<'a> {
    /// Makes the databases `plain` and `keyed`, of which each run gets a copy.
    pub fn start(options: &'a Options) -> Self {
        let bench = Bench::start(
            options,
            &[measure::SETTINGS, &["wal_level = replica", "max_parallel_maintenance_workers = 0"]]
                .concat(),
        );
        let this = Self { bench, rows: (options.scale * 400_000.0) as u32 };
        let cluster = &this.bench.cluster;
        cluster.connect().run("CREATE DATABASE plain TEMPLATE template0 LOCALE 'en_US.UTF-8'");
        cluster.connect_to("plain").run(&this.fill_in(include_str!("applications.sql")));
        cluster.connect_to("plain").run("VACUUM (FREEZE, ANALYZE)");
        cluster.connect().run("CREATE DATABASE keyed TEMPLATE plain");
        cluster.connect_to("keyed").run("CALL add_indexes(); ALTER TABLE orders ADD FOREIGN KEY (account_id) REFERENCES accounts");
        this
    }

    /// The same tables and rows, for another server.
    pub fn schema_for(&self, other: &Cluster) -> String {
        self.fill_in(&measure::in_directory(other, include_str!("applications.sql")))
    }

    pub fn fill_in(&self, sql: &str) -> String {
        let sql = sql.replace("{columns}", COLUMNS).replace("{rows}", &self.rows.to_string());
        measure::in_directory(&self.bench.cluster, &sql.replace("{on_conflict}", ON_CONFLICT))
    }

    fn steps(&self, work: Work) -> Vec<Step> {
        let (size, form) = match work {
            Work::Once(sql) => return vec![Step::Sql(self.fill_in(sql))],
            Work::Repeated(count, sql) => {
                return (0..count)
                    .map(|n| Step::Sql(self.fill_in(sql).replace("{n}", &n.to_string())))
                    .collect();
            }
            Work::Batches(size, form) => (size, form),
            Work::Restore(_) => return Vec::new(),
        };
        let source = if matches!(form, Form::Upsert) { "overlapping" } else { "incoming" };
        let rows = self
            .bench
            .cluster
            .connect_to("plain")
            .run(&format!("SELECT {COLUMNS} FROM {source} LIMIT {} / 4", self.rows));
        let rows: Vec<Vec<_>> =
            rows.iter().map(|row| row.split('|').map(str::to_owned).collect()).collect();
        let mut steps: Vec<_> =
            rows.chunks_exact(size).enumerate().map(|(n, rows)| form.step(n, rows)).collect();
        if matches!(form, Form::Single) {
            steps.insert(0, Step::Sql("BEGIN".to_owned()));
            steps.push(Step::Sql("COMMIT".to_owned()));
        }
        steps
    }

    fn copy_database(&self, name: &str, template: &str) {
        let mut session = self.bench.cluster.connect();
        session.run(&format!("DROP DATABASE IF EXISTS {name} (FORCE)"));
        let strategy = if session.major_version() > 14 { "STRATEGY file_copy" } else { "" };
        session.run(&format!("CREATE DATABASE {name} TEMPLATE {template} {strategy}"));
    }

    /// Makes what each run starts from.
    pub fn prepare(&self, has_keys: bool, sql: &str) {
        self.copy_database("prepared", if has_keys { "keyed" } else { "plain" });
        self.bench.cluster.connect_to("prepared").run(sql);
        self.bench.cluster.connect_to("prepared").run("VACUUM (FREEZE, ANALYZE)");
    }

    /// Makes the database `run` a cached copy of that.
    pub fn reset(&self) {
        self.copy_database("run", "prepared");
        self.bench.cluster.connect_to("run").run(
            "SELECT pg_prewarm(oid) FROM pg_class WHERE relkind IN ('r', 'i') AND relnamespace = 'public'::regnamespace; CHECKPOINT",
        );
    }

    pub fn run(&mut self, workload: &Workload) {
        let (steps, prepare) = (self.steps(workload.work), self.fill_in(workload.prepare));
        let (rows, prepared) = match workload.work {
            Work::Batches(size, form) => (self.rows / 4, form.prepared(size)),
            _ => (self.rows, None),
        };
        let cluster = &self.bench.cluster;
        self.prepare(workload.has_keys, &prepare);
        if let Work::Restore(_) = workload.work {
            let dump =
                "--table=orders --table=accounts --format=custom --file=orders.dump prepared";
            succeed(cluster.tool("pg_dump").args(dump.split(' ')));
            cluster.connect_to("prepared").run("DROP TABLE orders, accounts");
        }
        let variants = [
            Variant::stock("stock", ""),
            Variant::stock("bulkheap", "LOAD 'bulkheap'; SET bulkheap.tables = 'all'"),
        ];
        let samples = self.bench.sample(&variants, |_, variant| {
            self.reset();
            let mut others = Vec::from_iter((0..workload.clients).map(|_| cluster.connect_to("run")));
            others.iter_mut().for_each(|it| _ = it.run(&variant.settings));
            let (session, mut slowest) = (&mut others.remove(0), Duration::ZERO);
            let mut sample = Sample::of(session, |session| {
                if let Work::Restore(jobs) = workload.work {
                    return measure::restore(cluster, variant, &format!("--jobs={jobs} --dbname=run orders.dump"));
                }
                let clients = std::iter::once(session).chain(&mut others).enumerate();
                let (steps, prepared) = (|first| steps.iter().skip(first).step_by(workload.clients), prepared.as_deref());
                slowest = std::thread::scope(|scope| {
                    let threads = Vec::from_iter(clients.map(|(n, it)| scope.spawn(move || send(it, steps(n), prepared))));
                    threads.into_iter().map(|it| it.join().unwrap()).max().unwrap()
                });
            });
            let indexes = session.number("SELECT coalesce(sum(pg_relation_size(oid)), 0) FROM pg_class WHERE relkind = 'i' AND relname ~ '^(t|orders|lines)_'") ;
            sample.note = format!("{:.1} MB of indexes, busy {:.2} s, {:.0} MB of memory when idle, slowest {slowest:.0?}", indexes as f64 / 1e6, sample.busy, measure::memory_of(session.pid()) as f64 / 1e3);
            sample
        });
        self.bench.print(workload.name.to_owned(), rows, samples);
    }
}

/// Returns the time of the slowest.
fn send<'a>(
    session: &mut Session,
    steps: impl Iterator<Item = &'a Step>,
    prepared: Option<&str>,
) -> Duration {
    let statement = prepared.map(|sql| session.client.prepare(sql).unwrap());
    let time = |step: &Step| {
        let start = Instant::now();
        match step {
            Step::Sql(sql) => session.client.batch_execute(sql).unwrap(),
            Step::Bind(values) => {
                _ = session
                    .client
                    .execute(
                        statement.as_ref().unwrap(),
                        &Vec::from_iter(values.iter().map(|it| it as _)),
                    )
                    .unwrap()
            }
            Step::Copy(data) => {
                _ = session
                    .copy_in(&format!("COPY orders ({COLUMNS}) FROM STDIN"), data.as_bytes())
                    .unwrap()
            }
        }
        start.elapsed()
    };
    steps.map(time).max().unwrap_or_default()
}
