//! The tuples of an INSERT or an UPDATE.

use super::{Action, take, take_u32};
use crate::parse::Text;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Column<'a> {
    Null,
    /// A TOAST value that an UPDATE has left alone.
    Unchanged,
    Text(Text<'a>),
    Binary(Text<'a>),
}

/// By the publisher's columns.
pub type Tuple<'a> = Vec<Column<'a>>;

/// One change at a time, of those that last for `'a`.
#[derive(Default)]
pub struct Change<'a> {
    /// Empty unless an UPDATE has changed the key, or the publisher sends whole old rows.
    pub old: Tuple<'a>,
    pub new: Tuple<'a>,
}

impl<'a> Change<'a> {
    /// Reads what follows the table in a message. `None` unless each tuple is whole, and has so many columns.
    #[inline]
    pub fn read(&mut self, action: Action, mut bytes: &'a [u8], columns: usize) -> Option<()> {
        self.old.clear();
        self.new.clear();
        let mut kind = take(&mut bytes)?;
        if action == Action::Update && matches!(&kind, b"K" | b"O") && columns > 0 {
            read_tuple(&mut bytes, columns, &mut self.old)?;
            kind = take(&mut bytes)?;
        }
        (&kind == b"N").then(|| read_tuple(&mut bytes, columns, &mut self.new))?
    }
}

#[inline(always)]
fn read_tuple<'a>(bytes: &mut &'a [u8], columns: usize, tuple: &mut Tuple<'a>) -> Option<()> {
    (usize::from(u16::from_be_bytes(take(bytes)?)) == columns).then_some(())?;
    for _ in 0..columns {
        let kind = take(bytes)?;
        let mut value = || {
            let length = take_u32(bytes)? as usize;
            Text::first(length, bytes).inspect(|_| *bytes = &bytes[length..])
        };
        tuple.push(match &kind {
            b"n" => Column::Null,
            b"u" => Column::Unchanged,
            b"t" => Column::Text(value()?),
            b"b" => Column::Binary(value()?),
            _ => return None,
        });
    }
    Some(())
}
