//! Databases that an earlier release has made.

use std::fs;
use std::path::Path;

use harness::{Cluster, Installation, Session};

use crate::fixtures::*;

/// Installs the script of 0.1.0 under a version of its own, with this library in it.
fn install_first_release(version: &str, library: &str) {
    let script = include_str!("../../sql/bulkheap--0.1.0.sql").replace("MODULE_PATHNAME", library);
    let extensions = Path::new(&Installation::current().config("--sharedir")).join("extension");
    fs::write(extensions.join(format!("bulkheap--{version}.sql")), script).unwrap();
    fs::write(extensions.join(format!("bulkheap--{version}--0.1.0.sql")), "").unwrap();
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
    install_first_release("released", "MODULE_PATHNAME");
    let cluster = Cluster::start(&[]);
    let mut session = cluster.with_extension();
    let fresh = objects(&mut session);
    session.run(
        "DROP EXTENSION bulkheap; CREATE EXTENSION bulkheap VERSION released;
         CREATE VIEW own AS SELECT writer, rows FROM bulkheap.last_load;
         CREATE TABLE t USING bulkheap AS SELECT generate_series(1, 1000)",
    );
    assert_eq!(session.text("TABLE own"), "pages|1000");
    assert_eq!(session.text("ALTER EXTENSION bulkheap UPDATE; TABLE own"), "pages|1000");
    assert!(fresh.len() > 10);
    assert_eq!(
        objects(&mut session),
        fresh,
        "objects.sql has changed with no upgrade script in sql/"
    );
}

#[test]
fn what_the_first_releases_library_has_made_works_before_and_after_the_update() {
    let released =
        std::env::var("RELEASED_LIBRARY").expect("RELEASED_LIBRARY is set, as scripts/test does");
    install_first_release("linked", "linked");
    let mut cluster =
        Cluster::create(Installation::current(), &["shared_preload_libraries = linked"]);
    let library = cluster.directory().join("linked.so");
    cluster.configure(&[&format!(
        "dynamic_library_path = '{}:$libdir'",
        cluster.directory().display()
    )]);
    fs::copy(released, &library).unwrap();
    cluster.resume();
    let mut session = cluster.connect();
    session.run(&format!(
        "CREATE EXTENSION bulkheap VERSION linked; CREATE EXTENSION amcheck; {MIXED};
         CREATE VIEW own_load AS TABLE bulkheap.last_load; CREATE VIEW own_stats AS TABLE bulkheap.stats;
         CREATE VIEW own_progress AS TABLE bulkheap.progress; CREATE VIEW own_commits AS TABLE bulkheap.on_commit;
         ALTER DATABASE postgres SET bulkheap.\"freeze\" = on; {TABLE} USING bulkheap; CREATE INDEX ON t (id);
         INSERT INTO t TABLE mixed; CREATE MATERIALIZED VIEW m USING bulkheap AS TABLE t"
    ));
    assert_eq!(
        session.text("SELECT writer FROM own_load; SELECT current_setting('bulkheap.copy', true)"),
        "pages\nNULL"
    );
    let digest = session.digest("mixed");

    // The new library also recovers what the old one has logged.
    cluster.stop_immediately();
    fs::remove_file(&library).unwrap();
    let today = Path::new(&Installation::current().config("--pkglibdir")).join("bulkheap.so");
    std::os::unix::fs::symlink(today, library).unwrap();
    cluster.resume();
    for update in ["", "ALTER EXTENSION bulkheap UPDATE"] {
        let mut session = cluster.connect();
        session.run(update);
        assert_eq!(["t", "m"].map(|table| session.digest(table)), [digest.as_str(); 2]);
        session.check_integrity("t");
        let shown = session.run(
            "SELECT FROM bulkheap.reset_stats(); REFRESH MATERIALIZED VIEW m; DELETE FROM t; INSERT INTO t TABLE m;
             SELECT command, writer, rows FROM own_load; SELECT sum(loads) FROM own_stats; TABLE own_progress;
             SELECT tracked FROM own_commits; SELECT bulkheap.release('t'), bulkheap.adopt('t'); SHOW bulkheap.freeze_rows",
        );
        assert_eq!(shown, ["", "INSERT|pages|6000", "3", "0", "1|1", "on"]);
    }
    assert_eq!(
        cluster
            .connect()
            .text("SELECT count(*) FROM bulkheap.history; SELECT bulkheap.verify('t')"),
        "6"
    );
}
