//! The SQL examples of the README and the manual.

use std::fs;
use std::path::Path;

use harness::{Cluster, succeed};

/// Each page's examples run in order, in a new database.
#[test]
fn every_example_runs() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let docs = fs::read_dir(root.join("docs")).unwrap().map(|entry| entry.unwrap().path());
    let cluster = Cluster::preloaded(&[]);
    let mut examples = 0;
    for (number, page) in docs
        .chain([root.join("README.md")])
        .filter(|page| page.extension().unwrap() == "md")
        .enumerate()
    {
        let text = fs::read_to_string(&page).unwrap();
        let blocks: Vec<_> =
            text.split("```sql\n").skip(1).map(|rest| rest.split_once("```").unwrap().0).collect();
        let database = format!("page_{number}");
        cluster.connect().run(&format!("CREATE DATABASE {database}"));
        let setup = if text.contains("CREATE EXTENSION bulkheap;") {
            ""
        } else {
            "CREATE EXTENSION bulkheap;\n"
        };
        let script = page.with_extension("sql").file_name().unwrap().to_owned();
        fs::write(cluster.directory().join(&script), [setup, &blocks.concat()].concat()).unwrap();
        succeed(
            cluster
                .tool("psql")
                .args(["--no-psqlrc", "--set=ON_ERROR_STOP=1", &database, "--file"])
                .arg(script),
        );
        examples += blocks.len();
    }
    assert!(examples > 5);
}
