//! The keys of a child that has no index on them, read once in place of once for each parent.
//!
//! No other transaction can add a child to a parent that this one has already deleted or changed. So a scan
//! stays complete for such parents, until this transaction runs a command that could add one itself.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::{Rc, Weak};

use bitvec::vec::BitVec;

use crate::pg::access::referencing::{KeyValues, Snapshots, Unindexed};
use crate::pg::catalog::key_action::Effect;
use crate::pg::{Tid, session, xact};
use crate::{backend, memory, settings};

/// A scan of ours costs about as much as so many of the trigger's.
const COST_IN_SCANS: i64 = 3;

/// Those of this transaction. The partitions of one parent share theirs.
#[derive(Default)]
pub struct Scans {
    all: RefCell<HashMap<Vec<u32>, Weak<Scan>>>,
    /// The latest run of commands that are known to have added no child: the first, and the one after the last.
    harmless: Cell<(u32, u32)>,
}

pub struct Scan(RefCell<State>);

struct State {
    keys: Keys,
    /// The command that has read them.
    command: u32,
    /// How many pages the triggers must read before a scan is worth it, and how many had been when they began to.
    /// The first doubles with each scan, so that all of ours take less time than theirs.
    price: i64,
    since: Option<i64>,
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
        let scans = backend::of_transaction::<Self>();
        let all = &mut scans.all.borrow_mut();
        all.retain(|_, scan| scan.strong_count() > 0);
        let known = all.entry(table.identity()).or_default();
        known.upgrade().unwrap_or_else(|| {
            let price = COST_IN_SCANS * i64::from(table.block_count());
            let scan = Rc::new(Scan(RefCell::new(State {
                keys: Keys::Unknown,
                command: 0,
                price,
                since: None,
            })));
            *known = Rc::downgrade(&scan);
            scan
        })
    }

    /// Call after an action that began in this command. Any write by its child's triggers takes a further one.
    #[inline]
    pub fn action_ran(effect: Effect, command: u32) {
        let Some(scans) = backend::find::<Self>() else { return };
        let ((first, end), next) = (scans.harmless.get(), xact::fresh_command());
        if effect == Effect::Refuse
            || (matches!(effect, Effect::Delete | Effect::SetNull) && next <= command + 1)
        {
            scans.harmless.set((if end == command { first } else { command }, next));
        }
    }

    /// What is left of `bulkheap.index_memory`, for the one scan that is in use.
    fn room(&self) -> usize {
        let size_of = |scan: Rc<Scan>| match scan.0.try_borrow().as_ref().map(|it| &it.keys) {
            Ok(Keys::Rows(rows)) => size_of_val(&rows[..]),
            Ok(Keys::Bits(bits)) => bits.len() / 8,
            _ => 0,
        };
        settings::index_memory()
            .saturating_sub(self.all.borrow().values().flat_map(Weak::upgrade).map(size_of).sum())
    }
}

impl Scan {
    /// Adds the rows that have a key. `None` leaves the search to the trigger.
    pub fn find(
        &self,
        table: &mut Unindexed,
        key: &KeyValues<'_>,
        snapshots: Snapshots<'_>,
        (changed_by, command): (u32, u32),
        rows: &mut Vec<Tid>,
    ) -> Option<()> {
        let (scans, state) = (backend::of_transaction::<Scans>(), &mut *self.0.borrow_mut());
        let (first, end) = scans.harmless.get();
        if changed_by >= state.command
            || (state.command != command && (first > state.command || end != command))
        {
            state.keys = Keys::Unknown;
        }
        if let Keys::Unknown = state.keys {
            let since = *state.since.get_or_insert_with(session::pages_read);
            (session::pages_read() - since >= state.price).then_some(())?;
            *state = State { keys: Keys::Unknown, command, price: 2 * state.price, since: None };
            state.keys = Keys::read(table, snapshots, scans.room());
        }
        let hash = table.hash_of(key)?;
        match &state.keys {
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
