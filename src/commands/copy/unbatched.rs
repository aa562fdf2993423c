//! The account of a COPY until a load of ours takes it over: one that fails early, one whose rows
//! the server keeps, or one that another extension takes.

use std::cell::RefCell;

use crate::backend::{self, Hold};
use crate::decide::{Kind, Reason};
use crate::pg::{Format, Oid, Relation, UtilityCall, UtilityStmt};
use crate::settings;
use crate::stats::{Command, Mark, Tracker};

pub struct Unbatched {
    start: Mark,
    tracker: RefCell<Option<Box<Tracker>>>,
    reason: RefCell<Option<Reason>>,
}

/// Our own utility hook may never be called.
pub fn around_other_hooks(statement: UtilityStmt<'_>, call: UtilityCall, run: &mut dyn FnMut()) {
    let _unbatched = Hold::new(Unbatched::begin(statement));
    let unbatched = backend::find::<Unbatched>();
    run();
    unbatched.inspect(|unbatched| unbatched.finish(call));
}

impl Default for Unbatched {
    fn default() -> Self {
        Self { start: Mark::now(), tracker: RefCell::default(), reason: RefCell::default() }
    }
}

impl Unbatched {
    pub fn begin(statement: UtilityStmt<'_>) -> Self {
        let table = settings::covers(Format::Heap).then(|| statement.copy_target()).flatten();
        let tracker = table.map(|table| Box::new(Tracker::unlisted(table, Command::Copy, None)));
        Self { tracker: tracker.into(), ..Self::default() }
    }

    /// The server keeps the rows.
    pub fn decline(&self, table: Relation<'_>, reason: Reason) {
        self.reason.borrow_mut().get_or_insert(reason.clone());
        // Otherwise its rows concern us only if they reach the access method.
        if !table.is_partitioned() || settings::covers(Format::Heap) {
            let begin = || {
                Box::new(
                    Tracker::unlisted(table.public_oid(), Command::Copy, None).since(self.start),
                )
            };
            self.tracker.borrow_mut().get_or_insert_with(begin).note(reason);
        }
    }

    /// Why it was declined.
    pub fn reason(&self) -> Option<Reason> {
        self.reason.borrow().clone()
    }

    pub fn give_way(&self) {
        self.tracker.take();
    }

    /// For the load that takes over.
    pub fn hand_over(&self, table: Oid) -> Tracker {
        self.give_way();
        Tracker::begin(table, Command::Copy, None).since(self.start)
    }

    pub fn finish(&self, call: UtilityCall) {
        if let Some((mut tracker, rows)) = self.tracker.take().zip(call.counted_rows()) {
            if tracker.stats.verdict.reason.is_none() {
                tracker.note(Kind::OtherExtension.because_of(None));
            }
            tracker.finish_unbatched(rows).publish();
        }
    }
}
