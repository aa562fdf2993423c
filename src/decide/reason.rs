//! Why a load took a slower path, and what a user can do about it.

use strum::{EnumCount, FromRepr};

use crate::pg::ServerText;

macro_rules! kinds {
    ($($kind:ident: $text:literal $(=> $remedy:literal)?,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, EnumCount, FromRepr)]
        pub enum Kind {
            $($kind),*
        }

        impl Kind {
            /// Users group by these texts, so they never change.
            pub fn describe(self) -> &'static str {
                [$($text),*][self as usize]
            }

            /// Empty where the text names the setting to change, or where nothing could be changed without
            /// harm. None drops a key, weakens a constraint or keeps a trigger from firing. The test
            /// `remedies` follows each.
            fn remedy(self) -> &'static str {
                [$(concat!($(". ", $remedy, ".")?)),*][self as usize]
            }
        }
    };
}

kinds! {
    // Any command
    Disabled: "bulkheap.enabled is off",
    WriterSetting: "bulkheap.writer names a slower writer",
    FewRows: "no more rows than bulkheap.min_rows",
    SingleRow: "the statement wrote a single row"
        => "Send many rows in one statement, or use COPY",
    LargeRows: "some rows needed TOAST and were written one at a time"
        => "Load into a table with no free space, such as a new partition",
    VolatileFunction: "a volatile function could read the table or notice the delay"
        => "Call it in a statement of its own, and load the result",
    UnknownPlan: "the plan has a form that bulkheap cannot check",
    Catalog: "the table is a system or user catalog table"
        => "Reset user_catalog_table, if no decoding plugin reads the table",
    OtherAccessMethod: "the table is not stored as heap"
        => "Store the table as heap or bulkheap",
    NoStorage: "the table is a view or a foreign table"
        => "Write to the table that stores the rows",
    UncoveredPartition: "a partition is foreign or not covered by bulkheap.tables"
        => "Set bulkheap.tables to 'all', or load the other partitions by themselves",
    OtherExtension: "another extension ran the command",
    Inheritance: "a table inherits or is inherited from, so another extension could keep its rows",
    TableRead: "a function used the table while it was being loaded"
        => "Move that work to an AFTER trigger, or into the query",
    Subtransaction: "a function could use the table from a subtransaction"
        => "Have it use no table, or write it in PL/pgSQL with no EXCEPTION block",
    SmallBatches: "bulkheap.buffer_size is too small for this many partitions"
        => "Allow each partition 8 kB and eight rows, or sort the rows by partition",
    ShortRuns: "rows came in short runs, and had to keep their order among other writes"
        => "Sort the rows by partition, and give each write a statement of its own",
    SerialWrite: "a temporary table, a replication origin or temp_file_limit kept workers from writing"
        => "Load an unlogged or ordinary table, outside a replication origin",
    ConcurrentRefresh: "REFRESH CONCURRENTLY changes the view row by row"
        => "Leave out CONCURRENTLY, if readers of the view can wait",

    // INSERT, UPDATE, MERGE and DELETE
    Returning: "the statement has RETURNING"
        => "Return only the table's own columns, and fetch every row",
    OnConflict: "the statement has ON CONFLICT",
    RoutedTransitionTable: "the partitioned table has a trigger with a transition table",
    ModifyingCte: "a data-modifying CTE could see the table or reorder its triggers"
        => "Give each write a statement of its own",
    LateCheck: "a trigger's WHEN clause or a view's check option could notice the delay"
        => "Have it only compare values, and move the rest into a trigger",
    MergeOrder: "a key or a trigger needs a MERGE's inserts and changes in order"
        => "Insert the new rows in a statement of their own",
    MergeClauses: "a MERGE has a clause, a policy or a trigger that only the server can run",
    DeleteEstimate: "the planner expected the DELETE to have few rows"
        => "Analyze the tables that it reads",
    DeleteFunction: "an expression could notice that rows wait to be deleted"
        => "Compute it in a statement of its own, and delete by the result",
    DeleteOrder: "the statement locks or writes between the rows that it deletes",
    DeleteTrigger: "the table or a partition has a BEFORE ROW trigger for DELETE",

    // COPY
    CopySetting: "bulkheap.copy is off",
    CopyStatementTrigger: "COPY's table has a BEFORE STATEMENT trigger"
        => "COPY into a plain table, and INSERT from that",
    CopyFunction: "an expression could tell COPY's own batches from ours"
        => "COPY into a plain table, and INSERT from that",
    BeforeTrigger: "the table or a partition has a BEFORE ROW trigger"
        => "COPY into a plain table, and INSERT from that",
    CopyRowByRow: "COPY inserts row by row for a BEFORE trigger or a volatile expression",
    CopyNeedsTids: "COPY keeps its own batches for indexes, triggers or partitions",
    CopyLoadedLate: "the library was loaded during the COPY"
        => "Add bulkheap to shared_preload_libraries",
    AllSkipped: "COPY skipped every row, by its WHERE clause, ON_ERROR or a trigger",

    // Logical apply
    ApplyShortRuns: "a subscription's changes came in short runs of one kind for one table"
        => "Have the publisher write many rows to a table before it writes to the next",
    ApplyDelete: "logical apply does not batch deletes",
    ApplyChange: "a change needed the server's own steps, as for a conflict or a move to another partition",
    ApplyTrigger: "logical apply cannot batch into a table whose triggers fire",
    ApplyFunction: "logical apply calls a function that could use a table",
    ApplyDefault: "a subscription's partitioned table has a volatile default for a column of its own",
    ApplyIdentity: "logical apply finds a table's rows by no primary key or replica identity index",
    ApplyStreamed: "a streamed transaction is batched only from PostgreSQL 16, and with no temp_file_limit"
        => "Set the subscription's streaming option to off",
    ApplyFileSize: "batches of a streamed transaction would have made the worker's file larger"
        => "Set the subscription's streaming option to parallel or off",
    ApplyLoadedLate: "the library was loaded during the apply worker's transaction"
        => "Add bulkheap to shared_preload_libraries",

    // Indexes
    IndexSetting: "bulkheap.batch_indexes is off",
    IndexMethod: "an index is not a B-tree, or was built before PostgreSQL 12"
        => "For a new table, create the index after the load",
    IndexConstraint: "an index has an exclusion or deferrable constraint",
    IndexFunction: "an index compares its keys with a function that is not in C"
        => "For a new table, create the index after the load",
    IndexOrder: "an index could fail for a row before an unbatched one has seen it",
    IndexArbiter: "an index is an arbiter of ON CONFLICT"
        => "Use MERGE, if no other connection adds the same keys",
    IndexIdentity: "logical apply finds the rows that it updates through an index",
    IndexNewKey: "a unique index gets keys that must be checked at once",
    IndexOtherWriter: "another transaction was writing to a table with a unique key"
        => "Load while no other connection writes to the table",
    IndexReader: "an index calls a function that could read the table"
        => "Have the function compute its result from its arguments alone",

    // Index builds
    BuildSetting: "bulkheap.build_indexes is off",
    BuildKey: "an index has a key whose order bulkheap cannot guess",
    BuildElsewhere: "another extension keeps the table's rows",

    // Foreign keys
    KeySetting: "bulkheap.batch_foreign_keys is off",
    KeyLookup: "a foreign key needs a cast, a period or another collation"
        => "Give the columns of both tables the same type and collation",
    KeyParent: "another extension keeps the rows of a foreign key's parent",
    ChildElsewhere: "another extension keeps the rows of a foreign key's child",
    ChildStatement: "a foreign key's child has a rule or a statement trigger, which runs for each parent",
    ChildTrigger: "a foreign key's child has a BEFORE ROW trigger, or a WHEN clause or transition table that could tell",
    ChildIndex: "a foreign key's child has no B-tree that starts with the key"
        => "Create one on the key's columns",
    ChildOrder: "most parents had children that only the foreign key's own trigger could handle",
    ChildValues: "a foreign key's action must compute or convert values of its child",
    UncoveredChild: "a foreign key's child is not covered by bulkheap.tables"
        => "Set bulkheap.tables to 'all'",
}

/// Why rows took a slower path, with the name of the object at fault where that helps.
#[derive(Clone, Debug)]
pub struct Reason {
    pub kind: Kind,
    pub object: Option<ServerText>,
}

/// What every rule answers.
pub type Allowed = Result<(), Reason>;

impl Kind {
    pub fn because_of(self, object: impl Into<Option<ServerText>>) -> Reason {
        Reason { kind: self, object: object.into() }
    }

    pub(super) fn unless(self, holds: bool) -> Allowed {
        if holds { Ok(()) } else { Err(self.into()) }
    }

    pub(super) fn if_any(self, object: Option<ServerText>) -> Allowed {
        object.map_or(Ok(()), |object| Err(self.because_of(object)))
    }
}

impl Reason {
    /// What is at fault, and what would lift it.
    pub fn describe(&self) -> ServerText {
        let object = self.object.as_ref().map(|object| [b": ", &object.0[..]].concat());
        ServerText(
            [
                self.kind.describe().as_bytes(),
                &object.unwrap_or_default(),
                self.kind.remedy().as_bytes(),
            ]
            .concat(),
        )
    }
}

impl From<Kind> for Reason {
    fn from(kind: Kind) -> Self {
        Self { kind, object: None }
    }
}
