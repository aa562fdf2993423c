//! Functions that may start a subtransaction, in which waiting rows could not be stored for a reader.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};

use super::reason::{Kind, Reason};
use super::search::{Part, Search};
use crate::backend;
use crate::pg::Oid;
use crate::pg::catalog;
use crate::pg::catalog::functions::{self, Function, Procedural};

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

/// Whether it is such a function, or seems to call one by any way. In parallel mode, 14 to 16 start
/// no subtransaction. Later versions fail to commit one once the leader has written.
pub fn leads_to_catching(function: &Function) -> bool {
    let is_users = |&function: &Oid| !catalog::is_built_in(function);
    let mut left =
        Vec::from_iter(function.symbol.is_none().then_some(function.oid).filter(is_users));
    let mut seen = HashSet::new();
    while let Some(function) = left.pop() {
        if !seen.insert(function) {
            continue;
        }
        if catching_function(function).is_some() {
            return true;
        }
        let source = functions::source_of(function).unwrap_or_default();
        let named = called_names(&source.0).flat_map(|name| functions::named(&name));
        let parsed = Search::expressions(functions::parsed_body(function));
        let parsed = parsed.filter_map(Part::into_function).map(|function| function.oid);
        left.extend(named.chain(parsed).filter(is_users));
    }
    false
}

/// The name before each opening parenthesis, in strings and comments too.
fn called_names(source: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    let is_break =
        |byte: &u8| byte.is_ascii() && !byte.is_ascii_alphanumeric() && !b"_$".contains(byte);
    memchr::memchr_iter(b'(', source).filter_map(move |at| {
        let before = source[..at].trim_ascii_end();
        Some(match before.strip_suffix(b"\"") {
            Some(quoted) => quoted.rsplit(|&byte| byte == b'"').next()?.to_vec(),
            None => before.rsplit(is_break).next()?.to_ascii_lowercase(),
        })
    })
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
