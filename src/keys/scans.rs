//! The keys of a child that has no index on them, read once in place of once for each parent.
//!
//! No other transaction can add a child to a parent that this one has already deleted or changed. So a scan
//! stays complete for such parents, until this transaction runs a command that could add one itself, or rolls one back.

use std::cell::{Cell, RefCell};

use std::rc::{Rc, Weak};

use bitvec::vec::BitVec;

use super::Declined;
use crate::decide::Kind;
use crate::pg::access::referencing::{KeyValues, Snapshots, Unindexed};
use crate::pg::catalog::key_action::Effect;
use crate::pg::{Tid, session, xact};
use crate::{backend, memory, settings};

/// A scan of ours takes as long as two or three of the trigger's, and the parents may end just after it.
const FIRST_PRICE: i64 = 10;

/// Those of this transaction.
#[derive(Default)]
pub struct Scans {
    all: RefCell<Vec<Weak<Scan>>>,
    aborts: Cell<u64>,
    /// The latest run of commands that are known to have added no child: the first, and the one after the last.
    harmless: Cell<(u32, u32)>,
}

pub struct Scan(RefCell<State>);

struct State {
    keys: Keys,
    /// The command that has read them, and the aborts before that.
    command: u32,
    aborts: u64,
    blocks: i64,
    /// How many times the triggers must read the child before a scan is worth it. That doubles with each scan, so that
    /// all of ours take less time than theirs.
    price: i64,
    /// The pages that they have read in that way, and all that this backend had read at the latest question.
    paid: i64,
    pages_read: i64,
}

enum Keys {
    Unknown,
    /// With each one's hash, and sorted.
    Rows(Vec<(u32, Tid)>),
    /// There were too many for that. This has a bit set for each hash.
    Bits(BitVec),
}

impl Scans {
    pub fn of(table: &Unindexed) -> Rc<Scan> {
        let (blocks, pages_read) = (table.block_count().into(), session::pages_read());
        let state = State {
            keys: Keys::Unknown,
            command: 0,
            aborts: 0,
            blocks,
            price: FIRST_PRICE,
            paid: 0,
            pages_read,
        };
        let (scans, scan) = (backend::of_transaction::<Self>(), Rc::new(Scan(state.into())));
        scans.all.borrow_mut().retain(|scan| scan.strong_count() > 0);
        scans.all.borrow_mut().push(Rc::downgrade(&scan));
        scan
    }

    /// Call after an action that began in this command, and whose own query adds no child. Any write by its child's
    /// triggers takes a further command.
    #[inline]
    pub fn action_ran(effect: Effect, command: u32) {
        let Some(scans) = backend::find::<Self>() else { return };
        let ((first, end), next) = (scans.harmless.get(), xact::fresh_command());
        if effect == Effect::Refuse || next <= command + 1 {
            scans.harmless.set((if end == command { first } else { command }, next));
        }
    }

    /// That may bring deleted children back.
    pub fn aborted() {
        backend::find::<Self>().inspect(|scans| scans.aborts.update(|count| count + 1));
    }

    /// What is left of `bulkheap.index_memory`, for the one scan that is in use.
    fn room(&self) -> usize {
        let size_of = |scan: Rc<Scan>| match scan.0.try_borrow().as_ref().map(|it| &it.keys) {
            Ok(Keys::Rows(rows)) => size_of_val(&rows[..]),
            Ok(Keys::Bits(bits)) => bits.len() / 8,
            _ => 0,
        };
        settings::index_memory()
            .saturating_sub(self.all.borrow().iter().flat_map(Weak::upgrade).map(size_of).sum())
    }
}

impl Scan {
    /// Makes it complete for a parent that has changed in the first of these commands. The second is the current one.
    pub fn refresh(
        &self,
        table: &mut Unindexed,
        key: &KeyValues<'_>,
        snapshots: Snapshots<'_>,
        (changed_by, command): (u32, u32),
    ) -> Result<(), Declined> {
        let (scans, state) = (backend::of_transaction::<Scans>(), &mut *self.0.borrow_mut());
        let (first, end) = scans.harmless.get();
        let is_stale = changed_by >= state.command
            || state.aborts != scans.aborts.get()
            || (state.command != command && (first > state.command || end != command));
        if is_stale && !matches!(state.keys, Keys::Unknown) {
            (state.keys, state.pages_read) = (Keys::Unknown, session::pages_read());
        }
        if let Keys::Unknown = state.keys {
            // NO ACTION reads only the parent's index, for a key that another row has taken over.
            let pages = session::pages_read()
                - std::mem::replace(&mut state.pages_read, session::pages_read());
            state.paid += if 2 * pages >= state.blocks { pages } else { 0 };
            if state.paid < state.price * state.blocks {
                let reason = (state.price > 2 * FIRST_PRICE)
                    .then(|| Kind::ChildIndex.because_of(key.action.name.clone()));
                return Err(Declined::UntilScanned(reason));
            }
            (state.command, state.aborts, state.price, state.paid) =
                (command, scans.aborts.get(), 2 * state.price, 0);
            state.keys = Keys::read(table, snapshots, scans.room());
        }
        Ok(())
    }

    /// Adds the rows that have a key. `None` leaves the search to the trigger.
    pub fn find(
        &self,
        table: &mut Unindexed,
        key: &KeyValues<'_>,
        snapshots: Snapshots<'_>,
        rows: &mut Vec<Tid>,
    ) -> Option<()> {
        let hash = table.hash_of(key)?;
        match &self.0.borrow().keys {
            Keys::Unknown => None,
            Keys::Bits(bits) => (!bits[hash as usize % bits.len()]).then_some(()),
            Keys::Rows(all) => {
                let same = all[all.partition_point(|it| it.0 < hash)..]
                    .iter()
                    .take_while(|it| it.0 == hash);
                table.find(key, snapshots, same.map(|it| it.1), rows)
            }
        }
    }
}

impl Keys {
    fn read(table: &mut Unindexed, snapshots: Snapshots<'_>, room: usize) -> Self {
        let (mut rows, mut bits, most) =
            (Vec::new(), None::<BitVec>, room / 2 / size_of::<(u32, Tid)>());
        let bit_count = 8 * (room / 2).max(1);
        table.scan(snapshots, |hash, tid| {
            if bits.is_some() || rows.len() == most || !memory::try_push(&mut rows, (hash, tid)) {
                let bits = bits.get_or_insert_with(|| memory::bits(false, bit_count));
                let earlier = std::mem::take(&mut rows).into_iter().map(|it| it.0);
                earlier.chain([hash]).for_each(|hash| bits.set(hash as usize % bit_count, true));
            }
        });
        rows.sort_unstable();
        bits.map_or(Self::Rows(rows), Self::Bits)
    }
}
