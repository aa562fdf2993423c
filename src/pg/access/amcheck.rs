//! Calling the amcheck extension, as the current role.

use std::ffi::CString;

use pgrx::PgSqlErrorCode::ERRCODE_UNDEFINED_FUNCTION;
use pgrx::pg_sys::{self, Oid};
use pgrx::spi::{Spi, SpiError};

use crate::pg::catalog::class_of;
use crate::pg::{Error, Relation, ServerText};

pub struct Amcheck {
    /// Quoted.
    schema: ServerText,
    checks_uniqueness: bool,
}

/// A row of `verify_heapam`.
pub struct Damage {
    pub table: Oid,
    pub block: Option<i64>,
    pub offset: Option<i32>,
    pub column: Option<i32>,
    pub message: Option<String>,
}

const VALID: &str = "the query is valid, and its columns have these types";

impl Amcheck {
    /// Fails if the database does not have the extension.
    pub fn find() -> Self {
        let query = "SELECT extnamespace, extversion FROM pg_catalog.pg_extension
            WHERE extname OPERATOR(pg_catalog.=) 'amcheck'";
        let found =
            Spi::connect(|spi| spi.select(query, None, &[])?.first().get_two::<Oid, String>());
        let Ok((Some(schema), Some(version))) = found else {
            Error::new(ERRCODE_UNDEFINED_FUNCTION, "bulkheap.verify() needs the extension amcheck")
                .hint("Run CREATE EXTENSION amcheck.")
                .raise()
        };
        // SAFETY: it returns a fresh string.
        let schema = unsafe { ServerText::from_allocated(pg_sys::get_namespace_name(schema)) };
        Self { schema: schema.to_identifier(), checks_uniqueness: version != "1.3" }
    }

    /// Every argument has its exact type, so that no other function can be chosen.
    fn query(&self, call: &str) -> CString {
        ServerText([b"SELECT * FROM ", &self.schema.0[..], b".", call.as_bytes()].concat())
            .to_c_string()
    }

    /// `table` must be heap, or listed as that. This waits for an AccessShareLock on it.
    pub fn check_heap(&self, table: Oid, follows_toast_pointers: bool) -> Vec<Damage> {
        let query = self.query(
            "verify_heapam($1::pg_catalog.regclass, false, $2, 'none'::pg_catalog.text, NULL::bigint, NULL::bigint)",
        );
        let rows = Spi::connect(|spi| {
            let rows =
                spi.select(query.as_c_str(), None, &[table.into(), follows_toast_pointers.into()])?;
            rows.map(|row| {
                let (block, offset, column, message) =
                    (row.get(1)?, row.get(2)?, row.get(3)?, row.get(4)?);
                Ok(Damage { table, block, offset, column, message })
            })
            .collect::<Result<_, SpiError>>()
        });
        rows.expect(VALID)
    }

    /// Checks a B-tree against its table's rows. It waits for an AccessShareLock on both. Damage is an error.
    pub fn check_btree(&self, index: Oid) {
        let unique = if self.checks_uniqueness { ", true" } else { "" };
        let query = self.query(&format!("bt_index_check($1::pg_catalog.regclass, true{unique})"));
        Spi::connect(|spi| spi.select(query.as_c_str(), None, &[index.into()]).map(drop))
            .expect(VALID);
    }
}

impl Relation<'_> {
    pub(crate) fn valid_btrees(self) -> Vec<Oid> {
        let is_one = |&index: &Oid| {
            let is_btree = class_of(index).is_some_and(|class| class.relam == pg_sys::BTREE_AM_OID);
            // SAFETY: the table's lock keeps the index from being dropped.
            is_btree && unsafe { pg_sys::get_index_isvalid(index) }
        };
        self.index_list().into_iter().filter(is_one).collect()
    }
}
