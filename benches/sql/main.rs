//! Times loads on a throwaway server, stock against bulkheap in the same run.

mod apply;
mod chart;
mod footprint;
mod loads;
mod measure;
mod shape;
mod transactions;

use std::path::PathBuf;

use clap::{Parser, ValueEnum};

use crate::measure::Bench;
use crate::shape::Shape;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Scenario {
    /// CREATE TABLE AS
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
    Rewrite,
    /// COPY FROM a text file
    Copy,
    /// One transaction applied by a subscriber
    Apply,
    /// Loads of 1 to 10,000 rows, which decide bulkheap.min_rows
    Small,
    /// Commit rate against the number of ON COMMIT DELETE ROWS tables
    OnCommit,
    /// Instructions for a single-row INSERT and for pgbench's script; needs valgrind
    Bystanders,
    /// Table size after many loads
    Bloat,
}

#[derive(Parser)]
#[command(name = "scripts/bench", about)]
pub struct Options {
    #[arg(value_enum, default_value = "ctas")]
    scenarios: Vec<Scenario>,
    #[arg(long, default_value_t = 10_000_000, value_parser = clap::value_parser!(u32).range(1..1_000_000_000))]
    rows: u32,
    #[arg(long, value_enum, value_delimiter = ',', default_value = "narrow")]
    shape: Vec<Shape>,
    /// Workers besides the leader, for the parallel scenario
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=64))]
    workers: u32,
    /// Runs of each variant; the median is shown
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    runs: u32,
    /// Run only the variants with these labels, such as stock,pages
    #[arg(long, value_delimiter = ',')]
    only: Vec<String>,
    /// A line for postgresql.conf; may be repeated
    #[arg(long = "set", value_name = "NAME=VALUE")]
    settings: Vec<String>,
    /// Draw the speed-ups into this SVG file
    #[arg(long)]
    chart: Option<PathBuf>,
}

fn main() {
    let options = Options::parse();
    let mut bench = Bench::start(&options);
    for &shape in &options.shape {
        for &scenario in &options.scenarios {
            match scenario {
                Scenario::Apply => apply::run(&mut bench, shape),
                Scenario::Small => loads::run_small(&mut bench, shape),
                Scenario::OnCommit => transactions::run_on_commit(&mut bench),
                Scenario::Bystanders => transactions::run_bystanders(),
                Scenario::Bloat => footprint::run(&mut bench),
                _ => loads::run(&mut bench, scenario, shape),
            }
        }
    }
    if let Some(path) = &options.chart {
        chart::draw(path, &bench.speedups).expect("the chart can be written");
    }
}
