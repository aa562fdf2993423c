//! The `bulkheap.*` settings, but for `bulkheap.writer`, whose values the writers register.

use pgrx::guc::GucContext::{Internal, Suset, Userset};
use pgrx::guc::{GucFlags, GucRegistry, GucSetting, PostgresGucEnum};

use crate::pg::{self, Format};

/// Which tables are sped up.
#[derive(Clone, Copy, PartialEq, Eq, PostgresGucEnum)]
pub enum Tables {
    #[name = c"bulkheap"]
    Bulkheap,
    #[name = c"all"]
    All,
}

impl Tables {
    pub fn includes(self, format: Format) -> bool {
        format == Format::Bulkheap || (format == Format::Heap && self == Self::All)
    }
}

pub static ENABLED: GucSetting<bool> = GucSetting::<bool>::new(true);
pub static TABLES: GucSetting<Tables> = GucSetting::<Tables>::new(Tables::Bulkheap);
pub static PARALLEL: GucSetting<bool> = GucSetting::<bool>::new(true);
pub static EXPLAIN: GucSetting<bool> = GucSetting::<bool>::new(true);
pub static DEFER_INDEXES: GucSetting<bool> = GucSetting::<bool>::new(true);
pub static BUILD_INDEXES: GucSetting<bool> = GucSetting::<bool>::new(true);
pub static BATCH_INDEXES: GucSetting<bool> = GucSetting::<bool>::new(true);
pub static BATCH_FOREIGN_KEYS: GucSetting<bool> = GucSetting::<bool>::new(true);
pub static COPY: GucSetting<bool> = GucSetting::<bool>::new(true);
pub static FREEZE_ROWS: GucSetting<bool> = GucSetting::<bool>::new(false);
static LOADED: GucSetting<bool> = GucSetting::<bool>::new(true);
static MIN_ROWS: GucSetting<i32> = GucSetting::<i32>::new(50);
static LOG_MIN_ROWS: GucSetting<i32> = GucSetting::<i32>::new(-1);
static BUFFER_KILOBYTES: GucSetting<i32> = GucSetting::<i32>::new(16 * 1024);
static INDEX_KILOBYTES: GucSetting<i32> = GucSetting::<i32>::new(64 * 1024);
static ON_COMMIT_THRESHOLD: GucSetting<i32> = GucSetting::<i32>::new(2);

/// Whether loads into a table of this format are ours to batch, or at least to report.
pub fn covers(format: Format) -> bool {
    TABLES.get().includes(format)
}

pub fn min_rows() -> u64 {
    MIN_ROWS.get() as u64
}

/// `None` for never.
pub fn log_min_rows() -> Option<u64> {
    LOG_MIN_ROWS.get().try_into().ok()
}

/// From how many rows any write must be reported.
#[inline]
pub fn least_reported() -> u64 {
    min_rows().min(log_min_rows().unwrap_or(u64::MAX))
}

/// In bytes.
pub fn buffer_size() -> usize {
    BUFFER_KILOBYTES.get() as usize * 1024
}

/// In bytes.
pub fn index_memory() -> usize {
    INDEX_KILOBYTES.get() as usize * 1024
}

/// `None` for never.
pub fn on_commit_threshold() -> Option<usize> {
    ON_COMMIT_THRESHOLD.get().try_into().ok()
}

/// Call once every other setting of ours is defined.
pub fn define() {
    let plain = GucFlags::default;
    for (name, description, setting) in [
        (c"bulkheap.enabled", c"Enables all of bulkheap's faster paths.", &ENABLED),
        (c"bulkheap.parallel", c"Lets parallel workers write their own pages.", &PARALLEL),
        (c"bulkheap.explain", c"Has EXPLAIN say whether a write is batched.", &EXPLAIN),
        (
            c"bulkheap.defer_indexes",
            c"Builds an empty table's indexes once, after a large load.",
            &DEFER_INDEXES,
        ),
        (
            c"bulkheap.build_indexes",
            c"Sorts the entries of a new B-tree and packs its pages.",
            &BUILD_INDEXES,
        ),
        (c"bulkheap.batch_indexes", c"Sorts B-tree entries and merges them in.", &BATCH_INDEXES),
        (
            c"bulkheap.batch_foreign_keys",
            c"Checks each distinct foreign key of a batch once.",
            &BATCH_FOREIGN_KEYS,
        ),
        (c"bulkheap.copy", c"Parses and stores the rows of COPY FROM.", &COPY),
        (
            c"bulkheap.freeze_rows",
            c"Makes CREATE TABLE AS and materialized views write frozen pages.",
            &FREEZE_ROWS,
        ),
    ] {
        GucRegistry::define_bool_guc(name, description, c"", setting, Userset, plain());
    }
    GucRegistry::define_bool_guc(
        c"bulkheap.loaded",
        c"Tells the extension's event trigger that the library is loaded.",
        c"",
        &LOADED,
        Internal,
        GucFlags::NO_SHOW_ALL,
    );
    GucRegistry::define_enum_guc(
        c"bulkheap.tables",
        c"Selects the tables that bulkheap speeds up.",
        c"\"all\" adds plain heap tables to those USING bulkheap.",
        &TABLES,
        Userset,
        plain(),
    );
    GucRegistry::define_int_guc(
        c"bulkheap.min_rows",
        c"Sets how many rows of a statement take the stock path before batching starts.",
        c"0 batches every row.",
        &MIN_ROWS,
        0,
        i32::MAX,
        Userset,
        plain(),
    );
    GucRegistry::define_int_guc(
        c"bulkheap.log_min_rows",
        c"Logs each write of at least this many rows, batched or not.",
        c"-1 logs none.",
        &LOG_MIN_ROWS,
        -1,
        i32::MAX,
        Suset,
        plain(),
    );
    GucRegistry::define_int_guc(
        c"bulkheap.buffer_size",
        c"Sets the most memory that one statement uses to buffer rows.",
        c"",
        &BUFFER_KILOBYTES,
        64,
        i32::MAX,
        Userset,
        GucFlags::UNIT_KB,
    );
    GucRegistry::define_int_guc(
        c"bulkheap.index_memory",
        c"Sets the most memory that one statement uses for index entries that wait for a merge.",
        c"The foreign keys that it has checked may take as much again.",
        &INDEX_KILOBYTES,
        1024,
        i32::MAX,
        Userset,
        GucFlags::UNIT_KB,
    );
    GucRegistry::define_int_guc(
        c"bulkheap.on_commit_threshold",
        c"Sets the number of ON COMMIT DELETE ROWS tables from which commits skip unwritten ones.",
        c"-1 never skips any.",
        &ON_COMMIT_THRESHOLD,
        -1,
        i32::MAX,
        Userset,
        plain(),
    );
    pg::reserve_settings_prefix(c"bulkheap");
}
