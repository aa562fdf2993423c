//! Names and other text from the server.

use std::ffi::{CStr, CString, c_char};

use pgrx::IntoDatum;
use pgrx::callconv::{BoxRet, FcInfo};
use pgrx::datum::Datum;
use pgrx::pg_sys::{self, Oid};
use pgrx::pgrx_sql_entity_graph::metadata::{
    ArgumentError, Returns, ReturnsError, SqlMapping, SqlTranslatable,
};

use crate::pg::session;

/// Text in the database's encoding, which need not be UTF-8.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ServerText(pub Vec<u8>);

impl ServerText {
    /// # Safety
    /// `text` is null or a C string.
    pub(in crate::pg) unsafe fn from_ptr(text: *const c_char) -> Self {
        // SAFETY: the string ends with a zero, and is copied.
        Self(unsafe {
            if text.is_null() { Vec::new() } else { CStr::from_ptr(text).to_bytes().into() }
        })
    }

    /// Takes over a string that the server allocated for us.
    ///
    /// # Safety
    /// `text` is null or a C string from `palloc`.
    pub(in crate::pg) unsafe fn from_allocated(text: *mut c_char) -> Self {
        // SAFETY: the string is copied before it is freed, and nobody else has it.
        unsafe {
            let copy = Self::from_ptr(text);
            if !text.is_null() {
                pg_sys::pfree(text.cast());
            }
            copy
        }
    }

    /// If that database has another encoding, all but ASCII is escaped. Converting could fail.
    pub fn of_other_database(bytes: Vec<u8>, encoding: i32) -> Self {
        if encoding == session::encoding() || bytes.is_ascii() {
            Self(bytes)
        } else {
            Self(bytes.escape_ascii().collect())
        }
    }

    pub fn to_c_string(&self) -> CString {
        CString::new(&self.0[..]).expect("the server's text has no zero")
    }

    /// As a name would be written in SQL.
    pub fn to_identifier(&self) -> Self {
        let name = self.to_c_string();
        // SAFETY: it returns its argument, or a copy.
        unsafe { Self::from_ptr(pg_sys::quote_identifier(name.as_ptr())) }
    }

    /// In double quotes.
    pub fn to_json(&self) -> Self {
        let (text, mut json) = (self.to_c_string(), pg_sys::StringInfoData::default());
        // SAFETY: the string is ours.
        unsafe {
            pg_sys::initStringInfo(&mut json);
            pg_sys::escape_json(&mut json, text.as_ptr());
            Self::from_allocated(json.data)
        }
    }
}

impl From<&pg_sys::NameData> for ServerText {
    fn from(name: &pg_sys::NameData) -> Self {
        // SAFETY: a name ends with a zero.
        unsafe { Self::from_ptr(name.data.as_ptr()) }
    }
}

impl IntoDatum for ServerText {
    fn into_datum(self) -> Option<pg_sys::Datum> {
        self.0.into_datum()
    }

    fn type_oid() -> Oid {
        pg_sys::TEXTOID
    }
}

// SAFETY: `text` is stored as `bytea` is.
unsafe impl BoxRet for ServerText {
    unsafe fn box_into<'fcx>(self, fcinfo: &mut FcInfo<'fcx>) -> Datum<'fcx> {
        // SAFETY: the bytes become a value of the function's result type.
        unsafe { self.0.box_into(fcinfo) }
    }
}

// SAFETY: it is passed as `text`, which is what it is declared as.
unsafe impl SqlTranslatable for ServerText {
    fn argument_sql() -> Result<SqlMapping, ArgumentError> {
        String::argument_sql()
    }

    fn return_sql() -> Result<Returns, ReturnsError> {
        String::return_sql()
    }
}
