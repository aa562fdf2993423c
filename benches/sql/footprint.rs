//! Table size after many loads.

use crate::measure::{Bench, Variant};

pub fn run(bench: &mut Bench<'_>) {
    let load = |rows: u32, value: &str| {
        format!("INSERT INTO t SELECT n, {value} FROM generate_series(1, {rows}) AS n")
    };
    let cycle = |value| {
        vec![
            load(100_000, value),
            "DELETE FROM t WHERE hashint4(id + (SELECT count(*) FROM t)::int) % 2 = 0".to_owned(),
            "VACUUM t".to_owned(),
        ]
    };
    let varied = "repeat('x', abs(hashint4(n)) % 200)";
    println!("\n{:<44}{:>12}{:>12}{:>8}", "Table size in pages", "stock", "bulkheap", "ratio");
    for (title, times, statements) in [
        ("300 loads of 1,500 rows", 300, vec![load(1500, "'x'")]),
        ("The same, 0 to 200 bytes of text", 300, vec![load(1500, varied)]),
        ("10 cycles of load, delete half, VACUUM", 10, cycle("'x'")),
        ("The same, 0 to 200 bytes of text", 10, cycle(varied)),
    ] {
        let [stock, ours] = [Variant::stock("", ""), Variant::ours("", "")].map(|variant| {
            let mut session = bench.session(&variant);
            session.run("CREATE TABLE t (id int, v text)");
            (0..times).flat_map(|_| &statements).for_each(|sql| drop(session.run(sql)));
            session.number("SELECT pg_relation_size('t') / 8192; DROP TABLE t")
        });
        println!("{title:<44}{stock:>12}{ours:>12}{:>8.3}", ours as f64 / stock as f64);
    }
}

/// Each key's index after a first load, and after more. The row number is `n`.
pub fn run_index_sizes(bench: &mut Bench<'_>) {
    let variants =
        [Variant::stock("stock", ""), Variant::ours("pages", "SET bulkheap.defer_indexes = off")];
    let ends = [20, 30, 45, 60, 80, 100].map(|percent| bench.options.rows / 1000 * percent);
    println!("\nIndex size against stock's, after loads up to {ends:?} rows");
    for (title, key) in [
        ("ascending", "n"),
        ("descending", "-n"),
        ("nearly ascending", "n * 10 + abs(hashint4(n)) % 2000"),
        ("random", "hashint4(n)"),
        ("random uuid", "md5(n::text)::uuid"),
        ("random text", "md5(n::text)"),
        ("ascending text", "n::text"),
        ("2 values", "hashint4(n) % 2 = 0"),
        ("100 values", "abs(hashint4(n)) % 100"),
        ("2,500 values", "abs(hashint4(n)) % 2500"),
        ("50,000 values", "abs(hashint4(n)) % 50000"),
        ("50 series", "abs(hashint4(n)) % 50, n"),
        ("1,000 series", "abs(hashint4(n)) % 1000, n"),
    ] {
        let [stock, ours] = variants.each_ref().map(|variant| {
            let mut session = bench.session(variant);
            let columns = if key.contains(", ") { "a, b" } else { "a" };
            session.run(&format!(
                "BEGIN; CREATE TABLE t ({columns}) AS SELECT {key} FROM generate_series(1, 0) AS n;
                 CREATE INDEX ON t ({columns})"
            ));
            let mut start = 1;
            ends.map(|end| {
                session.run(&format!(
                    "INSERT INTO t SELECT {key} FROM generate_series({start}, {end}) AS n"
                ));
                start = end + 1;
                session.number("SELECT pg_indexes_size('t')") as f64
            })
        });
        let ratios: String =
            ours.iter().zip(stock).map(|(ours, stock)| format!("{:>7.2}", ours / stock)).collect();
        println!("{title:<20}{ratios}");
    }
}
