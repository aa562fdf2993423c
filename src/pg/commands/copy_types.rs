//! Which of our parsers makes the values of a type.

use pgrx::pg_sys::{self, Oid, SysCacheIdentifier};

use crate::parse::Parser;
use crate::pg::ServerText;
use crate::pg::catalog::types::{alignment, type_of};
use crate::pg::sys::raw::getters;

/// Listing more for each COPY could cost more than it saves.
const MOST_LABELS: usize = 1024;

getters! {
    pub(super) fn reads_null_elements() -> bool = pg_sys::Array_nulls;
}

/// What reads a column's values.
#[derive(Clone, PartialEq)]
pub(in crate::pg) struct Reading {
    pub parser: Parser,
    /// The domain whose constraints the server must then check, if it has any.
    pub checked_as: Option<Oid>,
}

impl Reading {
    /// By the function that the server would call.
    pub fn of(type_id: Oid, modifier: i32, is_binary: bool) -> Option<Self> {
        use pg_sys::*;
        let form = type_of(type_id)?;
        let parser = match (if is_binary { form.typreceive } else { form.typinput }).to_u32() {
            F_BOOLIN | F_BOOLRECV => Parser::Bool,
            F_INT2IN | F_INT2RECV => Parser::Int2,
            F_INT4IN | F_INT4RECV => Parser::Int4,
            F_INT8IN | F_INT8RECV => Parser::Int8,
            F_FLOAT4IN | F_FLOAT4RECV => Parser::Float4,
            F_FLOAT8IN | F_FLOAT8RECV => Parser::Float8,
            F_NUMERIC_IN | F_NUMERIC_RECV => Parser::numeric(modifier)?,
            F_DATE_IN | F_DATE_RECV => Parser::Date,
            F_TIMESTAMP_IN | F_TIMESTAMP_RECV => Parser::timestamp(modifier, false),
            F_TIMESTAMPTZ_IN | F_TIMESTAMPTZ_RECV => Parser::timestamp(modifier, true),
            F_UUID_IN | F_UUID_RECV => Parser::Uuid,
            F_BYTEAIN | F_BYTEARECV => Parser::Bytea,
            F_TEXTIN | F_TEXTRECV => Parser::varchar(-1),
            F_VARCHARIN | F_VARCHARRECV => Parser::varchar(modifier),
            F_BPCHARIN | F_BPCHARRECV => Parser::char(modifier)?,

            F_TIME_IN | F_TIME_RECV => Parser::time(modifier),
            F_INTERVAL_IN | F_INTERVAL_RECV if modifier < 0 => Parser::Interval,
            F_INET_IN | F_INET_RECV => Parser::Inet,
            F_JSON_IN | F_JSON_RECV => Parser::Json,
            F_JSONB_IN | F_JSONB_RECV => Parser::Jsonb,
            F_ENUM_IN | F_ENUM_RECV => labels_of(type_id)?,
            F_ARRAY_IN | F_ARRAY_RECV => {
                let element = type_of(form.typelem).filter(|it| it.typdelim as u8 == b',')?;
                let Self { parser, checked_as: None } =
                    Self::of(form.typelem, modifier, is_binary)?
                else {
                    return None;
                };
                Parser::array(
                    parser,
                    form.typelem.to_u32(),
                    alignment(element.typalign),
                    reads_null_elements(),
                )?
            }
            F_DOMAIN_IN | F_DOMAIN_RECV => {
                let mut modifier = -1;
                // SAFETY: catalog lookups, for a domain that exists.
                let (base, has_checks) = unsafe {
                    (getBaseTypeAndTypmod(type_id, &mut modifier), DomainHasConstraints(type_id))
                };
                // Checking looks up the function for the binary format, whichever is in use.
                let Self { parser, .. } =
                    Self::of(base, modifier, true).and(Self::of(base, modifier, is_binary))?;
                return Some(Self { parser, checked_as: has_checks.then_some(type_id) });
            }
            _ => return None,
        };
        Some(Self { parser, checked_as: None })
    }
}

/// Without those that this transaction has added, and so may not use yet.
fn labels_of(type_id: Oid) -> Option<Parser> {
    // SAFETY: the rows are those of pg_enum, and last until we release them.
    unsafe {
        let cache = SysCacheIdentifier::ENUMTYPOIDNAME as i32;
        let list = pg_sys::SearchSysCacheList(cache, 1, type_id.into(), 0.into(), 0.into());
        let members = (*list).members.as_slice((*list).n_members as usize);
        let label = |&member: &*mut pg_sys::CatCTup| {
            let row = &*pg_sys::heap_tuple_get_struct::<pg_sys::FormData_pg_enum>(
                &raw mut (*member).tuple,
            );
            (!pg_sys::EnumUncommitted(row.oid))
                .then(|| (ServerText::from(&row.enumlabel).0, row.oid.to_u32()))
        };
        let parser = (members.len() <= MOST_LABELS)
            .then(|| Parser::labels(members.iter().filter_map(label)));
        pg_sys::ReleaseCatCacheList(list);
        parser
    }
}
