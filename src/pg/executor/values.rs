//! The rows that a statement has in its own text or its parameters.
//!
//! `ValuesNext` compiles every value of every row, and runs it once. But it uses compiled states where it finds
//! them, so each row gets the same few of ours. They read a constant or a parameter directly, with any
//! [casts](Casts) around it. Any other value is compiled as usual.

use std::ops::RangeInclusive;
use std::ptr::null_mut;

use pgrx::pg_sys::{self, Datum, Expr, ExprContext, ExprState, NodeTag};

use crate::pg::executor::casts::{Casts, operand};
use crate::pg::executor::expression;
use crate::pg::sys::raw;
use crate::pg::{ModifyTableState, nodes};

/// To the server, the state of an expression.
#[repr(C)]
struct Column {
    base: ExprState,
    scan: *mut pg_sys::ValuesScanState,
    number: usize,
    casts: Casts,
}

impl ModifyTableState<'_> {
    /// The node that supplies its rows, if it hands on each of them.
    #[inline]
    fn source(self) -> Option<*mut pg_sys::PlanState> {
        // SAFETY: a ModifyTable has an input, and so has a SubqueryScan.
        unsafe {
            let mut node = self.state().ps.lefttree;
            while (*node).qual.is_null() {
                match nodes::cast::<_, pg_sys::SubqueryScanState>(
                    node,
                    NodeTag::T_SubqueryScanState,
                ) {
                    Some(scan) => node = (*scan).subplan,
                    None => return Some(node),
                }
            }
            None
        }
    }

    /// How many rows its input has, if that is VALUES or `unnest`. Call before it runs.
    #[inline]
    pub fn known_rows(self) -> Option<RangeInclusive<u64>> {
        // SAFETY: each node is read as what its tag says. A function scan has a function.
        unsafe {
            let source = self.source()?;
            if let Some(scan) =
                nodes::cast::<_, pg_sys::ValuesScanState>(source, NodeTag::T_ValuesScanState)
            {
                return Some((*scan).array_len as u64..=(*scan).array_len as u64);
            }
            let scan =
                nodes::cast::<_, pg_sys::FunctionScan>((*source).plan, NodeTag::T_FunctionScan)?;
            let first = nodes::pointers::<pg_sys::RangeTblFunction>((*scan).functions).next()?;
            let call = nodes::cast::<_, pg_sys::FuncExpr>((*first).funcexpr, NodeTag::T_FuncExpr)?;
            ((*call).funcid.to_u32() == pg_sys::F_UNNEST_ANYARRAY).then_some(())?;
            let (array, is_null) = operand(
                nodes::pointers((*call).args).next()?,
                (*self.estate()).es_param_list_info,
            )?;
            // Only a plain array shows its size in its header. Another function beside it may have more rows.
            let array = array.cast_mut_ptr::<pg_sys::ArrayType>();
            (!is_null && *array.cast::<u8>() & 3 == 0 && (*array).ndim == 1)
                .then(|| *array.add(1).cast::<i32>() as u64..=u64::MAX)
        }
    }

    /// Gives our states to its VALUES, if it has any. Call before it runs.
    #[inline]
    pub fn quicken_values(self) {
        // SAFETY: the states are in the query's memory. A row that has states already has a subquery.
        unsafe {
            let Some(scan) = self.source().and_then(|it| {
                nodes::cast::<_, pg_sys::ValuesScanState>(it, NodeTag::T_ValuesScanState)
            }) else {
                return;
            };
            let column = |number| {
                let base = ExprState { evalfunc: Some(evaluate), ..expression::blank_state() };
                nodes::allocate(Column { base, scan, number, casts: Casts::NONE })
            };
            let columns = 0..(**(*scan).exprlists).length as usize;
            let states = self.enter(|| {
                columns
                    .fold(null_mut(), |list, number| pg_sys::lappend(list, column(number).cast()))
            });
            let rows =
                std::slice::from_raw_parts_mut((*scan).exprstatelists, (*scan).array_len as usize);
            rows.iter_mut().filter(|row| row.is_null()).for_each(|row| *row = states);
        }
    }
}

unsafe extern "C-unwind" fn evaluate(
    state: *mut ExprState,
    context: *mut ExprContext,
    is_null: *mut bool,
) -> Datum {
    // SAFETY: the state is ours, and its scan is at a row. The row's memory is current. This frame holds nothing
    // to drop.
    unsafe {
        let column = &mut *state.cast::<Column>();
        let row = *(*column.scan).exprlists.add((*column.scan).curr_idx as usize);
        let value = (*(*row).elements.add(column.number)).ptr_value.cast::<Expr>();
        if let Some(found) = operand(value, (*context).ecxt_param_list_info) {
            *is_null = found.1;
            return found.0;
        }
        let known = column.casts.prepare(value, context);
        let compiled = known.map_or_else(|| raw::ExecInitExpr(value, null_mut()), |it| it.0);
        (*compiled).evalfunc.unwrap_unchecked()(compiled, context, is_null)
    }
}
