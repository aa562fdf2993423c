//! The rows of a DELETE, or of a MERGE that only deletes.
//!
//! Rows wait for as long as they are of one page, and are then deleted together. One that turns out to have
//! changed goes to the server, with a copy of the input that it came with. The rest of its page follows it.

use rustc_hash::FxHashMap;

use crate::decide::{Decided, Role};
use crate::memory;
use crate::modify::{ChosenLoad, Resources, Totals, WrittenRow};
use crate::pg::executor::input_rows::InputRows;
use crate::pg::executor::update::{Action, Found, RowFinder, WhenClauses};
use crate::pg::intercept::receiver::Next;
use crate::pg::storage::wal;
use crate::pg::{Operation, ResultRelInfo, Slot, SlotPlace, Tid};
use crate::stats::Tracker;

/// A join may give a page's rows again and again, with any values beside them.
const MOST_ROWS: usize = 512;
const MOST_MEMORY: usize = 256 * 1024;
/// About half a megabyte of WAL, if each page is logged whole.
const RUNS_BETWEEN_WAKES: u32 = 64;

/// In what a row gains. A rest is long enough for a try after each to cost little.
const COST_OF_RUN: usize = 4;
const MOST_DEBT: usize = 32;
const REST: u64 = 2048;

pub struct Deleter<'q> {
    decided: Decided<'q>,
    finder: RowFinder<'q>,
    tables: Vec<Table<'q>>,
    /// By each one's id.
    numbers: FxHashMap<usize, usize>,
    last: usize,
    /// The rows that are being deleted, and those that came after them.
    due: Box<Run<'q>>,
    waiting: Box<Run<'q>>,
    is_ended: bool,
    runs: u32,
    /// What its runs have cost beyond what their rows have gained.
    debt: usize,
    /// So many further rows go to the server at once, for that reason.
    rest: u64,
    pub tracker: Box<Tracker>,
}

struct Table<'q> {
    result: ResultRelInfo<'q>,
    /// `None` if the server deletes its rows.
    load: Option<ChosenLoad>,
    clauses: WhenClauses<'q>,
}

struct Run<'q> {
    /// Its number. `None` for one row that is the server's.
    table: Option<usize>,
    block: u32,
    offsets: Vec<u16>,
    inputs: InputRows<'q>,
    /// How many of the rows are deleted or with the server, and how many of those have been returned.
    settled: usize,
    returned: usize,
    /// The next one is for the server.
    is_stuck: bool,
}

impl<'q> Run<'q> {
    fn tid(&self, number: usize) -> Tid {
        Tid { block: self.block, offset: self.offsets[number] }
    }

    fn give_up(&mut self) -> Option<SlotPlace<'q>> {
        let number = Some(self.settled).filter(|&it| it < self.offsets.len())?;
        (self.settled, self.returned, self.is_stuck) = (number + 1, number + 1, false);
        Some(self.inputs.present(number, self.tid(number)))
    }
}

impl<'q> Deleter<'q> {
    pub fn new(decided: Decided<'q>, tracker: Box<Tracker>) -> Self {
        let node = decided.statement.node;
        let run = || {
            let inputs = InputRows::new(node);
            Box::new(Run {
                table: None,
                block: 0,
                offsets: Vec::new(),
                inputs,
                settled: 0,
                returned: 0,
                is_stuck: false,
            })
        };
        Self {
            decided,
            finder: RowFinder::new(node),
            tables: Vec::new(),
            numbers: FxHashMap::default(),
            last: 0,
            due: run(),
            waiting: run(),
            is_ended: false,
            runs: 0,
            debt: 0,
            rest: 0,
            tracker,
        }
    }

    #[inline]
    fn number_of(&mut self, result: ResultRelInfo<'q>) -> usize {
        if self.tables.get(self.last).is_none_or(|last| last.result.id() != result.id()) {
            let known = self.numbers.get(&result.id()).copied();
            self.last = known.unwrap_or_else(|| self.add_table(result));
        }
        self.last
    }

    #[cold]
    fn add_table(&mut self, result: ResultRelInfo<'q>) -> usize {
        let decision = self.decided.table(result, Role::Delete);
        self.tracker.add(decision.verdict());
        let begin = |writer| {
            ChosenLoad::begin(writer, result.table(), result.node.options(), Resources::new())
        };
        let load = decision.writer.clone().ok().map(begin);
        self.numbers.insert(result.id(), self.tables.len());
        memory::push(&mut self.tables, Table { result, load, clauses: result.when_changing() });
        self.tables.len() - 1
    }

    /// Returns false to leave the row to the server. Call only once [`Self::next`] has asked for input.
    #[inline]
    pub fn take(&mut self, input: &mut Slot<'_>) -> bool {
        self.tracker.count_rows(1);
        let (node, mut place) = (self.decided.statement.node, None);
        let (result, tid) = match self.finder.find(input) {
            Found::Row(result, tid) => (result, tid),
            Found::Nothing => (node.root(), None),
        };
        if !result.table().is_partitioned()
            && let number = self.number_of(result)
            && let (Table { load: Some(_), clauses, .. }, Some(tid)) = (&self.tables[number], tid)
            && self.rest == 0
        {
            let action = (node.operation() == Operation::Merge).then(|| clauses.action(tid, input));
            node.reset_row_memory();
            match action {
                None | Some(Action::Delete(_)) => place = Some((number, tid)),
                Some(Action::Nothing) => return true,
                Some(_) => {}
            }
        }
        let (table, tid) =
            (place.map(|it| it.0), place.map_or(Tid { block: 0, offset: 0 }, |it| it.1));
        self.rest = self.rest.saturating_sub(1);
        let run = &self.waiting;
        if run.offsets.is_empty() && table.is_none() {
            return false;
        }
        let has_room =
            (1..MOST_ROWS).contains(&run.offsets.len()) && run.inputs.memory() < MOST_MEMORY;
        if !has_room || (run.table, run.block) != (table, tid.block) {
            self.end_run();
            self.waiting.inputs.begin(result, table.is_some());
            (self.waiting.table, self.waiting.block, self.waiting.is_stuck) =
                (table, tid.block, table.is_none());
        }
        self.waiting.offsets.push(tid.offset);
        self.waiting.inputs.push(input);
        true
    }

    #[inline]
    fn end_run(&mut self) {
        std::mem::swap(&mut self.due, &mut self.waiting);
        self.waiting.offsets.clear();
        (self.waiting.settled, self.waiting.returned, self.waiting.is_stuck) = (0, 0, false);
    }

    #[inline]
    pub fn next(&mut self) -> Next<'q> {
        if self.due.returned == self.due.offsets.len() && !self.waiting.is_stuck && !self.is_ended {
            return Next::Input;
        }
        self.go_on()
    }

    fn go_on(&mut self) -> Next<'q> {
        loop {
            let run = &mut *self.due;
            if let Some(table) = run.table.filter(|_| run.returned < run.settled) {
                let (number, tid) = (run.returned, run.tid(run.returned));
                run.returned += 1;
                return Next::Returned(
                    self.tables[table].result.project_deleted(tid, run.inputs.present(number, tid)),
                );
            } else if run.is_stuck {
                let row = run.give_up().expect("it has that row");
                run.is_stuck = self.rest > 0 && run.settled < run.offsets.len();
                return Next::ForServer(row);
            } else if run.settled < run.offsets.len() {
                self.delete_due();
            } else if !self.waiting.offsets.is_empty() && (self.is_ended || self.waiting.is_stuck) {
                self.end_run();
            } else {
                return Next::Input;
            }
        }
    }

    fn delete_due(&mut self) {
        let run = &mut *self.due;
        let Table { result, load, .. } = &mut self.tables[run.table.expect("its rows are ours")];
        let (result, load) = (*result, load.as_mut().expect("its rows are ours"));
        let mut expected = (run.settled..run.offsets.len()).map(|number| run.tid(number));
        let rows = expected.clone().map(|tid| result.old_row(tid));
        let count = load.delete_all(result.table(), rows, &mut |row: &mut WrittenRow<'_>| {
            assert!(
                row.is_deleted() && Some(row.tid()) == expected.next(),
                "a writer has not kept the order of its rows"
            );
            result.node.count_changed_row(true);
            result.queue_after_delete_triggers(row.tid());
        });
        run.settled += count;
        run.is_stuck = run.settled < run.offsets.len();
        self.debt = (self.debt + COST_OF_RUN).saturating_sub(count);
        if self.debt > MOST_DEBT {
            (self.debt, self.rest) = (MOST_DEBT, REST);
        }
        if !result.node.has_returning() {
            run.returned = run.settled;
        }
        result.node.reset_row_memory();
        self.runs = self.runs.wrapping_add(1);
        if self.runs.is_multiple_of(RUNS_BETWEEN_WAKES) {
            wal::wake_wal_writer();
        }
    }

    /// How many of the next rows need not even be offered.
    #[inline]
    pub fn unseen_rows(&self) -> u64 {
        let is_idle = self.due.settled == self.due.offsets.len() && self.waiting.offsets.is_empty();
        if is_idle { self.rest } else { 0 }
    }

    #[inline]
    pub fn count_passed(&mut self, rows: u64) {
        self.tracker.count_rows(rows);
        self.rest = self.rest.saturating_sub(rows);
    }

    /// The earliest row that is not settled, for the server.
    pub fn give_up(&mut self) -> Option<SlotPlace<'q>> {
        if self.due.settled == self.due.offsets.len() {
            self.end_run();
        }
        self.due.give_up()
    }

    /// No further row will come. What waits is then deleted by [`Self::next`].
    pub fn end_input(&mut self) {
        self.is_ended = true;
    }

    /// What its writers have done.
    pub fn end(&mut self) -> Totals {
        assert!(self.give_up().is_none(), "a row was left waiting");
        let mut totals = Totals::default();
        for Table { result, load, .. } in self.tables.drain(..) {
            if let Some(mut load) = load {
                load.end(result.table(), None);
                totals += load.totals();
            }
        }
        totals
    }
}
