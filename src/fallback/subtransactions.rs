//! Functions that may start a subtransaction, in which waiting rows could not be stored for a reader.

use std::cell::RefCell;
use std::collections::HashMap;

use super::reason::{Kind, Reason};
use crate::backend;
use crate::pg::Oid;
use crate::pg::catalog::functions::{Function, Procedural};

/// The server asks about each function of each statement, and a source may need decompressing.
#[derive(Default)]
struct Known(RefCell<HashMap<Oid, (Procedural, bool)>>);

/// The function, if it has an EXCEPTION block. Other procedural languages start a subtransaction
/// for each query.
pub fn catching_function(function: Oid) -> Option<Procedural> {
    let (function, known) = (Procedural::of(function)?, backend::of_session::<Known>());
    let answer = known.0.borrow().get(&function.oid).filter(|known| known.0 == function).copied();
    let (_, catches) = answer.unwrap_or_else(|| {
        let catches = function.plpgsql_source().is_none_or(|source| has_handler(&source.0));
        known.0.borrow_mut().insert(function.oid, (function, catches));
        (function, catches)
    });
    catches.then_some(function)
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

/// `function` is `None` for DO and CALL.
pub fn for_subtransaction(function: Option<Oid>) -> Reason {
    Kind::Subtransaction.because_of(function.and_then(Function::of).map(|it| it.name))
}
