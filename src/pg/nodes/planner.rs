//! Offering the planner a parallel plan whose rows never cross the Gather.

use std::ffi::c_char;
use std::marker::PhantomData;
use std::ptr::null_mut;

use pgrx::pg_sys::{self, List, NodeTag};

use crate::pg::executor::write_node;
use crate::pg::nodes;
use crate::pg::sys::raw::called_by_server;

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

    fn query(&self) -> &pg_sys::Query {
        // SAFETY: the planner's state is valid.
        unsafe { &*(*self.root).parse }
    }

    fn cheapest_partial_path(&self) -> Option<*mut pg_sys::Path> {
        // SAFETY: as above.
        unsafe {
            nodes::pointers((*self.input).partial_pathlist)
                .next()
                .filter(|_| (*self.output).consider_parallel)
        }
    }

    /// The estimated width of a row.
    pub fn width(&self) -> Option<usize> {
        // SAFETY: a path has a target.
        unsafe {
            let any = nodes::pointers::<pg_sys::Path>((*self.input).pathlist).next();
            any.map(|path| (*(*path).pathtarget).width as usize)
        }
    }

    pub fn is_sorted_or_limited(&self) -> bool {
        let query = self.query();
        !(query.sortClause.is_null() && query.limitCount.is_null() && query.limitOffset.is_null())
    }

    /// Row locks, a set operation, or junk columns to remove.
    pub fn has_work_after_scanning(&self) -> bool {
        // SAFETY: the list holds target entries.
        let has_junk = unsafe {
            nodes::pointers::<pg_sys::TargetEntry>((*self.root).processed_tlist)
                .any(|column| (*column).resjunk)
        };
        has_junk || !self.query().rowMarks.is_null() || !self.query().setOperations.is_null()
    }

    /// The write node over a partial path.
    fn write_path(&self, partial: *mut pg_sys::Path) -> *mut pg_sys::Path {
        let path = pg_sys::Path {
            type_: NodeTag::T_CustomPath,
            pathtype: NodeTag::T_CustomScan,
            parent: self.output,
            pathkeys: null_mut(),
            parallel_aware: true,
            // SAFETY: the planner's state is valid.
            ..unsafe { *partial }
        };
        let methods = nodes::allocate(pg_sys::CustomPathMethods {
            CustomName: write_node::NAME.as_ptr(),
            PlanCustomPath: Some(make_plan),
            ReparameterizeCustomPathByChild: None,
        });
        // SAFETY: the list lives in the planner's memory.
        let custom_paths = unsafe { pg_sys::lappend(null_mut(), partial.cast()) };
        nodes::allocate(pg_sys::CustomPath { path, custom_paths, methods, ..Default::default() })
            .cast()
    }

    /// Puts the write node below each Gather that would only pass its rows on, at the same cost.
    pub fn write_below_gathers(&self) {
        // SAFETY: each cast follows a path's tag. Other lists keep the path that we replace.
        unsafe {
            let Some(paths) = (*self.output).pathlist.as_mut() else { return };
            for cell in std::slice::from_raw_parts_mut(paths.elements, paths.length as usize) {
                let place = rows_of((&raw mut cell.ptr_value).cast());
                let gather = nodes::cast::<_, pg_sys::GatherPath>(*place, NodeTag::T_GatherPath);
                if let Some(gather) = gather.map(|gather| *gather).filter(|it| !it.single_copy)
                    && pg_sys::equal(
                        (*gather.path.pathtarget).exprs.cast(),
                        (*(*gather.subpath).pathtarget).exprs.cast(),
                    )
                {
                    let subpath = self.write_path(gather.subpath);
                    *place = nodes::allocate(pg_sys::GatherPath { subpath, ..gather }).cast();
                }
            }
        }
    }

    /// Adds Gather over the write node over the cheapest partial path, if there is one.
    pub fn offer_parallel_write(self) {
        let Some(partial) = self.cheapest_partial_path() else { return };
        let (root, output, write) = (self.root, self.output, self.write_path(partial));
        // SAFETY: the planner's state is valid, and the new paths live in its memory.
        unsafe {
            // Costed as moving no rows, but shown with the rows that the command will write.
            let gather = pg_sys::create_gather_path(
                root,
                output,
                write,
                (*write).pathtarget,
                null_mut(),
                &mut 0.0,
            );
            let any_serial = nodes::pointers::<pg_sys::Path>((*output).pathlist).next();
            let Some(mut serial) = any_serial else { return };
            let (replaced, mut path) = (**rows_of(&mut serial), gather.cast::<pg_sys::Path>());
            (*path).rows = replaced.rows;
            // It wins a tie with a Gather that is told to move rows for nothing.
            (*path).total_cost *= 1.0 - 1e-6;
            if let Some(insert) = as_insert(serial) {
                let mut insert = pg_sys::ModifyTablePath { subpath: path, ..*insert };
                insert.path.startup_cost += (*path).startup_cost - replaced.startup_cost;
                insert.path.total_cost += (*path).total_cost - replaced.total_cost;
                path = nodes::allocate(insert).cast();
            }
            pg_sys::add_path(output, path);
        }
    }
}

unsafe fn as_insert(path: *mut pg_sys::Path) -> Option<*mut pg_sys::ModifyTablePath> {
    // SAFETY: callers pass a path.
    unsafe { nodes::cast(path, NodeTag::T_ModifyTablePath) }
}

/// Where a final path has the one that makes its rows: in its own place, or below an INSERT.
unsafe fn rows_of(place: *mut *mut pg_sys::Path) -> *mut *mut pg_sys::Path {
    // SAFETY: callers pass the place of a path.
    unsafe { as_insert(*place).map_or(place, |insert| &raw mut (*insert).subpath) }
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
