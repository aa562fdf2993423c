//! A finished plan, before the executor has started it.

use std::marker::PhantomData;
use std::ptr::NonNull;

use pgrx::pg_sys::{self, NodeTag, Oid};

use crate::pg::nodes::{self, tree::Node};
use crate::pg::version;

/// A node of a plan.
#[derive(Clone, Copy)]
pub struct Plan<'a>(NonNull<pg_sys::Plan>, PhantomData<&'a ()>);

impl<'a> Plan<'a> {
    /// # Safety
    /// `plan` is null or a plan node that outlives `'a`.
    pub(in crate::pg) unsafe fn from_raw(plan: *mut pg_sys::Plan) -> Option<Self> {
        NonNull::new(plan).map(|plan| Self(plan, PhantomData))
    }

    pub(in crate::pg) fn as_ptr(self) -> *mut pg_sys::Plan {
        self.0.as_ptr()
    }

    fn data(self) -> &'a pg_sys::Plan {
        // SAFETY: a plan outlasts its query.
        unsafe { self.0.as_ref() }
    }

    /// # Safety
    /// `T` is the struct of each of the tags, or the start of it.
    unsafe fn as_one_of<T>(self, tags: &[NodeTag]) -> Option<&'a T> {
        // SAFETY: the cast follows the node's tag.
        tags.contains(&self.tag()).then(|| unsafe { self.0.cast().as_ref() })
    }

    fn get<T: nodes::Tagged>(self) -> Option<&'a T> {
        // SAFETY: the struct is that of its tag.
        unsafe { self.as_one_of(&[T::TAG]) }
    }

    pub fn tag(self) -> NodeTag {
        self.data().type_
    }

    /// What it is estimated to cost before its first row, and in all.
    pub fn costs(self) -> (f64, f64) {
        (self.data().startup_cost, self.data().total_cost)
    }

    /// The estimated width of a row.
    pub fn width(self) -> usize {
        self.data().plan_width as usize
    }

    /// The outer one first. Complete for the kinds of node that are named here, and those with one
    /// or two inputs.
    pub fn inputs(self) -> Vec<Self> {
        let plan = self.as_ptr();
        // SAFETY: each cast follows the node's tag.
        unsafe {
            let listed = |list| nodes::pointers(list).collect();
            let all: Vec<_> = match self.tag() {
                NodeTag::T_Append => listed((*plan.cast::<pg_sys::Append>()).appendplans),
                NodeTag::T_BitmapAnd => listed((*plan.cast::<pg_sys::BitmapAnd>()).bitmapplans),
                NodeTag::T_BitmapOr => listed((*plan.cast::<pg_sys::BitmapOr>()).bitmapplans),
                NodeTag::T_SubqueryScan => vec![(*plan.cast::<pg_sys::SubqueryScan>()).subplan],
                _ => vec![(*plan).lefttree, (*plan).righttree],
            };
            all.into_iter().filter_map(|input| Self::from_raw(input)).collect()
        }
    }

    /// The place in the range table of the table that it reads, if it is one of these scans.
    pub fn scanned_table(self) -> Option<u32> {
        use NodeTag::*;
        let scans = [T_SeqScan, T_IndexScan, T_IndexOnlyScan, T_BitmapHeapScan];
        // SAFETY: each begins with a `Scan`.
        unsafe { self.as_one_of::<pg_sys::Scan>(&scans) }.map(|scan| scan.scanrelid)
    }

    pub fn scanned_index(self) -> Option<Oid> {
        (self.get::<pg_sys::IndexScan>().map(|it| it.indexid))
            .or(self.get::<pg_sys::IndexOnlyScan>().map(|it| it.indexid))
            .or(self.get::<pg_sys::BitmapIndexScan>().map(|it| it.indexid))
    }

    /// Whether it is a join whose every row comes of one outer row, before it asks for the next. A
    /// hash join does that only with a single batch, which shows once it runs.
    pub fn joins_row_by_row(self) -> bool {
        use pg_sys::JoinType::{JOIN_ANTI, JOIN_INNER, JOIN_LEFT, JOIN_SEMI};
        // SAFETY: each begins with a `Join`.
        unsafe { self.as_one_of::<pg_sys::Join>(&[NodeTag::T_NestLoop, NodeTag::T_HashJoin]) }
            .is_some_and(|it| matches!(it.jointype, JOIN_INNER | JOIN_LEFT | JOIN_SEMI | JOIN_ANTI))
    }

    /// Whether it only filters and projects each row of its one input, and always runs that.
    pub fn only_projects(self) -> bool {
        let result = self.get::<pg_sys::Result>();
        self.tag() == NodeTag::T_SubqueryScan
            || result.is_some_and(|it| it.resconstantqual.is_null() && !it.plan.lefttree.is_null())
    }

    fn columns(self) -> impl ExactSizeIterator<Item = &'a pg_sys::TargetEntry> {
        // SAFETY: a target list holds target entries.
        unsafe { nodes::pointers(self.data().targetlist).map(|entry: *mut _| &*entry) }
    }

    pub fn target_list(self) -> Option<Node<'a>> {
        // SAFETY: it lasts as long as the plan.
        unsafe { Node::from_raw(self.data().targetlist) }
    }

    pub fn has_junk_column(self) -> bool {
        self.columns().any(|column| column.resjunk)
    }

    /// Whether it is a Gather of several processes that passes their rows on as they are. Its own
    /// list repeats a constant, and names only the first of two equal columns.
    pub fn only_gathers(self) -> bool {
        // SAFETY: each cast follows a tag, and a Gather has an input.
        unsafe {
            let Some(gather) = self.as_one_of::<pg_sys::Gather>(&[NodeTag::T_Gather]) else {
                return false;
            };
            let input = self.inputs()[0];
            let is_same = |(own, below): (&pg_sys::TargetEntry, &pg_sys::TargetEntry)| {
                let named = nodes::cast::<_, pg_sys::Var>(own.expr, NodeTag::T_Var)
                    .and_then(|column| input.columns().find(|it| it.resno == (*column).varattno));
                let value = named.unwrap_or(own).expr;
                value == below.expr
                    || (matches!((*value).type_, NodeTag::T_Const | NodeTag::T_Var)
                        && pg_sys::equal(value.cast(), below.expr.cast()))
            };
            !gather.single_copy
                && self.columns().len() == input.columns().len()
                && self.columns().zip(input.columns()).all(is_same)
        }
    }

    /// All that it evaluates, or `None` for a kind of node that we do not know.
    pub fn expressions(self) -> Option<impl Iterator<Item = Node<'a>>> {
        let plan = self.as_ptr();
        // SAFETY: a plan's expressions last as long as it does.
        unsafe {
            let all = expressions_of(plan)?
                .into_iter()
                .chain([(*plan).targetlist.cast(), (*plan).qual.cast()]);
            Some(all.filter_map(|tree| Node::from_raw(tree)))
        }
    }
}

/// What a plan node evaluates besides its target list and filter.
unsafe fn expressions_of(plan: *mut pg_sys::Plan) -> Option<Vec<*mut pg_sys::Node>> {
    macro_rules! fields {
        ($type:ident: $($($field:ident).+),+) => {
            vec![$((*plan.cast::<pg_sys::$type>()).$($field).+.cast()),+]
        };
    }
    use NodeTag::*;
    // SAFETY: each cast follows the node's tag.
    Some(unsafe {
        match (*plan).type_ {
            T_Result => fields!(Result: resconstantqual),
            T_ModifyTable => {
                let merge = version::merge_expressions(&*plan.cast());
                let mut all = fields!(ModifyTable: withCheckOptionLists, returningLists, onConflictSet, onConflictWhere);
                all.extend(merge.into_iter().map(|list| list.cast::<pg_sys::Node>()));
                all
            }
            T_SampleScan => fields!(SampleScan: tablesample),
            T_IndexScan => fields!(IndexScan: indexqualorig, indexorderbyorig),
            T_IndexOnlyScan => fields!(IndexOnlyScan: indexqual, indexorderby),
            T_BitmapIndexScan => fields!(BitmapIndexScan: indexqualorig),
            T_BitmapHeapScan => fields!(BitmapHeapScan: bitmapqualorig),
            T_TidScan => fields!(TidScan: tidquals),
            T_TidRangeScan => fields!(TidRangeScan: tidrangequals),
            T_FunctionScan => fields!(FunctionScan: functions),
            T_TableFuncScan => fields!(TableFuncScan: tablefunc),
            T_ValuesScan => fields!(ValuesScan: values_lists),
            T_ForeignScan => fields!(ForeignScan: fdw_exprs, fdw_recheck_quals),
            T_CustomScan => fields!(CustomScan: custom_exprs),
            T_NestLoop => fields!(NestLoop: join.joinqual),
            T_MergeJoin => fields!(MergeJoin: join.joinqual, mergeclauses),
            T_HashJoin => fields!(HashJoin: join.joinqual, hashclauses),
            T_Memoize => fields!(Memoize: param_exprs),
            T_WindowAgg => fields!(WindowAgg: startOffset, endOffset),
            T_Limit => fields!(Limit: limitOffset, limitCount),
            T_Agg
            | T_Append
            | T_BitmapAnd
            | T_BitmapOr
            | T_CteScan
            | T_Gather
            | T_GatherMerge
            | T_Group
            | T_Hash
            | T_IncrementalSort
            | T_LockRows
            | T_Material
            | T_MergeAppend
            | T_NamedTuplestoreScan
            | T_ProjectSet
            | T_RecursiveUnion
            | T_SeqScan
            | T_SetOp
            | T_Sort
            | T_SubqueryScan
            | T_Unique
            | T_WorkTableScan => Vec::new(),
            _ => return None,
        }
    })
}
