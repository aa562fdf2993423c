//! UPDATE, INSERT ... ON CONFLICT and MERGE.

use super::machine::Batcher;
use crate::decide::Decided;
use crate::exec::pending::Scope;
use crate::exec::{Changer, Inserter, Watch};
use crate::pg::executor::update::{Found, RowFinder, WhenNotMatched};
use crate::pg::intercept::receiver::Next;
use crate::pg::{ModifyTableState, Operation, Slot};
use crate::stats::{Report, Tracker};

struct Changes<'q> {
    node: ModifyTableState<'q>,
    /// Until it is complete.
    changer: Option<Changer<'q>>,
    finder: RowFinder<'q>,
    inserts: Inserts<'q>,
}

/// Who takes the rows that a MERGE inserts. Either has the statement's tracker.
enum Inserts<'q> {
    Server(Box<Tracker>),
    Ours(Box<MergeInserts<'q>>),
}

struct MergeInserts<'q> {
    inserter: Inserter<'q>,
    clauses: WhenNotMatched<'q>,
    /// Whether any other clause updates or deletes.
    may_change_rows: bool,
}

pub fn begin<'q>(
    scope: &Scope<'q>,
    decided: Decided<'q>,
    mut tracker: Box<Tracker>,
) -> Box<dyn Batcher + 'q> {
    let (node, changer) = (decided.statement.node, Changer::new(scope, decided.clone(), &tracker));
    let inserts = match decided.waiting_inserts() {
        Some(Ok(_)) => Inserts::Ours(Box::new(MergeInserts {
            inserter: Inserter::of_statement(*tracker, decided, Watch::new(scope, node), false),
            clauses: WhenNotMatched::of(node),
            may_change_rows: node
                .tables()
                .map(|it| it.when_changing())
                .any(|it| it.may_update() || it.may_delete()),
        })),
        refused => {
            tracker.note(refused.and_then(Result::err));
            Inserts::Server(tracker)
        }
    };
    Box::new(Changes { node, changer: Some(changer), finder: RowFinder::new(node), inserts })
}

impl Batcher for Changes<'_> {
    fn unseen_rows(&self) -> u64 {
        0
    }

    fn count_passed(&mut self, rows: u64) {
        self.inserts.tracker().count_rows(rows);
    }

    fn take(&mut self, input: &mut Slot<'_>) -> bool {
        let (node, changer) = (self.node, self.changer.as_mut().expect("no row follows the last"));
        changer.next_row();
        if let Some(verdict) = changer.verdict.take() {
            self.inserts.tracker().add(verdict);
        }
        if node.operation() == Operation::Upsert {
            self.inserts.tracker().count_rows(1);
            return changer.upsert(input);
        }
        match (self.finder.find(input), &mut self.inserts) {
            (Found::Nothing, Inserts::Ours(ours)) if !ours.inserter.is_stopped() => {
                ours.insert(node, input)
            }
            (Found::Nothing, inserts) => {
                inserts.tracker().count_rows(1);
                if node.root().table().is_plain_table() {
                    changer.watch(node.root());
                }
                false
            }
            (Found::Row(result, tid), inserts) => {
                inserts.tracker().count_rows(1);
                changer.watch(result);
                if let Inserts::Ours(ours) = inserts
                    && ours.may_change_rows
                {
                    ours.inserter.before_change();
                }
                tid.is_some_and(|tid| match node.operation() {
                    Operation::Merge => changer.merge_matched(result, tid, input),
                    _ => changer.update(result, tid, input),
                })
            }
        }
    }

    fn next(&mut self) -> Next<'_> {
        self.changer.as_mut().and_then(|it| it.returned.take()).into()
    }

    fn complete(&mut self) {
        if let Inserts::Ours(ours) = &mut self.inserts {
            ours.inserter.complete();
        }
        self.changer.take().into_iter().for_each(|it| it.finish(self.inserts.tracker()));
    }

    fn finish(self: Box<Self>) -> Report {
        match self.inserts {
            Inserts::Server(tracker) => Batcher::finish(tracker),
            Inserts::Ours(ours) => ours.inserter.finish(),
        }
    }
}

impl Inserts<'_> {
    #[inline]
    fn tracker(&mut self) -> &mut Tracker {
        match self {
            Self::Server(tracker) => tracker,
            Self::Ours(ours) => &mut ours.inserter.tracker,
        }
    }
}

impl<'q> MergeInserts<'q> {
    /// The clauses may call anything, so the server must not evaluate them again.
    #[inline]
    fn insert(&mut self, node: ModifyTableState<'q>, input: &mut Slot<'_>) -> bool {
        match self.clauses.new_row(input) {
            Some(mut row) => {
                if !self.inserter.insert(node.root().table(), &mut row) {
                    node.route(&mut row).insert_single_row(&mut row, node.options(), None);
                }
            }
            None => self.inserter.tracker.count_rows(1),
        }
        node.reset_row_memory();
        true
    }
}
