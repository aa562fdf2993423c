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
