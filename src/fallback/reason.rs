//! Why a load took a slower path.

use strum::{EnumCount, FromRepr};

use crate::pg::ServerText;

/// Private, so that no other module can decide on a reason.
#[derive(Clone, Copy, PartialEq, Eq, EnumCount, FromRepr)]
pub(super) enum Kind {
    Disabled,
    WriterSetting,
    FewRows,
    LargeRows,
    VolatileFunction,
    UnknownPlan,
    Catalog,
    Returning,
    OnConflict,
    BeforeTrigger,
    RoutedTransitionTable,
    ModifyingCte,
    UncoveredPartition,
    SmallBatches,
    SerialWrite,
    CopyRowByRow,
    CopyNeedsTids,
    ApplyIndex,
    ApplyTrigger,
    ApplyParallel,
    ApplyLoadedLate,
    TableRead,
    LateCheck,
    IndexSetting,
    IndexMethod,
    IndexConstraint,
    IndexFunction,
    IndexOrder,
    KeySetting,
    KeyLookup,
    OtherAccessMethod,
    CopySetting,
    CopyStatementTrigger,
    CopyFunction,
    Subtransaction,
    IndexArbiter,
    IndexNewKey,
    Delete,
    NoStorage,
    OtherExtension,
    ApplyOther,
    MergeOrder,
    KeyParent,
    ShortRuns,
    IndexOtherWriter,
    ApplyDecoded,
    IndexReader,
}

impl Kind {
    /// Users group by these texts, so they never change.
    fn describe(self) -> &'static str {
        match self {
            Self::Disabled => "bulkheap.enabled is off",
            Self::WriterSetting => "bulkheap.writer names a slower writer",
            Self::FewRows => "no more rows than bulkheap.min_rows",
            Self::LargeRows => "some rows needed TOAST and were written one at a time",
            Self::VolatileFunction => {
                "a volatile function could read the table or notice the delay"
            }
            Self::UnknownPlan => "the plan has a form that bulkheap cannot check",
            Self::Catalog => "the table is a system or user catalog table",
            Self::Returning => "the statement has RETURNING",
            Self::OnConflict => "the statement has ON CONFLICT",
            Self::BeforeTrigger => "the table or a partition has a BEFORE ROW trigger",
            Self::RoutedTransitionTable => {
                "the partitioned table has a trigger with a transition table"
            }
            Self::ModifyingCte => {
                "a data-modifying CTE could see the table or reorder its triggers"
            }
            Self::UncoveredPartition => "a partition is foreign or not covered by bulkheap.tables",
            Self::SmallBatches => "bulkheap.buffer_size is too small for this many partitions",
            Self::SerialWrite => {
                "a temporary table, a replication origin or temp_file_limit kept workers from writing"
            }
            Self::CopyRowByRow => {
                "COPY inserts row by row for a BEFORE trigger or a volatile expression"
            }
            Self::CopyNeedsTids => "COPY keeps its own batches for indexes, triggers or partitions",
            Self::ApplyIndex => "logical apply cannot batch into a table with an index",
            Self::ApplyTrigger => "logical apply cannot batch into a table whose triggers fire",
            Self::ApplyParallel => "a parallel apply worker cannot batch",
            Self::ApplyLoadedLate => "the library was loaded during the apply worker's transaction",
            Self::TableRead => "a function used the table while it was being loaded",
            Self::IndexSetting => "bulkheap.batch_indexes is off",
            Self::IndexMethod => "an index is not a B-tree, or was built before PostgreSQL 12",
            Self::IndexConstraint => "an index has an exclusion or deferrable constraint",
            Self::IndexFunction => "an index compares its keys with a function that is not in C",
            Self::IndexOrder => "an index could fail for a row before an unbatched one has seen it",
            Self::KeySetting => "bulkheap.batch_foreign_keys is off",
            Self::KeyLookup => "a foreign key needs a cast, a period or another collation",
            Self::KeyParent => "another extension keeps the rows of a foreign key's parent",
            Self::OtherAccessMethod => "the table is not stored as heap",
            Self::CopySetting => "bulkheap.copy is off",
            Self::CopyStatementTrigger => "COPY's table has a BEFORE STATEMENT trigger",
            Self::CopyFunction => "an expression could tell COPY's own batches from ours",
            Self::Subtransaction => "a function could use the table from a subtransaction",
            Self::IndexArbiter => "an index is an arbiter of ON CONFLICT",
            Self::IndexNewKey => "a unique index gets keys that must be checked at once",
            Self::LateCheck => {
                "a trigger's WHEN clause or a view's check option could notice the delay"
            }
            Self::Delete => "DELETE is not batched",
            Self::NoStorage => "the table is a view or a foreign table",
            Self::OtherExtension => "another extension ran the command",
            Self::ApplyOther => "logical apply batches only inserts into tables USING bulkheap",
            Self::MergeOrder => "a key or a trigger needs a MERGE's inserts and changes in order",
            Self::ShortRuns => {
                "rows came in short runs, and had to keep their order among other writes"
            }
            Self::IndexOtherWriter => {
                "another transaction was writing to a table with a unique key"
            }
            Self::ApplyDecoded => {
                "logical apply could reorder a decoded table's changes among others"
            }
            Self::IndexReader => "an index calls a function that could read the table",
        }
    }

    pub fn because_of(self, object: impl Into<Option<ServerText>>) -> Reason {
        Reason { kind: self, object: object.into() }
    }
}

/// Why rows took a slower path, with the name of the object at fault where that helps.
#[derive(Clone)]
pub struct Reason {
    pub(super) kind: Kind,
    pub(super) object: Option<ServerText>,
}

impl Reason {
    /// How many kinds there are.
    pub const KINDS: usize = Kind::COUNT;

    /// Below [`Self::KINDS`], and the same for reasons that differ only in their object.
    pub fn number(&self) -> usize {
        self.kind as usize
    }

    /// What all reasons of this [number](Self::number) say.
    pub fn describe_number(number: usize) -> Option<&'static str> {
        Kind::from_repr(number).map(Kind::describe)
    }

    /// The inverse of [`Self::number`] and [`Self::object`].
    pub fn of_parts(number: usize, object: Option<ServerText>) -> Option<Self> {
        Some(Kind::from_repr(number)?.because_of(object))
    }

    pub fn object(&self) -> Option<&ServerText> {
        self.object.as_ref()
    }

    /// What is at fault, and what would lift it.
    pub fn describe(&self) -> ServerText {
        let mut text = self.kind.describe().as_bytes().to_vec();
        self.object.iter().for_each(|object| text.extend([b": ", &object.0[..]].concat()));
        self.kind.remedy().iter().for_each(|remedy| text.extend(format!(". {remedy}.").bytes()));
        ServerText(text)
    }
}

impl From<Kind> for Reason {
    fn from(kind: Kind) -> Self {
        Self { kind, object: None }
    }
}
