//! Trying a shortcut only while it mostly works.

/// A try that fails costs as much as so many that work save.
const COST_OF_MISS: u32 = 2;
/// Beyond this, only one chance in so many is tried.
const MOST_DEBT: u32 = 32;

#[derive(Default)]
pub struct Backoff(u32);

impl Backoff {
    /// Call once for each chance.
    #[inline]
    pub fn allows_try(&mut self) -> bool {
        self.0 = self.0.saturating_sub(1);
        self.0 <= MOST_DEBT
    }

    pub fn note_miss(&mut self) {
        self.0 += if self.0 + COST_OF_MISS < MOST_DEBT { 1 + COST_OF_MISS } else { MOST_DEBT };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_tries_seldom_while_tries_fail_and_always_once_they_work() {
        let mut backoff = Backoff::default();
        let mut count_tries = |misses: fn(u32) -> bool| {
            let tries = (0..1000).filter(|&chance| {
                let is_tried = backoff.allows_try();
                if is_tried && misses(chance) {
                    backoff.note_miss();
                }
                is_tried
            });
            tries.count()
        };
        assert_eq!(count_tries(|chance| chance % 4 == 0), 1000);
        assert!((30..60).contains(&count_tries(|_| true)));
        assert!(count_tries(|_| false) >= 1000 - MOST_DEBT as usize);
    }
}
