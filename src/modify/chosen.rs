//! The writer that `bulkheap.writer` names.

use super::{Multi, Pages, Single, Target, Writer};
use crate::pg::Slot;
use crate::settings::{self, WriterKind};

/// An enum, because indirect calls for each row show in profiles.
pub(crate) enum Chosen {
    Pages(Pages),
    Multi(Multi),
    Single(Single),
}

macro_rules! dispatch {
    ($chosen:expr, $writer:ident => $call:expr) => {
        match $chosen {
            Chosen::Pages($writer) => $call,
            Chosen::Multi($writer) => $call,
            Chosen::Single($writer) => $call,
        }
    };
}

impl Chosen {
    pub(super) fn new(kind: WriterKind, target: &Target<'_>) -> Self {
        match kind {
            WriterKind::Pages => Self::Pages(Pages::begin(target)),
            WriterKind::Multi => Self::Multi(Multi::begin(target)),
            WriterKind::Single => Self::Single(Single::begin(target)),
        }
    }
}

impl Writer for Chosen {
    fn begin(target: &Target<'_>) -> Self {
        Self::new(settings::WRITER.get(), target)
    }

    #[inline(always)]
    fn insert(&mut self, target: &mut Target<'_>, row: &mut Slot<'_>) {
        dispatch!(self, writer => writer.insert(target, row));
    }

    fn flush(&mut self, target: &mut Target<'_>) {
        dispatch!(self, writer => writer.flush(target));
    }

    #[inline]
    fn memory(&self) -> usize {
        dispatch!(self, writer => writer.memory())
    }
}
