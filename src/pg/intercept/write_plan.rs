//! Adding the [write node](crate::pg::intercept::write_node) to a finished plan, for one run of it.
//!
//! The planner knows nothing of it, so the rest of the plan is stock's. The plan may be a cached one:
//! the nodes above ours are copied, and none is changed.

use std::ptr::null_mut;

use pgrx::pg_sys::{self, CmdType, List, NodeTag, Oid};

use crate::pg::QueryDesc;
use crate::pg::intercept::write_node;
use crate::pg::nodes::{self, plan::Plan};

/// A query that is about to start, and that gives its rows to one table.
#[derive(Clone, Copy)]
pub struct PlannedLoad<'a> {
    pub query: QueryDesc<'a>,
    /// What makes the rows.
    pub source: Plan<'a>,
    /// `None` if they fill a new table.
    insert: Option<&'a pg_sys::ModifyTable>,
}

impl<'a> PlannedLoad<'a> {
    /// `None` unless it fills a table or is an INSERT, and its cost `is_wanted`.
    /// Does not call the server.
    #[inline]
    pub fn of(query: QueryDesc<'a>, is_wanted: impl FnOnce(f64) -> bool) -> Option<Self> {
        // SAFETY: a query has a plan, and the cast follows its tag.
        unsafe {
            let top = (*query.data().plannedstmt).planTree;
            if !is_wanted((*top).total_cost) || query.plan().is_some() {
                return None;
            }
            let Some(insert) = nodes::cast::<_, pg_sys::ModifyTable>(top, NodeTag::T_ModifyTable)
            else {
                let source = Plan::from_raw(top)?;
                return query.fills_table().then_some(Self { query, source, insert: None });
            };
            let insert = &*insert;
            let source = Plan::from_raw(insert.plan.lefttree)?;
            (insert.operation == CmdType::CMD_INSERT).then_some(Self {
                query,
                source,
                insert: Some(insert),
            })
        }
    }

    /// Whether it has no RETURNING, check option or ON CONFLICT.
    pub fn is_plain(self) -> bool {
        self.insert.is_none_or(|it| {
            it.returningLists.is_null()
                && it.withCheckOptionLists.is_null()
                && it.onConflictAction == pg_sys::OnConflictAction::ONCONFLICT_NONE
        })
    }

    fn statement(&self) -> &pg_sys::PlannedStmt {
        // SAFETY: a query has a plan.
        unsafe { &*self.query.data().plannedstmt }
    }

    /// The relation at a place in the range table. It is locked.
    pub fn relation_at(self, place: u32) -> Oid {
        // SAFETY: the range table holds entries.
        unsafe {
            let mut entries = nodes::pointers::<pg_sys::RangeTblEntry>(self.statement().rtable);
            (*entries.nth(place as usize - 1).expect("the plan names it")).relid
        }
    }

    /// That of an INSERT.
    pub fn target(self) -> Option<Oid> {
        self.insert.map(|insert| self.relation_at(insert.nominalRelation))
    }

    /// Whether the planner has given it workers, or has it run as if it had.
    pub fn is_parallel(self) -> bool {
        self.statement().parallelModeNeeded
    }

    /// A CTE counts.
    pub fn has_subplans(self) -> bool {
        !self.statement().subplans.is_null()
    }

    /// Puts the write node below the source, which [only gathers](Plan::only_gathers).
    pub fn write_below_gather(self) {
        assert!(self.source.only_gathers());
        // SAFETY: it is a Gather, and so has an input.
        unsafe {
            let mut gather = *self.source.as_ptr().cast::<pg_sys::Gather>();
            gather.plan.lefttree = write_node_over(gather.plan.lefttree, false);
            self.replace_source(nodes::allocate(gather).cast());
        }
    }

    /// Puts a Gather and the write node above the source. That Gather never starts workers itself,
    /// as the plan does not ask for parallel mode.
    pub fn gather_in_order(self, workers: usize) {
        assert!(!self.is_parallel());
        let source = self.source.as_ptr();
        // SAFETY: the source is a plan node.
        unsafe {
            let gather = pg_sys::Gather {
                plan: pg_sys::Plan {
                    targetlist: columns_of(source, pg_sys::OUTER_VAR as _, true),
                    ..node_over(NodeTag::T_Gather, write_node_over(source, true))
                },
                num_workers: workers as i32,
                rescan_param: -1,
                ..Default::default()
            };
            self.replace_source(nodes::allocate(gather).cast());
        }
    }

    /// # Safety
    /// `source` gives the same rows as the old one, and lasts as long as the query.
    unsafe fn replace_source(self, source: *mut pg_sys::Plan) {
        let top = self.insert.map_or(source, |insert| {
            let plan = pg_sys::Plan { lefttree: source, ..insert.plan };
            nodes::allocate(pg_sys::ModifyTable { plan, ..*insert }).cast()
        });
        let statement = nodes::allocate(pg_sys::PlannedStmt { planTree: top, ..*self.statement() });
        // SAFETY: the query has not started.
        unsafe { (*self.query.0).plannedstmt = statement }
    }
}

/// A node with the estimates of its input, and a number that no other in a worker's part has.
unsafe fn node_over(tag: NodeTag, input: *mut pg_sys::Plan) -> pg_sys::Plan {
    // SAFETY: callers pass a plan node.
    let pg_sys::Plan { startup_cost, total_cost, plan_rows, plan_width, .. } = unsafe { *input };
    pg_sys::Plan {
        type_: tag,
        startup_cost,
        total_cost,
        plan_rows,
        plan_width,
        plan_node_id: i32::MAX,
        lefttree: input,
        ..Default::default()
    }
}

/// A target list that names each column of `input`. An INSERT wants to see the null constant that
/// stands for a dropped or generated column.
unsafe fn columns_of(input: *mut pg_sys::Plan, of: i32, keeps_constants: bool) -> *mut List {
    // SAFETY: callers pass a plan node, whose list holds target entries.
    unsafe {
        nodes::pointers::<pg_sys::TargetEntry>((*input).targetlist).fold(
            null_mut(),
            |list, entry| {
                let copy = pg_sys::flatCopyTargetEntry(entry);
                if !keeps_constants || (*(*entry).expr).type_ != NodeTag::T_Const {
                    (*copy).expr = pg_sys::makeVarFromTargetEntry(of as _, entry).cast();
                }
                pg_sys::lappend(list, copy.cast())
            },
        )
    }
}

unsafe fn write_node_over(input: *mut pg_sys::Plan, keeps_order: bool) -> *mut pg_sys::Plan {
    // SAFETY: callers pass a plan node. Ours scans no table, so its input row has a list of its own.
    unsafe {
        let mut node = pg_sys::CustomScan {
            custom_scan_tlist: columns_of(input, pg_sys::OUTER_VAR as _, false),
            custom_private: pg_sys::lappend_int(null_mut(), keeps_order.into()),
            methods: write_node::plan_methods(),
            ..Default::default()
        };
        node.scan.plan = pg_sys::Plan {
            targetlist: columns_of(input, pg_sys::INDEX_VAR as _, false),
            parallel_aware: true,
            parallel_safe: true,
            extParam: (*input).extParam,
            allParam: (*input).allParam,
            ..node_over(NodeTag::T_CustomScan, input)
        };
        nodes::allocate(node).cast()
    }
}
