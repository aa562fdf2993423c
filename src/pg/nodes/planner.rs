//! Offering the planner a parallel plan whose rows never cross the Gather.

use std::ffi::c_char;
use std::marker::PhantomData;
use std::ptr::null_mut;

use pgrx::pg_sys::{self, List, NodeTag};

use crate::pg::executor::write_node;
use crate::pg::nodes;
use crate::pg::sys::raw::called_by_server;

/// Many rows of a wider result would need TOAST, and so cross the Gather after all.
const MAX_PLANNED_WIDTH: usize = crate::page::TOAST_THRESHOLD * 3 / 4;

/// Identifies a command's source text. The planner gets the same one for the command's own
/// query, and others for the queries of triggers and functions.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct SourceId(usize);

impl SourceId {
    pub(in crate::pg) fn of(source: *const c_char) -> Self {
        Self(source as usize)
    }
}

/// The last step in planning the outermost level of a query.
pub struct FinalStage<'a> {
    root: *mut pg_sys::PlannerInfo,
    input: *mut pg_sys::RelOptInfo,
    output: *mut pg_sys::RelOptInfo,
    lifetime: PhantomData<&'a ()>,
}

impl FinalStage<'_> {
    /// # Safety
    /// These are the arguments of the running upper-paths hook.
    pub(in crate::pg) unsafe fn from_raw(
        root: *mut pg_sys::PlannerInfo,
        input: *mut pg_sys::RelOptInfo,
        output: *mut pg_sys::RelOptInfo,
    ) -> Self {
        Self { root, input, output, lifetime: PhantomData }
    }

    /// Adds Gather over the write node over the cheapest partial path, if any process could
    /// produce finished rows, in any order.
    pub fn offer_parallel_write(self) {
        // SAFETY: the planner's state is valid, and the new paths live in its memory.
        unsafe {
            let Self { root, input, output, .. } = self;
            let query = &*(*root).parse;
            let Some(partial) = nodes::pointers::<pg_sys::Path>((*input).partial_pathlist).next()
            else {
                return;
            };
            let mut columns = nodes::pointers::<pg_sys::TargetEntry>((*root).processed_tlist);
            if !(*output).consider_parallel
                || (*(*partial).pathtarget).width as usize > MAX_PLANNED_WIDTH
                || !query.sortClause.is_null()
                || !query.limitCount.is_null()
                || !query.limitOffset.is_null()
                || !query.rowMarks.is_null()
                || !query.setOperations.is_null()
                || columns.any(|column| (*column).resjunk)
            {
                return;
            }

            let path = pg_sys::Path {
                type_: NodeTag::T_CustomPath,
                pathtype: NodeTag::T_CustomScan,
                parent: output,
                pathkeys: null_mut(),
                parallel_aware: true,
                ..*partial
            };
            let write = nodes::allocate(pg_sys::CustomPath {
                path,
                custom_paths: pg_sys::lappend(null_mut(), partial.cast()),
                methods: nodes::allocate(pg_sys::CustomPathMethods {
                    CustomName: write_node::NAME.as_ptr(),
                    PlanCustomPath: Some(make_plan),
                    ReparameterizeCustomPathByChild: None,
                }),
                ..Default::default()
            });
            // Costed as moving no rows, but shown with the rows that the command will write.
            let gather = pg_sys::create_gather_path(
                root,
                output,
                write.cast(),
                path.pathtarget,
                null_mut(),
                &mut 0.0,
            );
            let any_serial = nodes::pointers::<pg_sys::Path>((*output).pathlist).next();
            (*gather).path.rows = any_serial.map_or(0.0, |serial| (*serial).rows);
            pg_sys::add_path(output, gather.cast());
        }
    }
}

unsafe extern "C-unwind" fn make_plan(
    _root: *mut pg_sys::PlannerInfo,
    _relation: *mut pg_sys::RelOptInfo,
    _path: *mut pg_sys::CustomPath,
    columns: *mut List,
    _clauses: *mut List,
    children: *mut List,
) -> *mut pg_sys::Plan {
    // SAFETY: the node scans no table, so its input row is described by a list of its own.
    unsafe {
        called_by_server(|| {
            let mut plan = pg_sys::CustomScan {
                custom_plans: children,
                custom_scan_tlist: pg_sys::copyObjectImpl(columns.cast()).cast(),
                methods: write_node::plan_methods(),
                ..Default::default()
            };
            plan.scan.plan.type_ = NodeTag::T_CustomScan;
            plan.scan.plan.targetlist = columns;
            nodes::allocate(plan).cast()
        })
    }
}
