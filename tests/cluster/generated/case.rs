//! One random schema, with loads and settings.
//!
//! A load has at most one bad row, because with several the first one reported may differ.

use fastrand::Rng;
use harness::Way;

/// A type, and a value of it for the row number `n`.
const COLUMNS: &[(&str, &str)] = &[
    ("bool", "n % 2 = 0"),
    ("int2", "(n % 30000)::int2"),
    ("int8", "n * 1000000007::int8"),
    ("float8", "n / 7.0::float8"),
    ("numeric", "n / 3.0"),
    ("uuid", "md5(n::text)::uuid"),
    ("name", "n::text::name"),
    ("interval", "make_interval(days => n)"),
    ("timetz", "'01:02+03'::timetz"),
    ("positive", "n::positive"),
    ("int[]", "ARRAY[n] || n"),
    ("float8[]", "array_fill(n::float8, ARRAY[n % 20])"),
    ("jsonb", "jsonb_build_object('n', n)"),
    ("int2vector", "'1 2 3'::int2vector"),
    ("text", "repeat('x', n % 140)"),
    ("text", "repeat('y', 1900 + n % 150)"),
    ("text", "CASE n % 150 WHEN 7 THEN repeat('z', 30000) WHEN 9 THEN noise(n, 5000) ELSE '' END"),
    ("bytea", "convert_to(repeat('b', n % 9), 'UTF8')"),
];

/// What hidden code does in the middle of a load into `TARGET`. `%1$s` is the row's number.
const ACTIONS: &[&str] = &[
    "SELECT FROM TARGET",
    "SELECT FROM TARGET WHERE id = %1$s - 1",
    // One row: a CHECK would record the order of several, which may lie elsewhere than in stock.
    "UPDATE TARGET SET id = id WHERE id = %1$s - 2",
    "DELETE FROM TARGET WHERE id = %1$s - 3",
    "INSERT INTO TARGET (id) SELECT %1$s * 1000 + generate_series(1, 300)",
    "COPY TARGET (id) FROM PROGRAM 'seq %1$s001 %1$s300'",
    "CREATE OR REPLACE TRIGGER late AFTER INSERT ON TARGET FOR EACH ROW EXECUTE FUNCTION record_call()",
    "CREATE INDEX ON p0 (id)",
    "INSERT INTO side SELECT generate_series(1, 500)",
    "DO $d$ BEGIN INSERT INTO side SELECT generate_series(1, 500); PERFORM 1 / (%1$s %% 2);
     EXCEPTION WHEN division_by_zero THEN END $d$",
    "DO $d$ BEGIN COPY side FROM PROGRAM 'seq 3000'; PERFORM 1 / (%1$s %% 2);
     EXCEPTION WHEN division_by_zero THEN END $d$",
];

/// What a statement trigger does to the table that is about to be loaded.
const DDL: &[&str] = &[
    "DROP TRIGGER IF EXISTS each_row ON t",
    "CREATE OR REPLACE TRIGGER late AFTER INSERT ON t FOR EACH ROW EXECUTE FUNCTION record_call()",
    "CREATE INDEX ON p0 (id)",
    "ALTER TABLE p0 ADD CHECK (id IS NOT NULL) NOT VALID",
    "TRUNCATE p0",
    "DELETE FROM t WHERE id % 2 = 0",
];

/// Each load has a range of ids of its own.
const IDS_PER_LOAD: u32 = 20_000;

pub struct Case {
    pub way: Way,
    /// For bulkheap's side only.
    pub settings: String,
    pub statements: Vec<String>,
}

struct Generator {
    random: Rng,
    statements: Vec<String>,
    /// Besides `id`, each column's name and value.
    columns: Vec<(String, String)>,
    is_partitioned: bool,
    has_view: bool,
    /// Whether `id` can be an arbiter.
    has_key: bool,
    loads: u32,
}

impl Case {
    pub fn generate(seed: u64) -> Self {
        let mut generator = Generator {
            random: Rng::with_seed(seed),
            statements: Vec::new(),
            columns: Vec::new(),
            is_partitioned: false,
            has_view: false,
            has_key: false,
            loads: 0,
        };
        generator.add("CREATE TABLE side (id int)");
        generator.table();
        generator.table_extras();
        generator.user_code();
        (0..generator.random.u8(1..6)).for_each(|_| generator.step());
        generator.insert();
        if generator.chance(35) {
            generator.change();
        }
        let way = Way {
            by_access_method: generator.chance(60),
            writer: "pages",
            min_rows: generator.pick(&[Some(0), Some(0), Some(1), Some(200), None]),
        };
        let settings = format!(
            "SET bulkheap.buffer_size = {}; SET bulkheap.freeze_rows = {}; SET bulkheap.defer_indexes = {};
             SET bulkheap.index_memory = {}",
            generator.pick(&[64, 256, 1024, 16_384]),
            generator.chance(30),
            generator.chance(80),
            generator.pick(&[1024, 65_536]),
        );
        Self { way, settings, statements: generator.statements }
    }
}

impl Generator {
    fn chance(&mut self, percent: u8) -> bool {
        self.random.u8(0..100) < percent
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.random.usize(..choices.len())]
    }

    fn add(&mut self, sql: impl Into<String>) {
        self.statements.push(sql.into());
    }

    fn maybe(&mut self, percent: u8, sql: &str) {
        if self.chance(percent) {
            self.add(sql);
        }
    }

    fn table(&mut self) {
        let mut definitions = vec!["id int".to_owned()];
        for number in 0..self.pick(&[0, 1, 2, 3, 5, 9]) {
            let (kind, value) = self.pick(COLUMNS);
            let nulls = self.pick(&[1_000_000, 1_000_000, 7, 2]);
            definitions.push(format!("c{number} {kind}"));
            self.columns.push((
                format!("c{number}"),
                format!("CASE WHEN n % {nulls} <> 0 THEN {value} END"),
            ));
        }
        definitions.push("dropped int8".to_owned());
        self.random.shuffle(&mut definitions);
        let list = definitions.join(", ");
        let options = format!(
            "WITH (fillfactor = {}, toast_tuple_target = {})",
            self.pick(&[100, 100, 70, 20]),
            self.pick(&[2032, 128])
        );
        let persistence = self.pick(&["", "", "", "UNLOGGED", "TEMP"]);

        self.is_partitioned = self.chance(35);
        if !self.is_partitioned {
            return self.add(format!("CREATE {persistence} TABLE t ({list}) {options}"));
        }
        self.add(format!("CREATE TABLE t ({list}) PARTITION BY HASH (id)"));
        let count = self.random.u8(1..5);
        for part in 0..count {
            self.random.shuffle(&mut definitions);
            let (list, bound) = (
                definitions.join(", "),
                format!("FOR VALUES WITH (MODULUS {count}, REMAINDER {part})"),
            );
            let rest = match self.random.u8(0..5) {
                0 => format!("USING heap {options}"),
                1 => format!(
                    "PARTITION BY RANGE (id); CREATE TABLE p{part}_all PARTITION OF p{part} DEFAULT"
                ),
                _ => options.clone(),
            };
            self.add(format!("CREATE TABLE p{part} ({list}) {rest}; ALTER TABLE t ATTACH PARTITION p{part} {bound}"));
        }
    }

    fn table_extras(&mut self) {
        self.maybe(60, "ALTER TABLE t DROP dropped");
        self.maybe(20, "ALTER TABLE t ADD added text DEFAULT 'default'");
        self.maybe(20, "ALTER TABLE t ADD doubled int8 GENERATED ALWAYS AS (id * 2::int8) STORED");
        // Without TOAST, each of its 30 kB values would be a bad row.
        let needs_toast = self.columns.first().is_some_and(|(_, value)| value.contains("noise"));
        if self.chance(15) && !needs_toast {
            self.add("ALTER TABLE t ALTER c0 SET STORAGE PLAIN");
        }
        self.maybe(30, "ALTER TABLE t ALTER id SET NOT NULL");
        self.maybe(30, "ALTER TABLE t ADD CHECK (id >= 0)");
        let key = self.pick(&[
            "PRIMARY KEY (id)",
            "UNIQUE (id)",
            "UNIQUE (id) DEFERRABLE",
            "UNIQUE (id) INITIALLY DEFERRED",
        ]);
        if self.chance(50) {
            self.add(format!("ALTER TABLE t ADD {key}"));
            self.has_key = !key.contains("DEFER");
        }
        let index = self.pick(&[
            "(id DESC)",
            "((id % 10))",
            "(id) WHERE id % 3 = 0",
            "USING hash (id)",
            "USING brin (id)",
            "USING gin ((ARRAY[id % 7, nullif(id % 50, 0)]))",
            "USING gin (to_tsvector('simple', id::text)) WITH (fastupdate = off)",
        ]);
        self.maybe(35, &format!("CREATE INDEX ON t {index}"));
        self.more_indexes();
        self.maybe(8, "ALTER TABLE t ADD FOREIGN KEY (id) REFERENCES t (id)");
        // A negative id has no parent.
        self.maybe(15, "ALTER TABLE t ADD FOREIGN KEY (id) REFERENCES public.parent");
        let record = "EXECUTE FUNCTION record_call()";
        let events = self.pick(&["INSERT", "INSERT OR UPDATE", "INSERT OR UPDATE"]);
        self.maybe(
            15,
            &format!("CREATE TRIGGER each_row AFTER {events} ON t FOR EACH ROW {record}"),
        );
        self.maybe(15, &format!("CREATE TRIGGER some_rows AFTER {events} ON t FOR EACH ROW WHEN (NEW.id % 11 = 0) {record}"));
        self.maybe(15, &format!("CREATE TRIGGER statement AFTER {events} ON t {record}"));
        let table = if self.is_partitioned { self.pick(&["p0", "t"]) } else { "t" };
        self.maybe(
            8,
            &format!("CREATE TRIGGER before_row BEFORE {events} ON {table} FOR EACH ROW {record}"),
        );
        self.maybe(5, &format!("CREATE TRIGGER skip BEFORE {events} ON {table} FOR EACH ROW WHEN (NEW.id % 13 = 0) EXECUTE FUNCTION skip_row()"));
    }

    /// On columns of any type whose values are sure to fit in a B-tree.
    fn more_indexes(&mut self) {
        let is_small =
            |(_, value): &&(String, String)| !value.contains("noise") && !value.contains("'y'");
        let mut names: Vec<_> =
            self.columns.iter().filter(is_small).map(|(name, _)| name.clone()).collect();
        names.push("id".to_owned());
        while self.chance(45) {
            self.random.shuffle(&mut names);
            let count = self.random.usize(1..=names.len().min(3));
            let keys: Vec<_> = (names[..count].iter())
                .map(|name| format!("{name} {}", self.pick(&["", "", "DESC", "NULLS FIRST"])))
                .collect();
            let rest = self.pick(&[
                "",
                "",
                "",
                "INCLUDE (id)",
                "WITH (fillfactor = 10)",
                "WHERE id % 2 = 0",
            ]);
            let unique = if names[..count].contains(&"id".to_owned()) {
                self.pick(&["", "UNIQUE"])
            } else {
                ""
            };
            self.add(format!("CREATE {unique} INDEX ON t ({}) {rest}", keys.join(", ")));
        }
    }

    /// Code that can tell when it runs, and on which form of a row.
    fn user_code(&mut self) {
        let size =
            format!("pg_column_size({})", self.columns.first().map_or("id", |(name, _)| name));
        self.maybe(10, &format!("ALTER TABLE t ADD CHECK (record(concat(id, {size}))) NOT VALID"));
        let system = self.pick(&["age(NEW.xmin) >= 0", "NEW.xmax = 0", "NEW.tableoid <> 0"]);
        self.maybe(
            8,
            &format!(
                "CREATE TRIGGER system AFTER INSERT ON t FOR EACH ROW WHEN (NEW.id % 7 = 0 AND {system})
                 EXECUTE FUNCTION record_call()"
            ),
        );
        let ddl = self.pick(DDL);
        self.maybe(
            10,
            &format!(
                "CREATE TRIGGER ddl BEFORE INSERT ON t EXECUTE FUNCTION run_argument('{ddl}')"
            ),
        );
        self.has_view = self.chance(12);
        if self.has_view {
            let condition = self.pick(&[
                "id >= 0",
                "age(xmin) >= 0",
                "NOT EXISTS (SELECT FROM side WHERE side.id = -t.id)",
                "(SELECT record(id::text))",
            ]);
            let names: String = self.columns.iter().map(|(name, _)| format!(", {name}")).collect();
            self.add(format!(
                "CREATE VIEW w AS SELECT id{names} FROM t WHERE {condition} WITH CHECK OPTION"
            ));
        }
    }

    /// An expression that is 0, and may do something to `table` for two of the rows.
    fn hidden_code(&mut self, table: &str, first: u32, rows: u32) -> String {
        if !self.chance(25) || rows == 0 {
            return "0".to_owned();
        }
        let [a, b] = [(); 2].map(|()| first + self.random.u32(1..=rows));
        let action = self.pick(ACTIONS).replace("TARGET", table);
        let function = self.pick(&["hidden", "hidden", "overt"]);
        format!("{function}(n, n IN ({a}, {b}), $action${action}$action$)")
    }

    fn step(&mut self) {
        match self.random.u8(0..23) {
            0..=4 => self.insert(),
            5..=7 => self.create_as(),
            8 | 9 => self.add("BEGIN; SAVEPOINT s"),
            10 => self.add("SAVEPOINT s"),
            11 | 12 => self.add("ROLLBACK TO s"),
            13 => self.add("COMMIT"),
            14 | 15 => self.add("TRUNCATE t"),
            16 => self.add("DELETE FROM t WHERE id % 3 <> 1"),
            17 => self.add("VACUUM t"),
            21 | 22 => self.change(),
            18 => self.add("ALTER TABLE t ADD rewritten int DEFAULT floor(random())"),
            19 => self.add(format!(
                "ALTER TABLE side ALTER id TYPE int USING id + hidden(id, id = 400, $action${}$action$)",
                ACTIONS[ACTIONS.len() - 1].replace("COPY side", "COPY t (id)")
            )),
            _ => {
                let first = self.next_first_id();
                self.add(format!("COPY t (id) FROM PROGRAM 'seq {first} {}'", first + 1500));
            }
        }
    }

    fn next_first_id(&mut self) -> u32 {
        self.loads += 1;
        self.loads * IDS_PER_LOAD
    }

    /// The query of a load. The column `id` is null, negative, repeated or an error in one row.
    fn query(&mut self, table: &str) -> String {
        let first = self.next_first_id();
        self.query_from(first, table)
    }

    fn query_from(&mut self, first: u32, table: &str) -> String {
        let narrow = self.columns.len() < 3;
        let rows = if narrow && self.chance(4) {
            11_000
        } else {
            self.pick(&[0, 1, 60, 250, 250, 600, 600, 1200, 1200, 2500])
        };
        let bad = match self.chance(20) && rows > 1 {
            true => format!(
                "WHEN {} THEN {}",
                first + self.random.u32(2..=rows),
                self.pick(&["NULL", "-n", "n - 1", "n / (n - n)"])
            ),
            false => "WHEN 0 THEN 0".to_owned(),
        };
        let values: String =
            self.columns.iter().map(|(name, value)| format!(", {value} AS {name}")).collect();
        let mut hidden = self.hidden_code(table, first, rows);
        // That action may fail, and of two bad rows either may be reported.
        if !bad.starts_with("WHEN 0 ") {
            hidden = hidden.replace("ON p0", "ON side");
        }
        let order = self.pick(&["", "", "ORDER BY hashint4(n)"]);
        format!(
            "SELECT CASE n {bad} ELSE n END + {hidden} AS id{values} FROM generate_series({first} + 1, {first} + {rows}) AS n {order}"
        )
    }

    /// The settings before and after a statement that may have workers.
    fn workers(&mut self) -> (String, &'static str) {
        (
            crate::fixtures::workers(self.pick(&[0, 2, 2, 3])),
            "SET max_parallel_workers_per_gather = 0",
        )
    }

    fn insert(&mut self) {
        let names: String = self.columns.iter().map(|(name, _)| format!(", {name}")).collect();
        let table = if self.has_view && self.chance(70) { "w" } else { "t" };
        let (target, query) = (format!("INSERT INTO {table} (id{names})"), self.query("t"));
        let staged =
            format!("DROP TABLE IF EXISTS staged; CREATE TABLE staged USING heap AS {query}");
        let (workers, serial) = self.workers();
        let sql = match self.random.u8(0..20) {
            17..20 => format!(
                "{staged}; ALTER TABLE staged SET (parallel_workers = 3); {workers};
                 SET parallel_leader_participation = off; {target} TABLE staged;
                 RESET parallel_leader_participation; {serial}"
            ),
            0 | 1 => format!("{staged}; {target} TABLE staged"),
            2 => format!(
                "{staged}; WITH moved AS (DELETE FROM staged RETURNING *) {target} TABLE moved"
            ),
            3 => format!("{target} {query} RETURNING id"),
            11 => format!("WITH new AS ({target} {query} RETURNING *) SELECT id FROM new LIMIT {}", self.pick(&[0, 1, 300, 99_999])),
            12 if table == "t" => format!(
                "DROP TABLE IF EXISTS returned;
                 CREATE TABLE returned USING heap AS WITH new AS ({target} {query} RETURNING id, tableoid AS part, ctid AS place) TABLE new;
                 SELECT count(*) FROM returned JOIN t ON (t.id, t.tableoid, t.ctid) = (returned.id, part, place)"
            ),
            4 | 5 => format!("TRUNCATE t; {target} {query}"),
            6 => format!(
                "DO $$ BEGIN {target} {query}; EXCEPTION WHEN others THEN RAISE WARNING '%', SQLERRM; END $$"
            ),
            7..=10 => {
                let format = self.pick(&["text", "csv", "csv, HEADER", "binary"]);
                let filter = self.pick(&["", "", "WHERE id % 5 <> 1", "WHERE random() >= 0"]);
                let (start, option) = self.pick(&[
                    ("", ""),
                    ("", ""),
                    ("TRUNCATE t;", ""),
                    ("TRUNCATE t;", ", FREEZE"),
                ]);
                format!(
                    "COPY ({query}) TO PROGRAM 'cat > rows' (FORMAT {format});
                     {workers}; {start} COPY t (id{names}) FROM 'rows' (FORMAT {format}{option}) {filter}; {serial}"
                )
            }
            _ => format!("{target} {query}"),
        };
        self.add(sql);
    }

    /// An upsert, a MERGE or an UPDATE, whose ids overlap the latest load's.
    fn change(&mut self) {
        let first = self.loads * IDS_PER_LOAD + self.pick(&[0, 30, 200]);
        let query = self.query_from(first, "t");
        let list = |prefix: &str| -> String {
            self.columns.iter().map(|(name, _)| format!(", {prefix}{name}")).collect()
        };
        let (names, values, excluded) = (list(""), list("s."), list("excluded."));
        let id = self.pick(&["t.id", "t.id", "t.id", "t.id - 1", "t.id + (t.id % 400 = 0)::int"]);
        let condition = self.pick(&["true", "true", "t.id % 3 > 0"]);
        let returning = self.pick(&["", "", "", "RETURNING t.id"]);
        let set = format!("SET (id{names}) = ROW({id}{values})");
        // An inner join whose outer side is empty skips the other, and dead rows sway which is outer.
        let has_effects = query.contains("(n - n)") || query.contains("$action$");
        let read_source = if has_effects { "AND (SELECT count(*) FROM s) >= 0" } else { "" };
        let sql = match self.random.u8(0..7) {
            0 | 1 if self.has_key => format!(
                "INSERT INTO t (id{names}) {query} ON CONFLICT (id)
                 DO UPDATE SET (id{names}) = ROW({id}{excluded}) WHERE {condition} {returning}"
            ),
            0 => format!("INSERT INTO t (id{names}) {query} ON CONFLICT DO NOTHING {returning}"),
            1..=3 => format!("UPDATE t {set} FROM s WHERE t.id = s.id AND {condition} {read_source} {returning}"),
            _ => format!(
                "MERGE INTO t USING s ON t.id = s.id {} WHEN MATCHED AND {condition} THEN UPDATE {set}
                 WHEN NOT MATCHED THEN INSERT (id{names}) VALUES (s.id{values})",
                self.pick(&["", "", "WHEN MATCHED AND t.id % 50 = 0 THEN DELETE"])
            ),
        };
        // Rows may lie elsewhere than in stock, so a join takes them in the order of their ids.
        let methods = ["hashjoin", "nestloop", "indexscan", "indexonlyscan", "bitmapscan"];
        let [off, on] =
            ["off", "on"].map(|to| methods.map(|it| format!("SET enable_{it} = {to};")).concat());
        self.add(format!("{off} WITH s AS MATERIALIZED ({query}) {sql}; {on}"));
    }

    fn create_as(&mut self) {
        self.add("DROP TABLE IF EXISTS made");
        let fillfactor = self.pick(&[100, 50]);
        if self.chance(30) {
            let (workers, serial) = self.workers();
            return self.add(format!("{workers}; CREATE TABLE made AS TABLE t; {serial}"));
        }
        let query = self.query("made");
        // A serial load keeps its rows' order, unless other code writes to the table too.
        let order = if query.contains("$action$") { "ORDER BY id" } else { "" };
        self.add(format!(
            "CREATE TABLE made WITH (fillfactor = {fillfactor}) AS {query};
             SELECT md5(string_agg(id::text, ',' {order})) FROM made"
        ));
    }
}
