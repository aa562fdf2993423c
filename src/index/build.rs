//! Building a B-tree from all the rows of its table.

use crate::btree::build::{Entries, Loader, Row, Sorter};
use crate::btree::{Packed, PackedKeys, Tuples, with_packed};
use crate::pg::access::build::{IndexBuild, Phase, Scanned};
use crate::pg::access::build_workers::{Part, Share, Task, Workers};
use crate::pg::access::key_order::KeyOrder;
use crate::pg::storage::temp_files::TempFiles;
use crate::pg::sys::workers::{self, ALONE};
use crate::pg::{IndexValues, session};

/// What a build has done.
pub struct Built {
    pub scanned: Scanned,
    pub pages: u32,
    /// The most workers or threads that it had at once.
    pub helpers: usize,
    pub peak_memory: usize,
}

trait Collector: Entries {
    fn add(&mut self, values: &IndexValues<'_>, row: Row);
}

impl<const N: usize> Collector for Packed<N> {
    #[inline(always)]
    fn add(&mut self, values: &IndexValues<'_>, row: Row) {
        self.push(row.0, |column, half| values.key_part(column, half));
    }
}

impl Collector for Tuples<KeyOrder<'_>> {
    #[inline(always)]
    fn add(&mut self, values: &IndexValues<'_>, row: Row) {
        self.push(row.0, |order, out| order.write_tuple(values, out));
    }
}

/// Runs `$body` with `$entries` in the most compact form that the index and the task allow.
macro_rules! with_entries {
    ($build:expr, $task:expr, $entries:ident => $body:expr) => {
        match packed($build, $task) {
            Some(keys) => with_packed!(keys, $entries => $body),
            None => {
                let $entries = Tuples::new($build.order());
                $body
            }
        }
    };
}

fn packed(build: &IndexBuild<'_>, task: Task) -> Option<PackedKeys> {
    const LEAST_TUPLE_SIZE: usize = 16;
    let (columns, required) = (build.index.table_columns(), build.table.required_columns());
    let format = build.order().format.packed().filter(|keys| keys.len() == columns.len())?;
    // A null takes no room in a tuple, so a wider entry could take more of a temporary file than in stock.
    let has_no_nulls = columns.iter().all(|column| column.is_some_and(|it| required.contains(&it)));
    PackedKeys::with_suffix(&format, Row::bits(task.blocks))
        .filter(|keys| keys.width() <= LEAST_TUPLE_SIZE || has_no_nulls)
}

/// It has the workers that the server has planned. `threads` sort while none of those runs.
pub fn build(build: &IndexBuild<'_>, threads: usize) -> Built {
    let task = Task {
        blocks: build.table.block_count(),
        memory: session::maintenance_memory().min(Tuples::<KeyOrder<'_>>::MOST_MEMORY),
        processes: 1 + build.planned_workers(),
    };
    Phase::Scanning.show();
    let workers = (task.processes > 1).then(|| Workers::launch(build, task)).flatten();
    let built = with_entries!(build, task, entries => match &workers {
        Some(workers) => lead(build, workers, entries, threads),
        None => build_alone(build, task, entries, threads),
    });
    workers.into_iter().for_each(Workers::end);
    built
}

type OwnSorter<'a, E> = Sorter<'a, E, TempFiles, IndexBuild<'a>>;

fn build_alone<'a>(
    build: &'a IndexBuild<'a>,
    task: Task,
    entries: impl Collector,
    threads: usize,
) -> Built {
    workers::with_team(threads, |team| {
        let mut sorter =
            Sorter::new(entries, TempFiles::default(), build, build.options(), task.memory, team);
        let scanned = build.scan(|values, row| sorter.push(|entries| entries.add(values, row)));
        load(build, sorter, scanned)
    })
}

/// Scans and sorts one process's share.
fn sort_share<'a, E: Collector>(
    build: &'a IndexBuild<'a>,
    share: &Share<'_>,
    entries: E,
) -> (OwnSorter<'a, E>, Scanned) {
    let Task { memory, processes, .. } = share.task;
    let mut sorter =
        Sorter::new(entries, share.files(), build, build.options(), memory / processes, ALONE);
    let scanned = share.scan(|values, row| sorter.push(|entries| entries.add(values, row)));
    Phase::Sorting(None).show();
    sorter.end_part(processes);
    (sorter, scanned)
}

/// What a worker does.
pub fn help(build: &IndexBuild<'_>, share: &Share<'_>) -> Part {
    with_entries!(build, share.task, entries => {
        let (mut sorter, scanned) = sort_share(build, share, entries);
        let runs = sorter.export();
        sorter.files().close();
        Part { scanned, runs, peak_memory: sorter.peak_memory }
    })
}

fn lead<'a>(
    build: &'a IndexBuild<'a>,
    workers: &Workers<'_>,
    entries: impl Collector,
    threads: usize,
) -> Built {
    let (mut sorter, mut scanned) = sort_share(build, &workers.share, entries);
    for (part, file) in workers.wait().into_iter().zip(1..) {
        scanned += part.scanned;
        sorter.peak_memory += part.peak_memory;
        sorter.import(file, part.runs);
    }
    let built = workers::with_team(threads, |team| {
        sorter.team = team;
        load(build, sorter, scanned)
    });
    Built { helpers: built.helpers.max(workers.count()), ..built }
}

fn load(
    build: &IndexBuild<'_>,
    mut sorter: OwnSorter<'_, impl Entries>,
    scanned: Scanned,
) -> Built {
    Phase::Sorting(Some(scanned.entries)).show();
    sorter.prepare();
    let mut loaded = 0;
    let pages = build.write(|file| {
        let mut write = |page: &_, block, entries| {
            loaded = entries;
            Phase::Loading(loaded).show();
            file.write(page, block);
        };
        let mut loader = Loader::new(build, build.options(), &mut write);
        sorter.drain(|slice| loader.add(slice));
        loader.finish()
    });
    assert!(loaded == scanned.entries, "the index has lost entries");
    sorter.files().close();
    Built { scanned, pages, helpers: sorter.team.threads, peak_memory: sorter.peak_memory }
}
