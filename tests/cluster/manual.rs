//! The SQL examples and the links of the README and the manual.

use std::fs;
use std::path::{Path, PathBuf};

use harness::{Cluster, succeed};

fn pages() -> impl Iterator<Item = PathBuf> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let files = [root.join("docs"), root].into_iter().flat_map(|it| fs::read_dir(it).unwrap());
    files
        .map(|entry| entry.unwrap().path())
        .filter(|it| it.extension().is_some_and(|it| it == "md"))
}

#[test]
fn every_link_has_its_target() {
    let anchor_of = |heading: &str| {
        let words = heading.trim_start_matches(['#', ' ']).to_lowercase().replace(' ', "-");
        words.replace(|it: char| !it.is_alphanumeric() && !"-_".contains(it), "")
    };
    for page in pages() {
        let text = fs::read_to_string(&page).unwrap();
        let links = text.split("](").skip(1).map(|rest| rest.split_once(')').unwrap().0);
        for link in links.filter(|it| !it.starts_with("https:")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let has_anchor = || {
                let text = fs::read_to_string(&target).unwrap();
                text.lines().any(|line| line.starts_with('#') && anchor_of(line) == anchor)
            };
            assert!(target.exists() && (anchor.is_empty() || has_anchor()), "{page:?}: {link}");
        }
    }
}

/// Each page's examples run in order, in a new database.
#[test]
fn every_example_runs() {
    let cluster = Cluster::preloaded(&[]);
    let mut examples = 0;
    for (number, page) in pages().enumerate() {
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
