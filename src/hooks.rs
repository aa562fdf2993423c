//! Where each of the server's calls goes.

use std::rc::Rc;

use crate::am::held::{self, Held};
use crate::backend::{self, Hold};
use crate::commands::{apply, copy, create_as, explain, modify, rewrite, unpublished};
use crate::exec::pending;
use crate::parallel::{self, planning, subcommits};
use crate::pg::access::tableam::{AccessMethod, PosingAsHeap};
use crate::pg::access::xact::TOP_SUBTRANSACTION;
use crate::pg::commands::copy_trap::UtilityCall;
use crate::pg::executor::query_desc::QueryDesc;
use crate::pg::nodes::insert_query::InsertQuery;
use crate::pg::nodes::planner::{FinalStage, SourceId};
use crate::pg::nodes::tree::Node;
use crate::pg::nodes::utility::{self, AnyUtilityStmt, UtilityStmt};
use crate::pg::sys::hooks::{Hooks, TransactionEvent};
use crate::pg::sys::session;
use crate::pg::{InsertOptions, Oid, Relation, Slot};
use crate::stats::{self, history::Outcome};
use crate::{am, fallback, on_commit};

pub struct Bulkheap;

impl Hooks for Bulkheap {
    #[inline]
    fn watches_readers() -> bool {
        pending::is_watching()
    }

    fn before_query(query: QueryDesc<'_>) {
        pending::before_query(query);
    }

    fn before_utility(statement: AnyUtilityStmt<'_>) {
        pending::before_utility(statement);
    }

    fn watches_function(function: Oid) -> bool {
        fallback::catching_function(function).is_some()
    }

    fn before_function(function: Oid) {
        pending::before_function(function);
    }

    fn executor_run(query: QueryDesc<'_>, is_limited: bool, run: &mut dyn FnMut()) {
        if query.is_workers_part() {
            return parallel::around_workers_part(query, run);
        }
        let _inside_apply = session::is_apply_worker().then(|| {
            apply::enter_user_code();
            scopeguard::guard((), |()| apply::leave_user_code())
        });
        on_commit::around_query(query, &mut || {
            modify::run(query, is_limited, &mut || {
                if query.fills_table() { create_as::run(query, run) } else { run() }
            })
        });
    }

    fn explained_query_started(query: QueryDesc<'_>, will_run: bool) {
        explain::query_started(query, will_run);
    }

    #[inline]
    fn watches_finish() -> bool {
        unpublished::exists()
    }

    fn executor_finish(query: QueryDesc<'_>, run: &mut dyn FnMut()) {
        if query.has_modifying_cte() {
            on_commit::around_query(query, &mut || modify::finish(query, run));
        } else {
            run();
        }
        unpublished::publish(query);
    }

    fn utility(statement: UtilityStmt<'_>, call: UtilityCall, run: &mut dyn FnMut()) {
        on_commit::around_utility(statement, &mut || {
            create_as::around_utility(statement, &mut || {
                rewrite::around_utility(statement, &mut || {
                    copy::around_utility(statement, call, run)
                })
            });
        });
    }

    fn outer_copy(statement: UtilityStmt<'_>, call: UtilityCall, run: &mut dyn FnMut()) {
        copy::around_other_hooks(statement, call, run);
    }

    #[inline]
    fn watches_permissions() -> bool {
        copy::is_running()
    }

    fn write_permitted(table: Relation<'_>) {
        copy::write_permitted(table);
    }

    fn watches_planner() -> bool {
        planning::watches_planner()
    }

    fn planner(source: SourceId, query: Option<Node<'_>>, run: &mut dyn FnMut()) {
        planning::around_planner(source, query, run);
    }

    fn insert_planner(query: InsertQuery<'_>, run: &mut dyn FnMut()) {
        planning::around_insert(query, run);
    }

    fn plans_workers() -> bool {
        planning::plans_workers()
    }

    fn table_found(table: Oid) -> Option<bool> {
        planning::table_found(table)
    }

    fn final_paths(stage: FinalStage<'_>) {
        planning::add_path(stage);
    }

    fn relation_created(relation: Oid) {
        on_commit::relation_created(relation);
        rewrite::relation_created::<Self>(relation);
    }

    fn relation_dropped(relation: Oid) {
        rewrite::relation_dropped(relation);
    }

    fn relation_changed(relation: Option<Oid>) {
        backend::all::<PosingAsHeap>().iter().for_each(|table| table.renew());
        am::verify::relation_changed();
        rewrite::relation_changed();
        copy::relation_changed();
        fallback::parallel_insert::forget_tables();
        on_commit::relation_changed(relation);
    }

    fn transaction(event: TransactionEvent) {
        match event {
            TransactionEvent::PreCommit => {
                held::finish_since(TOP_SUBTRANSACTION);
                apply::report_other_changes();
                on_commit::pre_commit();
            }
            TransactionEvent::PrePrepare => {
                held::finish_since(TOP_SUBTRANSACTION);
                apply::report_other_changes();
            }
            TransactionEvent::SubtransactionPreCommit(id) => {
                held::finish_since(id);
                subcommits::pre_commit(id);
            }
            TransactionEvent::SubtransactionAborted(id) => {
                subcommits::aborted(id);
                end(id, Outcome::RolledBack);
            }
            TransactionEvent::Committed => {
                on_commit::committed();
                end(TOP_SUBTRANSACTION, Outcome::Committed);
            }
            TransactionEvent::Prepared => {
                on_commit::committed();
                end(TOP_SUBTRANSACTION, Outcome::Prepared);
            }
            TransactionEvent::Aborted => end(TOP_SUBTRANSACTION, Outcome::RolledBack),
        }
    }

    fn apply_function_starts() {
        apply::enter_user_code();
    }

    fn apply_function_ends() {
        apply::leave_user_code();
    }
}

#[inline]
fn end(subtransaction: u32, outcome: Outcome) {
    stats::settle(subtransaction, outcome);
    backend::end_since(subtransaction);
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
            let load = held::find(table, Some(options)).or_else(|| first_bulk_row(table, options));
            load.is_some_and(|load| load.insert(table, row))
        } else if session::is_apply_worker() {
            apply::insert(table, row, options)
        } else {
            held::before_access(table);
            false
        }
    }

    fn insert_many(table: Relation<'_>, rows: &mut [Slot<'_>], options: InsertOptions) -> bool {
        on_commit::mark_written(table);
        copy::insert_batch(table, rows, options)
    }

    fn finish_bulk_insert(table: Relation<'_>) {
        held::finish(table);
        rewrite::end_posing(table.oid());
        copy::finish_bulk_insert();
    }

    fn before_access(table: Relation<'_>) {
        held::before_access(table);
    }

    fn around_index_scan<T>(table: PosingAsHeap, scan: impl FnOnce() -> T) -> T {
        let _posing = Hold::new(table);
        scan()
    }
}

/// A COPY that inserts row by row passes the same arguments as CREATE TABLE AS, yet needs each
/// TID at once. So rows are held only for a caller that shows itself in some other way.
fn first_bulk_row(table: Relation<'_>, options: InsertOptions) -> Option<Rc<Held>> {
    let begin = || {
        rewrite::begin_if_rewriting(table, options)
            .or_else(|| create_as::begin_if_explained_unseen(table, options))
    };
    let load = (!utility::is_caller_copy()).then(begin).flatten();
    if load.is_none() {
        copy::count_single_row(table);
    }
    load
}
