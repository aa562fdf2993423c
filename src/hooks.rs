//! Where each of the server's calls goes.

use std::rc::Rc;

use crate::am::held::{self, Held};

use crate::commands::{
    self, apply, cascades, copy, create_as, explain, index_build, modify, rewrite, unpublished,
};
use crate::exec::pending;
use crate::keys::{self, lent};
use crate::pg::access::build::{IndexBuild, Scanned};
use crate::pg::access::xact::TOP_SUBTRANSACTION;
use crate::pg::intercept::hooks::{Hooks, TransactionEvent};
use crate::pg::intercept::relcache;
use crate::pg::intercept::tableam::AccessMethod;
use crate::pg::intercept::values_list::ValuesList;
use crate::pg::intercept::write_plan::PlannedLoad;
use crate::pg::nodes::utility::{self, AnyUtilityStmt, Firing};
use crate::pg::{InsertOptions, Oid, QueryDesc, Relation, Slot, UtilityCall, UtilityStmt};
use crate::replication::Parcel;
use crate::stats::{self, deferred_checks, history::Outcome};
use crate::{backend, decide, on_commit, parallel};

pub struct Bulkheap;

impl Hooks for Bulkheap {
    type Screen = keys::Check;
    type ActionScreen = keys::Action;

    #[inline]
    fn watches_readers() -> bool {
        pending::is_watching()
            || lent::exists()
            || on_commit::has_missed_tables()
            || keys::Cascade::exists()
            || keys::action::is_listening()
    }

    fn before_query(query: QueryDesc<'_>) {
        on_commit::truncate_missed_tables();
        pending::before_query(query);
        keys::action::before_query(query);
    }

    fn updater_start(start: &mut dyn FnMut()) {
        lent::around_updater(start);
    }

    fn before_utility(statement: AnyUtilityStmt<'_>) {
        on_commit::truncate_missed_tables();
        pending::before_utility(statement);
        keys::Cascade::close_targets();
        lent::renew();
    }

    fn watches_function(function: Oid) -> bool {
        decide::needs_function_hook(function)
    }

    fn before_function(function: Oid) {
        pending::before_function(function);
    }

    fn before_messages() {
        pending::before_messages();
    }

    #[inline]
    fn watches_cost(cost: f64) -> bool {
        decide::workers::could_pay(cost)
    }

    fn before_planning(values: ValuesList) {
        modify::before_planning(values);
    }

    fn load_planned(load: PlannedLoad<'_>) {
        parallel::plan(load);
    }

    fn executor_run(query: QueryDesc<'_>, is_limited: bool, run: &mut dyn FnMut()) {
        around_writer(query, &mut || {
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
        unpublished::exists() || lent::exists() || deferred_checks::are_expected()
    }

    fn executor_finish(query: QueryDesc<'_>, run: &mut dyn FnMut()) {
        cascades::around_finish(query, &mut || {
            if query.has_modifying_cte() {
                around_writer(query, &mut || modify::finish(query, run));
            } else {
                run();
            }
        });
        unpublished::publish(query);
        lent::renew();
        deferred_checks::statement_ended(Firing::None);
    }

    fn after_utility(firing: Firing) {
        deferred_checks::statement_ended(firing);
    }

    fn utility(statement: UtilityStmt<'_>, call: UtilityCall, run: &mut dyn FnMut()) {
        on_commit::around_utility(statement, &mut || {
            commands::utility::around(statement, &mut || {
                copy::around_utility(statement, call, run)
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

    fn relation_created(relation: Oid) {
        on_commit::relation_created(relation);
        rewrite::relation_created::<Self>(relation);
    }

    fn relation_dropped(relation: Oid, was_lent: bool) {
        rewrite::relation_dropped(relation, was_lent);
    }

    fn index_build(build: &IndexBuild<'_>, stock: &mut dyn FnMut() -> Scanned) -> Scanned {
        index_build::run(build, stock)
    }

    fn database_dropped(database: Oid) {
        stats::forget_database(database);
    }

    fn relation_changed(relation: Option<Oid>) {
        copy::relation_changed();
        on_commit::relation_changed(relation);
    }

    fn transaction(event: TransactionEvent) {
        match event {
            TransactionEvent::PreCommit | TransactionEvent::PrePrepare => {
                deferred_checks::statement_ended(Firing::All);
                held::finish_since(TOP_SUBTRANSACTION);
                apply::transaction_ends();
                lent::take_back(true);
                if event == TransactionEvent::PreCommit {
                    on_commit::pre_commit();
                }
            }
            TransactionEvent::SubtransactionPreCommit(id) => held::finish_since(id),
            TransactionEvent::SubtransactionAborted(id) => abort(id),
            TransactionEvent::Committed => {
                on_commit::committed();
                end(TOP_SUBTRANSACTION, Outcome::Committed);
            }
            TransactionEvent::Prepared => {
                on_commit::committed();
                end(TOP_SUBTRANSACTION, Outcome::Prepared);
            }
            TransactionEvent::Aborted => abort(TOP_SUBTRANSACTION),
        }
    }

    fn parcel_arrived(parcel: Parcel) {
        apply::parcel_arrived(parcel);
    }
}

#[inline]
fn around_writer(query: QueryDesc<'_>, run: &mut dyn FnMut()) {
    if query.may_update() {
        lent::around_updater(run)
    } else {
        run()
    }
    on_commit::after_write();
}

fn abort(subtransaction: u32) {
    keys::aborted(subtransaction);
    apply::aborted(subtransaction);
    deferred_checks::aborted(subtransaction);
    on_commit::aborted();
    end(subtransaction, Outcome::RolledBack);
}

#[inline]
fn end(subtransaction: u32, outcome: Outcome) {
    stats::settle(subtransaction, outcome);
    backend::end_since(subtransaction);
    if subtransaction == TOP_SUBTRANSACTION {
        stats::after_transaction();
    }
}

impl AccessMethod for Bulkheap {
    #[inline]
    fn insert(
        table: Relation<'_>,
        row: &mut Slot<'_>,
        options: InsertOptions,
        is_bulk: bool,
    ) -> bool {
        if is_bulk {
            let load = held::find(table, options).or_else(|| first_bulk_row(table, options));
            load.is_some_and(|load| load.insert(table, row))
        } else {
            held::before_access(table);
            false
        }
    }

    fn insert_many(table: Relation<'_>, rows: &mut [Slot<'_>], options: InsertOptions) -> bool {
        copy::insert_batch(table, rows, options)
    }

    fn finish_bulk_insert(table: Relation<'_>) {
        held::finish(table);
        relcache::end_for_new_heap(table.oid());
        copy::finish_bulk_insert();
    }

    fn before_access(table: Relation<'_>) {
        held::before_access(table);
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
