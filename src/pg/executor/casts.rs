//! Evaluating the values of one column of a VALUES list.
//!
//! Nearly all of them are a constant or a parameter inside the same casts, which are compiled once.

use std::ptr::null_mut;

use pgrx::pg_sys::CoercionForm::{COERCE_EXPLICIT_CAST, COERCE_IMPLICIT_CAST};
use pgrx::pg_sys::{self, Datum, Expr, ExprContext, ExprState, NodeTag};

use crate::pg::nodes;
use crate::pg::sys::raw;

pub(in crate::pg) struct Casts {
    /// The latest value that had other casts than the one before, and its state with the operand left open.
    model: *mut Expr,
    compiled: *mut ExprState,
    /// Each stays for as long as the query's memory.
    models_left: u32,
    is_immutable: bool,
}

impl Casts {
    /// A column whose values differ more often than this is left to the server.
    pub const NONE: Self =
        Self { model: null_mut(), compiled: null_mut(), models_left: 8, is_immutable: false };

    /// If the value is an operand inside casts: their state, and whether they are immutable. The context is
    /// given that operand.
    ///
    /// # Safety
    /// The value is of the context's query, and lasts as long as `self`. It needs a guard.
    #[inline(always)]
    pub unsafe fn prepare(
        &mut self,
        value: *mut Expr,
        context: *mut ExprContext,
    ) -> Option<(*mut ExprState, bool)> {
        // SAFETY: the model is an earlier such value.
        unsafe {
            let parameters = (*context).ecxt_param_list_info;
            let known = (!self.model.is_null())
                .then(|| operand(inside_casts(value, self.model)?, parameters))
                .flatten();
            ((*context).caseValue_datum, (*context).caseValue_isNull) =
                known.or_else(|| self.remodel(value, context))?;
            Some((self.compiled, self.is_immutable))
        }
    }

    /// Makes a value the model, if it is an operand inside casts. Returns that operand.
    #[cold]
    unsafe fn remodel(
        &mut self,
        value: *mut Expr,
        context: *mut ExprContext,
    ) -> Option<(Datum, bool)> {
        // SAFETY: only the copy is changed. Its operand then reads what the context has been given.
        unsafe {
            let found = operand(inside_casts(value, value)?, (*context).ecxt_param_list_info)?;
            self.models_left = self.models_left.checked_sub(1)?;
            let previous = pg_sys::MemoryContextSwitchTo((*context).ecxt_per_query_memory);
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
            self.is_immutable = !raw::contain_mutable_functions(copy.cast());
            pg_sys::MemoryContextSwitchTo(previous);
            Some(found)
        }
    }
}

/// The value of a constant or of a client's parameter, and whether it is null.
///
/// # Safety
/// The parameters are those of the expression's query.
#[inline(always)]
pub(in crate::pg) unsafe fn operand(
    value: *mut Expr,
    parameters: pg_sys::ParamListInfo,
) -> Option<(Datum, bool)> {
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
                let is_cast =
                    matches!(call.funcformat, COERCE_EXPLICIT_CAST | COERCE_IMPLICIT_CAST)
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
