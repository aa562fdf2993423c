//! What the generators share.

use fastrand::Rng;
use harness::{Way, from_env};

pub struct Choices(pub Rng);

impl Choices {
    pub fn chance(&mut self, percent: u8) -> bool {
        self.0.u8(0..100) < percent
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.0.usize(..choices.len())]
    }

    /// The text, or nothing.
    pub fn maybe<'a>(&mut self, percent: u8, text: &'a str) -> &'a str {
        if self.chance(percent) { text } else { "" }
    }

    pub fn way(&mut self) -> Way {
        let min_rows = self.pick(&[Some(0), Some(0), Some(1), Some(200), None]);
        Way { by_access_method: self.chance(60), writer: "pages", min_rows }
    }
}

/// The seeds to run, `count` unless the environment asks for others.
pub fn seeds(count: u64) -> std::ops::Range<u64> {
    let first = from_env("BULKHEAP_FIRST_CASE", 0);
    first..first + from_env("BULKHEAP_CASES", count)
}

/// Fails with the first differences. They are collected so that a long run shows every kind.
#[track_caller]
pub fn assert_none(differences: &[String]) {
    let titles: Vec<_> = differences.iter().flat_map(|it| it.lines().next()).collect();
    assert!(differences.is_empty(), "{}\n\n{}", titles.join("\n"), differences[0]);
}
