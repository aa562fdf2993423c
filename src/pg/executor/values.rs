//! The rows that a statement has in its own text or its parameters.
//!
//! `ValuesNext` compiles every value of every row, and runs it once. But it uses compiled states where it finds
//! them, so each row gets the same few of ours. They read a constant or a parameter directly, and compile the
//! casts around such a value once for each column. Any other value is compiled as usual.

use std::ops::RangeInclusive;
use std::ptr::null_mut;

use pgrx::pg_sys::{self, Datum, Expr, ExprContext, ExprState, NodeTag};

use crate::pg::executor::expression;
use crate::pg::sys::raw;
use crate::pg::{ModifyTableState, nodes};

/// To the server, the state of an expression.
#[repr(C)]
struct Column {
    base: ExprState,
    scan: *mut pg_sys::ValuesScanState,
    number: usize,
    /// The latest value that was neither a constant nor a parameter, and its state with the operand left open.
    model: *mut Expr,
    compiled: *mut ExprState,
    /// Each stays until the query ends.
    models_left: u32,
}

/// A column whose values differ more often than this is left to the server.
const MOST_MODELS: u32 = 8;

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
                nodes::allocate(Column {
                    base,
                    scan,
                    number,
                    model: null_mut(),
                    compiled: null_mut(),
                    models_left: MOST_MODELS,
                })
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

/// The value of a constant or of a client's parameter, and whether it is null.
///
/// # Safety
/// The parameters are those of the expression's query.
#[inline(always)]
unsafe fn operand(value: *mut Expr, parameters: pg_sys::ParamListInfo) -> Option<(Datum, bool)> {
    // SAFETY: each node is read as what its tag says. The list has so many parameters.
    unsafe {
        if let Some(constant) = nodes::cast::<_, pg_sys::Const>(value, NodeTag::T_Const) {
            return Some(((*constant).constvalue, (*constant).constisnull));
        }
        let parameter = &*nodes::cast::<_, pg_sys::Param>(value, NodeTag::T_Param)?;
        let all = parameters.as_ref().filter(|it| {
            it.paramFetch.is_none() && parameter.paramkind == pg_sys::ParamKind::PARAM_EXTERN
        })?;
        let given = all
            .params
            .as_slice(all.numParams as usize)
            .get((parameter.paramid as usize).wrapping_sub(1))?;
        (given.ptype == parameter.paramtype).then_some((given.value, given.isnull))
    }
}

/// Where a cast has its argument. A cast to a domain or of an array has state of another kind, and is none.
///
/// # Safety
/// It is an expression.
#[inline(always)]
unsafe fn argument_of(cast: *mut Expr) -> Option<*mut *mut Expr> {
    // SAFETY: each node is read as what its tag says.
    unsafe {
        match (*cast).type_ {
            NodeTag::T_RelabelType => Some(&raw mut (*cast.cast::<pg_sys::RelabelType>()).arg),
            NodeTag::T_CoerceViaIO => Some(&raw mut (*cast.cast::<pg_sys::CoerceViaIO>()).arg),
            NodeTag::T_FuncExpr => {
                let call = &*cast.cast::<pg_sys::FuncExpr>();
                let is_cast = call.funcformat != pg_sys::CoercionForm::COERCE_EXPLICIT_CALL
                    && crate::pg::catalog::is_built_in(call.funcid);
                call.args.as_ref().filter(|_| is_cast).map(|list| list.elements.cast())
            }
            _ => None,
        }
    }
}

/// What the casts of `value` apply to, if they are those of `model` and it is of the same type there.
///
/// # Safety
/// Both are expressions.
#[inline(always)]
unsafe fn inside_casts(mut value: *mut Expr, mut model: *mut Expr) -> Option<*mut Expr> {
    // SAFETY: each node is read as what its tag says. None of these calls can fail for an expression.
    unsafe {
        while let (Some(inner), Some(of_model)) = (argument_of(value), argument_of(model)) {
            let calls = [value, model]
                .map(|it| nodes::cast::<_, pg_sys::FuncExpr>(it, NodeTag::T_FuncExpr));
            let is_same = match calls {
                [Some(a), Some(b)] => {
                    let rest = |call: *mut pg_sys::FuncExpr| nodes::pointers((*call).args).skip(1);
                    ((*a).funcid, (*a).inputcollid) == ((*b).funcid, (*b).inputcollid)
                        && rest(a).zip(rest(b)).all(|(a, b)| raw::equal(a, b))
                }
                _ => {
                    (*value).type_ == (*model).type_
                        && raw::exprType(value.cast()) == raw::exprType(model.cast())
                }
            };
            (value, model) = is_same.then(|| (*inner, *of_model))?;
        }
        (argument_of(model).is_none() && raw::exprType(value.cast()) == raw::exprType(model.cast()))
            .then_some(value)
    }
}

impl Column {
    /// Makes a value the model, if it is an operand inside casts. Returns that operand.
    ///
    /// # Safety
    /// The server has called us for this value. No frame up to that holds anything to drop.
    #[cold]
    unsafe fn remodel(
        &mut self,
        value: *mut Expr,
        parameters: pg_sys::ParamListInfo,
    ) -> Option<(Datum, bool)> {
        // SAFETY: only the copy is changed. Its operand then reads what the context has been given.
        unsafe {
            let found = operand(inside_casts(value, value)?, parameters)?;
            self.models_left = self.models_left.checked_sub(1)?;
            let previous = pg_sys::MemoryContextSwitchTo((*(*self.scan).ss.ps.state).es_query_cxt);
            let mut copy = raw::copyObjectImpl(value.cast()).cast::<Expr>();
            let mut place = &raw mut copy;
            while let Some(inner) = argument_of(*place) {
                place = inner;
            }
            let open =
                raw::palloc0(size_of::<pg_sys::CaseTestExpr>()).cast::<pg_sys::CaseTestExpr>();
            ((*open).xpr.type_, (*open).typeId, (*open).typeMod) =
                (NodeTag::T_CaseTestExpr, raw::exprType((*place).cast()), -1);
            *place = open.cast();
            (self.model, self.compiled) = (value, raw::ExecInitExpr(copy, null_mut()));
            pg_sys::MemoryContextSwitchTo(previous);
            Some(found)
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
        let (column, parameters) = (&mut *state.cast::<Column>(), (*context).ecxt_param_list_info);
        let row = *(*column.scan).exprlists.add((*column.scan).curr_idx as usize);
        let value = (*(*row).elements.add(column.number)).ptr_value.cast::<Expr>();
        if let Some(found) = operand(value, parameters) {
            *is_null = found.1;
            return found.0;
        }
        let known = (!column.model.is_null())
            .then(|| operand(inside_casts(value, column.model)?, parameters))
            .flatten();
        let compiled = match known.or_else(|| column.remodel(value, parameters)) {
            Some(found) => {
                ((*context).caseValue_datum, (*context).caseValue_isNull) = found;
                column.compiled
            }
            None => raw::ExecInitExpr(value, null_mut()),
        };
        (*compiled).evalfunc.unwrap_unchecked()(compiled, context, is_null)
    }
}
