//! The plan node below Gather in which each process does its part of a load.
//!
//! It passes every row through until the leader gives it a job, so a plan that has it is correct
//! wherever it runs.

use std::ffi::{CStr, CString, c_int, c_void};
use std::marker::PhantomData;
use std::ptr::{null, null_mut};
use std::sync::OnceLock;

use pgrx::PgMemoryContexts;
use pgrx::pg_sys::{self, CustomScanState, NodeTag, Oid};

use crate::pg::access::totals::Totals;
use crate::pg::executor::handover::Handover;
use crate::pg::executor::insert_target::InsertTarget;
use crate::pg::executor::query_desc;
use crate::pg::executor::ranges::{Position, RangedPlan};
use crate::pg::storage::append_queue::AppendQueue;
use crate::pg::storage::bulk_state::Turns;
use crate::pg::sys::raw::called_by_server;
use crate::pg::{
    InsertOptions, ModifyTableState, Participant, QueryDesc, Relation, Slot, nodes, open, version,
};

const NAME: &CStr = c"BulkheapWrite";

/// What the leader tells each process. It is copied through shared memory.
#[derive(Clone, Copy)]
pub enum Job {
    Fill(Fill),
    Encode(Encode),
}

/// Below a Gather of the planner's, every process writes its rows to a new table.
#[derive(Clone, Copy)]
pub struct Fill {
    pub table: Oid,
    pub options: InsertOptions,
    pub bypasses_buffers: bool,
    /// Into how many parts the memory for buffers is divided.
    pub processes: usize,
    /// The load's entry in the progress view.
    pub progress: Option<usize>,
}

/// Below one of ours, workers encode the rows of ranges for the leader.
#[derive(Clone, Copy)]
pub struct Encode {
    /// The place in the range table of an INSERT's table.
    pub target: Option<u32>,
    pub options: InsertOptions,
    pub chunk_size: usize,
    /// Where their first range starts.
    pub start: Position,
    /// That of the leader's plan.
    pub fingerprint: u64,
}

/// What one process wrote, and the most memory that its rows took.
pub type Written = (Totals, usize);

/// One process's part in a [`Fill`].
pub trait Part {
    /// Returns false to pass the row on to the leader.
    fn take(&mut self, table: Relation<'_>, row: &mut Slot<'_>) -> bool;

    /// Stores what is left.
    fn end(self: Box<Self>, table: Relation<'_>) -> Written;
}

/// What does each [`Job`].
pub struct Parts {
    pub fill: fn(Relation<'_>, Fill, Participant) -> Box<dyn Part>,
    pub encode: fn(Encode, Option<ModifyTableState<'_>>, RangedPlan<'_>, Handover<'_>) -> Written,
}

struct Methods {
    plan: pg_sys::CustomScanMethods,
    execution: pg_sys::CustomExecMethods,
    parts: Parts,
}

// SAFETY: it never changes, and points only at constants.
unsafe impl Sync for Methods {}

static METHODS: OnceLock<&'static Methods> = OnceLock::new();

fn methods() -> &'static Methods {
    METHODS.get().expect("set when the library is loaded")
}

pub(in crate::pg) fn plan_methods() -> *const pg_sys::CustomScanMethods {
    &methods().plan
}

/// Call once, when the library is loaded. A worker finds the node by its name.
pub fn register(parts: Parts) {
    let plan = pg_sys::CustomScanMethods {
        CustomName: NAME.as_ptr(),
        CreateCustomScanState: Some(create),
    };
    let execution = pg_sys::CustomExecMethods {
        CustomName: NAME.as_ptr(),
        BeginCustomScan: Some(begin),
        ExecCustomScan: Some(execute),
        EndCustomScan: Some(end),
        ReScanCustomScan: Some(rescan),
        EstimateDSMCustomScan: Some(estimate_shared),
        InitializeDSMCustomScan: Some(initialize_shared),
        InitializeWorkerCustomScan: Some(attach_worker),
        ShutdownCustomScan: Some(shut_down),
        ExplainCustomScan: Some(explain),
        ..Default::default()
    };
    METHODS.get_or_init(|| Box::leak(Box::new(Methods { plan, execution, parts })));
    // SAFETY: the methods are never freed.
    unsafe { pg_sys::RegisterCustomScanMethods(plan_methods()) }
}

/// In shared memory. An `Option<Written>` for each worker follows, and then any [`Handover`].
#[repr(C)]
struct Shared {
    job: Option<Job>,
    workers: usize,
    queue: AppendQueue,
}

#[derive(Default)]
struct State {
    job: Option<Job>,
    part: Option<Box<dyn Part>>,
    /// Its input has given the last row.
    is_drained: bool,
    shared: Option<*mut Shared>,
    /// `None` where that process did not write.
    leader: Option<Written>,
    workers: Vec<Option<Written>>,
}

#[repr(C)]
struct Node {
    base: CustomScanState,
    /// Dropped with the query's memory, however the query ends.
    state: *mut State,
}

/// The leader's handle on the node.
#[derive(Clone, Copy)]
pub struct WriteNode<'a> {
    pub(in crate::pg) node: *mut CustomScanState,
    pub(in crate::pg) gather: *mut pg_sys::GatherState,
    /// The planned workers.
    pub workers: usize,
    /// Whether the Gather is ours.
    pub keeps_order: bool,
    lifetime: PhantomData<&'a ()>,
}

impl<'a> WriteNode<'a> {
    /// The node of a query that fills a table, if it has one.
    pub fn of(query: QueryDesc<'a>) -> Option<Self> {
        // SAFETY: the query is running.
        unsafe { Self::at(query.data().planstate) }
    }

    /// The node in the input of an INSERT that we stand in front of, if it has one.
    #[inline]
    pub fn below(insert: ModifyTableState<'a>) -> Option<Self> {
        // SAFETY: the query is running, and our shim is the node's input.
        unsafe { Self::at(insert.state().ps.lefttree.as_ref()?.lefttree) }
    }

    /// # Safety
    /// `top` is null or a plan node that outlasts `'a`.
    #[inline]
    unsafe fn at(top: *mut pg_sys::PlanState) -> Option<Self> {
        // SAFETY: each cast follows the node's tag or methods.
        unsafe {
            let gather: *mut pg_sys::GatherState = nodes::cast(top, NodeTag::T_GatherState)?;
            let node: *mut CustomScanState =
                nodes::cast((*gather).ps.lefttree, NodeTag::T_CustomScanState)?;
            let plan = (*node).ss.ps.plan.cast::<pg_sys::CustomScan>();
            std::ptr::eq((*node).methods, &methods().execution).then(|| Self {
                node,
                gather,
                workers: (*(*gather).ps.plan.cast::<pg_sys::Gather>()).num_workers as usize,
                keeps_order: nodes::integers((*plan).custom_private) == [1],
                lifetime: PhantomData,
            })
        }
    }

    fn with_state<T>(self, work: impl FnOnce(&mut State) -> T) -> T {
        // SAFETY: the node is not running, and no caller's `work` calls the server.
        work(unsafe { parts(self.node).0 })
    }

    /// Call before any worker starts.
    pub fn arm(self, job: Job) {
        self.with_state(|state| state.job = Some(job));
    }

    /// Runs `work` while no process of a [`Fill`] writes.
    pub fn alone(self, work: impl FnOnce()) {
        match self.with_state(|state| state.shared) {
            // SAFETY: the node forgets the shared memory before that is freed.
            Some(shared) => unsafe { (*shared).queue.alone(work) },
            None => work(),
        }
    }

    /// Has its input scan by ranges. Call once, before the query produces any row. Until the plan has
    /// a reader, `blocks_alone` gives the size of the range that starts at a position.
    pub fn split_input(self, blocks_alone: fn(Position) -> u32) -> RangedPlan<'a> {
        assert!(self.keeps_order);
        // SAFETY: the input lasts as long as the query.
        unsafe { RangedPlan::split(parts(self.node).1, blocks_alone) }
    }

    /// Where the [`Handover`] is, while there are workers.
    pub(in crate::pg) fn handover_memory(self) -> Option<*mut u8> {
        // SAFETY: the node forgets the shared memory before that is freed.
        self.with_state(|state| state.shared).map(|shared| unsafe { handover_of(shared) })
    }

    /// Call once the workers have ended, before their memory is freed.
    pub(in crate::pg) fn collect_written(self) {
        // SAFETY: the node is ours.
        unsafe { shut_down(self.node) }
    }

    /// For an input that has been [read](RangedPlan::read) to its end, with so many more rows.
    pub fn close(self, rows: u64) {
        self.with_state(|state| state.is_drained = true);
        for node in [self.node.cast::<pg_sys::PlanState>(), self.gather.cast()] {
            // SAFETY: the counts for EXPLAIN ANALYZE are the node's own.
            unsafe { (*node).instrument.as_mut() }
                .into_iter()
                .for_each(|it| it.tuplecount += rows as f64);
        }
    }

    /// For EXPLAIN, where the leader has written above the Gather.
    pub fn show_leaders(self, written: Written) {
        self.with_state(|state| state.leader = Some(written));
    }

    /// After the run, what the leader wrote, and what each worker that ran wrote.
    pub fn written(self) -> (Option<Written>, Vec<Written>) {
        self.with_state(|state| {
            assert!(
                state.part.is_none() && state.shared.is_none(),
                "the parallel write has not ended"
            );
            (state.leader, state.workers.iter().flatten().copied().collect())
        })
    }
}

// The executor calls the functions below with the node that `create` made.

unsafe fn parts<'a>(node: *mut CustomScanState) -> (&'a mut State, *mut pg_sys::PlanState) {
    // SAFETY: the node is ours, and its state lasts as long as the query's memory.
    unsafe { (&mut *(*node.cast::<Node>()).state, (*node).ss.ps.lefttree) }
}

unsafe fn written_by(shared: *mut Shared, worker: usize) -> *mut Option<Written> {
    // SAFETY: callers stay within `workers`, for which `estimate_shared` made room.
    unsafe { shared.add(1).cast::<Option<Written>>().add(worker) }
}

unsafe fn handover_of(shared: *mut Shared) -> *mut u8 {
    // SAFETY: the handover follows the workers' entries, in the same memory.
    unsafe { written_by(shared, (*shared).workers).cast() }
}

pub(in crate::pg) fn worker_number() -> Option<usize> {
    // SAFETY: set once, when a worker starts. It is -1 in the leader.
    unsafe { pg_sys::ParallelWorkerNumber }.try_into().ok()
}

unsafe extern "C-unwind" fn create(_: *mut pg_sys::CustomScan) -> *mut pg_sys::Node {
    // SAFETY: the current context is the query's.
    unsafe {
        called_by_server(|| {
            let mut base = CustomScanState { methods: &methods().execution, ..Default::default() };
            base.ss.ps.type_ = NodeTag::T_CustomScanState;
            let state =
                PgMemoryContexts::CurrentMemoryContext.leak_and_drop_on_delete(State::default());
            nodes::allocate(Node { base, state }).cast()
        })
    }
}

unsafe extern "C-unwind" fn begin(
    node: *mut CustomScanState,
    estate: *mut pg_sys::EState,
    flags: c_int,
) {
    // SAFETY: the server calls this only for a node of ours.
    unsafe {
        called_by_server(|| {
            let node = &mut (*node).ss.ps;
            node.lefttree = pg_sys::ExecInitNode((*node.plan).lefttree, estate, flags);
            // We return the input's slots, whatever kind they are.
            (node.resultopsset, node.resultopsfixed) = (true, false);
        });
    }
}

/// A worker's whole part in an [`Encode`].
unsafe fn encode(job: Encode, input: *mut pg_sys::PlanState, shared: *mut Shared) -> Written {
    // SAFETY: see above. A worker's shared memory lasts until it exits.
    unsafe {
        // The order of a join's matches follows its inner scans, which would start anywhere.
        pg_sys::synchronize_seqscans = false;
        let open = |place| {
            InsertTarget::open(version::range_table_of_query(&*(*input).state), place, job.options)
        };
        let (target, handover) =
            (job.target.map(open), Handover::from_raw(handover_of(shared), null_mut()));
        let insert = target.as_ref().map(|target| target.node());
        let written =
            (methods().parts.encode)(job, insert, RangedPlan::split(input, |_| 1), handover);
        target.into_iter().for_each(InsertTarget::close);
        written
    }
}

unsafe extern "C-unwind" fn execute(node: *mut CustomScanState) -> *mut pg_sys::TupleTableSlot {
    // SAFETY: see above. Each worker writes only its own entry.
    unsafe {
        let (state, input) = parts(node);
        let written = match (state.job, state.shared) {
            _ if state.is_drained => return null_mut(),
            (Some(Job::Encode(job)), Some(shared)) => {
                called_by_server(|| Ok(encode(job, input, shared)))
            }
            (Some(Job::Fill(job)), shared) => called_by_server(|| {
                open::for_writing(job.table, |table| {
                    let part = state.part.get_or_insert_with(|| {
                        let queue = shared.map_or(null(), |shared| &raw const (*shared).queue);
                        let turns = Turns { queue, bypasses_buffers: job.bypasses_buffers };
                        (methods().parts.fill)(table, job, Participant::InTurns(turns))
                    });
                    while let Some(mut row) = query_desc::next_row(input) {
                        if !part.take(table, &mut row) {
                            return Err(row.as_ptr());
                        }
                    }
                    Ok(state.part.take().unwrap_unchecked().end(table))
                })
            }),
            _ => return query_desc::next_row_unguarded(input),
        };
        match (written, worker_number().zip(state.shared)) {
            (Err(row), _) => return row,
            (Ok(written), Some((worker, shared))) => *written_by(shared, worker) = Some(written),
            (Ok(written), None) => state.leader = Some(written),
        }
        state.is_drained = true;
        null_mut()
    }
}

unsafe extern "C-unwind" fn end(node: *mut CustomScanState) {
    // SAFETY: the server calls this only for a node of ours.
    unsafe {
        called_by_server(|| {
            // A worker is stopped early once its leader has failed.
            parts(node).0.part = None;
            pg_sys::ExecEndNode(parts(node).1);
        })
    }
}

extern "C-unwind" fn rescan(_: *mut CustomScanState) {
    // SAFETY: the server called us.
    unsafe { called_by_server(|| unreachable!("the top of a load's query is read once")) }
}

unsafe extern "C-unwind" fn estimate_shared(
    node: *mut CustomScanState,
    context: *mut pg_sys::ParallelContext,
) -> usize {
    // SAFETY: see above. The context is valid.
    let (job, workers) = unsafe { (parts(node).0.job, (*context).nworkers as usize) };
    let handover = if let Some(Job::Encode(job)) = job {
        Handover::size_for(workers, job.chunk_size)
    } else {
        0
    };
    size_of::<Shared>() + workers * size_of::<Option<Written>>() + handover
}

unsafe extern "C-unwind" fn initialize_shared(
    node: *mut CustomScanState,
    context: *mut pg_sys::ParallelContext,
    memory: *mut c_void,
) {
    // SAFETY: the memory is as large as estimated. The worker count can only have gone down.
    unsafe {
        called_by_server(|| {
            let (state, shared) = (parts(node).0, memory.cast::<Shared>());
            let workers = (*context).nworkers as usize;
            shared.write(Shared { job: state.job, workers, queue: AppendQueue::default() });
            (*shared).queue.initialize();
            (0..workers).for_each(|worker| written_by(shared, worker).write(None));
            if let Some(Job::Encode(job)) = state.job {
                Handover::initialize(handover_of(shared), workers, job.chunk_size, job.start);
            }
            state.shared = Some(shared);
        })
    }
}

unsafe extern "C-unwind" fn attach_worker(
    node: *mut CustomScanState,
    _: *mut pg_sys::shm_toc,
    memory: *mut c_void,
) {
    // SAFETY: the leader filled the memory before it started this worker.
    unsafe {
        let (state, shared) = (parts(node).0, memory.cast::<Shared>());
        (state.job, state.shared) = ((*shared).job, Some(shared));
    }
}

/// Gather has seen every worker's queue close by now, and has not yet freed the shared memory.
/// A worker that closed its queue by failing makes the leader fail right after this.
unsafe extern "C-unwind" fn shut_down(node: *mut CustomScanState) {
    // SAFETY: the server calls this only for a node of ours.
    unsafe {
        let state = parts(node).0;
        if let Some(shared) = state.shared.take()
            && worker_number().is_none()
        {
            state.workers =
                (0..(*shared).workers).map(|worker| *written_by(shared, worker)).collect();
        }
    }
}

unsafe extern "C-unwind" fn explain(
    node: *mut CustomScanState,
    _: *mut pg_sys::List,
    output: *mut pg_sys::ExplainState,
) {
    // SAFETY: see above. The labels are copied into the output.
    unsafe {
        called_by_server(|| {
            let state = parts(node).0;
            let workers =
                state.workers.iter().enumerate().map(|(n, wrote)| (format!("Worker {n}"), *wrote));
            for (who, wrote) in std::iter::once(("Leader".to_owned(), state.leader)).chain(workers)
            {
                let Some((Totals { rows, pages, .. }, _)) = wrote else { continue };
                for (what, count) in [("Rows", rows), ("Pages", pages)] {
                    let label =
                        CString::new(format!("{what} Written by {who}")).expect("no zero byte");
                    pg_sys::ExplainPropertyUInteger(label.as_ptr(), null_mut(), count, output);
                }
            }
        });
    }
}
