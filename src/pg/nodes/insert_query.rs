//! Planning an INSERT ... SELECT with workers, which the planner allows only for a SELECT.

use std::marker::PhantomData;

use pgrx::pg_sys::{self, NodeTag, Oid, Query, RTEKind, RangeTblEntry};

use crate::pg::OpenRelation;
use crate::pg::nodes::{self, tree::Node};
use crate::pg::sys::raw::{self, guarded};
use crate::pg::sys::{session, version};

#[derive(Clone, Copy)]
pub struct InsertQuery<'a>(*mut Query, PhantomData<&'a ()>);

/// Those that a query names itself.
unsafe fn entries(query: *mut Query) -> impl Iterator<Item = *mut RangeTblEntry> {
    // SAFETY: callers pass a query.
    unsafe { nodes::pointers((*query).rtable) }
}

impl<'a> InsertQuery<'a> {
    /// `None` unless its caller would let a SELECT use workers, and the order of its rows shows only
    /// in the table. Does not call the server.
    ///
    /// # Safety
    /// These are the arguments of the running planner hook.
    #[inline]
    pub(in crate::pg) unsafe fn of(query: *mut Query, options: i32) -> Option<Self> {
        // SAFETY: the caller's.
        unsafe {
            let is_one = (*query).commandType == pg_sys::CmdType::CMD_INSERT
                && !(*(*query).jointree).fromlist.is_null()
                && (*query).returningList.is_null()
                && (*query).onConflict.is_null()
                && !(*query).hasModifyingCTE
                && options & pg_sys::CURSOR_OPT_PARALLEL_OK as i32 != 0
                && pg_sys::IsUnderPostmaster
                && pg_sys::max_parallel_workers_per_gather > 0;
            is_one.then_some(Self(query, PhantomData))
        }
    }

    /// Ask before the planner changes the tree, as for all that follows.
    pub fn tree(self) -> Option<Node<'a>> {
        // SAFETY: see `of`.
        unsafe { Node::from_raw(self.0) }
    }

    pub fn target(self) -> Oid {
        // SAFETY: an INSERT has one.
        unsafe {
            (*entries(self.0).nth((*self.0).resultRelation as usize - 1).unwrap_unchecked()).relid
        }
    }

    /// Row security policies, and the check options of views.
    pub fn check_options(self) -> Option<Node<'a>> {
        // SAFETY: see `of`.
        unsafe { Node::from_raw((*self.0).withCheckOptions) }
    }

    /// The planner's own test for a SELECT.
    pub fn is_parallel_unsafe(self) -> bool {
        // SAFETY: it only reads the tree.
        unsafe { guarded(|| raw::max_parallel_hazard(self.0)) as u8 == pg_sys::PROPARALLEL_UNSAFE }
    }

    /// Whether a FROM clause has a table that the planner might scan in parallel.
    pub fn reads_large_table(self) -> bool {
        let mut queries = vec![self.0];
        // SAFETY: each cast follows a tag. The rewriter has locked every table.
        unsafe {
            while let Some(query) = queries.pop() {
                let named = nodes::pointers::<pg_sys::CommonTableExpr>((*query).cteList);
                queries.extend(named.flat_map(|it| nodes::cast((*it).ctequery, NodeTag::T_Query)));
                for entry in entries(query).map(|entry| &*entry) {
                    if entry.rtekind == RTEKind::RTE_SUBQUERY {
                        queries.push(entry.subquery);
                    } else if entry.rtekind == RTEKind::RTE_RELATION
                        && query != self.0
                        && is_large(entry.relid)
                    {
                        return true;
                    }
                }
            }
        }
        false
    }
}

fn is_large(table: Oid) -> bool {
    OpenRelation::read_locked(table, |table| {
        let size = || u64::from(table.block_count()) * u64::from(pg_sys::BLCKSZ);
        table.may_have_children()
            || (table.is_stored_table()
                && (table.has_parallel_workers()
                    || size() >= session::min_parallel_table_scan_size()))
    })
}

/// Lifts the planner's ban, or puts it back for the parts that are left. Without the ban it tests each
/// part of the query, as it has not found all of it safe.
///
/// # Safety
/// The planner is looking up a table. No hook comes sooner.
pub(in crate::pg) unsafe fn allow_workers(root: *mut pg_sys::PlannerInfo, is_allowed: bool) {
    // SAFETY: the planner's state is valid.
    unsafe {
        let top = std::iter::successors(root.as_ref(), |level| level.parent_root.as_ref()).last();
        if top.is_some_and(|top| (*top.parse).commandType == pg_sys::CmdType::CMD_INSERT) {
            (*(*root).glob).parallelModeOK = is_allowed;
        }
    }
}

/// Takes the parallel steps of `set_subquery_pathlist` for the INSERT's own SELECT. If that is not
/// pulled up, the ban was lifted too late for them.
///
/// # Safety
/// The planner has just made the paths of `subquery`.
pub(in crate::pg) unsafe fn add_partial_scans(
    root: *mut pg_sys::PlannerInfo,
    subquery: *mut pg_sys::RelOptInfo,
) {
    // SAFETY: the planner's state is valid. A query with a LIMIT has no partial paths, and the outer
    // query needs only columns of this one.
    unsafe {
        let is_alone = (*root).parent_root.is_null()
            && (*(*root).parse).commandType == pg_sys::CmdType::CMD_INSERT
            && pg_sys::bms_num_members((*root).all_baserels) == 1
            && (*subquery).reloptkind == pg_sys::RelOptKind::RELOPT_BASEREL
            && (*subquery).baserestrictinfo.is_null();
        if !is_alone || (*subquery).consider_parallel || (*subquery).subroot.is_null() {
            return;
        }
        let last = pg_sys::UpperRelationKind::UPPERREL_FINAL;
        let rows = pg_sys::fetch_upper_rel((*subquery).subroot, last, std::ptr::null_mut());
        for partial in nodes::pointers((*rows).partial_pathlist) {
            (*subquery).consider_parallel = true;
            pg_sys::add_partial_path(
                subquery,
                version::subquery_scan_path(root, subquery, partial),
            );
        }
    }
}
