//! `lower` and `upper` of a column, which are most of the expressions that applications index.
//!
//! The server converts each value to wide characters and back. A value of ASCII needs none of that, once the
//! server has shown that the collation maps those characters as usual. Any other value is left to it.

use pgrx::pg_sys::{self, Datum, ExprContext, ExprState, NodeTag};

use crate::pg::executor::expression;
use crate::pg::sys::raw;
use crate::pg::{OpenIndex, nodes};

/// The lowest bits of such a varlena.
const COMPRESSED: u8 = 2;

type Map = fn(&mut [u8]);

/// To the server, the state of an expression.
#[repr(C)]
struct Mapping {
    base: ExprState,
    /// The server's own.
    inner: *mut ExprState,
    column: i16,
    map: Map,
}

/// One address for the function, however often the compiler copies it.
static EVALUATE: pg_sys::ExprStateEvalFunc = Some(evaluate);

impl OpenIndex<'_> {
    /// Does nothing until the query has evaluated them once, with its checks of privileges and types.
    pub fn quicken_expressions(self) {
        // SAFETY: the list is the query's own, and holds states. Ours is allocated beside the one that it wraps.
        unsafe {
            let list = (*self.info).ii_ExpressionsState.as_ref();
            for cell in list
                .into_iter()
                .flat_map(|list| (0..list.length as usize).map(|n| list.elements.add(n)))
            {
                let inner = (*cell).ptr_value.cast::<ExprState>();
                if (*inner).evalfunc.map(|it| it as usize) != EVALUATE.map(|it| it as usize)
                    && let Some((column, map)) = mapping_of((*inner).expr)
                {
                    let place = pg_sys::MemoryContextAlloc(
                        pg_sys::GetMemoryChunkContext(inner.cast()),
                        size_of::<Mapping>(),
                    );
                    let base = ExprState {
                        expr: (*inner).expr,
                        evalfunc: EVALUATE,
                        ..expression::blank_state()
                    };
                    place.cast::<Mapping>().write(Mapping { base, inner, column, map });
                    (*cell).ptr_value = place;
                }
            }
        }
    }
}

/// # Safety
/// It is an index's expression that has been evaluated.
unsafe fn mapping_of(expression: *mut pg_sys::Expr) -> Option<(i16, Map)> {
    // SAFETY: each node is read as what its tag says. Both functions take a text, and return one.
    unsafe {
        let call = &*nodes::cast::<_, pg_sys::FuncExpr>(expression, NodeTag::T_FuncExpr)?;
        let map = match call.funcid.to_u32() {
            pg_sys::F_LOWER_TEXT => <[u8]>::make_ascii_lowercase,
            pg_sys::F_UPPER_TEXT => <[u8]>::make_ascii_uppercase,
            _ => return None,
        };
        let mut argument = nodes::pointers::<pg_sys::Expr>(call.args).next()?;
        if let Some(cast) = nodes::cast::<_, pg_sys::RelabelType>(argument, NodeTag::T_RelabelType)
        {
            argument = (*cast).arg;
        }
        let column = (*nodes::cast::<_, pg_sys::Var>(argument, NodeTag::T_Var)?).varattno;
        let mut all = Vec::from_iter(1..0x80u8);
        let text = pg_sys::cstring_to_text_with_len(all.as_ptr().cast(), all.len() as i32);
        let mapped = pg_sys::OidFunctionCall1Coll(call.funcid, call.inputcollid, text.into());
        map(&mut all);
        (column > 0 && pgrx::varlena_to_byte_slice(mapped.cast_mut_ptr()) == all)
            .then_some((column, map))
    }
}

unsafe extern "C-unwind" fn evaluate(
    state: *mut ExprState,
    context: *mut ExprContext,
    is_null: *mut bool,
) -> Datum {
    // SAFETY: the state is ours, and the context has a row whose column is a text. This frame holds nothing to drop.
    unsafe {
        let Mapping { inner, column, map, .. } = *state.cast::<Mapping>();
        let (row, at) = ((*context).ecxt_scantuple, column as usize - 1);
        if (*row).tts_nvalid < column {
            raw::slot_getsomeattrs_int(row, column.into());
        }
        let value = (*(*row).tts_values.add(at)).cast_mut_ptr::<pg_sys::varlena>();
        let is_plain = !*(*row).tts_isnull.add(at)
            && !pgrx::varatt_is_1b_e(value)
            && *value.cast::<u8>() & 3 != COMPRESSED;
        let Some(text) =
            is_plain.then(|| pgrx::varlena_to_byte_slice(value)).filter(|text| text.is_ascii())
        else {
            return (*inner).evalfunc.unwrap_unchecked()(inner, context, is_null);
        };
        let copy = raw::cstring_to_text_with_len(text.as_ptr().cast(), text.len() as i32);
        map(std::slice::from_raw_parts_mut(copy.cast::<u8>().add(pg_sys::VARHDRSZ), text.len()));
        *is_null = false;
        copy.into()
    }
}
