//! What a user can do about each reason.

use super::reason::Kind;

impl Kind {
    /// `None` where the reason names the setting to change.
    pub(super) fn remedy(self) -> Option<&'static str> {
        Some(match self {
            Self::Disabled
            | Self::WriterSetting
            | Self::FewRows
            | Self::IndexSetting
            | Self::KeySetting
            | Self::CopySetting => return None,
            Self::LargeRows => "Load into a table with no free space, such as a new partition",
            Self::VolatileFunction => {
                "Mark the function STABLE if it is, or call it in a statement of its own"
            }
            Self::UnknownPlan => "Store the query's result in a table, and load from that",
            Self::Catalog => "Reset user_catalog_table, if no decoding plugin reads the table",
            Self::Returning => "Return only the table's own columns, and fetch every row",
            Self::OnConflict | Self::OtherAccessMethod => "Store the table as heap or bulkheap",
            Self::BeforeTrigger => "Put the trigger on the partitioned table, or on no partition",
            Self::RoutedTransitionTable => "Load each partition by itself, or drop the trigger",
            Self::ModifyingCte => "Give each write a statement of its own",
            Self::UncoveredPartition => {
                "Set bulkheap.tables to 'all', or load the other partitions by themselves"
            }
            Self::SmallBatches => "Allow 8 kB for each partition, or sort the rows by partition",
            Self::SerialWrite => "Load an unlogged or ordinary table, outside a replication origin",
            Self::CopyRowByRow | Self::CopyNeedsTids => {
                "Preload bulkheap, or COPY into a plain table and INSERT from that"
            }
            Self::ApplyIndex => "Drop the table's indexes and VACUUM it, if no query needs them",
            Self::ApplyTrigger => "Have the trigger fire only on the origin",
            Self::ApplyParallel => "Set the subscription's streaming option to on or off",
            Self::ApplyLoadedLate => "Add bulkheap to shared_preload_libraries",
            Self::TableRead => "Move that work to an AFTER trigger, or into the query",
            Self::LateCheck => "Have it only compare values, and move the rest into a trigger",
            Self::IndexMethod => "Create the index after the load, or REINDEX an old B-tree",
            Self::IndexConstraint => "Add the constraint after the load, or make it NOT DEFERRABLE",
            Self::IndexFunction => "Create the index after the load, or use a built-in class",
            Self::IndexOrder => "Create the unbatched index again, so that it comes last",
            Self::KeyLookup => "Give the columns of both tables the same type and collation",
            Self::KeyParent => "Distribute both tables, or neither",
            Self::CopyStatementTrigger => "Do the trigger's work before the COPY, and drop it",
            Self::CopyFunction => "COPY into a plain table, and INSERT from that",
            Self::Subtransaction => {
                "Have it use no table, or write it in PL/pgSQL with no EXCEPTION block"
            }
            Self::IndexArbiter => "Use MERGE, if no other connection adds the same keys",
            Self::IndexNewKey => "Change and add keys in a statement of their own",
            Self::Delete => "TRUNCATE, or drop a partition, where all its rows go",
            Self::NoStorage => "Write to the table that stores the rows",
            Self::OtherExtension => "Preload bulkheap on the servers that store the rows",
            Self::ApplyOther => "Convert the table with bulkheap.adopt, if it only gets inserts",
            Self::MergeOrder => "Insert the new rows in a statement of their own",
            Self::ShortRuns => {
                "Sort the rows by partition, and give each write a statement of its own"
            }
            Self::IndexOtherWriter => "Load while no other connection writes to the table",
            Self::ApplyDecoded => "Convert all the subscription's tables with bulkheap.adopt",
            Self::IndexReader => "Have the function compute its result from its arguments alone",
        })
    }
}
