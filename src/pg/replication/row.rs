//! Making a row of the publisher's values, as `slot_store_data` and `slot_fill_defaults` do.

use std::marker::PhantomData;
use std::rc::Rc;
use std::slice;

use pgrx::PgSqlErrorCode::ERRCODE_INVALID_BINARY_REPRESENTATION;
use pgrx::pg_sys::{self, Datum, ExprState, Oid};

use super::AppliedTable;
use super::table::Subject;
use crate::parse::{Encoding, Parser, Row, Scratch, Text, TupleSpace};
use crate::pg::commands::copy_columns::{SessionZone, known_encoding};
use crate::pg::commands::copy_types::Reading;
use crate::pg::executor::expression;
use crate::pg::sys::memory;
use crate::pg::sys::raw::{self, guarded};
use crate::pg::{Error, ModifyTableState, Node, Slot};
use crate::replication::{Action, Column, Tuple};

/// One of our columns that the publisher sends.
struct Sent {
    number: usize,
    place: usize,
    type_id: Oid,
    modifier: i32,
    /// For its text, and for its binary form.
    parsers: [Option<Parser>; 2],
}

pub struct RemoteRows<'q> {
    subject: Rc<Subject>,
    /// A virtual one, of the root's type.
    slot: *mut pg_sys::TupleTableSlot,
    /// Its memory is not the executor's per-tuple memory, which is reset as earlier rows are stored.
    context: *mut pg_sys::ExprContext,
    sent: Vec<Sent>,
    defaults: Vec<(usize, *mut ExprState)>,
    encodings: [Encoding; 2],
    zone: SessionZone,
    space: TupleSpace,
    /// What that needs beyond the size of a change.
    overhead: usize,
    scratch: Scratch,
    lifetime: PhantomData<&'q ()>,
}

impl<'q> RemoteRows<'q> {
    /// For the node of that table. Its parsers hold until a catalog or a setting changes.
    pub fn new(table: &AppliedTable, node: ModifyTableState<'q>) -> Self {
        let (subject, root) = (table.subject.clone(), node.root().table());
        assert!(root.oid() == subject.mapping.table);
        let (mut sent, mut defaults, mut overhead) = (Vec::new(), Vec::new(), 0);
        let columns = Vec::from_iter(root.columns().iter().copied());
        for (number, (column, source)) in columns.iter().zip(&subject.mapping.sources).enumerate() {
            let (type_id, modifier) = (column.atttypid, column.atttypmod);
            if let Some(source) = source.filter(|_| !column.attisdropped) {
                let parsers = [false, true].map(|is_binary| {
                    let reading = Reading::of(type_id, modifier, is_binary)?;
                    (reading.checked_as.is_none() && !root.stores_plain(number))
                        .then_some(reading.parser)
                });
                overhead += TupleSpace::OVERHEAD
                    + parsers.iter().flatten().map(Parser::padding).sum::<usize>();
                sent.push(Sent { number, place: source.place, type_id, modifier, parsers });
            } else if subject.action == Action::Insert
                && !column.attisdropped
                && column.attgenerated == 0
            {
                // SAFETY: the column exists, and its default is planned in the executor's memory.
                defaults.extend(node.enter(|| unsafe {
                    let tree =
                        pg_sys::build_column_default(root.as_ptr(), number as i32 + 1).as_mut()?;
                    Some((
                        number,
                        pg_sys::ExecPrepareExpr(std::ptr::from_mut(tree).cast(), node.estate()),
                    ))
                }));
            }
        }
        // SAFETY: the executor's state owns both, and frees them.
        let (slot, context) = node.enter(|| unsafe {
            let (estate, kind) = (node.estate(), &raw const pg_sys::TTSOpsVirtual);
            (
                pg_sys::ExecInitExtraTupleSlot(estate, root.data().rd_att, kind),
                pg_sys::CreateExprContext(estate),
            )
        });
        Self {
            subject,
            slot,
            context,
            sent,
            defaults,
            encodings: [false, true].map(known_encoding),
            zone: SessionZone::default(),
            space: TupleSpace::default(),
            overhead,
            scratch: Scratch::default(),
            lifetime: PhantomData,
        }
    }

    /// Those of the columns that the publisher lacks.
    pub fn defaults(&self) -> impl Iterator<Item = Node<'q>> {
        // SAFETY: they last as long as the executor's state.
        self.defaults.iter().filter_map(|it| unsafe { Node::from_raw((*it.1).expr) })
    }

    pub fn has_volatile_default(&self) -> bool {
        // SAFETY: it takes any expression.
        self.defaults().any(|it| unsafe { pg_sys::contain_volatile_functions(it.as_ptr()) })
    }

    /// Whether the publisher's old key has one of the root's columns, from 0.
    pub(super) fn sends_as_key(&self, column: usize) -> bool {
        self.subject.mapping.sources[column].is_some_and(|it| it.is_key)
    }

    /// Whether an UPDATE with this tuple gives a value to one of the root's columns.
    #[inline]
    pub(super) fn assigns(&self, tuple: &Tuple<'_>, column: usize) -> bool {
        self.subject.mapping.sources[column]
            .is_some_and(|it| !matches!(tuple[it.place], Column::Unchanged))
    }

    /// The row that [`Self::fill`] has made last.
    #[inline]
    pub fn row(&mut self) -> Slot<'_> {
        // SAFETY: the slot is ours, and is lent until the next row. An empty one has no values to read.
        unsafe {
            assert!(u32::from((*self.slot).tts_flags) & pg_sys::TTS_FLAG_EMPTY == 0);
            Slot::from_raw(self.slot)
        }
    }

    /// Makes a row of a tuple from a change of `size` bytes. A value that it lacks is null, or its default.
    #[inline]
    pub fn fill(&mut self, tuple: &Tuple<'_>, size: usize) {
        let Self { slot, context, .. } = *self;
        // SAFETY: nothing of the last row is in use. The slot has a value and a flag for each column, and
        // what they point at stays until the next row. A default refers to no column.
        unsafe {
            expression::clear(slot);
            let (row_memory, count) =
                ((*context).ecxt_per_tuple_memory, (*(*slot).tts_tupleDescriptor).natts as usize);
            memory::reset_if_used(row_memory);
            let mut row = Row {
                tuple: self.space.begin(count, size + self.overhead, TupleSpace::spare_for(size)),
                datums: slice::from_raw_parts_mut((*slot).tts_values.cast(), count),
                nulls: slice::from_raw_parts_mut((*slot).tts_isnull, count),
                has_null: false,
                encoding: self.encodings[0],
                zone: &mut self.zone,
                scratch: &mut self.scratch,
            };
            row.nulls.fill(true);
            memory::within(row_memory, || {
                for column in &self.sent {
                    let (text, is_binary) = match tuple[column.place] {
                        Column::Text(text) => (text, false),
                        Column::Binary(bytes) => (bytes, true),
                        Column::Null | Column::Unchanged => continue,
                    };
                    row.encoding = self.encodings[usize::from(is_binary)];
                    let parsed = match &column.parsers[usize::from(is_binary)] {
                        Some(parser) if is_binary => row.convert::<true>(parser, text),
                        Some(parser) => row.convert::<false>(parser, text),
                        None => None,
                    };
                    let datum = parsed
                        .unwrap_or_else(|| column.convert(&self.subject, text, is_binary).value());
                    (row.datums[column.number], row.nulls[column.number]) = (datum, false);
                }
                if !self.defaults.is_empty() {
                    pg_sys::SetCurrentStatementStartTimestamp();
                }
                for &(number, default) in &self.defaults {
                    let (datum, is_null) = expression::evaluate(default, context);
                    (row.datums[number], row.nulls[number]) = (datum.value(), is_null);
                }
            });
            raw::ExecStoreVirtualTuple(slot);
        }
    }
}

impl Sent {
    /// By the type's own function, in the current memory context.
    #[inline(never)]
    fn convert(&self, subject: &Subject, text: Text<'_>, is_binary: bool) -> Datum {
        let (bytes, mut function, mut parameter) = (text.bytes(), Oid::INVALID, Oid::INVALID);
        subject.column.set(Some(self.place));
        // SAFETY: the function gets a copy of the value with a zero after it.
        let datum = unsafe {
            let (data, len) = (guarded(|| raw::palloc0(bytes.len() + 1)), bytes.len() as i32);
            data.cast::<u8>().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
            if is_binary {
                let mut buffer =
                    pg_sys::StringInfoData { data: data.cast(), len, maxlen: len + 1, cursor: 0 };
                pg_sys::getTypeBinaryInputInfo(self.type_id, &mut function, &mut parameter);
                let datum =
                    pg_sys::OidReceiveFunctionCall(function, &mut buffer, parameter, self.modifier);
                if buffer.cursor != len {
                    let message = format!(
                        "incorrect binary data format in logical replication column {}",
                        self.place + 1
                    );
                    Error::new(ERRCODE_INVALID_BINARY_REPRESENTATION, &message).raise();
                }
                datum
            } else {
                pg_sys::getTypeInputInfo(self.type_id, &mut function, &mut parameter);
                pg_sys::OidInputFunctionCall(function, data.cast(), parameter, self.modifier)
            }
        };
        subject.column.set(None);
        datum
    }
}
