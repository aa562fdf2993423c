//! A worker's part in a parallel INSERT: the steps up to storing a row.

use std::rc::Rc;

use crate::exec::checks::check_row;
use crate::fallback;
use crate::modify::{ChosenLoad, Resources, Totals, WriterId, WrittenRow};
use crate::pg::executor::modify_table::ModifyTableState;
use crate::pg::executor::notices::{OpenTables, Stretch};
use crate::pg::executor::result_rel_info::ResultRelInfo;
use crate::pg::executor::route_cache::RouteCache;
use crate::pg::executor::write_node::{Job, Part, Written};
use crate::pg::{InsertOptions, Participant, Slot, Tid, VarlenaColumns};
use crate::stats::Tracker;

struct Guest<'q> {
    insert: ModifyTableState<'q>,
    router: RouteCache<'q>,
    varlenas: VarlenaColumns,
    options: InsertOptions,
    resources: Rc<Resources>,
    open: &'q OpenTables,
    /// By each table's label.
    routes: Vec<Route<'q>>,
    stretches: Vec<Stretch>,
    memory: usize,
    peak_memory: usize,
}

enum Route<'q> {
    /// With how many of the open tables are known to be others.
    Closed(usize),
    Open(Box<Table<'q>>),
}

struct Table<'q> {
    result: ResultRelInfo<'q>,
    /// Among the open tables.
    number: u32,
    load: ChosenLoad,
    needs_formed_rows: bool,
}

pub fn join<'q>(
    job: Job,
    insert: ModifyTableState<'q>,
    open: &'q OpenTables,
) -> Box<dyn Part + 'q> {
    // That only counts this worker. The leader counts its rows.
    Tracker::join(job.progress);
    Box::new(Guest {
        insert,
        router: RouteCache::new(insert),
        varlenas: VarlenaColumns::of(insert.root().table()),
        options: job.options,
        resources: Resources::share(job.processes, Participant::Guest),
        open,
        routes: Vec::new(),
        stretches: Vec::new(),
        memory: 0,
        peak_memory: 0,
    })
}

/// A flush callback for the table of this number.
fn noting(stretches: &mut Vec<Stretch>, table: u32) -> impl FnMut(&mut WrittenRow<'_>) {
    move |row| {
        let Tid { block, offset } = row.tid();
        match stretches.last_mut() {
            Some(last)
                if (last.table, last.block, last.first + last.count) == (table, block, offset) =>
            {
                last.count += 1;
            }
            _ => stretches.push(Stretch { table, block, first: offset, count: 1 }),
        }
    }
}

impl<'q> Guest<'q> {
    /// Returns the table's label, if the leader has opened it.
    #[inline(never)]
    fn try_to_open(&mut self, result: ResultRelInfo<'q>) -> Option<usize> {
        let label = result.label().unwrap_or_else(|| {
            result.set_label(Some(self.routes.len()));
            self.routes.push(Route::Closed(0));
            self.routes.len() - 1
        });
        if let Route::Closed(seen) = &mut self.routes[label] {
            let (table, resources) = (result.table(), self.resources.clone());
            self.routes[label] = Route::Open(Box::new(Table {
                number: self.open.find_new(table.oid(), seen)?,
                result,
                load: ChosenLoad::begin(WriterId::PAGES, table, self.options, resources),
                needs_formed_rows: fallback::needs_formed_rows(result),
            }));
        }
        Some(label)
    }

    #[cold]
    fn flush_larger_than(&mut self, size: usize) {
        for route in &mut self.routes {
            if let Route::Open(table) = route
                && table.load.memory() > size
            {
                self.memory -= table.load.memory();
                let mut note = noting(&mut self.stretches, table.number);
                table.load.flush(table.result.table(), Some(&mut note));
            }
        }
    }
}

impl Part for Guest<'_> {
    fn take(&mut self, row: &mut Slot<'_>) -> bool {
        self.insert.reset_row_memory();
        let result = self.router.route(row);
        let label = result.label().filter(|&label| matches!(self.routes[label], Route::Open(_)));
        let Some(Route::Open(table)) =
            label.or_else(|| self.try_to_open(result)).map(|label| &mut self.routes[label])
        else {
            return false;
        };
        let is_formed = table.needs_formed_rows || row.has_expanded_value(&self.varlenas);
        let mut row = check_row(result, row, is_formed).expect("the table has no BEFORE trigger");
        let memory = table.load.memory();
        let is_taken = table.load.insert(
            result.table(),
            &mut row,
            Some(&mut noting(&mut self.stretches, table.number)),
        );
        self.memory = self.memory + table.load.memory() - memory;
        self.peak_memory = self.peak_memory.max(self.memory);
        if self.memory > self.resources.memory_limit {
            self.flush_larger_than(self.memory / self.routes.len() / 2);
        }
        is_taken
    }

    fn stretches(&mut self) -> Option<&mut Vec<Stretch>> {
        Some(&mut self.stretches)
    }

    fn end(&mut self) -> Written {
        self.flush_larger_than(0);
        let mut totals = Totals::default();
        for route in &self.routes {
            if let Route::Open(table) = route {
                totals += table.load.totals();
            }
        }
        (totals, self.peak_memory)
    }
}
