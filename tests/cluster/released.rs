//! Databases that an earlier release has made.

use std::fs;
use std::path::{Path, PathBuf};

use harness::{Cluster, Installation, Session};

use crate::fixtures::*;

const SCRIPTS: [(&str, &str); 2] = [
    ("0.1.0", include_str!("../../sql/bulkheap--0.1.0.sql")),
    ("0.2.0", include_str!("../../sql/bulkheap--0.1.0--0.2.0.sql")),
];

/// Installs the script of a release under a version of its own, with this library in it.
fn install_release(release: &str, version: &str, library: &str) {
    let scripts = SCRIPTS.iter().filter(|(own, _)| *own <= release).map(|(_, script)| *script);
    write_script(version, &scripts.collect::<String>().replace("MODULE_PATHNAME", library));
    write_script(&format!("{version}--{release}"), "");
}

fn write_script(versions: &str, script: &str) {
    let extensions = Path::new(&Installation::current().config("--sharedir")).join("extension");
    fs::write(extensions.join(format!("bulkheap--{versions}.sql")), script).unwrap();
}

/// A running server that has a copy of this file as the library `linked`, and that copy's path.
fn with_linked_library(file: impl AsRef<Path>, settings: &[&str]) -> (Cluster, PathBuf) {
    let mut cluster = Cluster::create(Installation::current(), settings);
    let library = cluster.directory().join("linked.so");
    cluster.configure(&[&format!(
        "dynamic_library_path = '{}:$libdir'",
        cluster.directory().display()
    )]);
    fs::copy(file, &library).unwrap();
    cluster.resume();
    (cluster, library)
}

fn todays_library() -> PathBuf {
    Path::new(&Installation::current().config("--pkglibdir")).join("bulkheap.so")
}

/// Every member of the extension, with its definition, privileges and comment.
fn objects(session: &mut Session) -> Vec<String> {
    session.run(
        "SELECT pg_describe_object(classid, objid, 0), obj_description(objid, classid::regclass::name),
             (SELECT concat(pg_get_functiondef(oid), proacl) FROM pg_proc WHERE (tableoid, oid) = (classid, objid)),
             (SELECT concat(pg_get_viewdef(oid), relacl) FROM pg_class WHERE (tableoid, oid) = (classid, objid)),
             (SELECT concat(evtevent, evttags, evtenabled) FROM pg_event_trigger WHERE (tableoid, oid) = (classid, objid)),
             (SELECT nspacl FROM pg_namespace WHERE (tableoid, oid) = (classid, objid))
         FROM pg_depend WHERE deptype = 'e' AND refobjid = (SELECT oid FROM pg_extension WHERE extname = 'bulkheap')
         ORDER BY 1",
    )
}

#[test]
fn the_first_release_and_its_upgrade_scripts_give_todays_objects() {
    install_release("0.1.0", "released", "MODULE_PATHNAME");
    let cluster = Cluster::start(&[]);
    let mut session = cluster.with_extension();
    let fresh = objects(&mut session);
    session.run(
        "DROP EXTENSION bulkheap; CREATE EXTENSION bulkheap VERSION released;
         CREATE VIEW own AS SELECT writer, rows FROM bulkheap.last_load;
         CREATE TABLE t USING bulkheap AS SELECT generate_series(1, 1000)",
    );

    assert_eq!(session.text("ALTER EXTENSION bulkheap UPDATE; TABLE own"), "pages|1000");
    assert!(fresh.len() > 10);
    assert_eq!(
        objects(&mut session),
        fresh,
        "objects.sql has changed with no upgrade script in sql/"
    );
}

#[test]
fn a_plain_table_never_needs_the_library() {
    write_script(
        "lost",
        &include_str!("../../src/sql_api/objects.sql").replace("MODULE_PATHNAME", "linked"),
    );
    let (cluster, library) = with_linked_library(todays_library(), &[]);
    cluster.connect().run("CREATE EXTENSION bulkheap VERSION lost");
    cluster.connect().load(&format!("CREATE TABLE ours USING bulkheap AS {ROWS}"));
    fs::remove_file(library).unwrap();
    let mut session = cluster.connect();
    let outcome = session.outcome(&format!(
        "CREATE TABLE t AS {ROWS}; SELECT * INTO u FROM t; CREATE MATERIALIZED VIEW m AS TABLE u; REFRESH MATERIALIZED VIEW m"
    ));
    assert!(outcome.result.is_ok() && outcome.notices.is_empty(), "{outcome:?}");
    assert_eq!(session.failure("CREATE TABLE more USING bulkheap AS TABLE t").code, "58P01");
}

#[test]
fn the_event_trigger_needs_no_privilege() {
    let cluster = Cluster::start(&[]);
    cluster.with_extension().run(
        "CREATE ROLE plain; REVOKE EXECUTE ON FUNCTION current_setting(text, bool), bulkheap.load() FROM PUBLIC",
    );
    let sql = "SET ROLE plain; CREATE TEMP TABLE t AS SELECT 7; TABLE t";
    assert_eq!(cluster.connect().number(sql), 7);
}

#[test]
fn what_each_releases_library_has_made_works_before_and_after_the_update() {
    SCRIPTS.iter().for_each(|(release, _)| update_from(release));
}

fn update_from(release: &str) {
    let released = std::env::var("RELEASED_LIBRARIES")
        .expect("RELEASED_LIBRARIES is set, as scripts/test does");
    install_release(release, &format!("linked-{release}"), "linked");
    let (mut cluster, library) = with_linked_library(
        format!("{released}/{release}.so"),
        &["shared_preload_libraries = linked"],
    );
    let mut session = cluster.connect();
    session.run(&format!(
        "CREATE EXTENSION bulkheap VERSION 'linked-{release}'; CREATE EXTENSION amcheck; {MIXED};
         CREATE VIEW own_load AS TABLE bulkheap.last_load; CREATE VIEW own_stats AS TABLE bulkheap.stats;
         CREATE VIEW own_progress AS TABLE bulkheap.progress; CREATE VIEW own_commits AS TABLE bulkheap.on_commit;
         {TABLE} USING bulkheap; CREATE INDEX ON t (id);
         INSERT INTO t TABLE mixed; CREATE MATERIALIZED VIEW m USING bulkheap AS TABLE t"
    ));
    assert_eq!(session.text("SELECT writer FROM own_load"), "pages");
    let digest = session.digest("mixed");

    // The new library also recovers what the old one has logged.
    cluster.stop_immediately();
    fs::remove_file(&library).unwrap();
    std::os::unix::fs::symlink(todays_library(), library).unwrap();
    cluster.resume();
    for update in ["", "ALTER EXTENSION bulkheap UPDATE"] {
        let mut session = cluster.connect();
        session.run(update);
        assert_eq!(["t", "m"].map(|table| session.digest(table)), [digest.as_str(); 2]);
        session.check_integrity("t");
        let shown = session.run(
            "SELECT FROM bulkheap.reset_stats(); REFRESH MATERIALIZED VIEW m; DELETE FROM t; INSERT INTO t TABLE m;
             SELECT sum(loads) FROM own_stats; TABLE own_progress;
             SELECT tracked FROM own_commits; SELECT bulkheap.release('t'), bulkheap.adopt('t')",
        );
        assert_eq!(shown, ["", "3", "0", "1|1"]);
        let own_load = "SELECT command, writer, rows FROM own_load";
        if update.is_empty() {
            assert!(session.failure(own_load).message.contains("ALTER EXTENSION bulkheap UPDATE"));
        } else {
            assert_eq!(session.text(own_load), "INSERT|pages|6000");
        }
    }
    assert_eq!(
        cluster
            .connect()
            .text("SELECT count(*) FROM bulkheap.history; SELECT bulkheap.verify('t')"),
        "6"
    );
}
