//! Copies of the rows that a ModifyTable node's input has given for one page of a table.

use pgrx::pg_sys::{self, Datum};

use crate::pg::executor::expression;
use crate::pg::sys::memory::{self, OwnedContext};
use crate::pg::sys::raw::{self, guarded};
use crate::pg::{ModifyTableState, ResultRelInfo, Slot, SlotPlace, Tid, TupleDesc};

pub struct InputRows<'q> {
    node: ModifyTableState<'q>,
    /// Made for the first row that is presented.
    slot: *mut pg_sys::TupleTableSlot,
    /// The column that has each row's TID, which is not copied.
    tid_column: Option<usize>,
    tid: Box<pg_sys::ItemPointerData>,
    values: Vec<(Datum, bool)>,
    columns: pg_sys::TupleDesc,
    memory: OwnedContext,
}

impl<'q> InputRows<'q> {
    pub fn new(node: ModifyTableState<'q>) -> Self {
        let (slot, columns, memory) = (
            std::ptr::null_mut(),
            std::ptr::null_mut(),
            OwnedContext::for_scratch(c"bulkheap input rows"),
        );
        Self {
            node,
            slot,
            tid_column: None,
            tid: Box::default(),
            values: Vec::new(),
            columns,
            memory,
        }
    }

    /// Forgets its rows. The next ones are about this table, and have a TID if `has_tids`.
    #[inline]
    pub fn begin(&mut self, result: ResultRelInfo<'_>, has_tids: bool) {
        self.tid_column = has_tids.then(|| result.info().ri_RowIdAttNo as usize - 1);
        self.values.clear();
        // SAFETY: no value is left that points there, and the slot is filled before it is used.
        unsafe { self.memory.enter_briefly(|| ()) };
    }

    /// Bytes allocated.
    #[inline]
    pub fn memory(&self) -> usize {
        self.memory.size()
    }

    /// Takes the current row of the node's input.
    #[inline]
    pub fn push(&mut self, input: &mut Slot<'_>) {
        self.columns = input.columns().as_ptr();
        let count = input.columns().len();
        let row = input.first_columns(count);
        for column in (0..count).filter(|&it| Some(it) != self.tid_column) {
            // SAFETY: the input's descriptor lasts as long as the query, and the value is of this column.
            let copy = |value: usize| unsafe {
                let columns = TupleDesc::from_raw(self.columns);
                let kind = columns.get(column).expect("it was counted");
                let (is_by_value, length) = (kind.attbyval, kind.attlen.into());
                match is_by_value {
                    true => value.into(),
                    false => self
                        .memory
                        .enter(|| guarded(|| raw::datumCopy(value.into(), false, length))),
                }
            };
            let value = row.datum(column).map(copy);
            crate::memory::push(
                &mut self.values,
                (value.unwrap_or(Datum::null()), value.is_none()),
            );
        }
    }

    /// A row as the input has given it, until the next call of any kind. The server takes loose values in place
    /// of any kind of slot.
    pub fn present(&mut self, number: usize, tid: Tid) -> SlotPlace<'q> {
        *self.tid = tid.to_raw();
        // SAFETY: the slot is the query's, and has the rows' columns.
        unsafe {
            if self.slot.is_null() {
                let estate = self.node.estate();
                self.slot = memory::within((*estate).es_query_cxt, || {
                    pg_sys::ExecInitExtraTupleSlot(
                        estate,
                        self.columns,
                        &raw const pg_sys::TTSOpsVirtual,
                    )
                });
            }
            expression::clear(self.slot);
            let count = (*self.columns).natts as usize;
            let width = count - usize::from(self.tid_column.is_some());
            let mut values = self.values[number * width..][..width].iter().copied();
            for column in 0..count {
                (*(*self.slot).tts_values.add(column), *(*self.slot).tts_isnull.add(column)) =
                    match Some(column) == self.tid_column {
                        true => ((&raw mut *self.tid).into(), false),
                        false => values.next().expect("it was counted"),
                    };
            }
            Slot::from_raw(pg_sys::ExecStoreVirtualTuple(self.slot)).place()
        }
    }
}
