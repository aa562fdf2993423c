//! The psql scripts in `tests/repros`, each of which must print what it prints on stock.

use std::fs::File;

use harness::Cluster;

use crate::fixtures::LOGICAL;

/// `proof` holds for one of the loads in `bulkheap.history`, and shows that we took part.
fn check(script: &str, proof: &str) {
    let run = |cluster: &Cluster, database: &str, options: &str| {
        let path = format!("{}/repros/{script}.sql", env!("CARGO_MANIFEST_DIR"));
        let mut psql = cluster.tool("psql");
        psql.args(["--no-psqlrc", "--dbname", database]).env("PGOPTIONS", options);
        let output = psql.stdin(File::open(path).unwrap()).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap())
    };
    let stock = run(&Cluster::start(&[LOGICAL]), "postgres", "");
    let cluster = Cluster::preloaded(&[LOGICAL]);
    for (database, options) in [
        ("by_method", "-c default_table_access_method=bulkheap"),
        ("all_tables", "-c bulkheap.tables=all"),
    ] {
        cluster.connect().run(&format!("CREATE DATABASE {database}"));
        let mut session = cluster.connect_to(database);
        session.run("CREATE EXTENSION bulkheap");
        assert_eq!(run(&cluster, database, options), stock, "{options}");
        let loads = format!(
            "SELECT count(*) FROM bulkheap.history WHERE datname = '{database}' AND {proof}"
        );
        assert!(session.number(&loads) > 0, "{}", session.text("TABLE bulkheap.history"));
    }
}

macro_rules! repros {
    ($($name:ident: $proof:literal,)*) => {$(
        #[test]
        fn $name() {
            check(&stringify!($name).replace('_', "-"), $proof);
        }
    )*};
}

repros! {
    copy_details: "table_name = 'p' AND parsed_rows > 0",
    decoding_order: "table_name = 'outbox' AND reason ~ 'short runs'",
    on_commit: "table_name = 'p'",
    parent_partitions: "table_name = 'child' AND batched_foreign_keys = 1",
    partition_bounds: "table_name = 'sales_2024' AND writer = 'pages'",
    plain_key: "table_name = 't' AND writer = 'pages'",
    stable_handler: "table_name = 'category' AND reason ~ 'subtransaction: parent_id'",
    update_growth: "command = 'UPDATE' AND batched_indexes = 2",
    workers_brin: "table_name = 'filled' AND workers > 0",
    workers_order: "table_name = 'u' AND workers > 0",
    workers_order_by: "table_name = 'old' AND pages > 0",
    workers_sample: "table_name = 'subset' AND pages > 0",
    workers_setting: "table_name = 't1' AND pages > 0",
}
