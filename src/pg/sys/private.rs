//! The two structs of the server's that we read, and that no header declares.
//!
//! Each is compared with what the server has put in it, before any pointer in it is followed. A server
//! with another layout fails that check, and keeps the rows.

use std::ffi::c_int;

use pgrx::pg_sys::{self, CommandDest, DestReceiver, Oid};

use super::raw::{self, guarded};
use crate::pg::{InsertOptions, open};

/// `DR_intorel`, from `createas.c`.
#[repr(C)]
pub struct IntoReceiver {
    base: DestReceiver,
    pub into: *mut pg_sys::IntoClause,
    relation: pg_sys::Relation,
    address: pg_sys::ObjectAddress,
    command: pg_sys::CommandId,
    options: c_int,
    bulk_state: pg_sys::BulkInsertState,
}

/// `DR_transientrel`, from `matview.c`.
#[repr(C)]
pub struct TransientReceiver {
    base: DestReceiver,
    pub oid: Oid,
    relation: pg_sys::Relation,
    command: pg_sys::CommandId,
    options: c_int,
    bulk_state: pg_sys::BulkInsertState,
}

pub enum TableReceiver<'a> {
    Into(&'a IntoReceiver),
    Transient(&'a TransientReceiver),
}

/// Any value will do that a new receiver does not hold by itself.
const MARK: u32 = 0x6275_6c6b;

/// The receiver as a `T`, if it is of the same kind as `sample`, and that looks like a `T`.
///
/// # Safety
/// `sample` is new, and one allocation. `receiver` is valid for `'a`. Any bytes are a `T`.
unsafe fn cast<'a, T>(
    receiver: *mut DestReceiver,
    sample: *mut DestReceiver,
    is_marked: impl Fn(&T) -> bool,
) -> Option<&'a T> {
    // SAFETY: the sample is read as a `T` only if it takes as much memory as one.
    unsafe {
        let function = |it: *mut DestReceiver| (*it).receiveSlot.map(|it| it as usize);
        let ours = pg_sys::palloc(size_of::<T>());
        let is_same = function(sample) == function(receiver)
            && pg_sys::GetMemoryChunkSpace(sample.cast()) == pg_sys::GetMemoryChunkSpace(ours)
            && is_marked(&*sample.cast());
        [ours, sample.cast()].into_iter().for_each(|it| pg_sys::pfree(it));
        is_same.then(|| &*receiver.cast())
    }
}

impl TableReceiver<'_> {
    /// `None` for any other receiver, such as another extension's wrapper.
    ///
    /// # Safety
    /// `receiver` is null, or valid and unchanged for the chosen lifetime.
    pub unsafe fn of(receiver: *mut DestReceiver) -> Option<Self> {
        // SAFETY: both constructors only allocate the struct, and store their argument.
        unsafe {
            match receiver.as_ref()?.mydest {
                CommandDest::DestIntoRel => {
                    let sample = guarded(|| raw::CreateIntoRelDestReceiver(MARK as _));
                    cast(receiver, sample, |it: &IntoReceiver| it.into.addr() == MARK as usize)
                        .map(Self::Into)
                }
                CommandDest::DestTransientRel => {
                    let sample = guarded(|| raw::CreateTransientRelDestReceiver(MARK.into()));
                    cast(receiver, sample, |it: &TransientReceiver| it.oid == MARK.into())
                        .map(Self::Transient)
                }
                _ => None,
            }
        }
    }

    /// The table that it has just opened, unless any field is not as its startup should have left it.
    pub fn target(&self) -> Option<(pg_sys::Relation, InsertOptions)> {
        let skips_map = pg_sys::TABLE_INSERT_SKIP_FSM;
        let (oid, relation, command, options, expected) = match self {
            Self::Into(it) => {
                let oid = (it.address.classId == pg_sys::RelationRelationId)
                    .then_some(it.address.objectId)?;
                (oid, it.relation, it.command, it.options, skips_map)
            }
            Self::Transient(it) => (
                it.oid,
                it.relation,
                it.command,
                it.options,
                skips_map | pg_sys::TABLE_INSERT_FROZEN,
            ),
        };
        let is_table = open::if_present(oid, |table| table.as_ptr() == relation)?;
        let is_sound = is_table
            && options == expected as c_int
            && command == InsertOptions::current_command().command;
        is_sound.then(|| (relation, InsertOptions::new(command, options)))
    }
}

/// Whether the server's receiver passes for our struct, and for one with a further field.
#[cfg(feature = "pg_test")]
pub fn check_layouts() -> [bool; 2] {
    #[repr(C)]
    struct Shifted(DestReceiver, usize, Oid, [usize; 3]);
    // SAFETY: the constructor only allocates the struct.
    unsafe {
        let new = || guarded(|| raw::CreateTransientRelDestReceiver(MARK.into()));
        [
            TableReceiver::of(new()).is_some(),
            cast(new(), new(), |it: &Shifted| it.2 == MARK.into()).is_some(),
        ]
    }
}
