//! Running a serial plan over chosen ranges of the blocks that it scans.
//!
//! The plan is one whose rows each come of one row of its leading scans, and before the next. Those
//! scans ask for another range where they would end, so no node above them starts again.
//!
//! A scan is begun as `SeqNext` begins it, with its predicate lock and its count in the statistics.
//! Only its start is not synchronized with other scans, so it is always the first block.

use std::cell::Cell;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::marker::PhantomData;
use std::ops::Range;
use std::ptr::{NonNull, null_mut};

use pgrx::PgMemoryContexts;
use pgrx::pg_sys::ScanOptions::{SO_ALLOW_PAGEMODE, SO_ALLOW_STRAT, SO_TYPE_SEQSCAN};
use pgrx::pg_sys::{self, NodeTag, PlanState, SeqScanState, TupleTableSlot};

use crate::pg::executor::query_desc::next_row;
use crate::pg::nodes::tree;
use crate::pg::sys::memory;
use crate::pg::sys::raw::{self, called_by_server, guarded};
use crate::pg::{Format, Relation, Slot};

/// The number of a leading scan in the upper half, and a block in the lower.
pub type Position = u64;

/// Chooses a plan's ranges, and gets their rows.
pub trait RangeReader {
    /// Every row of the last range has been taken. This one must come after it.
    fn next_range(&mut self, plan: RangedPlan<'_>) -> Option<Range<Position>>;
    fn take(&mut self, plan: RangedPlan<'_>, row: &mut Slot<'_>);
}

struct Scan {
    node: *mut SeqScanState,
    /// The node's own function.
    next: unsafe extern "C-unwind" fn(*mut PlanState) -> *mut TupleTableSlot,
    /// As it was when first asked for. Later blocks have no row that the query sees.
    blocks: Cell<Option<u32>>,
    is_in_range: Cell<bool>,
}

struct Ranges {
    top: *mut PlanState,
    scans: Vec<Scan>,
    hash_joins: Vec<*mut pg_sys::HashJoinState>,
    /// The number of the scan that is running.
    current: Cell<usize>,
    /// The end of the last range.
    position: Cell<Position>,
    /// One that a later scan will read.
    chosen: Cell<Option<Range<Position>>>,
    is_ended: Cell<bool>,
    /// With none, each range follows the last, and has so many blocks.
    reader: Cell<Option<NonNull<dyn RangeReader>>>,
    blocks_alone: fn(Position) -> u32,
}

#[derive(Clone, Copy)]
pub struct RangedPlan<'q>(NonNull<Ranges>, PhantomData<&'q ()>);

impl<'q> RangedPlan<'q> {
    /// # Safety
    /// `top` has not run, and outlasts `'q`.
    pub(in crate::pg) unsafe fn split(
        top: *mut PlanState,
        blocks_alone: fn(Position) -> u32,
    ) -> Self {
        let (mut scans, mut hash_joins, mut left) = (Vec::new(), Vec::new(), vec![top]);
        // SAFETY: each cast follows a tag. Only a parallel scan uses `pscan_len`, and the query's
        // memory outlasts its nodes.
        unsafe {
            while let Some(node) = left.pop() {
                assert!(!node.is_null(), "a leading scan is not sequential");
                match (*node).type_ {
                    NodeTag::T_SeqScanState => scans.push(Scan {
                        node: node.cast(),
                        next: (*node).ExecProcNodeReal.expect("it is initialized"),
                        blocks: None.into(),
                        is_in_range: false.into(),
                    }),
                    NodeTag::T_AppendState => {
                        let append = &*node.cast::<pg_sys::AppendState>();
                        let inputs = (0..append.as_nplans as usize).rev();
                        left.extend(inputs.map(|n| *append.appendplans.add(n)));
                    }
                    NodeTag::T_SubqueryScanState => {
                        left.push((*node.cast::<pg_sys::SubqueryScanState>()).subplan);
                    }
                    tag => {
                        hash_joins.extend((tag == NodeTag::T_HashJoinState).then(|| node.cast()));
                        left.push((*node).lefttree);
                    }
                }
            }
            let (current, position, chosen, is_ended, reader) = Default::default();
            let ranges = Ranges {
                top,
                scans,
                hash_joins,
                current,
                position,
                chosen,
                is_ended,
                reader,
                blocks_alone,
            };
            let ranges =
                PgMemoryContexts::For((*(*top).state).es_query_cxt).leak_and_drop_on_delete(ranges);
            for scan in &(*ranges).scans {
                assert!(
                    (*scan.node).pscan_len == 0
                        && Relation::from_raw((*scan.node).ss.ss_currentRelation).format()
                            != Format::Other
                );
                (*scan.node).pscan_len = ranges.expose_provenance();
                pg_sys::ExecSetExecProcNode(scan.node.cast(), Some(next_in_ranges));
            }
            Self(NonNull::new_unchecked(ranges), PhantomData)
        }
    }

    #[inline]
    fn ranges(self) -> &'q Ranges {
        // SAFETY: it lives in the query's memory.
        unsafe { self.0.as_ref() }
    }

    /// Differs between processes that have pruned other partitions, as after a change of time zone.
    pub fn fingerprint(self) -> u64 {
        // SAFETY: the plan's nodes last as long as the query.
        let mut left = Vec::from_iter(unsafe { tree::PlanState::from_raw(self.ranges().top) });
        let mut hasher = DefaultHasher::new();
        while let Some(node) = left.pop() {
            node.plan().scanned_table().hash(&mut hasher);
            node.for_each_child(|child| left.push(child));
        }
        hasher.finish()
    }

    /// Where the last range ends.
    pub fn position(self) -> Position {
        self.ranges().position.get()
    }

    fn blocks(self, scan: &Scan) -> u32 {
        // SAFETY: the node has its table open.
        let table = unsafe { Relation::from_raw((*scan.node).ss.ss_currentRelation) };
        let blocks = scan.blocks.get().unwrap_or_else(|| table.block_count());
        scan.blocks.set(Some(blocks));
        blocks
    }

    /// Up to so many blocks of one table. `None` after the last table.
    pub fn range_from(self, start: Position, blocks: u32) -> Option<Range<Position>> {
        let scan = self.ranges().scans.get((start >> 32) as usize)?;
        let is_last = (start as u32).saturating_add(blocks) >= self.blocks(scan);
        Some(start..if is_last { ((start >> 32) + 1) << 32 } else { start + u64::from(blocks) })
    }

    /// Whether its hash joins have kept no row for a later batch.
    pub fn gives_rows_in_order(self) -> bool {
        // SAFETY: each is a running node, whose table is null until it is built.
        self.ranges().hash_joins.iter().all(|&join| unsafe {
            let (table, mut sizes) = ((*join).hj_HashTable, pg_sys::HashInstrumentation::default());
            if !table.is_null() {
                raw::ExecHashAccumInstrumentation(&mut sizes, table);
            }
            sizes.nbatch <= 1
        })
    }

    /// Reads no more of the current range. A join may still give rows for the last one read.
    pub fn skip_range(self) {
        let Ranges { scans, current, .. } = self.ranges();
        scans[current.get()].is_in_range.set(false);
    }

    /// Runs the plan to its end.
    pub fn read<R: RangeReader>(self, reader: &mut R) {
        let (ranges, reader) = (self.ranges(), NonNull::from(reader));
        // SAFETY: only the lifetime changes, and the reader is known no longer than that. It is
        // called from the scans while a row is computed, and from here in between.
        unsafe {
            let any: NonNull<dyn RangeReader + '_> = reader;
            let any: NonNull<dyn RangeReader> = std::mem::transmute(any);
            assert!(ranges.reader.replace(Some(any)).is_none(), "the plan is being read");
            scopeguard::defer!(ranges.reader.set(None));
            while let Some(mut row) = next_row(ranges.top) {
                (*reader.as_ptr()).take(self, &mut row);
            }
        }
    }

    fn next_range(self) -> Option<Range<Position>> {
        let ranges = self.ranges();
        let next = match ranges.reader.get() {
            _ if ranges.is_ended.get() => None,
            // SAFETY: a reader is known only while it is borrowed, and is not running now.
            Some(reader) => unsafe { (*reader.as_ptr()).next_range(self) },
            None => self.range_from(self.position(), (ranges.blocks_alone)(self.position())),
        };
        ranges.is_ended.set(next.is_none());
        next.inspect(|range| assert!(ranges.position.replace(range.end) <= range.start))
    }

    /// Returns false if this scan has no more ranges.
    fn enter_range(self, node: *mut SeqScanState) -> bool {
        let ranges = self.ranges();
        let passed = ranges.scans[ranges.current.get()..].iter().position(|it| it.node == node);
        let number = ranges.current.get() + passed.expect("the scans run in their order");
        ranges.current.set(number);
        let Some(range) = ranges.chosen.take().or_else(|| self.next_range()) else { return false };
        if (range.start >> 32) as usize != number {
            assert!((range.start >> 32) as usize > number, "a scan has been left too early");
            ranges.chosen.set(Some(range));
            return false;
        }
        let scan = &ranges.scans[number];
        let blocks = self.blocks(scan);
        let end = if range.end >> 32 == range.start >> 32 { range.end as u32 } else { blocks };
        let count = end.min(blocks).saturating_sub(range.start as u32);
        // SAFETY: the table is stored as heap, and the blocks exist. No row of the scan is in use.
        unsafe {
            let heap_scan = restart(&mut (*node).ss);
            pg_sys::heap_setscanlimits(
                heap_scan,
                if count > 0 { range.start as u32 } else { 0 },
                count,
            );
        }
        scan.is_in_range.set(true);
        true
    }
}

/// # Safety
/// The node scans a table that is stored as heap.
unsafe fn restart(node: &mut pg_sys::ScanState) -> pg_sys::TableScanDesc {
    let (table, scan) = (node.ss_currentRelation, node.ss_currentScanDesc);
    // SAFETY: the caller's. The node ends its scan.
    unsafe {
        memory::within((*node.ps.state).es_query_cxt, || {
            if scan.is_null() {
                let begin = (*(*table).rd_tableam).scan_begin.unwrap_unchecked();
                let snapshot = (*node.ps.state).es_snapshot;
                let flags = SO_TYPE_SEQSCAN | SO_ALLOW_STRAT | SO_ALLOW_PAGEMODE;
                node.ss_currentScanDesc =
                    guarded(|| begin(table, snapshot, 0, null_mut(), null_mut(), flags));
            } else {
                // With this flag it would count as another scan.
                (*scan).rs_flags &= !SO_TYPE_SEQSCAN;
                pg_sys::heap_rescan(scan, null_mut(), false, false, false, false);
                (*scan).rs_flags |= SO_TYPE_SEQSCAN;
            }
        });
    }
    node.ss_currentScanDesc
}

unsafe extern "C-unwind" fn next_in_ranges(node: *mut PlanState) -> *mut TupleTableSlot {
    // SAFETY: `split` has given this function to the node. This frame holds nothing to drop.
    unsafe {
        let ranges =
            std::ptr::with_exposed_provenance_mut((*node.cast::<SeqScanState>()).pscan_len);
        let plan = RangedPlan(NonNull::new_unchecked(ranges), PhantomData);
        loop {
            let scan = plan.ranges().scans.get_unchecked(plan.ranges().current.get());
            if scan.is_in_range.get() {
                let slot = (scan.next)(node);
                if !slot.is_null() && u32::from((*slot).tts_flags) & pg_sys::TTS_FLAG_EMPTY == 0 {
                    return slot;
                }
                scan.is_in_range.set(false);
            }
            if !called_by_server(|| plan.enter_range(node.cast())) {
                return null_mut();
            }
        }
    }
}
