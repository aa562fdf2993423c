//! Standing between a ModifyTable node and its input.
//!
//! The node's own loop cannot return a row that we have taken. So with RETURNING we stand in front
//! of the node too, read its input there, and call it only for the rows that we pass on.

use std::ptr::{NonNull, null_mut};

use pgrx::pg_sys::{self, NodeTag, PlanState, TupleTableSlot};

use crate::pg::executor::query_desc::{next_row, next_row_unguarded};
use crate::pg::intercept::receiver::{Next, Receiver};
use crate::pg::sys::raw::{called_by_server, guarded};
use crate::pg::{ModifyTableState, nodes};

type Produce = unsafe extern "C-unwind" fn(*mut PlanState) -> *mut TupleTableSlot;

/// To whatever walks the plan, a Result node over the real input.
#[repr(C)]
struct Shim<'a, R> {
    base: PlanState,
    receiver: &'a mut R,
    /// How many rows may go by unseen, and how many of those have.
    unseen: (u64, u64),
    /// The input has ended, and the receiver has been told.
    is_ended: bool,
    /// The rest is for RETURNING. This is the node's own function.
    modify: pg_sys::ExecProcNodeMtd,
    is_started: bool,
    /// What the input has given and the node has yet to get: a row, or null for the end.
    unsent: Option<*mut TupleTableSlot>,
}

enum Outcome {
    Returned(*mut TupleTableSlot),
    /// Null is the end.
    ForServer(*mut TupleTableSlot),
}

impl<R: Receiver> Shim<'_, R> {
    #[inline]
    fn count_unseen(&mut self) {
        self.receiver.count_passed(std::mem::take(&mut self.unseen).1);
    }

    /// Offers the receiver rows of the input, until one is returned or is for the server.
    ///
    /// # Safety
    /// The shim is in its plan.
    #[inline(always)]
    unsafe fn advance(&mut self) -> Outcome {
        loop {
            match self.receiver.next() {
                Next::Returned(row) => return Outcome::Returned(row.0),
                Next::ForServer(row) => return Outcome::ForServer(row.0),
                Next::Input => {}
            }
            if let Some(row) = self.unsent.take().or(self.is_ended.then_some(null_mut())) {
                return Outcome::ForServer(row);
            }
            // SAFETY: the input is initialized.
            match unsafe { next_row(self.base.lefttree) } {
                Some(mut row) => {
                    self.unsent = (!self.receiver.receive(&mut row)).then(|| row.as_ptr())
                }
                None => self.end(),
            }
        }
    }

    fn end(&mut self) {
        self.is_ended = true;
        self.receiver.shutdown();
    }
}

impl ModifyTableState<'_> {
    /// Runs the statement with `receiver` in front of this node's input.
    #[inline]
    pub fn run_with_receiver<R: Receiver>(self, receiver: &mut R, run: &mut dyn FnMut()) {
        self.with_shim(receiver, produce_first::<R>, |_| run());
    }

    /// Runs the statement with a receiver that also returns the rows which it takes.
    pub fn run_with_returning<R: Receiver>(self, receiver: &mut R, run: &mut dyn FnMut()) {
        let node = self.0.cast::<PlanState>();
        // SAFETY: our function is the node's only while the shim is its input.
        self.with_shim(receiver, send::<R>, |shim| unsafe {
            let set =
                |function: pg_sys::ExecProcNodeMtd| pg_sys::ExecSetExecProcNode(node, function);
            let modify = (*node).ExecProcNodeReal;
            set(Some(return_next::<R>));
            scopeguard::defer!(set(modify));
            run();
            // A CTE's reader may stop early, and the node runs to its end later.
            while !self.is_done() {
                let row = match (*shim).receiver.next() {
                    Next::Returned(_) => continue,
                    Next::ForServer(row) => Some(row.0),
                    Next::Input => (*shim)
                        .unsent
                        .take()
                        .or_else(|| Some((*shim).receiver.give_up()?.0))
                        .or((*shim).is_ended.then_some(null_mut())),
                };
                (*shim).unsent = row;
                if row.is_none() {
                    break;
                }
                self.enter(|| guarded(|| modify.unwrap_unchecked()(node)));
            }
        });
    }

    #[inline]
    fn with_shim<R: Receiver>(
        self,
        receiver: &mut R,
        next: Produce,
        run: impl FnOnce(*mut Shim<'_, R>),
    ) {
        assert!(self.fires_own_triggers(), "a node with no plan has no input");
        let mut plan = pg_sys::Result::default();
        plan.plan.type_ = NodeTag::T_Result;
        // SAFETY: the shim is in the plan tree only while it is on this stack.
        unsafe {
            let (input, modify) = ((*self.0).ps.lefttree, (*self.0).ps.ExecProcNodeReal);
            let counts = NonNull::new((*input).instrument);
            let base = PlanState {
                type_: NodeTag::T_ResultState,
                plan: &raw mut plan.plan,
                state: self.estate(),
                lefttree: input,
                ExecProcNode: Some(next),
                // The node may correct its input's count. The input's own timer must not start twice.
                instrument: counts
                    .map_or(null_mut(), |_| self.enter(|| nodes::allocate(Default::default()))),
                ..Default::default()
            };
            let mut shim = Shim {
                base,
                receiver,
                unseen: (0, 0),
                modify,
                is_ended: false,
                is_started: false,
                unsent: None,
            };
            let shim = &raw mut shim;
            (*self.0).ps.lefttree = shim.cast();
            scopeguard::defer!((*self.0).ps.lefttree = input; (*shim).count_unseen());
            run(shim);
            if let Some(mut counts) = counts {
                counts.as_mut().tuplecount += (*(*shim).base.instrument).tuplecount;
            }
        }
    }
}

unsafe extern "C-unwind" fn produce_first<R: Receiver>(
    node: *mut PlanState,
) -> *mut TupleTableSlot {
    // SAFETY: the node is the shim. This frame holds nothing to drop.
    unsafe {
        (*node).ExecProcNode = Some(produce::<R>);
        called_by_server(|| (*node.cast::<Shim<'_, R>>()).receiver.startup());
        produce::<R>(node)
    }
}

/// All that most rows of a busy server pass through.
unsafe extern "C-unwind" fn produce<R: Receiver>(node: *mut PlanState) -> *mut TupleTableSlot {
    // SAFETY: the node is the shim. This frame holds nothing to drop.
    unsafe {
        let shim = node.cast::<Shim<'_, R>>();
        if (*shim).unseen.0 == (*shim).unseen.1 {
            return ask_receiver::<R>(node);
        }
        let row = next_row_unguarded((*node).lefttree);
        match row.is_null() {
            true => shut_down(&mut *shim),
            false => (*shim).unseen.1 += 1,
        }
        row
    }
}

/// # Safety
/// The server has called us, and no frame in between holds anything to drop.
#[inline(never)]
unsafe fn shut_down<R: Receiver>(shim: &mut Shim<'_, R>) {
    shim.count_unseen();
    // SAFETY: an error may leave this frame too.
    unsafe { called_by_server(|| shim.receiver.shutdown()) }
}

#[inline(never)]
unsafe extern "C-unwind" fn ask_receiver<R: Receiver>(node: *mut PlanState) -> *mut TupleTableSlot {
    // SAFETY: the node is the shim. This frame holds nothing to drop.
    unsafe {
        let shim = &mut *node.cast::<Shim<'_, R>>();
        shim.count_unseen();
        shim.unseen.0 = if shim.is_ended { 0 } else { shim.receiver.unseen_rows() };
        if shim.unseen.0 > 0 {
            return produce::<R>(node);
        }
        called_by_server(|| match shim.advance() {
            Outcome::ForServer(row) => row,
            Outcome::Returned(_) => unreachable!("the statement has no RETURNING"),
        })
    }
}

/// The shim's function with RETURNING. The node asks for a row by itself when it starts, and after
/// one that it has not returned.
unsafe extern "C-unwind" fn send<R: Receiver>(node: *mut PlanState) -> *mut TupleTableSlot {
    // SAFETY: the node is the shim. This frame holds nothing to drop.
    unsafe {
        let shim = &mut *node.cast::<Shim<'_, R>>();
        if let Some(row) = shim.unsent.take() {
            return row;
        }
        called_by_server(|| {
            if !std::mem::replace(&mut shim.is_started, true) {
                shim.receiver.startup();
            }
            if let Some(row) = shim.receiver.give_up() {
                return row.0;
            }
            let row = if shim.is_ended { None } else { next_row(shim.base.lefttree) };
            match row {
                Some(_) => shim.receiver.count_passed(1),
                None => shim.end(),
            }
            row.map_or(null_mut(), |row| row.as_ptr())
        })
    }
}

/// The node's function with RETURNING.
unsafe extern "C-unwind" fn return_next<R: Receiver>(node: *mut PlanState) -> *mut TupleTableSlot {
    // SAFETY: the node's input is the shim. This frame holds nothing to drop.
    unsafe {
        let (shim, modify) =
            ((*node).lefttree.cast::<Shim<'_, R>>(), ModifyTableState::from_raw(node.cast()));
        if (*shim).is_started && !modify.is_done() {
            let outcome = called_by_server(|| {
                modify.reset_row_memory();
                (*shim).advance()
            });
            match outcome {
                Outcome::Returned(row) => return row,
                Outcome::ForServer(row) => (*shim).unsent = Some(row),
            }
        }
        (*shim).modify.unwrap_unchecked()(node)
    }
}
