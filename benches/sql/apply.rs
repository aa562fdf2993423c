//! One large transaction, applied by a second server.

use std::time::Duration;

use crate::measure::{Bench, Sample, Variant};
use crate::shape::Shape;

pub fn run(bench: &mut Bench<'_>, shape: Shape) {
    bench.prepare_source(shape);
    let subscriber = Bench::server(bench.options, &["shared_preload_libraries = bulkheap"]);
    let rows = bench.options.rows;
    let variants = [Variant::stock("stock", ""), Variant::ours("pages", "")];
    bench.compare(format!("Logical apply, {}", shape.title()), rows, &variants, |bench, variant| {
        let (publisher, session) = (&mut bench.cluster.connect(), &mut subscriber.with_extension());
        // So that the publisher decodes the transaction in memory.
        let publisher_options = "options=''-c logical_decoding_work_mem=4GB''";
        publisher.run("CREATE TABLE t (LIKE source); CREATE PUBLICATION p FOR TABLE t");
        session.run(&format!(
            "CREATE TABLE t USING {} AS SELECT {} FROM generate_series(1, 0) AS n",
            variant.access_method,
            shape.columns()
        ));
        session.run(&format!(
            "CREATE SUBSCRIPTION s CONNECTION '{} {publisher_options}' PUBLICATION p
             WITH (enabled = false, copy_data = false, streaming = off)",
            bench.cluster.connection_string("postgres")
        ));
        publisher.run("INSERT INTO t SELECT * FROM source");
        publisher.run("CHECKPOINT");
        session.run("CHECKPOINT");
        session.run("ALTER SUBSCRIPTION s ENABLE");

        // The clock starts at the first row, once the publisher has read the whole transaction.
        let wait_for = |session: &mut harness::Session, condition: &str| {
            while session.text(&format!("SELECT {condition}")) != "t" {
                std::thread::sleep(Duration::from_millis(20));
            }
        };
        wait_for(session, "EXISTS (SELECT FROM pg_locks WHERE relation = 't'::regclass AND mode = 'RowExclusiveLock')");
        let sample = Sample::of(session, |session| {
            wait_for(session, "NOT EXISTS (SELECT FROM pg_locks WHERE relation = 't'::regclass AND mode = 'RowExclusiveLock')");
        });
        assert_eq!(session.number("SELECT count(*) FROM t"), rows.into());
        session.run("DROP SUBSCRIPTION s");
        session.run("DROP TABLE t");
        publisher.run("DROP PUBLICATION p; DROP TABLE t");
        sample
    });
}
