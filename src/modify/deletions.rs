//! Rows that wait to be deleted.

use std::rc::Rc;

use super::Target;
use super::binding::Binding;
use crate::pg::access::heap_delete::{PageDeleter, Wait};

use crate::pg::{Format, OldRow, Tid};

/// Rows of one page, which are deleted together. It is for a writer's [`delete`](super::Writer::delete).
pub struct Deletions {
    binding: Rc<Binding>,
    /// `None` for a table that only its access method can delete from.
    deleter: Option<PageDeleter>,
    block: u32,
    offsets: Vec<u16>,
}

impl Deletions {
    /// An empty one for the target's table.
    pub fn new(target: &Target<'_>) -> Self {
        let (table, binding) = (target.table, target.load.binding.clone());
        let is_plain = table.format() != Format::Other && !table.is_catalog();
        let deleter = is_plain.then(|| PageDeleter::new(table, Wait::Yes));
        Self { binding, deleter, block: 0, offsets: Vec::new() }
    }

    /// Takes a row. It first deletes those that it holds, unless this one can join them.
    #[inline]
    pub fn push(&mut self, target: &mut Target<'_>, old: OldRow<'_>) {
        let can_wait = self.deleter.is_some() && old.is_plain_row_of(target.table);
        if !can_wait || old.tid().block != self.block {
            self.flush(target);
            self.block = old.tid().block;
        }
        match can_wait {
            true => self.offsets.push(old.tid().offset),
            false => _ = target.delete_row(old),
        }
    }

    /// Deletes its rows, as far as [`Target::delete_row`] would, and forgets them all.
    pub fn flush(&mut self, target: &mut Target<'_>) {
        self.binding.check_same(&target.load.binding);
        if let Some(deleter) =
            self.deleter.as_mut().filter(|_| !self.offsets.is_empty() && !target.load.has_refused)
        {
            self.binding.check_subtransaction();
            let (block, count) = (
                self.block,
                deleter.delete(target.table, self.block, &self.offsets, target.options()),
            );
            target.load.has_refused = count < self.offsets.len();
            target.load.totals.flushes += 1;
            self.offsets[..count]
                .iter()
                .for_each(|&offset| target.row_deleted(Tid { block, offset }));
        }
        self.offsets.clear();
    }

    /// The bytes that its rows take.
    pub fn memory(&self) -> usize {
        size_of_val(&self.offsets[..])
    }
}
