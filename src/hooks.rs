//! Where each of the server's calls goes.

use crate::commands::{apply, copy, create_as, insert, parallel, rewrite};
use crate::pg::access::tableam::{self, AccessMethod};
use crate::pg::access::xact::TOP_SUBTRANSACTION;
use crate::pg::executor::modify_table::ModifyTableState;
use crate::pg::executor::query_desc::QueryDesc;
use crate::pg::nodes::planner::{FinalStage, SourceId};
use crate::pg::nodes::tree::Node;
use crate::pg::nodes::utility::{self, Scans, UtilityStmt};
use crate::pg::sys::hooks::{Hooks, TransactionEvent};
use crate::pg::sys::session;
use crate::pg::{InsertOptions, Oid, Relation, Slot};
use crate::{am, on_commit, pending, stats};

pub struct Bulkheap;

impl Hooks for Bulkheap {
    #[inline]
    fn watches_readers() -> bool {
        pending::is_watching()
    }

    fn before_query(query: QueryDesc<'_>) {
        pending::before_query(query);
    }

    fn before_utility(scans: Scans) {
        pending::before_utility(scans);
    }

    fn executor_run(query: QueryDesc<'_>, run: &mut dyn FnMut()) {
        let _inside_apply = session::is_apply_worker().then(|| {
            apply::enter_user_code();
            scopeguard::guard((), |()| apply::leave_user_code())
        });
        on_commit::around_query(query, &mut || match ModifyTableState::of(query) {
            Some(statement) => insert::run(query, statement, run),
            None if query.fills_table() => create_as::run(query, run),
            None => run(),
        });
    }

    fn executor_finish(query: QueryDesc<'_>, run: &mut dyn FnMut()) {
        on_commit::around_query(query, run);
    }

    fn utility(statement: UtilityStmt<'_>, run: &mut dyn FnMut()) {
        on_commit::around_utility(statement, &mut || {
            create_as::around_utility(statement, &mut || copy::around_utility(statement, run));
        });
    }

    fn watches_planner() -> bool {
        parallel::watches_planner()
    }

    fn planner(source: SourceId, query: Option<Node<'_>>, run: &mut dyn FnMut()) {
        parallel::around_planner(source, query, run);
    }

    fn final_paths(stage: FinalStage<'_>) {
        parallel::add_path(stage);
    }

    fn relation_created(relation: Oid) {
        on_commit::relation_created(relation);
    }

    fn relation_changed(relation: Option<Oid>) {
        tableam::keep_posing_as_heap();
        on_commit::relation_changed(relation);
    }

    fn transaction(event: TransactionEvent) {
        match event {
            TransactionEvent::PreCommit => {
                am::finish_since(TOP_SUBTRANSACTION);
                on_commit::pre_commit();
            }
            TransactionEvent::PrePrepare => am::finish_since(TOP_SUBTRANSACTION),
            TransactionEvent::SubtransactionPreCommit(id) => am::finish_since(id),
            TransactionEvent::SubtransactionAborted(id) => abandon_since(id),
            TransactionEvent::Succeeded => {
                apply::transaction_ended();
                on_commit::transaction_ended(true);
            }
            TransactionEvent::Aborted => {
                abandon_since(TOP_SUBTRANSACTION);
                apply::transaction_ended();
                on_commit::transaction_ended(false);
                stats::release_progress_entries();
            }
        }
    }

    fn apply_function_starts() {
        apply::enter_user_code();
    }

    fn apply_function_ends() {
        apply::leave_user_code();
    }
}

fn abandon_since(subtransaction: u32) {
    am::discard_since(subtransaction);
    pending::forget_since(subtransaction);
    tableam::stop_posing_since(subtransaction);
    copy::forget_unseen();
    create_as::forget_late_announcement();
}

impl AccessMethod for Bulkheap {
    #[inline]
    fn insert(
        table: Relation<'_>,
        row: &mut Slot<'_>,
        options: InsertOptions,
        is_bulk: bool,
    ) -> bool {
        on_commit::mark_written(table);
        if is_bulk {
            am::offer(table, row, options).unwrap_or_else(|| first_bulk_row(table, row, options))
        } else if apply::is_applying() {
            apply::insert(table, row, options)
        } else {
            am::flush(table);
            false
        }
    }

    fn insert_many(table: Relation<'_>, rows: &mut [Slot<'_>], options: InsertOptions) -> bool {
        on_commit::mark_written(table);
        copy::insert_batch(table, rows, options)
    }

    fn finish_bulk_insert(table: Relation<'_>) {
        am::finish(table);
        copy::finish_bulk_insert();
    }

    fn before_access(table: Relation<'_>) {
        am::flush(table);
    }
}

/// A COPY that inserts row by row passes the same arguments as CREATE TABLE AS, yet needs each
/// position at once. So rows are held only for a caller that shows itself in some other way.
fn first_bulk_row(table: Relation<'_>, row: &mut Slot<'_>, options: InsertOptions) -> bool {
    if !utility::is_caller_copy()
        && (rewrite::begin_if_rewriting(table, options)
            || create_as::begin_if_explained_unseen(table, options))
    {
        am::offer(table, row, options) == Some(true)
    } else {
        copy::count_single_row(table);
        false
    }
}
