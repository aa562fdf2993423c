//! Getting control inside the server's own `CopyFrom`, just before it reads its first row.
//!
//! No hook is called there, and our utility hook is the wrong place: a later one may watch the
//! command or redirect it. But `DoCopy` calls the hook for permissions, and then asks the table for
//! a slot, which its loop clears before each row. So for that moment the table gets a routine of
//! ours, whose kind of slot calls back.

use std::cell::{Cell, OnceCell};
use std::ffi::c_void;
use std::mem::offset_of;
use std::ptr::NonNull;
use std::rc::Rc;

use pgrx::pg_sys::{self, Oid, TableAmRoutine, TupleTableSlot, TupleTableSlotOps};

use super::relcache::{Field, Loan};
use crate::pg::executor::insert_target::InsertTarget;
use crate::pg::intercept::tableam;
use crate::pg::nodes::utility;
use crate::pg::sys::raw::{self, called_by_server};
use crate::pg::sys::{memory, stack};
use crate::pg::{CopyFromState, Relation};

/// A call of our utility hook, or the place at which a subscription starts to copy a table.
#[derive(Clone, Copy)]
pub struct UtilityCall {
    /// An address in its frame.
    frame: usize,
    memory: pg_sys::MemoryContext,
    /// Whether another extension's hook comes after ours.
    has_next_hook: bool,
    completion: Option<NonNull<pg_sys::QueryCompletion>>,
}

impl UtilityCall {
    /// # Safety
    /// `local` is in the hook's frame, and `completion` is null or outlasts the result.
    pub(in crate::pg) unsafe fn new<T>(
        local: &T,
        has_next_hook: bool,
        completion: *mut pg_sys::QueryCompletion,
    ) -> Self {
        // SAFETY: a variable of the backend's only thread.
        let memory = unsafe { pg_sys::CurrentMemoryContext };
        let frame = std::ptr::from_ref(local).addr();
        Self { frame, memory, has_next_hook, completion: NonNull::new(completion) }
    }

    /// Whether the command has passed every hook, and it is `DoCopy` that is checking permissions.
    /// An extension that takes a COPY makes the same calls, so only the stack can tell.
    pub fn has_reached_server(self) -> bool {
        // SAFETY: as above. A query that the command runs has a context of its own.
        self.memory == unsafe { pg_sys::CurrentMemoryContext }
            && (!self.has_next_hook
                || stack::has_frame_of(raw::DoCopy as *const c_void, self.frame))
    }

    /// The rows in the command tag, once the server has set that.
    pub fn counted_rows(self) -> Option<u64> {
        // SAFETY: the hook's caller owns it.
        let completion = unsafe { self.completion?.as_ref() };
        (completion.commandTag == pg_sys::CommandTag::CMDTAG_COPY).then_some(completion.nprocessed)
    }
}

/// Takes all the rows of a COPY and returns how many it stored, or else reads none. Its second
/// argument opens the target.
pub type Take = for<'q> fn(CopyFromState<'q>, &dyn Fn() -> &'q InsertTarget) -> Option<u64>;

/// It must be dropped with the subtransaction that set it, or sooner.
pub struct Trap {
    routine: TableAmRoutine,
    slot_kind: TupleTableSlotOps,

    own_slot_kind: *const TupleTableSlotOps,
    /// We hold a reference to the table for as long as it has our routine.
    loan: Cell<Option<(Loan, pg_sys::Relation)>>,
    call: UtilityCall,
    take: Take,
    rows: Cell<Option<u64>>,
    /// Until the triggers have fired.
    target: Cell<Option<InsertTarget>>,
}

impl Trap {
    /// For the table that `DoCopy` has just checked: heap, bulkheap or partitioned. It holds a
    /// reference to the table until it springs, or until [`Self::end`].
    pub fn set(table: Relation<'_>, call: UtilityCall, take: Take) -> Rc<Self> {
        let own_routine = table.data().rd_tableam;
        // SAFETY: the table is open. Routines and kinds of slot are never freed.
        let (routine, own_slot_kind) = unsafe {
            pg_sys::RelationIncrementReferenceCount(table.as_ptr());
            (
                *own_routine.as_ref().unwrap_or(tableam::heap()),
                &*pg_sys::table_slot_callbacks(table.as_ptr()),
            )
        };
        let trap = Rc::new(Self {
            routine: TableAmRoutine { slot_callbacks: Some(slot_callbacks), ..routine },
            slot_kind: TupleTableSlotOps { clear: Some(clear), ..*own_slot_kind },
            own_slot_kind,
            loan: Cell::new(None),
            call,
            take,
            rows: Cell::new(None),
            target: Cell::new(None),
        });
        let routine = Rc::as_ptr(&trap).wrapping_byte_add(offset_of!(Self, routine)).cast();
        // SAFETY: we hold a reference to the table. The trap owns both the loan and the routine, from
        // whose address the callbacks find it.
        trap.loan.set(Some((unsafe { Loan::new(table, Field::Routine(routine)) }, table.as_ptr())));
        trap
    }

    fn release_table(&self) {
        if let Some((loan, table)) = self.loan.take() {
            drop(loan);
            // SAFETY: it is our reference.
            unsafe { pg_sys::RelationDecrementReferenceCount(table) }
        }
    }

    /// Call when the command has succeeded.
    pub fn end(&self) {
        self.release_table();
        self.correct_count();
    }

    /// Puts our rows in the command tag, where the server's loop has counted none. Call after each
    /// invalidation of the relation cache.
    pub fn correct_count(&self) {
        if let (Some(rows), Some(mut completion)) = (self.rows.get(), self.call.completion)
            && self.call.counted_rows() == Some(0)
        {
            // SAFETY: the hook's caller owns it, and reads it only after we return.
            unsafe { completion.as_mut().nprocessed = rows };
        }
    }
}

unsafe extern "C-unwind" fn slot_callbacks(table: pg_sys::Relation) -> *const TupleTableSlotOps {
    // SAFETY: the table's routine is part of a live trap.
    unsafe {
        let trap = (*table).rd_tableam.byte_sub(offset_of!(Trap, routine)).cast::<Trap>();
        // The planning of a default can run a query.
        if pg_sys::CurrentMemoryContext != (*trap).call.memory {
            return (*trap).own_slot_kind;
        }
        called_by_server(|| (*trap).release_table());
        trap.byte_add(offset_of!(Trap, slot_kind)).cast()
    }
}

unsafe extern "C-unwind" fn clear(slot: *mut TupleTableSlot) {
    // SAFETY: the slot's kind is part of a trap, which outlives the command. The innermost error
    // context has the COPY's state. Once we have read every row, the server puts none in the slot.
    unsafe {
        let ours = (*slot).tts_ops;
        let trap = &*ours.byte_sub(offset_of!(Trap, slot_kind)).cast::<Trap>();
        (*slot).tts_ops = trap.own_slot_kind;
        (*trap.own_slot_kind).clear.unwrap_unchecked()(slot);
        called_by_server(|| {
            if trap.rows.get().is_none() && utility::is_caller_copy() {
                let copy = CopyFromState::from_raw((*pg_sys::error_context_stack).arg.cast());
                let (target, open) = (OnceCell::new(), || {
                    memory::within(trap.call.memory, || InsertTarget::of_copy(copy))
                });
                trap.rows.set((trap.take)(copy, &|| target.get_or_init(open)));
                trap.target.set(target.into_inner());
                if trap.rows.get().is_some() {
                    // It is cleared once more, after the last trigger.
                    (*slot).tts_ops = ours;
                    return;
                }
            }
            trap.target.take().into_iter().for_each(InsertTarget::close);
            if trap.rows.get().is_some() && trap.call.has_next_hook {
                call_back_after_counting();
            }
        });
    }
}

/// A later hook, such as that of pg_stat_statements, reads the command tag before ours can correct
/// it. Between the two the server only processes the command's invalidations. So this adds one
/// for an OID that no relation has.
fn call_back_after_counting() {
    let mut class = pg_sys::FormData_pg_class::default();
    let mut nothing =
        pg_sys::RelationData { rd_id: Oid::from(1), rd_rel: &mut class, ..Default::default() };
    // SAFETY: it reads only the OID, and whether the relation is shared.
    unsafe { pg_sys::CacheInvalidateRelcache(&mut nothing) }
}
