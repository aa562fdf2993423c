//! When a session's statements start to be batched.

use harness::{Cluster, Twin, Way};

use crate::fixtures::*;

fn insert(rows: u32) -> String {
    format!("INSERT INTO t SELECT generate_series(1, {rows})")
}

#[test]
fn statements_that_keep_ending_too_soon_are_left_alone_until_one_would_gain() {
    let cluster = Cluster::start(&[]);
    let twin = &mut Twin::new(&cluster, Way { min_rows: None, ..Way::ALL });
    twin.run(TABLE);
    let writers = |twin: &mut Twin, count, write: &dyn Fn(&mut Twin)| {
        let mut all =
            Vec::from_iter((0..count).map(|_| (write(twin), twin.ours.last_load().writer).1));
        all.dedup();
        all
    };
    let copy = |rows| {
        move |twin: &mut Twin| _ = twin.copy("COPY t FROM STDIN", lines(rows).as_bytes()).unwrap()
    };
    assert_eq!(writers(twin, 40, &|twin| _ = twin.run(&insert(60))), ["pages", "single"]);
    assert!(twin.ours.last_load().reason.contains("too short to gain"));
    assert_eq!(writers(twin, 3, &copy(60)), ["single"]);
    assert_eq!(writers(twin, 10, &copy(600)), ["single", "pages"]);
    assert_eq!(writers(twin, 40, &copy(60)), ["pages", "single"]);
    twin.load(&insert(5000));
    assert_eq!(writers(twin, 3, &|twin| _ = twin.run(&insert(60))), ["pages"]);

    // Those gain from their first rows.
    twin.run("CREATE TABLE parent AS SELECT generate_series(1, 5000) AS id; ALTER TABLE parent ADD UNIQUE (id)");
    twin.run("ALTER TABLE t ADD FOREIGN KEY (id) REFERENCES parent (id)");
    assert_eq!(writers(twin, 40, &|twin| _ = twin.run(&insert(60))), ["pages"]);
    twin.same_rows("t");
}
