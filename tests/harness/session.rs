//! One connection, with results as text.

use std::sync::{Arc, Mutex};

use postgres::{Client, Config, NoTls, SimpleQueryMessage};

use crate::wait_until;

pub struct Session {
    pub client: Client,
    notices: Arc<Mutex<Vec<String>>>,
}

/// Everything that a client can observe of some statements.
#[derive(Debug, PartialEq)]
pub struct Outcome {
    /// Each row with its columns joined by `|`, and the row count of each command tag.
    pub result: Result<(Vec<String>, Vec<u64>), Box<Failure>>,
    pub notices: Vec<String>,
}

#[derive(Debug, Default, PartialEq)]
pub struct Failure {
    /// Empty if the connection was lost.
    pub code: String,
    pub message: String,
    pub detail: Option<String>,
    pub hint: Option<String>,
    pub context: Option<String>,
    pub schema: Option<String>,
    pub table: Option<String>,
    pub column: Option<String>,
    pub data_type: Option<String>,
    pub constraint: Option<String>,
}

impl From<postgres::Error> for Box<Failure> {
    fn from(error: postgres::Error) -> Self {
        let Some(error) = error.as_db_error() else {
            return Box::new(Failure { message: error.to_string(), ..Failure::default() });
        };
        let own = |field: Option<&str>| field.map(str::to_owned);
        Box::new(Failure {
            code: error.code().code().to_owned(),
            message: error.message().to_owned(),
            detail: own(error.detail()),
            hint: own(error.hint()),
            context: own(error.where_()),
            schema: own(error.schema()),
            table: own(error.table()),
            column: own(error.column()),
            data_type: own(error.datatype()),
            constraint: own(error.constraint()),
        })
    }
}

/// A row of `bulkheap.last_load`.
#[derive(Debug)]
pub struct LastLoad {
    pub table: String,
    pub command: String,
    pub writer: String,
    pub rows: i64,
    pub pages: i64,
    pub flushes: i64,
    pub workers: i32,
    pub deferred_indexes: i32,
    pub peak_memory: i64,
    /// Empty for none.
    pub reason: String,
    pub batched_indexes: i32,
    pub index_reason: String,
    pub batched_foreign_keys: i32,
    pub foreign_key_reason: String,
    pub parsed_rows: i64,
    pub cascaded_rows: i64,
}

impl Session {
    pub fn connect(connection_string: &str) -> Option<Self> {
        let notices = Arc::<Mutex<Vec<String>>>::default();
        let sink = notices.clone();
        let mut config: Config = connection_string.parse().unwrap();
        config
            .notice_callback(move |notice| sink.lock().unwrap().push(notice.message().to_owned()));
        Some(Self { client: config.connect(NoTls).ok()?, notices })
    }

    pub fn outcome(&mut self, sql: &str) -> Outcome {
        let result = self.client.simple_query(sql).map_err(Into::into).map(|messages| {
            let (mut rows, mut counts) = (Vec::new(), Vec::new());
            for message in messages {
                match message {
                    SimpleQueryMessage::Row(row) => {
                        let columns: Vec<_> =
                            (0..row.len()).map(|n| row.get(n).unwrap_or("NULL")).collect();
                        rows.push(columns.join("|"));
                    }
                    SimpleQueryMessage::CommandComplete(count) => counts.push(count),
                    _ => {}
                }
            }
            (rows, counts)
        });
        Outcome { result, notices: self.take_notices() }
    }

    /// Those since the last [`Self::outcome`].
    pub fn take_notices(&mut self) -> Vec<String> {
        std::mem::take(&mut self.notices.lock().unwrap())
    }

    /// Runs statements that must succeed, and returns their rows.
    #[track_caller]
    pub fn run(&mut self, sql: &str) -> Vec<String> {
        match self.outcome(sql).result {
            Ok((rows, _)) => rows,
            Err(failure) => panic!("{sql:.600}\n{failure:#?}"),
        }
    }

    /// The rows as lines.
    #[track_caller]
    pub fn text(&mut self, sql: &str) -> String {
        self.run(sql).join("\n")
    }

    #[track_caller]
    pub fn number(&mut self, sql: &str) -> i64 {
        self.text(sql).parse().expect("one whole number")
    }

    /// Runs statements that must fail.
    #[track_caller]
    pub fn failure(&mut self, sql: &str) -> Box<Failure> {
        match self.outcome(sql).result {
            Ok(_) => panic!("did not fail: {sql}"),
            Err(failure) => failure,
        }
    }

    /// Polls a query until it returns true.
    #[track_caller]
    pub fn wait_for(&mut self, condition: &str) {
        wait_until(condition, || self.text(&format!("SELECT ({condition})")) == "t");
    }

    pub fn copy_in(&mut self, sql: &str, data: &[u8]) -> Result<u64, Box<Failure>> {
        let mut writer = self.client.copy_in(sql)?;
        std::io::Write::write_all(&mut writer, data).unwrap();
        Ok(writer.finish()?)
    }

    pub fn copy_out(&mut self, sql: &str) -> Vec<u8> {
        let mut data = Vec::new();
        std::io::Read::read_to_end(&mut self.client.copy_out(sql).unwrap(), &mut data).unwrap();
        data
    }

    #[track_caller]
    pub fn last_load(&mut self) -> LastLoad {
        let row =
            self.client.query_one("SELECT * FROM bulkheap.last_load", &[]).expect("a load has run");
        let text = |column| row.get::<_, Option<String>>(column).unwrap_or_default();
        LastLoad {
            table: row.get("table_name"),
            command: row.get("command"),
            writer: row.get("writer"),
            rows: row.get("rows"),
            pages: row.get("pages"),
            flushes: row.get("flushes"),
            workers: row.get("workers"),
            deferred_indexes: row.get("deferred_indexes"),
            peak_memory: row.get("peak_memory"),
            reason: text("reason"),
            batched_indexes: row.get("batched_indexes"),
            index_reason: text("index_reason"),
            batched_foreign_keys: row.get("batched_foreign_keys"),
            foreign_key_reason: text("foreign_key_reason"),
            parsed_rows: row.get("parsed_rows"),
            cascaded_rows: row.get("cascaded_rows"),
        }
    }

    /// Runs a load that must write whole pages.
    #[track_caller]
    pub fn load(&mut self, sql: &str) -> LastLoad {
        self.run(sql);
        let load = self.last_load();
        assert!(load.writer == "pages" && load.pages > 0, "not batched: {sql}\n{load:?}");
        load
    }

    /// The count and a hash of a table's rows, in any order.
    #[track_caller]
    pub fn digest(&mut self, table: &str) -> String {
        self.text(&digest_query(table))
    }

    /// Runs amcheck on a table, its TOAST values and its B-tree indexes.
    #[track_caller]
    pub fn check_integrity(&mut self, table: &str) {
        let outcome = self.outcome(&integrity_script(table));
        assert!(outcome.result.is_ok(), "{table} is corrupt: {outcome:#?}");
    }

    pub fn major_version(&mut self) -> i64 {
        self.number("SELECT current_setting('server_version_num')::int / 10000")
    }

    pub fn pid(&mut self) -> i64 {
        self.number("SELECT pg_backend_pid()")
    }

    /// Bytes of WAL that the whole server has written.
    pub fn wal_position(&mut self) -> i64 {
        self.number("SELECT pg_current_wal_insert_lsn() - '0/0'")
    }
}

pub fn digest_query(table: &str) -> String {
    format!("SELECT count(*), sum(hashtextextended(whole::text, 0)) FROM {table} AS whole")
}

/// amcheck takes only heap tables, so ours is released for the length of a subtransaction.
pub fn integrity_script(table: &str) -> String {
    format!(
        "CREATE EXTENSION IF NOT EXISTS amcheck;
         DO $$ DECLARE leaf regclass; problem text; BEGIN
             FOR leaf IN SELECT oid FROM pg_class WHERE relkind IN ('r', 'm') AND (oid = '{table}'::regclass
                 OR oid IN (SELECT relid FROM pg_partition_tree('{table}')))
             LOOP
                 PERFORM bt_index_parent_check(indexrelid, heapallindexed => true, rootdescend => true) FROM pg_index JOIN pg_class ON oid = indexrelid
                     WHERE indrelid IN (leaf, (SELECT reltoastrelid FROM pg_class WHERE oid = leaf)) AND relam = 403 AND indisvalid;
                 IF to_regproc('gin_index_check') IS NOT NULL THEN
                     PERFORM gin_index_check(indexrelid) FROM pg_index JOIN pg_class ON oid = indexrelid WHERE indrelid = leaf AND relam = 2742 AND indisvalid;
                 END IF;
                 IF (SELECT relam <> 2 FROM pg_class WHERE oid = leaf) THEN PERFORM bulkheap.release(leaf); END IF;
                 SELECT msg INTO problem FROM verify_heapam(leaf, check_toast => true);
                 IF FOUND THEN RAISE data_corrupted USING MESSAGE = problem; END IF;
             END LOOP;
             RAISE no_data_found;
         EXCEPTION WHEN no_data_found THEN END $$"
    )
}
