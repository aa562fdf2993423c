//! When each index gets its entries.

use super::code::inert::is_inert;
use super::code::search::Search;
use super::{Allowed, Kind, Reason, Role, TableDecision, why_no_writer};
use crate::index::{self, Spool, Timing, Unfit};
use crate::pg::{
    Events, Format, Oid, OpenIndex, Operation, Relation, ResultRelInfo, ServerText, Slot,
    VarlenaColumns, catalog,
};
use crate::settings;

/// Below this, a build's fixed cost and its second pass over the first rows eat the gain.
pub const MIN_ROWS_TO_BUILD: u64 = 10_000;
/// A build of fewer rows takes only milliseconds.
const MIN_ROWS_TO_MERGE: f64 = 100_000.0;

pub(super) struct IndexFacts {
    pub oid: Oid,
    pub name: ServerText,
    /// Whether its entries can be merged, if no other index stands in the way.
    pub obstacle: Allowed,
    pub claims_keys: bool,
    pub is_deferrable: bool,
    /// It has a constraint or an expression, and so may refuse any row.
    pub checks_values: bool,
    pub has_variable_length: bool,
    /// For a unique index of changed rows: only a new version that keeps these columns may wait.
    pub kept: Option<Vec<usize>>,
    /// For such an index: we may insert the entries that do not wait.
    pub is_direct: bool,
}

impl IndexFacts {
    /// For those that take entries, in their order.
    pub fn of_all(result: ResultRelInfo<'_>, role: Role) -> Vec<Self> {
        let arbiters = Vec::from_iter(result.arbiters().filter(|_| role == Role::Change));
        // Its conflict kills a speculative row with no sign to us.
        let exclusion = arbiters.iter().find(|it| it.is_exclusion()).map(|it| it.name());
        let is_searched = role == Role::Apply && result.node.operation() == Operation::Update;
        let identity = is_searched.then(|| result.identity_index()).flatten().map(OpenIndex::oid);
        let describe = |index: OpenIndex<'_>| {
            let mut obstacle = Kind::IndexConstraint
                .if_any(exclusion.clone())
                .and_then(|()| can_be_merged(index, result.table()));
            let (mut kept, is_direct) =
                (None, obstacle.is_ok() && role != Role::Insert && index.is_unique());
            if is_direct {
                // While an index is being built, the old version may lack its entry.
                let is_sure = index.is_valid()
                    && Search::expressions(index.expressions()).all(|it| is_inert(&it));
                kept = index.key_columns().filter(|_| is_sure);
                obstacle = match arbiters.iter().any(|it| it.oid() == index.oid()) {
                    true => Err(Kind::IndexArbiter.because_of(index.name())),
                    false if identity == Some(index.oid()) => {
                        Err(Kind::IndexIdentity.because_of(index.name()))
                    }
                    false => Kind::IndexNewKey.if_any(kept.is_none().then(|| index.name())),
                };
            }
            Self {
                oid: index.oid(),
                name: index.name(),
                obstacle,
                claims_keys: index.claims_keys(),
                is_deferrable: index.is_deferrable(),
                checks_values: index.checks_values(),
                has_variable_length: index.has_variable_length(),
                kept,
                is_direct,
            }
        };
        result.indexes().filter(|index| index.is_ready()).map(describe).collect()
    }

    fn can_fail(&self) -> bool {
        self.checks_values || self.has_variable_length
    }
}

fn can_be_merged(index: OpenIndex<'_>, table: Relation<'_>) -> Allowed {
    Kind::IndexSetting.unless(settings::BATCH_INDEXES.get())?;
    if table.format() == Format::Other {
        return Err(why_no_writer(table));
    }
    Kind::IndexConstraint
        .if_any((index.is_exclusion() || index.is_deferrable()).then(|| index.name()))?;
    match index::begin(index, table) {
        Ok(_) => Ok(()),
        Err(Unfit::Method) => Err(Kind::IndexMethod.because_of(index.name())),
        Err(Unfit::Function) => Err(Kind::IndexFunction.because_of(index.name())),
    }
}

/// The rule for the order of errors: a row that two indexes refuse must be reported for the first. So
/// the `later` of two may not get a row before the `earlier`, if both could refuse it.
///
/// An unbatched index does not count for a value that is too long. Otherwise no B-tree that follows a
/// GIN index could be merged.
fn overtakes(later: (&IndexFacts, Timing), earlier: (&IndexFacts, Timing)) -> bool {
    let could_refuse = if earlier.1 == Timing::AfterMerge {
        earlier.0.checks_values
    } else {
        earlier.0.can_fail()
    };
    later.1 < earlier.1 && could_refuse && later.0.can_fail()
}

/// Also returns why the first of those that are not merged is not. `at_once` is why keys are claimed
/// as each row is stored, if they are.
pub(super) fn timings(
    indexes: &[&IndexFacts],
    at_once: Option<Kind>,
) -> (Vec<Timing>, Option<Reason>) {
    let (mut timings, mut first_reason) = (Vec::new(), None);
    for (place, &index) in indexes.iter().enumerate() {
        let wished = if index.obstacle.is_ok() { Timing::Merged } else { Timing::AfterMerge };
        let precedes_claim = !index.is_deferrable
            && index.can_fail()
            && indexes[place..].iter().any(|later| later.claims_keys);
        let mut earlier = indexes.iter().copied().zip(timings.iter().copied());
        let (timing, reason) = match at_once.filter(|_| precedes_claim) {
            Some(kind) => (Timing::AtOnce, Some(kind.because_of(index.name.clone()))),
            None if earlier.any(|earlier| overtakes((index, wished), earlier)) => {
                (Timing::AfterMerge, Some(Kind::IndexOrder.because_of(index.name.clone())))
            }
            None => (wished, index.obstacle.clone().err()),
        };
        timings.push(timing);
        first_reason = first_reason.or(reason);
    }
    (timings, first_reason)
}

/// Those among the candidates that can be built when the load ends. `has_later_check`: a WHEN clause
/// or a check option could refuse a row that every index has taken.
pub(super) fn built(
    indexes: &[IndexFacts],
    is_candidate: impl Fn(Oid) -> bool,
    has_later_check: bool,
) -> Vec<Oid> {
    let mut built = Vec::new();
    for (place, index) in indexes.iter().enumerate().rev() {
        let mut later = indexes[place + 1..].iter().filter(|later| !built.contains(&later.oid));
        let is_overtaken = (has_later_check && index.can_fail())
            || later.any(|later| overtakes((later, Timing::Merged), (index, Timing::Built)));
        built.extend((!is_overtaken && is_candidate(index.oid)).then_some(index.oid));
    }
    built
}

/// Whether no other transaction can use the table, and an abort would leave nothing but dead rows in
/// it. Ask before the first row is stored.
pub fn may_build_indexes(table: Relation<'_>) -> bool {
    table.may_have_indexes()
        && settings::DEFER_INDEXES.get()
        && table.is_plain_table()
        && table.format() != Format::Other
        && table.has_new_storage()
        && table.is_locked_exclusively()
        && table.block_count() == 0
}

/// A build runs as the table's owner with another `search_path`, so no expression may be in it. It
/// would also miss the compression that a value came with, if the table stores that plain.
fn can_be_built(index: OpenIndex<'_>, table: Relation<'_>) -> bool {
    !index.has_other_users()
        && !index.table_columns().into_iter().flatten().any(|column| table.stores_plain(column))
        && catalog::is_built_in(index.access_method())
        && index.is_valid()
        && !index.is_deferrable()
        && !index.is_exclusion()
        && index.expressions().next().is_none()
}

impl TableDecision {
    /// A spool for the new rows of the table, and why any of its ready indexes is not merged.
    pub fn spool_for_rows<'q>(
        &self,
        result: ResultRelInfo<'q>,
        at_once: Option<&Reason>,
    ) -> (Option<Spool<'q>>, Option<Reason>) {
        let is_ready =
            |facts: &&IndexFacts| result.indexes().any(|it| it.oid() == facts.oid && it.is_ready());
        let ready: Vec<_> = self.indexes.iter().filter(is_ready).collect();
        let (timings, reason) = timings(&ready, at_once.map(|reason| reason.kind));
        let timing_of = |oid| {
            ready.iter().position(|it| it.oid == oid).map_or(Timing::AfterMerge, |at| timings[at])
        };
        (timings.contains(&Timing::Merged).then(|| Spool::new(result.indexed(), timing_of)), reason)
    }

    /// A spool for the entries of changed rows. None of those can fail, so their order does not matter.
    pub fn spool_for_entries<'q>(&self, result: ResultRelInfo<'q>) -> Spool<'q> {
        let may_wait = |oid| self.indexes.iter().any(|it| it.oid == oid && it.obstacle.is_ok());
        Spool::new(
            result.indexed(),
            |oid| if may_wait(oid) { Timing::Merged } else { Timing::AtOnce },
        )
    }

    /// The columns that a changed row must keep, for its entry in a unique index to wait.
    pub fn kept_columns(&self, index: Oid) -> Option<Vec<usize>> {
        self.indexes.iter().find(|it| it.oid == index)?.kept.clone()
    }

    pub fn takes_keys_directly(&self, index: Oid) -> bool {
        self.indexes.iter().any(|it| it.oid == index && it.is_direct)
    }

    /// The indexes to build once the load ends, for a table that [may have that](may_build_indexes).
    ///
    /// Merging ascending keys only appends pages, with no sort and no second pass over the table. Any
    /// other index takes about as long either way, and a build leaves it smaller.
    pub fn indexes_to_build(
        &self,
        result: ResultRelInfo<'_>,
        is_ascending: impl Fn(Oid) -> bool,
    ) -> Vec<Oid> {
        let is_large = result.node.estimated_rows() >= MIN_ROWS_TO_MERGE;
        let is_candidate = |oid| {
            !(is_large && is_ascending(oid))
                && result.indexes().any(|it| it.oid() == oid && can_be_built(it, result.table()))
        };
        built(
            &self.indexes,
            is_candidate,
            result.has_check_options() || !result.when_clauses(Events::INSERT).is_empty(),
        )
    }
}

/// The indexed values whose form could decide whether a row is refused as too long.
///
/// Stock's entry has a value as it came. Ours has it as the table stores it, which may be
/// compressed where that was not, or the reverse.
pub struct LongKeys(VarlenaColumns);

impl LongKeys {
    /// Up to this, the values fit a B-tree in any form, with 32 columns of any other type.
    const MOST_BYTES: usize = 2000;

    pub fn of(result: ResultRelInfo<'_>) -> Self {
        let columns: Vec<_> = result.indexes().flat_map(OpenIndex::copied_columns).collect();
        Self(VarlenaColumns::among(result.table(), |column| columns.contains(&column)))
    }

    #[inline(always)]
    pub fn are_in(&self, row: &mut Slot<'_>) -> bool {
        !self.0.is_empty() && row.raw_size_of(&self.0) > Self::MOST_BYTES
    }
}
