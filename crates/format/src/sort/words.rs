//! Sorting plain numbers.

use crate::team::Team;

/// No more are sorted between two checks for a cancel.
const SORTED_AT_ONCE: usize = 1 << 20;
/// Fewer are not worth starting a thread for.
pub(super) const JOB_SIZE: usize = 1 << 13;

/// `sort_unstable`, in pieces. Returns whether they were in order already.
pub(crate) fn sort_words<T: Ord + Send>(words: &mut [T], team: Team) -> bool {
    if words.is_sorted() {
        return true;
    }
    let most = words.len().div_ceil((2 * team.threads).max(1)).clamp(2 * JOB_SIZE, SORTED_AT_ONCE);
    if words.len() <= most {
        words.sort_unstable();
        return false;
    }
    let mut pieces = vec![words];
    while pieces[0].len() > most {
        let jobs = pieces.iter_mut().map(|piece| &mut **piece).collect();
        team.share(jobs, |piece| _ = piece.select_nth_unstable(piece.len() / 2));
        let halves = pieces.into_iter().map(|piece| piece.split_at_mut(piece.len() / 2));
        pieces = halves.flat_map(<[_; 2]>::from).collect();
    }
    team.share(pieces, <[T]>::sort_unstable);
    false
}
