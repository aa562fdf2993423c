//! What users are told of a decision.

use super::{Kind, Reason};
use crate::modify::WriterId;

/// EXPLAIN, `bulkheap.last_load` and the log all show it. The first reason of each kind stands.
#[derive(Clone, Default)]
pub struct Verdict {
    /// The fastest that takes part. `None` if no row is batched.
    pub writer: Option<WriterId>,
    /// Why some or all rows take a slower path.
    pub reason: Option<Reason>,
    /// Why an index or a foreign key of a batched load is not batched itself.
    pub index_reason: Option<Reason>,
    pub foreign_key_reason: Option<Reason>,
}

impl Verdict {
    pub fn add(&mut self, more: Self) {
        self.writer =
            self.writer.filter(|&own| own == WriterId::PAGES).or(more.writer).or(self.writer);
        // Whoever has chosen a slower writer knows of that, so any other reason says more.
        let own = self.reason.take();
        self.reason =
            own.clone().filter(|it| it.kind != Kind::WriterSetting).or(more.reason).or(own);
        self.index_reason = self.index_reason.take().or(more.index_reason);
        self.foreign_key_reason = self.foreign_key_reason.take().or(more.foreign_key_reason);
    }

    /// The writer that reports name.
    pub fn writer(&self) -> WriterId {
        self.writer.unwrap_or(WriterId::SINGLE)
    }
}

impl From<Reason> for Verdict {
    fn from(reason: Reason) -> Self {
        Self { reason: Some(reason), ..Self::default() }
    }
}

impl From<WriterId> for Verdict {
    fn from(writer: WriterId) -> Self {
        let is_fastest = writer == WriterId::PAGES || writer.has_access_method();
        Self {
            writer: Some(writer),
            reason: Kind::WriterSetting.unless(is_fastest).err(),
            ..Self::default()
        }
    }
}

impl From<Result<WriterId, Reason>> for Verdict {
    fn from(writer: Result<WriterId, Reason>) -> Self {
        writer.map_or_else(Self::from, Self::from)
    }
}
