//! The plan node below Gather in which each process writes its own rows.
//!
//! It passes every row through until the leader arms it, so a plan that has it is correct
//! wherever it runs.

use std::ffi::{CStr, CString, c_int, c_void};
use std::marker::PhantomData;
use std::ptr::{null, null_mut};
use std::sync::OnceLock;

use pgrx::PgMemoryContexts;
use pgrx::pg_sys::{self, CustomScanState, NodeTag, Oid};

use crate::pg::access::totals::Totals;
use crate::pg::executor::insert_target::InsertTarget;
use crate::pg::executor::modify_table::ModifyTableState;
use crate::pg::executor::notices::{self, OpenTables, Stretch};
use crate::pg::executor::query_desc::{self, QueryDesc};
use crate::pg::storage::append_queue::AppendQueue;
use crate::pg::storage::bulk_state::Turns;
use crate::pg::sys::raw::called_by_server;
use crate::pg::sys::version;
use crate::pg::{InsertOptions, Participant, Slot, nodes};

pub(in crate::pg) const NAME: &CStr = c"BulkheapWrite";

/// What the leader tells each process. It is copied through shared memory.
#[derive(Clone, Copy)]
pub struct Job {
    pub task: Task,
    pub options: InsertOptions,
    /// Into how many parts the memory for buffers is divided.
    pub processes: usize,
    /// The load's entry in the progress view.
    pub progress: Option<usize>,
}

#[derive(Clone, Copy)]
pub enum Task {
    /// Every process writes to a new table.
    Fill { table: Oid, bypasses_buffers: bool },
    /// Workers write to the table at this place in the range table. The leader passes its rows on.
    Insert(u32),
}

/// What one process wrote, and the most memory that its rows took.
pub type Written = (Totals, usize);

/// One process's part in a load.
pub trait Part {
    /// Returns false to pass the row on to the leader.
    fn take(&mut self, row: &mut Slot<'_>) -> bool;

    /// What it has stored since this was last emptied, if the leader must hear of that.
    fn stretches(&mut self) -> Option<&mut Vec<Stretch>> {
        None
    }

    /// Stores what is left.
    fn end(&mut self) -> Written;
}

/// What starts a part, for each [`Task`].
pub struct Parts {
    pub fill: fn(Job, Oid, Participant) -> Box<dyn Part>,
    pub insert: for<'q> fn(Job, ModifyTableState<'q>, &'q OpenTables) -> Box<dyn Part + 'q>,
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

/// In shared memory, followed by an `Option<Written>` for each planned worker.
#[repr(C)]
struct Shared {
    job: Option<Job>,
    workers: usize,
    queue: AppendQueue,
    open: OpenTables,
}

#[derive(Default)]
struct State {
    job: Option<Job>,
    part: Option<Box<dyn Part>>,
    /// What a worker's part in an INSERT writes to, and the slot for its notices.
    target: Option<(InsertTarget, *mut pg_sys::TupleTableSlot)>,
    /// The part has had the last row.
    is_drained: bool,
    shared: Option<*mut Shared>,
    /// `None` where that process did not write.
    leader: Option<Written>,
    workers: Vec<Option<Written>>,
}

impl State {
    fn drop_part(&mut self) {
        (self.job, self.part) = (None, None);
        self.target.take().into_iter().for_each(|(target, _)| target.close());
    }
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
    state: *mut State,
    gather: *mut pg_sys::PlanState,
    /// The planned workers.
    pub workers: usize,
    lifetime: PhantomData<&'a ()>,
}

impl<'a> WriteNode<'a> {
    /// The node, if it is right below the top Gather, where its rows are the query's.
    pub fn of(query: QueryDesc<'a>) -> Option<Self> {
        // SAFETY: the query is running.
        unsafe {
            Self::at(query.data().planstate)
                .filter(|_| (*query.data().estate).es_junkFilter.is_null())
        }
    }

    /// The same for the input of an INSERT, which we stand in front of.
    pub fn below(insert: ModifyTableState<'a>) -> Option<Self> {
        // SAFETY: as above.
        unsafe { Self::at((*insert.state().ps.lefttree).lefttree) }
    }

    /// # Safety
    /// `top` is null or a plan node that outlasts `'a`.
    unsafe fn at(top: *mut pg_sys::PlanState) -> Option<Self> {
        // SAFETY: each cast follows the node's tag or methods.
        unsafe {
            let gather: *mut pg_sys::PlanState = nodes::cast(top, NodeTag::T_GatherState)?;
            let below: *mut CustomScanState =
                nodes::cast((*gather).lefttree, NodeTag::T_CustomScanState)?;
            std::ptr::eq((*below).methods, &methods().execution).then(|| Self {
                state: (*below.cast::<Node>()).state,
                gather,
                workers: (*(*gather).plan.cast::<pg_sys::Gather>()).num_workers as usize,
                lifetime: PhantomData,
            })
        }
    }

    /// Makes every process write its rows. Call before the query produces any.
    pub fn arm(self, job: Job) {
        // SAFETY: the node is not running.
        unsafe { (*self.state).job = Some(job) }
    }

    /// Runs `work` while no process of the load writes.
    pub fn alone(self, work: impl FnOnce()) {
        // SAFETY: the node is not running, and forgets the shared memory before that is freed.
        match unsafe { (*self.state).shared.map(|shared| &(*shared).queue) } {
            Some(queue) => queue.alone(work),
            None => work(),
        }
    }

    /// Lets the workers of an INSERT write to a table. Returns whether they will.
    pub fn open(self, table: Oid) -> bool {
        // SAFETY: as above.
        unsafe { (*self.state).shared.is_some_and(|shared| (*shared).open.add(table)) }
    }

    /// Where a worker has put rows, if the Gather's latest `row` stands for that.
    #[inline]
    pub fn notice(self, row: &mut Slot<'_>) -> Option<Vec<Stretch>> {
        // SAFETY: a Gather that projects has its input there.
        unsafe {
            let gather = &*self.gather;
            let is_projected = !gather.ps_ProjInfo.is_null();
            let input =
                if is_projected { (*gather.ps_ExprContext).ecxt_outertuple } else { row.as_ptr() };
            notices::read(input).inspect(|_| uncount_row(self.gather))
        }
    }

    /// For EXPLAIN, where the leader has written above the Gather.
    pub fn show_leaders(self, written: Written) {
        // SAFETY: the node is not running.
        unsafe { (*self.state).leader = Some(written) }
    }

    /// After the run, what the leader wrote, and what each worker that ran wrote.
    pub fn written(self) -> (Option<Written>, Vec<Written>) {
        // SAFETY: as above.
        let state = unsafe { &*self.state };
        assert!(state.part.is_none() && state.shared.is_none(), "the parallel write has not ended");
        (state.leader, state.workers.iter().flatten().copied().collect())
    }
}

// The executor calls the functions below with the node that `create` made.

unsafe fn parts<'a>(node: *mut CustomScanState) -> (&'a mut State, *mut pg_sys::PlanState) {
    // SAFETY: see above. `begin` has set up the only child.
    unsafe {
        let child = nodes::pointers((*node).custom_ps).next().unwrap_unchecked();
        (&mut *(*node.cast::<Node>()).state, child)
    }
}

unsafe fn written_by(shared: *mut Shared, worker: usize) -> *mut Option<Written> {
    // SAFETY: callers stay below `workers`, for which `estimate_shared` made room.
    unsafe { shared.add(1).cast::<Option<Written>>().add(worker) }
}

fn worker_number() -> Option<usize> {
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
    // SAFETY: see above.
    unsafe {
        called_by_server(|| {
            for child in
                nodes::pointers((*(*node).ss.ps.plan.cast::<pg_sys::CustomScan>()).custom_plans)
            {
                let child = pg_sys::ExecInitNode(child, estate, flags);
                (*node).custom_ps = pg_sys::lappend((*node).custom_ps, child.cast());
            }
            // We return the child's slots, whatever kind they are.
            (*node).ss.ps.resultopsset = true;
            (*node).ss.ps.resultopsfixed = false;
        });
    }
}

/// Takes a notice out of what EXPLAIN ANALYZE counts.
unsafe fn uncount_row(node: *mut pg_sys::PlanState) {
    // SAFETY: callers pass a running node.
    unsafe { (*node).instrument.as_mut() }.into_iter().for_each(|counts| counts.tuplecount -= 1.0);
}

unsafe fn start_part(node: *mut CustomScanState, state: &mut State, job: Job) -> Box<dyn Part> {
    // SAFETY: see above. The part is dropped before its target is closed, and a worker's shared
    // memory lasts until it exits.
    unsafe {
        match job.task {
            Task::Fill { table, bypasses_buffers } => {
                let queue = state.shared.map_or(null(), |shared| &raw const (*shared).queue);
                let turns = Participant::InTurns(Turns { queue, bypasses_buffers });
                (methods().parts.fill)(job, table, turns)
            }
            Task::Insert(place) => {
                let pg_sys::PlanState { state: estate, ps_ResultTupleDesc: row_type, .. } =
                    (*node).ss.ps;
                let tables = version::range_table_of_query(&*estate);
                let slot =
                    pg_sys::ExecInitExtraTupleSlot(estate, row_type, &pg_sys::TTSOpsMinimalTuple);
                let (target, _) =
                    state.target.insert((InsertTarget::open(tables, place, job.options), slot));
                let shared = state.shared.expect("only workers have such a part");
                (methods().parts.insert)(job, target.node(), &(*shared).open)
            }
        }
    }
}

unsafe extern "C-unwind" fn execute(node: *mut CustomScanState) -> *mut pg_sys::TupleTableSlot {
    // SAFETY: see above. Each worker writes only its own entry.
    unsafe {
        let (state, child) = parts(node);
        let has_part =
            |job: &Job| matches!(job.task, Task::Fill { .. }) || worker_number().is_some();
        let Some(job) = state.job.filter(has_part) else {
            return query_desc::next_row_unguarded(child);
        };
        called_by_server(|| {
            if state.part.is_none() {
                state.part = Some(start_part(node, state, job));
            }
            let part = state.part.as_mut().unwrap_unchecked();
            loop {
                if let Some((_, slot)) = state.target
                    && let Some(stretches) = part.stretches().filter(|it| !it.is_empty())
                {
                    notices::store(slot, stretches);
                    stretches.clear();
                    uncount_row(node.cast());
                    return slot;
                }
                if state.is_drained {
                    break;
                }
                let Some(mut row) = query_desc::next_row(child) else {
                    let written = Some(part.end());
                    match worker_number().zip(state.shared) {
                        Some((worker, shared)) => *written_by(shared, worker) = written,
                        None => state.leader = written,
                    }
                    state.is_drained = true;
                    continue;
                };
                if !part.take(&mut row) {
                    return row.as_ptr();
                }
            }
            state.drop_part();
            null_mut()
        })
    }
}

unsafe extern "C-unwind" fn end(node: *mut CustomScanState) {
    // SAFETY: see above.
    unsafe {
        called_by_server(|| {
            // A worker is stopped early once its leader has failed.
            parts(node).0.drop_part();
            pg_sys::ExecEndNode(parts(node).1);
        })
    }
}

unsafe extern "C-unwind" fn rescan(node: *mut CustomScanState) {
    // SAFETY: see above.
    unsafe { called_by_server(|| pg_sys::ExecReScan(parts(node).1)) }
}

unsafe extern "C-unwind" fn estimate_shared(
    _: *mut CustomScanState,
    context: *mut pg_sys::ParallelContext,
) -> usize {
    // SAFETY: the context is valid.
    size_of::<Shared>() + unsafe { (*context).nworkers } as usize * size_of::<Option<Written>>()
}

unsafe extern "C-unwind" fn initialize_shared(
    node: *mut CustomScanState,
    context: *mut pg_sys::ParallelContext,
    memory: *mut c_void,
) {
    // SAFETY: the memory is as large as estimated. The worker count can only have gone down.
    unsafe {
        let (state, shared) = (parts(node).0, memory.cast::<Shared>());
        let workers = (*context).nworkers as usize;
        shared.write(Shared {
            job: state.job,
            workers,
            queue: AppendQueue::default(),
            open: OpenTables::default(),
        });
        (*shared).queue.initialize();
        (0..workers).for_each(|worker| written_by(shared, worker).write(None));
        state.shared = Some(shared);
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
    // SAFETY: see above.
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
