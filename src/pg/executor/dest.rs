//! Standing between a query and the receiver that fills a new table with its rows.

use std::ffi::c_int;

use pgrx::pg_sys::{self, CommandDest, DestReceiver};

use crate::pg::executor::query_desc::QueryDesc;
use crate::pg::sys::raw::{self, called_by_server, guarded};
use crate::pg::{InsertOptions, Relation, Slot};

/// Takes rows in place of the server's receiver.
pub trait Sink {
    /// Returns false to leave the row to the server.
    fn take(&mut self, table: Relation<'_>, row: &mut Slot<'_>) -> bool;
    /// After the last row, once any parallel workers have finished.
    fn finish(self, table: Relation<'_>);
}

#[repr(C)]
struct Wrapper<B, S> {
    base: DestReceiver,
    inner: *mut DestReceiver,
    begin: Option<B>,
    active: Option<(pg_sys::Relation, S)>,
}

/// Runs a query that [fills a table](QueryDesc::fills_table). The table exists only once the run has
/// started: `begin` is called then, and may return a sink for the rows.
pub fn run_with_sink<B, S>(query: QueryDesc<'_>, begin: B, run: &mut dyn FnMut())
where
    B: FnOnce(Relation<'_>, InsertOptions) -> Option<S>,
    S: Sink,
{
    let inner = query.data().dest;
    // SAFETY: the wrapper is the query's destination only while it is on this stack.
    unsafe {
        if !query.fills_table() || !is_servers_own(inner) {
            return run();
        }
        let base = DestReceiver {
            rStartup: Some(start::<B, S>),
            receiveSlot: Some(receive::<B, S>),
            rShutdown: Some(shut_down::<B, S>),
            rDestroy: None,
            // The real kind would invite a later hook to read this as the server's struct.
            mydest: CommandDest::DestNone,
        };
        let mut wrapper = Wrapper::<B, S> { base, inner, begin: Some(begin), active: None };
        (*query.0).dest = (&raw mut wrapper).cast();
        scopeguard::defer!((*query.0).dest = inner);
        run();
    }
}

/// Whether the receiver is the struct that we mirror, and not another extension's wrapper.
unsafe fn is_servers_own(receiver: *mut DestReceiver) -> bool {
    // SAFETY: either kind can be created with no arguments, and is one allocation.
    unsafe {
        let sample = pg_sys::CreateDestReceiver((*receiver).mydest);
        let address = |receiver: *mut DestReceiver| (*receiver).receiveSlot.map(|f| f as usize);
        let is_same = address(sample) == address(receiver);
        pg_sys::pfree(sample.cast());
        is_same
    }
}

/// The table of a started receiver, or `None` under WITH NO DATA.
unsafe fn target_of(receiver: *mut DestReceiver) -> Option<(pg_sys::Relation, InsertOptions)> {
    // SAFETY: `is_servers_own` has confirmed which struct it is.
    unsafe {
        if (*receiver).mydest == CommandDest::DestIntoRel {
            let into = &*receiver.cast::<raw::IntoReceiver>();
            let options = InsertOptions::new(into.command, into.options);
            (!(*into.into).skipData).then_some((into.relation, options))
        } else {
            let transient = &*receiver.cast::<raw::TransientReceiver>();
            Some((transient.relation, InsertOptions::new(transient.command, transient.options)))
        }
    }
}

unsafe extern "C-unwind" fn start<B, S>(
    this: *mut DestReceiver,
    operation: c_int,
    row_type: pg_sys::TupleDesc,
) where
    B: FnOnce(Relation<'_>, InsertOptions) -> Option<S>,
{
    // SAFETY: `this` is the wrapper. The inner receiver keeps its table open until its shutdown.
    unsafe {
        let this = &mut *this.cast::<Wrapper<B, S>>();
        (*this.inner).rStartup.unwrap_unchecked()(this.inner, operation, row_type);
        called_by_server(|| {
            this.active = target_of(this.inner).and_then(|(table, options)| {
                Some((table, this.begin.take()?(Relation::from_raw(table), options)?))
            });
        });
    }
}

unsafe extern "C-unwind" fn receive<B, S: Sink>(
    slot: *mut pg_sys::TupleTableSlot,
    this: *mut DestReceiver,
) -> bool {
    // SAFETY: as for `start`. The slot holds a row.
    unsafe {
        let this = &mut *this.cast::<Wrapper<B, S>>();
        this.active.as_mut().is_some_and(|(table, sink)| {
            called_by_server(|| sink.take(Relation::from_raw(*table), &mut Slot::from_raw(slot)))
        }) || (*this.inner).receiveSlot.unwrap_unchecked()(slot, this.inner)
    }
}

unsafe extern "C-unwind" fn shut_down<B, S: Sink>(this: *mut DestReceiver) {
    // SAFETY: as for `start`.
    unsafe {
        let this = &mut *this.cast::<Wrapper<B, S>>();
        called_by_server(|| {
            if let Some((table, sink)) = this.active.take() {
                sink.finish(Relation::from_raw(table));
            }
            let inner = this.inner;
            guarded(|| (*inner).rShutdown.unwrap_unchecked()(inner));
        });
    }
}
