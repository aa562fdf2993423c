//! One large transaction, applied by a second server.

use std::time::Duration;

use harness::{Cluster, Session};

use crate::measure::{Bench, Sample, Variant};
use crate::shape::Shape;

pub fn run(bench: &mut Bench<'_>, shape: Shape) {
    bench.prepare_source(shape);
    let subscriber = Bench::server(bench.options, &["shared_preload_libraries = bulkheap"]);
    // The publisher decodes the transaction in memory, and its sending is timed too.
    compare(bench, &subscriber, shape, "off", "4GB");
    // The worker spools the transaction first, so it has no publisher to wait for. That takes
    // enough rows to pass this much memory when decoded: fewer are sent as above.
    compare(bench, &subscriber, shape, "on", "64MB");
}

fn compare(
    bench: &mut Bench<'_>,
    subscriber: &Cluster,
    shape: Shape,
    streaming: &str,
    memory: &str,
) {
    let (title, rows) =
        (format!("Logical apply, streaming = {streaming}, {}", shape.title()), bench.options.rows);
    let variants = [Variant::stock("stock", ""), Variant::ours("pages", "")];
    bench.compare(title, rows, &variants, |bench, variant| {
        let (publisher, session) = (&mut bench.cluster.connect(), &mut subscriber.with_extension());
        let publisher_options = format!("options=''-c logical_decoding_work_mem={memory}''");
        publisher.run("CREATE TABLE t (LIKE source); CREATE PUBLICATION p FOR TABLE t");
        session.run(&format!(
            "CREATE TABLE t USING {} AS SELECT {} FROM generate_series(1, 0) AS n",
            variant.access_method,
            shape.columns()
        ));
        session.run(&format!(
            "CREATE SUBSCRIPTION s CONNECTION '{} {publisher_options}' PUBLICATION p
             WITH (enabled = false, copy_data = false, streaming = {streaming})",
            bench.cluster.connection_string("postgres")
        ));
        publisher.run("INSERT INTO t SELECT * FROM source");
        publisher.run("CHECKPOINT");
        session.run("CHECKPOINT");
        session.run("ALTER SUBSCRIPTION s ENABLE");

        // The clock starts at the first row, once the publisher has read the whole transaction.
        let wait_for = |session: &mut Session, condition: &str| {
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
