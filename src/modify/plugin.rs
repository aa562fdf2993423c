//! Writers in other libraries.
//!
//! Such a library has its own copy of this crate, perhaps from another compiler. So it runs its
//! writer in a [`Load`] of its own, and only C's types cross over. An error crosses as the
//! server's, never as a panic.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_void};
use std::ptr::{null, null_mut};

use pgrx::PgSqlErrorCode::{ERRCODE_DUPLICATE_OBJECT, ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE};
use pgrx::pg_sys;
use xxhash_rust::const_xxh3::xxh3_64;

use super::registry::{FIRST_PLUGGED, SETTING, is_built_in};
use super::{Change, FlushCallback, Load, Resources, Target, Totals, Writer, WrittenRow};
use crate::pg::sys::raw::{called_by_server, guarded};
use crate::pg::sys::rendezvous::SharedList;
use crate::pg::{Error, InsertOptions, OldRow, Relation, ServerText, Slot};

/// Offers `W` as a value of `bulkheap.writer`, for heap and bulkheap tables. Call from `_PG_init`.
pub fn register<W: Writer + 'static>(name: &'static CStr) {
    if SETTING.has_option(name) || is_built_in(name) {
        refuse_duplicate("a writer is already registered under the name", name);
    }
    SETTING.add_option(name, FIRST_PLUGGED + routines().iter().len() as i32);
    routines().push(Routine::of::<W>(name, null()));
}

/// Makes `W` the writer for every table of an access method. `name` is for `bulkheap.last_load`.
/// Call from `_PG_init`.
pub fn register_for<W: Writer + 'static>(access_method: &'static CStr, name: &'static CStr) {
    if [c"heap", c"bulkheap"].contains(&access_method)
        || routines().iter().any(|routine| routine.access_method() == Some(access_method))
    {
        refuse_duplicate("a writer is already registered for access method", access_method);
    }
    routines().push(Routine::of::<W>(name, access_method.as_ptr()));
}

fn refuse_duplicate(what: &str, name: &CStr) -> ! {
    let message = [what.as_bytes(), b" \"", name.to_bytes(), b"\""].concat();
    Error::new(ERRCODE_DUPLICATE_OBJECT, &message).raise()
}

fn routines() -> &'static SharedList<Routine> {
    // SAFETY: every release since 0.2.0 has this name for a list of entries with this layout.
    unsafe { SharedList::named(c"bulkheap writers 2") }
}

/// A hash of the version of this copy of the crate.
const VERSION: u64 = xxh3_64(env!("CARGO_PKG_VERSION").as_bytes());

/// That of bulkheap's own library, once it is loaded.
fn library_version() -> &'static SharedList<u64> {
    // SAFETY: the name is used for no other list.
    unsafe { SharedList::named(c"bulkheap version") }
}

pub(super) fn publish_version() {
    library_version().push(VERSION);
}

/// Each side asks this of the other before anything crosses over.
fn check_version(other: Option<u64>) {
    if other != Some(VERSION) {
        let message = "a writer was built for another version of bulkheap";
        Error::new(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, message)
            .hint("Build the writer's extension against the installed version of bulkheap.")
            .raise();
    }
}

pub(super) fn routine(number: usize) -> Option<&'static Routine> {
    routines().iter().nth(number)
}

/// The number of the writer for an access method.
pub(super) fn find_for(access_method: impl FnOnce() -> Option<ServerText>) -> Option<i32> {
    let mut routines = Some(routines().iter()).filter(|routines| routines.len() > 0)?;
    let name = access_method()?;
    let is_its = |routine: &Routine| routine.access_method().map(CStr::to_bytes) == Some(&name.0);
    routines.position(is_its).map(|number| number as i32)
}

/// Its layout never changes. All that lies behind it may, with any version.
#[repr(C)]
pub(super) struct Routine {
    name: *const c_char,
    /// Null for a value of `bulkheap.writer`.
    access_method: *const c_char,
    /// Takes the table, the options and the batch size, and returns the load.
    begin: unsafe extern "C-unwind" fn(pg_sys::Relation, InsertOptions, usize) -> *mut c_void,
    version: u64,
    calls: &'static Calls,
}

#[repr(C)]
struct Calls {
    run: unsafe extern "C-unwind" fn(*mut c_void, *const Call<'_>) -> Reply,
    free: unsafe extern "C-unwind" fn(*mut c_void),
}

#[derive(Clone, Copy)]
#[repr(C)]
enum Step<'a> {
    Insert,
    InsertSpeculative,
    Update(OldRow<'a>),
    Delete(OldRow<'a>),
    Flush,
    End,
}

#[repr(C)]
struct Call<'a> {
    step: Step<'a>,
    table: pg_sys::Relation,
    /// Null for a deletion, for a flush, and at the end.
    row: *mut pg_sys::TupleTableSlot,
    on_flush: *const Callback,
}

/// A flush callback. Each function gets `target`, and a stored row.
#[derive(Clone, Copy)]
#[repr(C)]
struct Callback {
    target: *mut c_void,
    row_written: unsafe extern "C-unwind" fn(*mut c_void, *mut pg_sys::TupleTableSlot, Change),
    claim_keys: unsafe extern "C-unwind" fn(*mut c_void, *mut pg_sys::TupleTableSlot) -> bool,
}

impl FlushCallback for Callback {
    fn row_written(&mut self, row: &mut WrittenRow<'_>) {
        let (change, row) = (row.change(), row.slot().as_ptr());
        // SAFETY: the target lasts as long as the call that this came with.
        unsafe { guarded(|| (self.row_written)(self.target, row, change)) }
    }

    fn claim_keys(&mut self, row: &mut WrittenRow<'_>) -> bool {
        let row = row.slot().as_ptr();
        // SAFETY: the target lasts as long as the call that this came with.
        unsafe { guarded(|| (self.claim_keys)(self.target, row)) }
    }
}

#[repr(C)]
struct Reply {
    /// What this call has stored.
    totals: Totals,
    memory: usize,
}

impl Routine {
    fn of<W: Writer + 'static>(name: &'static CStr, access_method: *const c_char) -> Self {
        Self {
            name: name.as_ptr(),
            access_method,
            begin: begin::<W>,
            version: VERSION,
            calls: &Calls { run, free },
        }
    }

    pub fn name(&self) -> &'static CStr {
        // SAFETY: it is a constant of a library, and none is ever unloaded.
        unsafe { CStr::from_ptr(self.name) }
    }

    pub fn access_method(&self) -> Option<&'static CStr> {
        // SAFETY: it is a constant of a library, and none is ever unloaded.
        (!self.access_method.is_null()).then(|| unsafe { CStr::from_ptr(self.access_method) })
    }
}

// The other library's side. The load is a `Box<Option<Load>>`, which is `None` once it has ended
// or failed.

unsafe extern "C-unwind" fn begin<W: Writer + 'static>(
    table: pg_sys::Relation,
    options: InsertOptions,
    batch_size: usize,
) -> *mut c_void {
    // SAFETY: `Plugged` has the table open.
    unsafe {
        called_by_server(|| {
            check_version(library_version().iter().next().copied());
            let resources = Resources::for_batches_of(batch_size);
            let load = Load::within::<W>(Relation::from_raw(table), options, resources);
            Box::into_raw(Box::new(Some(load))).cast()
        })
    }
}

unsafe extern "C-unwind" fn run(load: *mut c_void, call: *const Call<'_>) -> Reply {
    // SAFETY: `Plugged` passes the load that `begin` made, and a call that is valid throughout.
    unsafe {
        called_by_server(|| {
            let (kept, call) = (&mut *load.cast::<Option<Load>>(), &*call);
            let mut callback = call.on_flush.as_ref().copied();
            let on_flush = callback.as_mut().map(|callback| callback as &mut dyn FlushCallback);
            let (table, row) = (Relation::from_raw(call.table), || Slot::from_raw(call.row));
            let mut load = kept.take().expect("a writer that has ended or failed is not used");
            match call.step {
                Step::Insert => load.insert(table, &mut row(), on_flush),
                Step::InsertSpeculative => load.insert_speculative(table, &mut row(), on_flush),
                Step::Update(old) => load.update(table, old, &mut row(), on_flush),
                Step::Delete(old) => load.delete(table, old, on_flush),
                Step::Flush => load.flush(table, on_flush),
                Step::End => return Reply { totals: load.end(table, on_flush), memory: 0 },
            }
            let load = kept.insert(load);
            Reply { totals: std::mem::take(&mut load.state.totals), memory: load.memory() }
        })
    }
}

unsafe extern "C-unwind" fn free(load: *mut c_void) {
    // SAFETY: `Plugged` frees its load once.
    unsafe { called_by_server(|| drop(Box::from_raw(load.cast::<Option<Load>>()))) }
}

/// Our side: it passes each call on.
pub(super) struct Plugged {
    routine: &'static Routine,
    load: *mut c_void,
    memory: usize,
}

impl Plugged {
    pub fn new(routine: &'static Routine, target: &Target<'_>) -> Self {
        check_version(Some(routine.version));
        let (table, options, size) = (target.table.as_ptr(), target.options(), target.batch_size());
        // SAFETY: the table is open.
        let load = unsafe { guarded(|| (routine.begin)(table, options, size)) };
        Self { routine, load, memory: 0 }
    }

    fn call(&mut self, step: Step<'_>, target: &mut Target<'_>, row: *mut pg_sys::TupleTableSlot) {
        type Row = *mut pg_sys::TupleTableSlot;
        unsafe extern "C-unwind" fn row_written(target: *mut c_void, row: Row, change: Change) {
            // SAFETY: `run` passes the target back, with a stored row.
            unsafe {
                called_by_server(|| {
                    (*target.cast::<Target<'_>>()).call_back(Slot::from_raw(row), change)
                })
            }
        }
        unsafe extern "C-unwind" fn claim_keys(target: *mut c_void, row: Row) -> bool {
            // SAFETY: `run` passes the target back, with a speculative row.
            unsafe {
                called_by_server(|| (*target.cast::<Target<'_>>()).claim_keys(Slot::from_raw(row)))
            }
        }
        let (table, has_callback) = (target.table.as_ptr(), target.on_flush.is_some());
        let callback =
            Callback { target: std::ptr::from_mut(target).cast(), row_written, claim_keys };
        let on_flush = if has_callback { &raw const callback } else { null() };
        let call = Call { step, table, row, on_flush };
        // SAFETY: the load is the one that `begin` made, and all that the call names outlasts it.
        let reply = unsafe { guarded(|| (self.routine.calls.run)(self.load, &call)) };
        target.load.totals += reply.totals;
        self.memory = reply.memory;
    }
}

impl Writer for Plugged {
    fn begin(_: &Target<'_>) -> Self {
        unreachable!("it begins with its routine")
    }

    fn insert(&mut self, target: &mut Target<'_>, row: &mut Slot<'_>) {
        self.call(Step::Insert, target, row.as_ptr());
    }

    fn insert_speculative(&mut self, target: &mut Target<'_>, row: &mut Slot<'_>) {
        self.call(Step::InsertSpeculative, target, row.as_ptr());
    }

    fn update(&mut self, target: &mut Target<'_>, old: OldRow<'_>, row: &mut Slot<'_>) {
        self.call(Step::Update(old), target, row.as_ptr());
    }

    fn delete(&mut self, target: &mut Target<'_>, old: OldRow<'_>) {
        self.call(Step::Delete(old), target, null_mut());
    }

    fn flush(&mut self, target: &mut Target<'_>) {
        self.call(Step::Flush, target, null_mut());
    }

    fn memory(&self) -> usize {
        self.memory
    }

    fn end(mut self: Box<Self>, target: &mut Target<'_>) {
        self.call(Step::End, target, null_mut());
    }
}

impl Drop for Plugged {
    fn drop(&mut self) {
        // SAFETY: the load is the one that `begin` made, and is freed once.
        unsafe { guarded(|| (self.routine.calls.free)(self.load)) }
    }
}
