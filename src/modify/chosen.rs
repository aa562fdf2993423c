//! The writer that a command's load has been given.

use super::plugin::Plugged;
use super::{Pages, Single, Target, Writer};
use crate::pg::{OldRow, Slot};

pub(super) enum Chosen {
    Pages(Pages),
    Other(Box<dyn Writer>),
    Plugged(Plugged),
}

impl Chosen {
    pub fn boxed<W: Writer + 'static>(target: &Target<'_>) -> Self {
        Self::Other(Box::new(W::begin(target)))
    }

    #[inline(always)]
    pub fn insert(&mut self, target: &mut Target<'_>, row: &mut Slot<'_>) {
        match self {
            Self::Pages(pages) => pages.take(target, row),
            Self::Other(writer) => writer.insert(target, row),
            Self::Plugged(writer) => writer.insert(target, row),
        }
    }

    #[inline]
    pub fn update(&mut self, target: &mut Target<'_>, old: OldRow<'_>, row: &mut Slot<'_>) {
        match self {
            Self::Pages(_) => _ = target.store_new_version(old, row),
            Self::Other(writer) => writer.update(target, old, row),
            Self::Plugged(writer) => writer.update(target, old, row),
        }
    }

    #[inline]
    pub fn insert_speculative(&mut self, target: &mut Target<'_>, row: &mut Slot<'_>) {
        match self {
            Self::Pages(_) => _ = target.store_speculative_row(row),
            Self::Other(writer) => writer.insert_speculative(target, row),
            Self::Plugged(writer) => writer.insert_speculative(target, row),
        }
    }

    pub fn flush(&mut self, target: &mut Target<'_>) {
        match self {
            Self::Pages(pages) => pages.flush(target),
            Self::Other(writer) => writer.flush(target),
            Self::Plugged(writer) => writer.flush(target),
        }
    }

    pub fn end(&mut self, target: &mut Target<'_>) {
        match self {
            Self::Pages(pages) => pages.flush(target),
            Self::Other(writer) => std::mem::replace(writer, Box::new(Single)).end(target),
            Self::Plugged(writer) => writer.end(target),
        }
    }

    #[inline]
    pub fn memory(&self) -> usize {
        match self {
            Self::Pages(pages) => pages.memory(),
            Self::Other(writer) => writer.memory(),
            Self::Plugged(writer) => writer.memory(),
        }
    }
}
