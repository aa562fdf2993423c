//! Folding the casts in a long VALUES list, before the planner does.
//!
//! The planner makes an executor state for each cast of a constant. The constants that it gets here are those
//! that it would have made, so the plan is stock's.

use pgrx::pg_sys::{self, CmdType, Expr, List, NodeTag, Oid, ParamListInfo, RTEKind};

use crate::pg::executor::casts::Casts;
use crate::pg::nodes;
use crate::pg::sys::raw::{self, guarded};

/// The rows of an INSERT that is about to be planned.
pub struct ValuesList {
    query: *mut pg_sys::Query,
    rows: *mut List,
    parameters: ParamListInfo,
}

/// The entry at a place in a query's range table.
unsafe fn entry_at(query: *mut pg_sys::Query, place: i32) -> Option<*mut pg_sys::RangeTblEntry> {
    // SAFETY: callers pass a query.
    unsafe { nodes::pointers((*query).rtable) }.nth(place as usize - 1)
}

impl ValuesList {
    /// `None` unless that list is all that the statement reads. With a condition, the planner might never look
    /// at it. Does not call the server.
    ///
    /// # Safety
    /// The planner has been given these, and has not started.
    #[inline]
    pub(in crate::pg) unsafe fn of(
        query: *mut pg_sys::Query,
        parameters: ParamListInfo,
    ) -> Option<Self> {
        // SAFETY: each node is read as what its tag says.
        unsafe {
            let mut level = query.as_ref().filter(|it| it.commandType == CmdType::CMD_INSERT)?;
            loop {
                let from = level
                    .jointree
                    .as_ref()
                    .filter(|it| it.quals.is_null() && level.havingQual.is_null())?;
                let mut items = nodes::pointers::<pg_sys::Node>(from.fromlist);
                let only = items.next().filter(|_| items.len() == 0)?;
                let only = nodes::cast::<_, pg_sys::RangeTblRef>(only, NodeTag::T_RangeTblRef)?;
                let entry = &*entry_at(std::ptr::from_ref(level).cast_mut(), (*only).rtindex)?;
                match entry.rtekind {
                    RTEKind::RTE_VALUES => {
                        return Some(Self { query, rows: entry.values_lists, parameters });
                    }
                    RTEKind::RTE_SUBQUERY => level = entry.subquery.as_ref()?,
                    _ => return None,
                }
            }
        }
    }

    #[inline]
    pub fn rows(&self) -> u64 {
        // SAFETY: VALUES has a row.
        unsafe { (*self.rows).length as u64 }
    }

    /// The table that they go to. It is locked.
    pub fn target(&self) -> Oid {
        // SAFETY: it is an INSERT.
        unsafe {
            (*entry_at(self.query, (*self.query).resultRelation).expect("it has a target")).relid
        }
    }

    pub fn fold_casts(self) {
        // SAFETY: the planner may change its query, and each cast becomes the constant that it stands for. The
        // context has only the parameters that the planner may take for constants.
        unsafe {
            let context = pg_sys::CreateStandaloneExprContext();
            let is_constant =
                |it: &pg_sys::ParamExternData| u32::from(it.pflags) & pg_sys::PARAM_FLAG_CONST != 0;
            if let Some(all) = self.parameters.as_ref().filter(|it| it.paramFetch.is_none())
                && all.params.as_slice(all.numParams as usize).iter().all(is_constant)
            {
                (*context).ecxt_param_list_info = self.parameters;
            }
            let mut columns = Vec::new();
            for row in nodes::pointers::<List>(self.rows).filter_map(|row| row.as_ref()) {
                pgrx::check_for_interrupts!();
                columns.resize_with(row.length as usize, || Casts::NONE);
                let cells = std::slice::from_raw_parts_mut(row.elements, row.length as usize);
                guarded(|| {
                    for (cell, casts) in cells.iter_mut().zip(&mut columns) {
                        cell.ptr_value = fold(cell.ptr_value.cast(), casts, context).cast();
                    }
                });
            }
            pg_sys::FreeExprContext(context, true);
        }
    }
}

/// # Safety
/// As for [`Casts::prepare`].
#[inline]
unsafe fn fold(
    value: *mut Expr,
    casts: &mut Casts,
    context: *mut pg_sys::ExprContext,
) -> *mut Expr {
    // SAFETY: the result is copied, as it may point into a parameter.
    unsafe {
        let is_cast = matches!((*value).type_, NodeTag::T_FuncExpr | NodeTag::T_CoerceViaIO);
        let Some((state, true)) = is_cast.then(|| casts.prepare(value, context)).flatten() else {
            return value;
        };
        let (mut is_null, mut length, mut is_by_value, node) = (false, 0, false, value.cast());
        let result = (*state).evalfunc.unwrap_unchecked()(state, context, &mut is_null);
        raw::get_typlenbyval(raw::exprType(node), &mut length, &mut is_by_value);
        let result = match length {
            _ if is_null => result,
            -1 => raw::pg_detoast_datum_copy(result.cast_mut_ptr()).into(),
            _ => raw::datumCopy(result, is_by_value, length.into()),
        };
        let (kind, modifier, collation) =
            (raw::exprType(node), raw::exprTypmod(node), raw::exprCollation(node));
        raw::makeConst(kind, modifier, collation, length.into(), result, is_null, is_by_value)
            .cast()
    }
}
