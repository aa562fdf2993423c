//! Proving that a function computes its result from its arguments alone, whatever it is marked as.
//!
//! Its source may have only listed words. Each other name stands for all the functions and types that
//! bear it, in any schema, and each of those needs the same proof. So do the operators, casts and
//! domain checks that the server could call for it unnamed. What cannot be proved is not so.

use std::collections::HashSet;

use pgrx::pg_sys::{CSTRINGOID, INTERNALOID, VOIDOID};

use super::search::{Part, Search};
use super::volatile;
use crate::backend;
use crate::parse::sql::{self, Token};
use crate::pg::catalog::functions::{self, Function, Language, Parallel, Volatility};
use crate::pg::catalog::{self, types, unnamed_calls};

use crate::pg::{Node, Oid};

/// The keywords that name no table, and start no command but a SELECT with no FROM. Some are here
/// because they are common names of variables.
const WORDS: &str = "
    action all and any array as asc at attribute begin between bigint bit boolean both by case cast
    char character class coalesce collate conflict content continue cost current current_date
    current_time current_timestamp current_user data day dec decimal declare default delimiter depth
    distinct document domain double else encoding end error escape event exists extract false first
    float for format greatest group header hour if ilike in index input int integer interval is
    isnull json key keys label language last leading least left level like limit localtime
    localtimestamp location match maxvalue method minute minvalue mode month name names national new
    next no normalize not notnull null nullif nulls numeric object of off old option options or
    order others out overlay owner parameter password path period placing plan position precision
    quote range real ref replace return right role row schema second sequence server session_user
    similar smallint some source strict string substring symmetric system target temp template
    temporary text then time timestamp to trailing trim true unknown using valid value values
    varchar varying version when where with without xml year zone";

/// Those in whose parentheses FROM names no table.
const FUNCTIONS_WITH_FROM: [&[u8]; 4] = [b"extract", b"overlay", b"substring", b"trim"];

/// Those that keywords such as BETWEEN, LIKE and SIMILAR stand for.
const IMPLIED_OPERATORS: &[u8] = b"<> <= >= !~~*";

pub fn reads_no_table(function: Oid) -> bool {
    #[derive(Clone)]
    struct IsProved(bool);
    backend::cached(function, || IsProved(Proof::default().holds_for(function).is_some())).0
}

/// Each step returns `None` if the proof has failed.
#[derive(Default)]
struct Proof {
    /// All that the function could call, of which some are left to look at.
    functions: HashSet<Oid>,
    left: Vec<Oid>,
    /// Those that are not built in, of which it could have values.
    types: HashSet<Oid>,
    has_any_type: bool,
    operators: Vec<u8>,
}

impl Proof {
    fn holds_for(mut self, function: Oid) -> Option<()> {
        self.add_function(function);
        self.operators.extend(IMPLIED_OPERATORS);
        let (operators, casts) = (unnamed_calls::operators(), unnamed_calls::casts());
        while !self.left.is_empty() {
            while let Some(function) = self.left.pop() {
                self.look_at(Function::of(function)?)?;
            }
            for (name, function) in &operators {
                if memchr::memmem::find(&self.operators, &name.0).is_some() {
                    self.add_function(*function);
                }
            }
            for &(ends, function) in &casts {
                if ends.iter().all(|end| {
                    self.has_any_type || catalog::is_built_in(*end) || self.types.contains(end)
                }) {
                    self.add_function(function);
                }
            }
        }
        Some(())
    }

    fn add_function(&mut self, function: Oid) {
        if function != Oid::INVALID && self.functions.insert(function) {
            self.left.push(function);
        }
    }

    fn add_parts(&mut self, search: Search<'_>) {
        search.for_each(|part| match part {
            Part::Call(function) => self.add_function(function.oid),
            Part::Value(type_id) => self.add_type(type_id),
            _ => {}
        });
    }

    fn add_type(&mut self, type_id: Oid) {
        let mut left = vec![type_id];
        while let Some(type_id) = left.pop() {
            if !catalog::is_built_in(type_id) && self.types.insert(type_id) {
                left.extend(types::inner_types(type_id));
                // The server's own functions call only those of the inner types.
                let own = types::functions_of(type_id)
                    .into_iter()
                    .filter(|&it| !catalog::is_built_in(it));
                own.for_each(|function| self.add_function(function));
                self.add_parts(Search::types([type_id]));
            }
        }
    }

    fn add_any_type(&mut self) {
        if !std::mem::replace(&mut self.has_any_type, true) {
            self.add_parts(Search::types(unnamed_calls::checked_domains()));
            let (support, is_interpreted) = (unnamed_calls::support_functions(), |&it: &Oid| {
                functions::language_of(it) != Language::Compiled
            });
            support
                .into_iter()
                .filter(is_interpreted)
                .for_each(|function| self.add_function(function));
        }
    }

    fn look_at(&mut self, function: Function) -> Option<()> {
        let is_volatile = function.volatility == Volatility::Volatile;
        if is_volatile && volatile::is_harmless(&function) {
            return Some(());
        }
        if function.is_built_in {
            // These check a domain that an argument names.
            let is_input = function.types.contains(&CSTRINGOID)
                && function
                    .types
                    .last()
                    .is_some_and(|&it| it != CSTRINGOID && types::is_pseudo(it));
            if is_input || function.name.0.starts_with(b"pg_input_") {
                self.add_any_type();
            }
            // Those that run a query are volatile, or kept out of workers.
            return (!is_volatile && function.parallel == Parallel::Safe).then_some(());
        }
        for type_id in functions::all_types(function.oid) {
            self.add_type(type_id);
            if function.symbol.is_none()
                && types::is_pseudo(type_id)
                && ![CSTRINGOID, INTERNALOID, VOIDOID].contains(&type_id)
            {
                self.add_any_type();
            }
        }
        self.add_parts(Search::functions([function.oid]));
        self.add_parts(Search::stored(functions::default_arguments(function.oid)));
        match (functions::language_of(function.oid), functions::parsed_body(function.oid)) {
            (Language::Compiled, _) => (function.volatility == Volatility::Immutable).then_some(()),
            (Language::Sql, Some(body)) => (!body
                .read(|it| it.all_nodes().any(Node::is_query_with_tables))?)
            .then(|| self.add_parts(Search::stored([body]))),
            (Language::Other, _) => None,
            (language, _) => {
                self.read(&sql::tokens(&functions::source_of(function.oid)?.0)?, language)
            }
        }
    }

    fn read(&mut self, tokens: &[Token<'_>], language: Language) -> Option<()> {
        let word = |at: usize| match tokens.get(at) {
            Some(Token::Word(word)) => &word[..],
            _ => b"",
        };
        // For each open parenthesis, whether a FROM may come in it.
        let mut open = Vec::new();
        for (at, token) in tokens.iter().enumerate() {
            let before = at.wrapping_sub(1);
            let name = match token {
                Token::Word(name) => {
                    let is_allowed = match &name[..] {
                        b"from" => {
                            open.last() == Some(&true)
                                || (word(before) == b"distinct"
                                    && matches!(word(before.wrapping_sub(1)), b"is" | b"not"))
                        }
                        // In SQL it creates a table.
                        b"into" => language == Language::PlPgSql,
                        b"execute" => is_cast_to_own_type(&tokens[at + 1..]),
                        b"select" => {
                            open.last_mut()
                                .into_iter()
                                .for_each(|allows_from| *allows_from = false);
                            true
                        }
                        // After a percent sign they name the type of a table or of its column.
                        b"rowtype" | b"type" => {
                            !matches!(tokens.get(before), Some(Token::Operators(_)))
                        }
                        _ => {
                            !catalog::is_keyword(name)
                                || WORDS.split_whitespace().any(|it| it.as_bytes() == name)
                        }
                    };
                    is_allowed.then_some(&name[..])?
                }
                Token::QuotedName(name) => name,
                Token::Operators(operators) => {
                    self.operators.extend(b" ".iter().chain(*operators));
                    continue;
                }
                Token::Byte(b'(') => {
                    open.push(FUNCTIONS_WITH_FROM.contains(&word(before)));
                    continue;
                }
                Token::Byte(b')') => {
                    open.pop();
                    continue;
                }
                Token::String(_) | Token::Byte(_) => continue,
            };
            types::named(name).into_iter().for_each(|type_id| self.add_type(type_id));
            // `row.name` can call a function too.
            if tokens.get(at + 1) == Some(&Token::Byte(b'('))
                || tokens.get(before) == Some(&Token::Byte(b'.'))
            {
                functions::named(name).into_iter().for_each(|function| self.add_function(function));
            }
        }
        Some(())
    }
}

/// Whether they begin with a command such as `format('SELECT %L::%s', a, pg_typeof(b)) INTO`. That is
/// how one function tries a cast to any type.
fn is_cast_to_own_type(tokens: &[Token<'_>]) -> bool {
    use Token::{Byte, Word};
    let is_only_built_in =
        |name: &[u8]| functions::named(name).into_iter().all(catalog::is_built_in);
    let [Word(format), Byte(b'('), Token::String(text), Byte(b','), rest @ ..] = tokens else {
        return false;
    };
    let rest = match (&text.to_ascii_lowercase()[..], rest) {
        (b"select $1::%s" | b"select cast($1 as %s)", rest) => rest,
        (
            b"select %l::%s" | b"select cast(%l as %s)",
            [Byte(b'$'), Byte(_), Byte(b','), rest @ ..] | [Word(_), Byte(b','), rest @ ..],
        ) => rest,
        _ => return false,
    };
    let [Word(type_of), Byte(b'('), Word(_), Byte(b')'), Byte(b')'), Word(next), ..] = rest else {
        return false;
    };
    [format, type_of, next].map(Vec::as_slice) == [&b"format"[..], b"pg_typeof", b"into"]
        && is_only_built_in(format)
        && is_only_built_in(type_of)
}
