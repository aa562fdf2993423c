//! The inline functions of `executor.h` that evaluate expressions.

use pgrx::pg_sys::{self, Datum, ExprContext, ExprState};

use crate::pg::sys::memory;
use crate::pg::sys::raw::guarded;
use crate::pg::{Slot, version};

/// For an expression that a function of ours evaluates.
pub fn blank_state() -> ExprState {
    let mut state = ExprState::default();
    // SAFETY: every node begins with its tag.
    unsafe { (&raw mut state).cast::<pg_sys::NodeTag>().write(pg_sys::NodeTag::T_ExprState) };
    state
}

/// `ExecEvalExpr`: the value, and whether it is null.
///
/// # Safety
/// `context` has all that the expression refers to.
#[inline]
pub unsafe fn evaluate(expression: *mut ExprState, context: *mut ExprContext) -> (Datum, bool) {
    let mut is_null = false;
    // SAFETY: the context has the rows that the expression reads.
    let value = unsafe {
        guarded(|| (*expression).evalfunc.unwrap_unchecked()(expression, context, &mut is_null))
    };
    (value, is_null)
}

/// `ExecQual`.
///
/// # Safety
/// The context has the rows that the condition reads. The condition may be null.
#[inline]
pub unsafe fn holds(condition: *mut ExprState, context: *mut ExprContext) -> bool {
    // SAFETY: a condition gives a boolean, and the context has the rows that it reads.
    condition.is_null()
        || unsafe {
            let memory = (*context).ecxt_per_tuple_memory;
            memory::within(memory, || evaluate(condition, context)).0.value() as u8 != 0
        }
}

/// `ExecProject`. The row lasts until the projection's context is reset.
///
/// # Safety
/// That context has all that the projection refers to.
#[inline]
pub unsafe fn project<'a>(projection: *mut pg_sys::ProjectionInfo) -> Slot<'a> {
    // SAFETY: the caller's. The expression fills in every value of its slot.
    unsafe {
        let (state, context) = (&raw mut (*projection).pi_state, (*projection).pi_exprContext);
        let slot = (*state).resultslot;
        clear(slot);
        let memory = (*context).ecxt_per_tuple_memory;
        memory::within(memory, || guarded(|| version::evaluate_projection(state, context)));
        (*slot).tts_flags &= !(pg_sys::TTS_FLAG_EMPTY as u16);
        (*slot).tts_nvalid = (*(*slot).tts_tupleDescriptor).natts as i16;
        Slot::from_raw(slot)
    }
}

/// `ExecClearTuple`, which also gives up the slot's pin.
///
/// # Safety
/// Nothing uses the slot's row.
#[inline]
pub unsafe fn clear(slot: *mut pg_sys::TupleTableSlot) {
    // SAFETY: nothing uses the slot's row any longer.
    unsafe { guarded(|| (*(*slot).tts_ops).clear.unwrap_unchecked()(slot)) }
}
