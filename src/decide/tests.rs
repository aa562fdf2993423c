//! The rules, on facts that no server has given.

use super::indexes::{IndexFacts, built, timings};
use super::order::{Claims, Order, RowSteps};
use super::statement::Form;
use super::{Allowed, Kind, Verdict, pace};
use crate::index::Timing::{self, AfterMerge, AtOnce, Merged};
use crate::modify::{Totals, WriterId};
use crate::pg::ServerText;
use crate::pg::executor::modify_table::Operation::{self, *};

fn refusal(allowed: Allowed) -> Option<Kind> {
    allowed.err().map(|reason| reason.kind)
}

fn form(operation: Operation) -> Form {
    let (may_insert, may_update) =
        (matches!(operation, Insert | Merge), !matches!(operation, Insert | Delete));
    Form {
        operation,
        target: Ok(()),
        has_returning: false,
        ends_early: false,
        transition_table: Ok(()),
        may_insert,
        may_update,
    }
}

#[test]
fn a_statement_needs_a_writer() {
    for operation in [Insert, Upsert, Update, Merge, Delete] {
        assert_eq!(refusal(form(operation).allowed()), None);
        let disabled = Form { target: Err(Kind::Disabled.into()), ..form(operation) };
        assert_eq!(refusal(disabled.allowed()), Some(Kind::Disabled));
    }
}

#[test]
fn rows_that_must_be_returned_at_once_do_not_wait_though_a_merges_entries_do() {
    let returning =
        |operation, ends_early| Form { has_returning: true, ends_early, ..form(operation) };
    assert_eq!(refusal(returning(Insert, false).allowed()), None);
    assert_eq!(refusal(returning(Insert, true).allowed()), Some(Kind::Returning));
    assert_eq!(
        [false, true].map(|it| refusal(returning(Delete, it).allowed())),
        [None, Some(Kind::Returning)]
    );
    let merge = returning(Merge, false);
    assert_eq!([merge.allowed(), merge.inserts()].map(refusal), [None, Some(Kind::Returning)]);
}

/// One index for each word. Its letters stand for a unique key, a deferrable one, an expression, a value
/// of variable length, and another access method.
fn indexes(words: &str) -> Vec<IndexFacts> {
    let describe = |(word, oid): (&str, u32)| IndexFacts {
        oid: oid.into(),
        name: ServerText(word.into()),
        obstacle: Kind::IndexMethod.unless(!word.contains(['m', 'd'])),
        claims_keys: word.contains('u'),
        is_deferrable: word.contains('d'),
        checks_values: word.contains(['u', 'd', 'e']),
        has_variable_length: word.contains('v'),
        kept: None,
        is_direct: false,
    };
    words.split(' ').zip(0..).map(describe).collect()
}

#[test]
fn no_index_that_could_refuse_a_row_gets_it_before_an_earlier_one() {
    let at_once = Some(Kind::IndexOtherWriter);
    let cases: [(_, _, &[Timing], _); 8] = [
        ("u - e", None, &[Merged, Merged, Merged], None),
        ("me u -", None, &[AfterMerge, AfterMerge, Merged], Some(Kind::IndexMethod)),
        ("u me", None, &[Merged, AfterMerge], Some(Kind::IndexMethod)),
        ("mv u", None, &[AfterMerge, Merged], Some(Kind::IndexMethod)),
        ("e - u e", at_once, &[AtOnce, Merged, AtOnce, Merged], at_once),
        ("d u v", at_once, &[AfterMerge, AtOnce, AfterMerge], Some(Kind::IndexMethod)),
        ("mv u -", at_once, &[AtOnce, AtOnce, Merged], at_once),
        ("- v", at_once, &[Merged, Merged], None),
    ];
    for (words, at_once, expected, kind) in cases {
        let (timings, reason) = timings(&Vec::from_iter(&indexes(words)), at_once);
        assert_eq!((&timings[..], reason.map(|it| it.kind)), (expected, kind), "{words}");
    }
}

#[test]
fn an_index_that_could_refuse_a_row_is_built_only_if_nothing_after_it_could() {
    let built = |words, left_out: u32, has_later_check| {
        let built = built(&indexes(words), |it| it != left_out.into(), has_later_check);
        Vec::from_iter(built.into_iter().rev().map(u32::from))
    };
    assert_eq!(built("u v u", 9, false), [0, 1, 2]);
    assert_eq!(built("u - e u", 2, false), [1, 3]);
    assert_eq!(built("u - u", 1, false), [0, 2]);
    assert_eq!(built("u - v", 9, true), [1]);
}

#[test]
fn rows_wait_only_as_far_as_nobody_could_tell() {
    let (late, keys) = (Claims::default(), RowSteps { has_keys: true, ..RowSteps::default() });
    let at_once = Claims { at_once: Some(Kind::IndexOtherWriter.into()), is_overtaken: false };
    let decoded = RowSteps { is_decoded: true, ..RowSteps::default() };
    assert_eq!(keys.order(&late, || true), Order::Any);
    assert_eq!(keys.order(&at_once, || false), Order::Runs);
    assert_eq!(keys.order(&at_once, || true), Order::EachRow);
    assert_eq!(decoded.order(&late, || true), Order::Runs);
    assert_eq!(RowSteps { is_interleaved: true, ..decoded }.order(&late, || false), Order::EachRow);

    let triggers = RowSteps { has_triggers: true, ..RowSteps::default() };
    assert!(
        keys.hold_up_changes(&late, Order::Any, true)
            && !keys.hold_up_changes(&at_once, Order::Runs, true)
    );
    assert!(
        triggers.hold_up_changes(&late, Order::Any, false)
            && !triggers.hold_up_changes(&late, Order::Runs, true)
    );
}

#[test]
fn a_load_is_judged_by_its_flushes_and_its_single_rows() {
    assert_eq!(
        [(1000, 0), (3000, 8000), (3001, 8000)].map(|it| pace::flushes(it.0, it.1).is_ok()),
        [true, true, false]
    );
    assert_eq!([300, 301].map(|single| pace::runs_so_far(single, 400).is_ok()), [true, false]);
    let large = Totals { single_rows: 1, ..Totals::default() };
    let reasons = [WriterId::SINGLE, WriterId::PAGES, WriterId::MULTI]
        .map(|it| refusal(pace::totals(it, large)));
    assert_eq!(reasons, [Some(Kind::FewRows), Some(Kind::LargeRows), None]);
}

#[test]
fn a_verdict_keeps_the_first_reason_and_the_fastest_writer() {
    let mut verdict = Verdict::from(Kind::Catalog.because_of(ServerText(b"t".into())));
    for writer in [WriterId::PAGES, WriterId::MULTI] {
        verdict.add(Verdict { writer: Some(writer), ..Kind::FewRows.because_of(None).into() });
    }
    assert!(verdict.writer() == WriterId::PAGES);
    let text = String::from_utf8(verdict.reason.unwrap().describe().0).unwrap();
    assert!(
        text.starts_with(
            "the table is a system or user catalog table: t. Reset user_catalog_table"
        )
    );
}
