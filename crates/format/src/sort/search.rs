//! Binary searches that expect their answer somewhere.

use std::ops::Range;

/// The first of `range` that is not `is_before`. It is expected about `step` from the start.
#[inline(always)]
pub fn partition_point(
    range: Range<usize>,
    step: usize,
    mut is_before: impl FnMut(usize) -> bool,
) -> usize {
    let (Range { start: mut low, end: mut high }, mut step) = (range, step.max(1));
    while low + step <= high {
        if !is_before(low + step - 1) {
            high = low + step - 1;
            break;
        }
        low += step;
        step *= 2;
    }
    while low < high {
        let middle = low + (high - low) / 2;
        if is_before(middle) { low = middle + 1 } else { high = middle }
    }
    low
}

/// The same where it is expected at `guess`, which two questions then prove.
#[inline(always)]
pub fn partition_point_near(
    range: Range<usize>,
    guess: usize,
    mut is_before: impl FnMut(usize) -> bool,
) -> usize {
    if guess > range.start && !is_before(guess - 1) {
        partition_point(range.start..guess - 1, range.len(), is_before)
    } else {
        partition_point(guess..range.end, 1, is_before)
    }
}
