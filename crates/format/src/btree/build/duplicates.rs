//! Finding two live rows with one key among sorted entries.

use super::{Entries, Index};
use crate::btree::{IndexTuple, Options};
use crate::team::Team;

/// It carries a group of equal keys from one batch of entries into the next.
#[derive(Default)]
pub(super) struct Duplicates {
    /// The last entry of the batch before, or nothing.
    last: Vec<u8>,
    /// Whether that entry's key has a live row.
    is_taken: bool,
}

impl Duplicates {
    pub fn refuse_any(
        &mut self,
        entries: &impl Entries,
        options: Options,
        index: &impl Index,
        team: Team,
    ) {
        let Some(last) = entries.len().checked_sub(1).filter(|_| options.is_unique) else { return };
        // Rows are looked at only in a group. Elsewhere that would cost a miss of the cache for each.
        let (mut is_taken, mut tuple) = (Some(self.is_taken), Vec::new());
        for entry in 0..=last {
            if entry.is_multiple_of(1024) {
                (team.check_for_cancel)();
            }
            let is_in_group = match entry {
                0 => !self.last.is_empty() && entries.compare(0, IndexTuple(&self.last)).is_eq(),
                _ => entries.has_key_of_previous(entry),
            };
            if !is_in_group {
                is_taken = None;
                continue;
            }
            let was_taken = is_taken.unwrap_or_else(|| !entries.row(entry - 1).is_dead());
            let is_live = !entries.row(entry).is_dead();
            if was_taken && is_live {
                // Of two keys that are spelled differently, stock names the first if they come in order.
                tuple.clear();
                match entry {
                    0 => tuple.extend(&self.last),
                    _ => entries.write(entry - 1, &mut tuple),
                }
                if options.must_be_unique(IndexTuple(&tuple)) {
                    index.refuse_duplicate(IndexTuple(&tuple));
                }
            }
            is_taken = Some(was_taken || is_live);
        }
        self.is_taken = is_taken.unwrap_or_else(|| !entries.row(last).is_dead());
        self.last.clear();
        entries.write(last, &mut self.last);
    }
}
