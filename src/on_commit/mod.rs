//! Truncating at commit only the ON COMMIT DELETE ROWS tables that may have been written.
//!
//! The server truncates every table on a private list. Just before it does, we take off the list
//! the tables that no write has marked, and put back those that one has. The server still does
//! the truncating, with its own checks and errors. Tables that we never saw created stay listed.

mod registry;

use std::cell::RefCell;

pub use registry::Counts;
use registry::{Gate, Registry};

use crate::pg::catalog::temp_tables;
use crate::pg::executor::query_desc::QueryDesc;
use crate::pg::nodes::utility::UtilityStmt;
use crate::pg::{Oid, Relation, ServerText};
use crate::settings;

thread_local! {
    static REGISTRY: RefCell<Registry> = RefCell::default();
    /// Apart from the registry, because invalidations arrive in the middle of catalog lookups.
    static CHANGED: RefCell<Changed> = const { RefCell::new(Changed::Unwatched) };
    /// The name of the table that the running command creates ON COMMIT DELETE ROWS.
    static CREATING: RefCell<Option<ServerText>> = const { RefCell::new(None) };
}

/// The relations whose catalog entries may have changed since we last looked.
enum Changed {
    /// There is no table to care about.
    Unwatched,
    Some(Vec<Oid>),
    All,
}

/// Past this, looking at every table is no slower than keeping the list.
const MAX_CHANGED: usize = 4096;

pub fn relation_changed(relation: Option<Oid>) {
    CHANGED.with_borrow_mut(|changed| match (&mut *changed, relation) {
        (Changed::Unwatched, _) => {}
        (Changed::Some(some), Some(relation)) if some.len() < MAX_CHANGED => some.push(relation),
        _ => *changed = Changed::All,
    });
}

#[inline]
fn is_watching() -> bool {
    CHANGED.with_borrow(|changed| !matches!(changed, Changed::Unwatched))
}

pub fn around_utility(statement: UtilityStmt<'_>, run: &mut dyn FnMut()) {
    let copied = is_watching().then(|| statement.copies_into()).flatten();
    let tables = copied.map(|name| temp_tables::with_partitions(&name)).unwrap_or_default();
    tables.iter().copied().for_each(mark);
    // A trigger or a function can attach further partitions, which changes their catalog entries.
    let changes_before = (!tables.is_empty()).then(|| CHANGED.replace(Changed::Some(Vec::new())));
    scopeguard::defer!(changes_before.into_iter().for_each(mark_changed_since));
    let outer = CREATING.replace(statement.creates_table_emptied_on_commit());
    let _restore = scopeguard::guard(outer, |outer| CREATING.set(outer));
    run();
}

/// Marks the relations that have changed since `earlier` was taken out, and puts that back.
fn mark_changed_since(earlier: Changed) {
    match CHANGED.replace(earlier) {
        Changed::Some(relations) => relations.into_iter().for_each(|relation| {
            mark(relation);
            relation_changed(Some(relation));
        }),
        _ => {
            REGISTRY.with_borrow_mut(Registry::mark_all);
            relation_changed(None);
        }
    }
}

pub fn relation_created(relation: Oid) {
    let expected = CREATING.with_borrow(Clone::clone);
    if expected.is_some() && temp_tables::name_of_new(relation) == expected {
        CREATING.set(None);
        if !is_watching() {
            CHANGED.set(Changed::Some(Vec::new()));
        }
        REGISTRY.with_borrow_mut(|registry| registry.add(relation));
    } else if is_watching() {
        // The OID of a table that is gone may come round again.
        REGISTRY.with_borrow_mut(|registry| registry.forget(relation));
    }
}

/// Marks what a query has written, whether or not it succeeds. No setting affects this.
#[inline]
pub fn around_query(query: QueryDesc<'_>, run: &mut dyn FnMut()) {
    scopeguard::defer! {
        if is_watching() {
            query.written_tables().for_each(mark_written);
        }
    }
    run();
}

#[inline]
pub fn mark_written(table: Relation<'_>) {
    if table.is_temporary() && is_watching() {
        mark(table.oid());
    }
}

fn mark(table: Oid) {
    REGISTRY.with_borrow_mut(|registry| registry.mark(table));
}

fn gate(tables: usize) -> Gate {
    let is_on = settings::ENABLED.get()
        && settings::on_commit_threshold().is_some_and(|from| tables >= from);
    is_on.then(|| settings::TABLES.get())
}

pub fn pre_commit() {
    if !is_watching() {
        return;
    }
    REGISTRY.with_borrow_mut(|registry| {
        registry.begin_commit();
        if temp_tables::were_accessed() {
            refresh(registry);
            registry.update_list(gate(registry.len()));
        }
    });
}

fn refresh(registry: &mut Registry) {
    match CHANGED.replace(Changed::Some(Vec::new())) {
        Changed::Some(some) => registry.suspect(some),
        _ => registry.suspect_all(),
    }
    registry.look_up_suspects();
}

pub fn transaction_ended(is_committed: bool) {
    if is_watching() {
        // A backend that is told to exit can get here from the middle of `pre_commit`.
        REGISTRY.with(|registry| {
            registry
                .try_borrow_mut()
                .map(|mut registry| registry.end_transaction(is_committed))
                .ok()
        });
    }
}

/// For the view.
pub fn counts() -> Counts {
    REGISTRY.with_borrow(Registry::counts)
}
