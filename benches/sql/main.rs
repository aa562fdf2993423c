//! Times loads on a throwaway server, stock against bulkheap in the same run.

mod applications;
mod apply;
mod chart;
mod citus;
mod clients;
mod datasets;
mod everyday;
mod footprint;
mod loads;
mod measure;
mod shape;
mod sweep;
mod transactions;

use std::path::PathBuf;

use clap::builder::{PossibleValue, PossibleValuesParser};
use clap::{Parser, ValueEnum};

use crate::applications::Applications;
use crate::apply::Subscriptions;
use crate::everyday::Everyday;
use crate::measure::Bench;
use crate::shape::Shape;

/// Those with generated rows of one shape, in tables USING bulkheap.
#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Scenario {
    /// CREATE TABLE AS
    #[value(name = "narrow-ctas")]
    Ctas,
    /// CREATE MATERIALIZED VIEW
    Matview,
    /// REFRESH MATERIALIZED VIEW
    Refresh,
    /// CREATE TABLE AS with workers writing
    Parallel,
    /// CREATE TABLE AS, its first scan and its first VACUUM
    Freeze,
    /// INSERT ... SELECT into a table with no index
    #[value(name = "narrow-insert")]
    Insert,
    /// The same over 64 hash partitions
    Partitions,
    /// The same over 1,000 hash partitions
    ManyPartitions,
    /// The same into a filled table with a primary key
    Append,
    /// TRUNCATE and INSERT of half the rows, with a primary key
    ReloadKey,
    /// The same with an index on the second column
    ReloadRandom,
    /// ALTER COLUMN TYPE
    #[value(name = "narrow-rewrite")]
    Rewrite,
    /// COPY FROM a text file
    #[value(name = "narrow-copy")]
    Copy,
    /// Loads through a coordinator with two workers; run it with scripts/citus
    Citus,
    /// Instructions for statements of a few rows; needs valgrind
    Small,
    /// Each command with 1 to 100,000 rows, into many kinds of table
    Sweep,
    /// Commit rate against the number of ON COMMIT DELETE ROWS tables
    OnCommit,
    /// Instructions for a single-row INSERT and for pgbench's script; needs valgrind
    Bystanders,
    /// Table size after many loads
    Bloat,
    /// B-tree size after loads with keys in many orders
    IndexSizes,
}

#[derive(Parser)]
#[command(name = "scripts/bench", about)]
pub struct Options {
    #[arg(value_parser = scenario_names(), default_value = "narrow-ctas")]
    scenarios: Vec<String>,
    /// The size of the everyday workloads' data: 1 is 1.5 million line items
    #[arg(long, default_value_t = 1.0)]
    scale: f64,
    /// For the other scenarios
    #[arg(long, default_value_t = 10_000_000, value_parser = clap::value_parser!(u32).range(1..1_000_000_000))]
    rows: u32,
    #[arg(long, value_enum, value_delimiter = ',', default_value = "narrow")]
    shape: Vec<Shape>,
    /// Workers besides the leader, for the parallel and 2-cores scenarios
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=64))]
    workers: u32,
    /// Runs of each variant; the median is shown
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    runs: u32,
    /// Run only the variants with these labels, such as stock,pages, a sweep's tables and commands, or clients
    #[arg(long, value_delimiter = ',')]
    only: Vec<String>,
    /// A line for postgresql.conf; may be repeated
    #[arg(long = "set", value_name = "NAME=VALUE")]
    settings: Vec<String>,
    /// Also run the everyday and narrow loads with the last release, under the label released
    #[arg(long)]
    released: bool,
    /// Draw the headline speed-ups into this SVG file
    #[arg(long)]
    chart: Option<PathBuf>,
}

impl Options {
    /// Whether `--only` names this one, or none of its kind.
    fn wants<'a>(&self, mut kind: impl Iterator<Item = &'a str>, name: &str) -> bool {
        let is_named = |name: &str| self.only.iter().any(|it| it == name);
        is_named(name) || !kind.any(is_named)
    }
}

fn run_applications(options: &Options) -> Vec<(String, f64)> {
    let mut server = None;
    for name in &options.scenarios {
        for workload in applications::WORKLOADS
            .iter()
            .filter(|it| [it.name, "applications"].contains(&name.as_str()))
        {
            server.get_or_insert_with(|| Applications::start(options)).run(workload);
        }
    }
    server.map(|server| server.bench.speedups).unwrap_or_default()
}

fn run_subscriptions(options: &Options) {
    let mut servers = None;
    for name in &options.scenarios {
        for workload in
            apply::WORKLOADS.iter().filter(|it| [it.name, "apply"].contains(&name.as_str()))
        {
            servers.get_or_insert_with(|| Subscriptions::start(options)).run(workload);
        }
    }
}

fn scenario_names() -> PossibleValuesParser {
    let all = PossibleValue::new("everyday").help("Every workload from here to rewrite");
    let everyday = everyday::WORKLOADS
        .iter()
        .chain(everyday::OTHERS)
        .map(|workload| PossibleValue::new(workload.name));
    let narrow = Scenario::value_variants().iter().filter_map(Scenario::to_possible_value);
    let group = PossibleValue::new("applications")
        .help("Every workload from here to merge-delete-partitions");
    let applications = applications::WORKLOADS.iter().map(|it| PossibleValue::new(it.name));
    let clients = PossibleValue::new("clients").help("Real clients; run it with scripts/clients");
    PossibleValuesParser::new(
        [all]
            .into_iter()
            .chain(everyday)
            .chain([group])
            .chain(applications)
            .chain([PossibleValue::new("apply").help("Every workload from here to apply-pgbench")])
            .chain(apply::WORKLOADS.iter().map(|it| PossibleValue::new(it.name)))
            .chain([clients])
            .chain(narrow),
    )
}

fn run_everyday(options: &Options) -> Vec<(String, f64)> {
    let mut server = None;
    for name in &options.scenarios {
        let everyday =
            everyday::WORKLOADS.iter().filter(|it| [it.name, "everyday"].contains(&name.as_str()));
        for workload in everyday.chain(everyday::OTHERS.iter().filter(|it| it.name == name)) {
            server.get_or_insert_with(|| Everyday::start(options)).run(workload);
        }
    }
    server.map(|server| server.bench.speedups).unwrap_or_default()
}

fn run_narrow(options: &Options) -> Vec<(String, f64)> {
    let scenarios: Vec<_> =
        options.scenarios.iter().flat_map(|name| Scenario::from_str(name, false)).collect();
    if scenarios.is_empty() {
        return Vec::new();
    }
    let mut bench = Bench::start(options, measure::SETTINGS);
    bench.cluster.with_extension();
    for &shape in &options.shape {
        for &scenario in &scenarios {
            match scenario {
                Scenario::Citus => citus::run(&mut bench, shape),
                Scenario::Small => transactions::run_small(),
                Scenario::Sweep => sweep::run(&bench),
                Scenario::OnCommit => transactions::run_on_commit(&mut bench),
                Scenario::Bystanders => transactions::run_bystanders(),
                Scenario::Bloat => footprint::run(&mut bench),
                Scenario::IndexSizes => footprint::run_index_sizes(&mut bench),
                _ => loads::run(&mut bench, scenario, shape),
            }
        }
    }
    bench.speedups
}

fn main() {
    let options = Options::parse();
    if options.scenarios.iter().any(|it| it == "clients") {
        clients::run(&options);
    }
    run_subscriptions(&options);
    let speedups =
        [run_everyday(&options), run_applications(&options), run_narrow(&options)].concat();
    if let Some(path) = &options.chart {
        chart::draw(path, &speedups).expect("the chart can be written");
    }
}
