//! The tables and files that the everyday workloads read.

use std::fmt::Display;
use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;

use harness::{Cluster, Session, succeed};
use tpchgen::csv::{self, LineItemCsv, OrderCsv};
use tpchgen::generators::{self, LineItemGenerator, OrderGenerator};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Dataset {
    /// TPC-H's, with `later`, whose orders all follow its own, and `overlapping`, half of each.
    Lineitem,
    Orders,
    /// With `earlier_events`.
    Events,
    Documents,
    /// No table, but `pg_dump`'s directory of all eight with their keys. It needs the first two.
    TpchDump,
}

const LINEITEM: &str = "orderkey bigint, partkey int, suppkey int, linenumber int,
    quantity numeric(15, 2), extendedprice numeric(15, 2), discount numeric(15, 2), tax numeric(15, 2),
    returnflag char(1), linestatus char(1), shipdate date, commitdate date, receiptdate date,
    shipinstruct char(25), shipmode char(10), comment varchar(44)";
const ORDERS: &str = "orderkey bigint, custkey int, orderstatus char(1), totalprice numeric(15, 2),
    orderdate date, orderpriority char(15), clerk char(15), shippriority int, comment varchar(79)";
/// The primary and foreign keys of TPC-H's specification, and three more indexes.
const TPCH_KEYS: &str = "ALTER TABLE region ADD PRIMARY KEY (regionkey);
    ALTER TABLE nation ADD PRIMARY KEY (nationkey), ADD FOREIGN KEY (regionkey) REFERENCES region;
    ALTER TABLE supplier ADD PRIMARY KEY (suppkey), ADD FOREIGN KEY (nationkey) REFERENCES nation;
    ALTER TABLE customer ADD PRIMARY KEY (custkey), ADD FOREIGN KEY (nationkey) REFERENCES nation;
    ALTER TABLE part ADD PRIMARY KEY (partkey);
    ALTER TABLE partsupp ADD PRIMARY KEY (partkey, suppkey), ADD FOREIGN KEY (partkey) REFERENCES part,
        ADD FOREIGN KEY (suppkey) REFERENCES supplier;
    ALTER TABLE orders ADD PRIMARY KEY (orderkey), ADD FOREIGN KEY (custkey) REFERENCES customer;
    ALTER TABLE lineitem ADD PRIMARY KEY (orderkey, linenumber), ADD FOREIGN KEY (orderkey) REFERENCES orders,
        ADD FOREIGN KEY (partkey, suppkey) REFERENCES partsupp;
    CREATE INDEX ON orders (custkey); CREATE INDEX ON lineitem (partkey); CREATE INDEX ON lineitem (shipdate)";
const AFTER_ORDERKEY: &str = "partkey, suppkey, linenumber, quantity, extendedprice, discount, tax,
    returnflag, linestatus, shipdate, commitdate, receiptdate, shipinstruct, shipmode, comment";

fn write_lines(path: &Path, lines: impl Iterator<Item = impl Display>) {
    let mut file = BufWriter::new(File::create(path).unwrap());
    lines.for_each(|line| writeln!(file, "{line}").unwrap());
    file.flush().unwrap();
}

impl Dataset {
    /// Makes its tables, frozen, and its files in the server's directory. Returns their names.
    pub fn create(
        self,
        session: &mut Session,
        cluster: &Cluster,
        scale: f64,
    ) -> &'static [&'static str] {
        let files = cluster.directory();
        let (tpch_scale, directory) =
            (0.25 * scale, files.display().to_string().replace('\'', "''"));
        let from_csv = |table: &str, columns: &str| {
            format!(
                "CREATE TABLE {table} ({columns}); COPY {table} FROM '{directory}/{table}.csv' CSV"
            )
        };
        let (sql, tables): (_, &[_]) = match self {
            Self::Lineitem => {
                let rows = LineItemGenerator::new(tpch_scale, 1, 1).into_iter();
                write_lines(&files.join("lineitem.csv"), rows.map(LineItemCsv::new));
                let last = "(SELECT max(orderkey) FROM lineitem)";
                let sql = format!(
                    "{};
                     CREATE TABLE later AS SELECT orderkey + {last} AS orderkey, {AFTER_ORDERKEY} FROM lineitem;
                     CREATE TABLE overlapping AS SELECT * FROM lineitem WHERE orderkey > {last} / 2
                         UNION ALL SELECT * FROM later WHERE orderkey <= {last} * 3 / 2;
                     COPY later TO '{directory}/later.csv' CSV",
                    from_csv("lineitem", LINEITEM)
                );
                (sql, &["lineitem", "later", "overlapping"])
            }
            Self::Orders => {
                let rows = OrderGenerator::new(tpch_scale, 1, 1).into_iter();
                write_lines(&files.join("orders.csv"), rows.map(OrderCsv::new));
                (from_csv("orders", ORDERS), &["orders"])
            }
            Self::TpchDump => {
                macro_rules! table {
                    ($name:literal, $rows:ident, $line:ident, $columns:literal) => {{
                        let rows = generators::$rows::new(tpch_scale, 1, 1).into_iter();
                        write_lines(&files.join(concat!($name, ".csv")), rows.map(csv::$line::new));
                        from_csv($name, $columns)
                    }};
                }
                let tables = [
                    table!("region", RegionGenerator, RegionCsv, "regionkey int, name char(25), comment varchar(152)"),
                    table!("nation", NationGenerator, NationCsv, "nationkey int, name char(25), regionkey int, comment varchar(152)"),
                    table!("supplier", SupplierGenerator, SupplierCsv, "suppkey int, name char(25), address varchar(40),
                        nationkey int, phone char(15), acctbal numeric(15, 2), comment varchar(101)"),
                    table!("customer", CustomerGenerator, CustomerCsv, "custkey int, name varchar(25), address varchar(40),
                        nationkey int, phone char(15), acctbal numeric(15, 2), mktsegment char(10), comment varchar(117)"),
                    table!("part", PartGenerator, PartCsv, "partkey int, name varchar(55), mfgr char(25), brand char(10),
                        type varchar(25), size int, container char(10), retailprice numeric(15, 2), comment varchar(23)"),
                    table!("partsupp", PartSuppGenerator, PartSuppCsv, "partkey int, suppkey int, availqty int,
                        supplycost numeric(15, 2), comment varchar(199)"),
                    from_csv("orders", ORDERS),
                    from_csv("lineitem", LINEITEM),
                ];
                session.run(&format!(
                    "CREATE SCHEMA tpch; SET search_path = tpch; {}; {TPCH_KEYS}; RESET search_path",
                    tables.join(";")
                ));
                succeed(cluster.tool("pg_dump").args([
                    "--schema=tpch",
                    "--format=directory",
                    "--file=dump",
                ]));
                ("DROP SCHEMA tpch CASCADE".into(), &[])
            }
            Self::Events => {
                let events = |from: &str| {
                    format!(
                        "SELECT gen_random_uuid() AS id, timestamptz '{from}' + n * interval '1.234567 seconds' AS at,
                            (random() * 100000)::int AS device, random() * 1000 AS value,
                            CASE WHEN random() < 0.7 THEN left(md5(n::text), 5 + n % 25) END AS note
                         FROM generate_series(1, {}) AS n",
                        (2e6 * scale) as u64
                    )
                };
                let sql = format!(
                    "CREATE TABLE earlier_events AS {}; CREATE TABLE events AS {};
                     COPY events TO '{directory}/events.txt'; COPY events TO '{directory}/events.bin' BINARY",
                    events("2023-01-01"),
                    events("2024-01-01")
                );
                (sql, &["events", "earlier_events"])
            }
            Self::Documents => {
                let sql = format!(
                    "CREATE TABLE documents AS SELECT n AS id, (SELECT jsonb_object_agg('field_' || k, md5(n || '.' || k))
                         FROM generate_series(1, 20 + n % 101) AS k) AS body FROM generate_series(1, {}) AS n",
                    (4e4 * scale) as u64
                );
                (sql, &["documents"])
            }
        };
        session.run(&sql);
        tables
            .iter()
            .for_each(|table| drop(session.run(&format!("VACUUM (FREEZE, ANALYZE) {table}"))));
        tables
    }
}
