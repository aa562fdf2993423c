//! Turning a field of a COPY into a datum: by our own parser, or else by the type's function.

use std::cell::Cell;
use std::ffi::{CStr, c_void};
use std::ptr::null_mut;

use pgrx::pg_sys::{self, Datum};

use super::copy_state::CopyFromState;
use super::copy_types::Reading;
use crate::parse::{Date, Encoding, TimeZone};
use crate::pg::version;

/// A column of the input.
pub struct Column {
    /// In the table, from 0.
    pub number: usize,
    pub(super) reading: Option<Reading>,
    /// What the server keeps for checking a domain.
    checks: Cell<*mut c_void>,
    pub forces_null: bool,
    pub forces_not_null: bool,
    pub default: Option<*mut pg_sys::ExprState>,
    name: pg_sys::NameData,
    modifier: i32,
}

/// What is known of the text in a field. A binary one has not been converted or checked.
pub(in crate::pg) fn known_encoding(is_binary: bool) -> Encoding {
    // SAFETY: these only read variables.
    unsafe {
        let database = pg_sys::GetDatabaseEncoding();
        if is_binary && pg_sys::pg_get_client_encoding() != database {
            Encoding::Other
        } else if database == pg_sys::pg_enc::PG_UTF8 as i32 {
            Encoding::Utf8
        } else if pg_sys::pg_database_encoding_max_length() == 1 {
            Encoding::SingleByte
        } else {
            Encoding::Other
        }
    }
}

impl CopyFromState<'_> {
    pub(super) fn columns(self) -> Box<[Column]> {
        let (table, state) = (self.table(), self.data());
        let attributes = table.columns();
        // SAFETY: each of the arrays has an entry for every column of the table.
        let column = |number: usize| unsafe {
            let attribute = attributes.get(number).expect("a listed column exists");
            let is_unpackable =
                attribute.attlen == -1 && attribute.attstorage as u8 == pg_sys::TYPSTORAGE_PLAIN;
            let forces_null = *state.opts.force_null_flags.add(number);
            let forces_not_null = *state.opts.force_notnull_flags.add(number);
            Column {
                number,
                reading: Reading::of(attribute.atttypid, attribute.atttypmod, state.opts.binary)
                    .filter(|_| !is_unpackable),
                checks: Cell::new(null_mut()),
                forces_null,
                forces_not_null,
                default: self.marked_default(number),
                name: attribute.attname,
                modifier: attribute.atttypmod,
            }
        };
        self.listed_columns().into_iter().map(column).collect()
    }

    pub(super) fn encoding(self) -> Encoding {
        known_encoding(self.data().opts.binary)
    }

    /// Runs `work` with errors naming a column and its text.
    pub(super) fn in_column<T>(
        self,
        column: &Column,
        text: *const u8,
        work: impl FnOnce() -> T,
    ) -> T {
        let name = column.name.data.as_ptr();
        self.change(|state| (state.cur_attname, state.cur_attval) = (name, text.cast()));
        scopeguard::defer!(
            self.change(|state| (state.cur_attname, state.cur_attval) = Default::default())
        );
        work()
    }

    /// Checks a value of a domain, which we have made of `text`. `None` if it is refused without an error.
    pub(super) fn check(
        self,
        column: &Column,
        domain: pg_sys::Oid,
        text: *mut u8,
        value: usize,
    ) -> Option<()> {
        // SAFETY: the value is of the domain's base type. What the server keeps lasts as long as the COPY.
        self.in_column(column, text, || unsafe {
            version::check_domain(self.0, value.into(), domain, column.checks.as_ptr())
        })
    }

    /// Calls the type's own function on a field that has a zero after it. `None` if it has refused
    /// the value without an error, which leaves the row to the server.
    #[inline]
    pub(super) fn convert(self, column: &Column, field: Option<(*mut u8, usize)>) -> Option<Datum> {
        let (text, len) = field.map_or((null_mut(), 0), |(text, length)| (text, length as i32));
        // SAFETY: the arguments are those that `NextCopyFrom` passes.
        self.in_column(column, text, || unsafe {
            let function = self.data().in_functions.add(column.number);
            let parameter = *self.data().typioparams.add(column.number);
            if !self.data().opts.binary {
                return version::call_input_function(
                    self.0,
                    function,
                    text.cast(),
                    parameter,
                    column.modifier,
                );
            }
            let mut buffer =
                pg_sys::StringInfoData { data: text.cast(), len, maxlen: len + 1, cursor: 0 };
            let given = if field.is_some() { &raw mut buffer } else { null_mut() };
            let datum = pg_sys::ReceiveFunctionCall(function, given, parameter, column.modifier);
            (buffer.cursor == len).then_some(datum)
        })
    }
}

/// How many days' offsets are kept.
const DAYS: usize = 4096;

/// The session's time zone, with the server's answers kept.
///
/// For a time with no offset, `DecodeDateTime` asks `DetermineTimeZoneOffset`, which depends only on
/// the zone and the time. So the zone is compared for each value, and a day's answer is kept only if it
/// holds at both its ends. The check of the result's range is kept by the parser.
#[derive(Default)]
pub struct SessionZone {
    zone: *mut pg_sys::pg_tz,
    /// A day, and its offset if that is the same all day.
    days: Vec<(i32, Option<i32>)>,
    is_z_utc: Option<bool>,
}

impl SessionZone {
    /// A function could have set another.
    #[inline(always)]
    fn follow_setting(&mut self) {
        // SAFETY: a setting, read on the backend's only thread.
        let zone = unsafe { pg_sys::session_timezone };
        if self.zone != zone {
            *self = Self { zone, ..Self::default() };
        }
    }

    #[inline(never)]
    fn ask(&self, date: Date, second: u32) -> i32 {
        let [tm_year, tm_mon, tm_mday] = [date.year, date.month, date.day].map(|it| it as i32);
        let [tm_hour, tm_min, tm_sec] =
            [second / 3600, second / 60 % 60, second % 60].map(|it| it as i32);
        let mut time = pg_sys::pg_tm {
            tm_year,
            tm_mon,
            tm_mday,
            tm_hour,
            tm_min,
            tm_sec,
            ..Default::default()
        };
        // SAFETY: the time is valid, and zones are never freed.
        unsafe { pg_sys::DetermineTimeZoneOffset(&mut time, self.zone) }
    }

    #[cold]
    fn learn(&mut self, date: Date, place: usize) -> Option<i32> {
        // The server, too, relies on a zone not changing twice in a day.
        let offset = Some(self.ask(date, 0)).filter(|&first| first == self.ask(date, 86_399));
        self.days.resize(DAYS, (i32::MIN, None));
        self.days[place] = (date.days(), offset);
        offset
    }
}

impl TimeZone for SessionZone {
    #[inline]
    fn offset(&mut self, date: Date, second: u32) -> Option<i32> {
        self.follow_setting();
        let (day, place) = (date.days(), date.days() as usize % DAYS);
        let offset = match self.days.get(place) {
            Some(&(known, offset)) if known == day => offset,
            _ => self.learn(date, place),
        };
        offset.or_else(|| Some(self.ask(date, second)))
    }

    #[inline]
    fn is_z_utc(&mut self) -> bool {
        self.follow_setting();
        // SAFETY: the setting is never null, and the default abbreviations have a Z. From 18 the
        // zone's own come first.
        *self.is_z_utc.get_or_insert_with(|| unsafe {
            let set = pg_sys::GetConfigOption(c"timezone_abbreviations".as_ptr(), false, false);
            let (input, epoch) = (pg_sys::F_TIMESTAMPTZ_IN.into(), c"2000-01-01 00:00Z".as_ptr());
            CStr::from_ptr(set) == c"Default"
                && pg_sys::OidInputFunctionCall(input, epoch.cast_mut(), pg_sys::Oid::INVALID, -1)
                    .value()
                    == 0
        })
    }
}
