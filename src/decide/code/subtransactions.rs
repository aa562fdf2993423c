//! Functions that may start a subtransaction, in which waiting rows could not be stored for a reader.

use std::cell::RefCell;
use std::collections::HashMap;

use super::reads_no_table::reads_no_table;
use crate::backend;
use crate::decide::{Kind, Reason};
use crate::pg::Oid;
use crate::pg::catalog::functions::{self, Function, Language, Procedural};
use crate::pg::intercept::plpgsql;

/// The server asks about each function of each statement, and a source may need decompressing.
#[derive(Default)]
struct Known(RefCell<HashMap<Oid, (Procedural, bool)>>);

/// Whether it has an EXCEPTION block. Other procedural languages start a subtransaction for each
/// query.
fn starts_subtransactions(function: Oid) -> bool {
    let Some(version) = Procedural::of(function) else { return false };
    let known = backend::of_session::<Known>();
    let answer = known.0.borrow().get(&function).filter(|known| known.0 == version).map(|it| it.1);
    answer.unwrap_or_else(|| {
        let catches = functions::language_of(function) != Language::PlPgSql
            || functions::source_of(function).is_none_or(|source| has_handler(&source.0));
        known.0.borrow_mut().insert(function, (version, catches));
        catches
    })
}

/// Whether its calls must pass the function hook. Any may get a handler after it was looked up, which
/// [`plpgsql`] reports where it can.
pub fn needs_function_hook(function: Oid) -> bool {
    starts_subtransactions(function)
        || (plpgsql::has_other_plugin() && Procedural::of(function).is_some())
}

/// How it is marked says nothing: a STABLE function may call a volatile one.
pub fn may_use_tables_in_subtransaction(function: Oid) -> bool {
    starts_subtransactions(function) && !reads_no_table(function)
}

/// EXCEPTION before WHEN or a comment, which RAISE EXCEPTION is not. It may be in a string.
fn has_handler(source: &[u8]) -> bool {
    let source = source.to_ascii_lowercase();
    memchr::memmem::find_iter(&source, b"exception").any(|at| {
        let rest = &source[at + b"exception".len()..];
        let rest = &rest[rest.iter().take_while(|&&byte| byte <= b' ').count()..];
        [&b"when"[..], b"--", b"/*"].iter().any(|next| rest.starts_with(next))
    })
}

/// The reason that names it. `function` is `None` for DO and CALL.
pub fn subtransaction_in(function: Option<Oid>) -> Reason {
    Kind::Subtransaction.because_of(function.and_then(Function::of).map(|it| it.name))
}
