//! Standing between a query and the receiver that fills a new table with its rows.

use std::ffi::c_int;

use pgrx::pg_sys::{self, CommandDest, DestReceiver};

use crate::pg::intercept::receiver::Receiver;
use crate::pg::nodes::utility;
use crate::pg::sys::private::TableReceiver;
use crate::pg::sys::raw::{called_by_server, guarded};
use crate::pg::{Format, InsertOptions, QueryDesc, Relation, ServerText, Slot, catalog};

#[repr(C)]
struct Wrapper<B, R> {
    base: DestReceiver,
    inner: *mut DestReceiver,
    begin: Option<B>,
    active: Option<R>,
}

/// Runs a query that [fills a table](QueryDesc::fills_table). The table exists only once the run has
/// started: `begin` is called then, and may return a receiver, which must not use the table
/// after its shutdown.
pub fn run_with_receiver<'q, B, R>(query: QueryDesc<'q>, begin: B, run: &mut dyn FnMut())
where
    B: FnOnce(Relation<'q>, InsertOptions) -> Option<R>,
    R: Receiver,
{
    let inner = query.data().dest;
    // SAFETY: the wrapper is the query's destination only while it is on this stack.
    unsafe {
        if TableReceiver::of(inner).is_none() {
            return run();
        }
        let base = DestReceiver {
            rStartup: Some(start::<B, R>),
            receiveSlot: Some(receive::<B, R>),
            rShutdown: Some(shut_down::<B, R>),
            rDestroy: Some(destroy),
            // The real kind would invite a later hook to read this as the server's struct.
            mydest: CommandDest::DestNone,
        };
        let mut wrapper = Wrapper::<B, R> { base, inner, begin: Some(begin), active: None };
        (*query.0).dest = (&raw mut wrapper).cast();
        scopeguard::defer!((*query.0).dest = inner);
        run();
    }
}

/// Whether a query is running [with our receiver](run_with_receiver), which hides its own.
pub fn is_filling_table(query: QueryDesc<'_>) -> bool {
    // SAFETY: the destination is valid, or null.
    let own = unsafe { query.data().dest.as_ref() }.and_then(|receiver| receiver.rDestroy);
    own.is_some_and(|own| std::ptr::fn_addr_eq(own, destroy as unsafe extern "C-unwind" fn(_)))
}

/// The wrapper is on the stack, and gone before its query's receiver is destroyed.
#[inline(never)]
extern "C-unwind" fn destroy(_: *mut DestReceiver) {}

/// The name and access method of the table that a query would create and fill.
pub fn planned_table(query: QueryDesc<'_>) -> Option<(ServerText, ServerText)> {
    // SAFETY: the destination is valid or null, and its clause names the table.
    unsafe {
        let TableReceiver::Into(receiver) = TableReceiver::of(query.data().dest)? else {
            return None;
        };
        let into = &*receiver.into;
        (!into.skipData)
            .then(|| (ServerText::from_ptr((*into.rel).relname), utility::access_method_of(into)))
    }
}

/// The format of the table that a query would [fill](QueryDesc::fills_table).
pub fn planned_format(query: QueryDesc<'_>) -> Option<Format> {
    // SAFETY: the destination is valid, or null.
    match unsafe { TableReceiver::of(query.data().dest) }? {
        TableReceiver::Into(_) => {
            planned_table(query).map(|(_, method)| catalog::format_named(&method))
        }
        TableReceiver::Transient(it) => catalog::class_of(it.oid).as_ref().map(catalog::format_of),
    }
}

/// The table of a started receiver, or `None` under WITH NO DATA.
///
/// # Safety
/// The receiver is valid.
unsafe fn target_of(receiver: *mut DestReceiver) -> Option<(pg_sys::Relation, InsertOptions)> {
    // SAFETY: a receiver of that kind has its clause.
    unsafe {
        match TableReceiver::of(receiver)? {
            TableReceiver::Into(it) if (*it.into).skipData => None,
            receiver => receiver.target(),
        }
    }
}

unsafe extern "C-unwind" fn start<'q, B, R: Receiver>(
    this: *mut DestReceiver,
    operation: c_int,
    row_type: pg_sys::TupleDesc,
) where
    B: FnOnce(Relation<'q>, InsertOptions) -> Option<R>,
{
    // SAFETY: `this` is the wrapper. The inner receiver keeps its table open until its shutdown.
    unsafe {
        let this = &mut *this.cast::<Wrapper<B, R>>();
        (*this.inner).rStartup.unwrap_unchecked()(this.inner, operation, row_type);
        called_by_server(|| {
            this.active = target_of(this.inner).and_then(|(table, options)| {
                this.begin.take()?(Relation::from_raw(table), options)
            });
            this.active.iter_mut().for_each(R::startup);
        });
    }
}

unsafe extern "C-unwind" fn receive<B, R: Receiver>(
    slot: *mut pg_sys::TupleTableSlot,
    this: *mut DestReceiver,
) -> bool {
    // SAFETY: as for `start`. The slot holds a row.
    unsafe {
        let this = &mut *this.cast::<Wrapper<B, R>>();
        this.active
            .as_mut()
            .is_some_and(|ours| called_by_server(|| ours.receive(&mut Slot::from_raw(slot))))
            || (*this.inner).receiveSlot.unwrap_unchecked()(slot, this.inner)
    }
}

unsafe extern "C-unwind" fn shut_down<B, R: Receiver>(this: *mut DestReceiver) {
    // SAFETY: `this` is the wrapper, and the inner receiver is shut down after ours.
    unsafe {
        let this = &mut *this.cast::<Wrapper<B, R>>();
        called_by_server(|| {
            if let Some(mut ours) = this.active.take() {
                ours.shutdown();
            }
            let inner = this.inner;
            guarded(|| (*inner).rShutdown.unwrap_unchecked()(inner));
        });
    }
}
