//! `bulkheap.verify`.

use std::fs::File;
use std::os::unix::fs::FileExt;

use harness::{Cluster, Session, succeed};

use crate::fixtures::*;

fn fill(cluster: &Cluster) -> Session {
    let mut session = cluster.with_extension();
    session.run(&format!(
        "CREATE SCHEMA \"my tools\"; CREATE EXTENSION amcheck SCHEMA \"my tools\"; {MIXED};
         SET default_table_access_method = bulkheap; {}; ALTER TABLE t ADD PRIMARY KEY (id);
         CREATE INDEX ON t USING hash (v); SELECT bulkheap.release('t_0'); INSERT INTO t TABLE mixed",
        hash_partitions(2)
    ));
    session
}

#[test]
fn a_sound_table_gives_no_row_and_is_not_changed() {
    let cluster = Cluster::start(&[]);
    let mut session = fill(&cluster);
    let catalog = "SELECT xmin, ctid, relam FROM pg_class WHERE relname = 't_1'";
    let before = session.text(catalog);
    session.run(
        "CREATE UNLOGGED TABLE unlogged (id int PRIMARY KEY); INSERT INTO unlogged VALUES (1)",
    );
    let mut writer = cluster.connect();
    writer.run("BEGIN; DELETE FROM t WHERE id = 1");
    let check =
        "BEGIN READ ONLY; SELECT * FROM bulkheap.verify('t'); SELECT bulkheap.verify('mixed'); SELECT bulkheap.verify('unlogged');
        SELECT pg_current_xact_id_if_assigned(); COMMIT";
    assert_eq!(session.text(check), "NULL");
    assert_eq!(cluster.standby().connect().text(check), "NULL");
    assert_eq!(session.text(catalog), before);
    session.run("TRUNCATE mixed");
    session.load("INSERT INTO t_1 SELECT -id, 'v' FROM generate_series(1, 5000) AS id WHERE satisfies_hash_partition('t'::regclass, 2, 1, -id)");
}

#[test]
fn damage_gives_a_row_or_an_error_with_its_page() {
    let toast = "(SELECT reltoastrelid FROM pg_class WHERE relname = 't_1')";
    for (relation, has_checksums, expected) in [
        ("'t_1'", true, "invalid page in block 2"),
        ("'t_0'", false, "t|2|1"),
        ("'t_1'", false, "t|2|1"),
        (toast, false, "t|2|1"),
        ("'t_1_pkey'", false, "(2,1)"),
    ] {
        let mut cluster = Cluster::start(&[]);
        let path = fill(&cluster).text(&format!("SELECT pg_relation_filepath({relation})"));
        cluster.stop();
        if !has_checksums {
            succeed(cluster.tool("pg_checksums").args(["--disable", "--no-sync", "data"]));
        }
        let file = File::options().write(true).open(cluster.data().join(path)).unwrap();
        // The first line pointer, to a tuple beyond the page.
        file.write_all_at(&(8184_u32 | 1 << 15 | 64 << 17).to_le_bytes(), 2 * 8192 + 24).unwrap();
        cluster.resume();
        let mut session = cluster.connect();
        let query = format!(
            "SELECT relation = {relation}::regclass, blkno, offnum FROM bulkheap.verify('t')"
        );
        let found = match session.outcome(&query).result {
            Ok((rows, _)) => rows.concat(),
            Err(failure) => format!("{failure:?}"),
        };
        assert!(found.contains(expected), "{relation}: {found}");
        session.load("TRUNCATE t_1; CREATE TABLE u USING bulkheap AS TABLE mixed; INSERT INTO t_1 SELECT * FROM u WHERE satisfies_hash_partition('t'::regclass, 2, 1, id)");
    }
}

#[test]
fn a_lost_page_is_found_through_an_index() {
    let mut cluster = Cluster::start(&[]);
    let mut session = fill(&cluster);
    let (path, pages) = (
        session.text("SELECT pg_relation_filepath('t_1')"),
        session.number("SELECT (max(ctid)::text::point)[0] + 1 FROM t_1"),
    );
    cluster.stop();
    let file = File::options().write(true).open(cluster.data().join(path)).unwrap();
    let query = "SELECT relation, blkno, split_part(msg, 'which is ', 2) FROM bulkheap.verify('t')";
    file.write_all_at(&[0; 8192], 2 * 8192).unwrap();
    cluster.resume();
    assert_eq!(cluster.connect().run(query), ["t_1|2|all zeros"]);

    cluster.stop();
    let last = pages as u64 - 1;
    file.set_len(last * 8192).unwrap();
    cluster.resume();
    let mut session = cluster.connect();
    if session.major_version() == 17 {
        // Here amcheck reads the page first, to check uniqueness.
        let message = session.failure(query).message;
        assert!(
            message.starts_with(&format!("could not read blocks {last}..{last} ")),
            "{message}"
        );
    } else {
        let beyond = format!("t_1|{last}|beyond the end of the file");
        assert_eq!(session.run(query), ["t_1|2|all zeros", &beyond]);
    }
}

#[test]
fn a_missing_index_entry_is_found() {
    let cluster = Cluster::start(&[]);
    let mut session = fill(&cluster);
    let ready =
        "UPDATE pg_index SET indisready = NOT indisready WHERE indexrelid = 't_1_pkey'::regclass";
    [ready, "INSERT INTO t SELECT generate_series(-9, -1)", ready]
        .iter()
        .for_each(|sql| drop(session.run(sql)));
    let failure = session.failure("SELECT bulkheap.verify('t')");
    assert!(
        failure.message.starts_with("heap tuple (") && failure.message.contains("t_1_pkey"),
        "{failure:?}"
    );
}

#[test]
fn bad_use_gets_a_clear_error() {
    let cluster = Cluster::start(&[]);
    let mut session = cluster.with_extension();
    session.run(&format!(
        "{TABLE} USING bulkheap; {LOAD}; CREATE VIEW v AS TABLE t; CREATE ROLE alice"
    ));
    assert!(
        session
            .failure("SELECT bulkheap.verify('t')")
            .hint
            .unwrap()
            .contains("CREATE EXTENSION amcheck")
    );
    session.run("CREATE EXTENSION amcheck");
    for (sql, code) in [
        ("SELECT bulkheap.verify('v')", "42809"),
        ("SELECT bulkheap.verify(0)", "42P01"),
        ("SET ROLE alice; SELECT bulkheap.verify('t')", "42501"),
    ] {
        assert_eq!(session.failure(sql).code, code);
    }
    session.run(
        "GRANT EXECUTE ON ALL FUNCTIONS IN SCHEMA public TO alice; SET ROLE alice; SELECT bulkheap.verify('t')",
    );
}
