//! Executor state for the rows that a foreign key's action changes in one table.
//!
//! The action's own query would make and end one for each parent row. Like that query's, its AFTER triggers join
//! those of the statement that has changed the parent.

use pgrx::pg_sys::{self, CmdType, Datum, NodeTag};

use crate::pg::access::referencing::{KeyValues, Snapshots};
use crate::pg::catalog::key_action::{Effect, KeyAction};
use crate::pg::executor::expression;
use crate::pg::executor::insert_target::InsertTarget;
use crate::pg::intercept::key_triggers;
use crate::pg::sys::memory::OwnedContext;
use crate::pg::sys::raw::{self, guarded};
use crate::pg::{Events, InsertOptions, Relation, ResultRelInfo, Slot, Tid, nodes, open};

/// After an error the abort releases it.
#[must_use]
pub struct ChildTarget {
    target: InsertTarget,
    /// What holds its relations open.
    owner: pg_sys::ResourceOwner,
    /// For an UPDATE: a row, and its next version.
    slots: [*mut pg_sys::TupleTableSlot; 2],
}

/// The values that an action gives to its child's key.
pub struct NewKey {
    /// For each column of the key. They are the parent's new ones, if this is empty.
    constants: Vec<Option<Datum>>,
    _memory: OwnedContext,
}

impl NewKey {
    /// `None` if a value would have to be computed, converted or checked. The child is locked.
    pub fn of(action: &KeyAction) -> Option<Self> {
        let memory = OwnedContext::new(c"bulkheap new key");
        let mut constants = Vec::new();
        for pair in &action.columns {
            let (parent, child) = (pair.parent, pair.child);
            match action.effect {
                Effect::Refuse | Effect::Delete => {}
                Effect::Follow => (parent.base_type == child.kind
                    && [-1, parent.modifier].contains(&child.modifier))
                .then_some(())?,
                _ if !pair.is_set => constants.push(None),
                _ if child.kind != child.base_type => return None,
                Effect::SetNull => constants.push(None),
                Effect::SetDefault => constants.push(
                    memory
                        .enter(|| open::locked(action.child, |it| default_of(it, child.number)))?,
                ),
            }
        }
        Some(Self { constants, _memory: memory })
    }

    /// `None` if they could equal the parent's old key, so that the rows would still refer to that.
    pub fn values<'a>(
        &'a self,
        old: &KeyValues<'a>,
        new: Option<KeyValues<'a>>,
    ) -> Option<KeyValues<'a>> {
        let action = old.action;
        let mut values =
            new.filter(|_| action.effect == Effect::Follow).map_or([None; _], |it| it.values);
        values.iter_mut().zip(&self.constants).for_each(|(value, constant)| *value = *constant);
        let mut pairs = action
            .columns
            .iter()
            .zip(old.values.iter().zip(&values))
            .filter(|(pair, _)| pair.is_set);
        let differs = pairs.any(|(pair, values)| match (values, pair.equality) {
            // SAFETY: the function takes the parent's value and then the child's.
            ((&Some(old), &Some(new)), Some(equality)) => unsafe {
                pg_sys::OidFunctionCall2Coll(equality, pair.child.collation, old, new).value() == 0
            },
            ((_, new), _) => new.is_none(),
        });
        differs.then_some(KeyValues { values, action })
    }
}

/// `None` unless it is a constant.
fn default_of(table: Relation<'_>, column: usize) -> Option<Option<Datum>> {
    // SAFETY: the steps of the rewriter and the planner, which the action's query has been through.
    unsafe {
        let Some(tree) = pg_sys::build_column_default(table.as_ptr(), column as i32 + 1).as_mut()
        else {
            return Some(None);
        };
        let planned = pg_sys::expression_planner(std::ptr::from_mut(tree).cast());
        let value = &*nodes::cast::<_, pg_sys::Const>(planned, NodeTag::T_Const)?;
        Some((!value.constisnull).then_some(value.constvalue))
    }
}

/// It is only a hint, as the row may be locked a moment later.
///
/// # Safety
/// The slot has just fetched its row from a heap.
#[inline]
unsafe fn is_unlocked(slot: *mut pg_sys::BufferHeapTupleTableSlot, options: InsertOptions) -> bool {
    // SAFETY: the slot has its page pinned.
    unsafe {
        let (row, buffer) = ((*slot).base.tuple, (*slot).buffer);
        u32::from((&raw const (*(*row).t_data).t_infomask).read_volatile())
            & pg_sys::HEAP_XMAX_INVALID
            != 0
            || guarded(|| {
                raw::LockBuffer(buffer, pg_sys::BUFFER_LOCK_SHARE as i32);
                let state = raw::HeapTupleSatisfiesUpdate(row, options.command, buffer);
                raw::LockBuffer(buffer, pg_sys::BUFFER_LOCK_UNLOCK as i32);
                state == pg_sys::TM_Result::TM_Ok
            })
    }
}

impl Relation<'_> {
    /// Whether a partition's row reads the same in an error as its root's would.
    pub(crate) fn has_layout_of(self, root: Relation<'_>) -> bool {
        let (own, others) = (self.columns(), root.columns());
        let is_same = |(a, b): (&pg_sys::FormData_pg_attribute, &pg_sys::FormData_pg_attribute)| {
            a.attname.data == b.attname.data
        };
        // SAFETY: a catalog lookup for an open table.
        let is_shown = |table: Relation<'_>| unsafe {
            pg_sys::pg_class_aclcheck(table.oid(), root.owner(), pg_sys::ACL_SELECT as _)
                == pg_sys::AclResult::ACLCHECK_OK
        };
        self.owner() == root.owner()
            && is_shown(self)
            && is_shown(root)
            && own.len() == others.len()
            && own.iter().zip(others.iter()).all(is_same)
    }
}

impl ChildTarget {
    /// For the child or one of its partitions, which is locked for writing. One that is updated has the child's
    /// layout. It must be closed, or dropped, before the current subtransaction has ended.
    pub fn open(action: &KeyAction, table: Relation<'_>) -> Self {
        let is_update = action.effect != Effect::Delete;
        // SAFETY: the steps of `ExecInitModifyTable`, in memory that outlasts the subtransaction's statements.
        unsafe {
            let command = if is_update { CmdType::CMD_UPDATE } else { CmdType::CMD_DELETE };

            let updated = action.columns.iter().filter(|it| is_update && it.is_set);
            let target = InsertTarget::open_kept(
                c"bulkheap child",
                table,
                updated.map(|it| it.child.number),
            );
            let slots = target.enter(|node| {
                (*node.0).operation = command;
                // The server goes by their own functions to leave out the rows that need no trigger.
                key_triggers::set_stand_ins(node.root().info().ri_TrigDesc, Events::ALL, false);
                if is_update {
                    node.root().open_indexes();
                }
                [(); 2].map(|()| {
                    pg_sys::table_slot_create(
                        table.as_ptr(),
                        &raw mut (*node.estate()).es_tupleTable,
                    )
                })
            });
            Self { target, owner: pg_sys::CurrentResourceOwner, slots }
        }
    }

    /// Runs `work` in its memory, for the command that has just been started.
    #[inline]
    pub fn enter<T>(
        &self,
        snapshots: Snapshots<'_>,
        work: impl FnOnce(ResultRelInfo<'_>) -> T,
    ) -> T {
        self.target.enter(|node| {
            // SAFETY: the snapshot is active, and is next read after it has been set again.
            unsafe {
                let estate = &mut *node.estate();
                (estate.es_output_cid, estate.es_snapshot) =
                    (InsertOptions::current_command().command, snapshots.0[0]);
            }
            let result = work(node.root());
            // SAFETY: `work` has kept no row. No page may stay pinned.
            unsafe {
                let of_triggers = node.root().info().ri_TrigOldSlot;
                let used =
                    self.slots.into_iter().chain([of_triggers]).flat_map(|slot| slot.as_mut());
                used.filter(|it| u32::from(it.tts_flags) & pg_sys::TTS_FLAG_EMPTY == 0)
                    .for_each(|slot| expression::clear(slot));
            }
            node.reset_row_memory();
            result
        })
    }

    /// Inside [`Self::enter`]: gives `work` the row at `tid` with a new key, as `ExecGetUpdateNewTuple` would.
    /// `None` for a row that is locked.
    #[inline]
    pub fn with_new_version<T>(
        &self,
        result: ResultRelInfo<'_>,
        tid: Tid,
        key: &KeyValues<'_>,
        work: impl FnOnce(&mut Slot<'_>) -> Option<T>,
    ) -> Option<T> {
        let (table, [old, new]) = (result.table(), self.slots);
        // SAFETY: both slots are the table's kind, and the key's columns and values are as in the child.
        unsafe {
            assert!(
                (*old).tts_tupleDescriptor == table.data().rd_att && table.fetch_into(old, tid)
            );
            is_unlocked(old.cast(), result.node.options()).then_some(())?;
            let count = Slot::from_raw(old).deform();
            expression::clear(new);
            let (values, nulls) = (
                std::slice::from_raw_parts_mut((*new).tts_values, count),
                std::slice::from_raw_parts_mut((*new).tts_isnull, count),
            );
            for (n, column) in table.columns().iter().enumerate() {
                (values[n], nulls[n]) =
                    (*(*old).tts_values.add(n), *(*old).tts_isnull.add(n) || column.attisdropped);
            }
            for (pair, value) in key.action.columns.iter().zip(key.values).filter(|it| it.0.is_set)
            {
                (values[pair.child.number], nulls[pair.child.number]) =
                    (value.unwrap_or(Datum::null()), value.is_none());
            }
            guarded(|| raw::ExecStoreVirtualTuple(new));
            (*new).tts_tableOid = table.oid();
            let row = &mut Slot::from_raw(new);
            row.materialize();
            work(row)
        }
    }

    pub fn close(self) {
        // SAFETY: its owner is that of a statement that is still running. It is from `open_kept`.
        unsafe {
            let current = (&raw mut pg_sys::CurrentResourceOwner).replace(self.owner);
            scopeguard::defer!(pg_sys::CurrentResourceOwner = current);
            self.target.close_kept();
        }
    }
}
