//! How much of the cluster's `max_parallel_workers` is in use, by its workers and by our threads.

use crate::pg::sys::raw::getters;
use crate::team::Team;
use pgrx::pg_sys;

getters! {
    /// Whether this process could start workers at all.
    pub fn can_start() -> bool = pg_sys::IsUnderPostmaster && !pg_sys::IsInParallelMode();
    pub fn most_for_statement() -> usize = pg_sys::max_parallel_workers_per_gather as usize;
    pub fn most_for_build() -> usize = pg_sys::max_parallel_maintenance_workers as usize;
    pub fn leader_participates() -> bool = pg_sys::parallel_leader_participation;
    pub fn setup_cost() -> f64 = pg_sys::parallel_setup_cost;
}

/// The backend with no thread.
pub const ALONE: Team = Team {
    threads: 0,
    // SAFETY: a flag that signal handlers set.
    is_interrupted: || unsafe { (&raw const pg_sys::InterruptPending).read_volatile() != 0 },
    check_for_cancel: || {
        pgrx::check_for_interrupts!();
    },
};

/// Runs `work` with up to `count` threads, as far as the cluster has places for them.
pub fn with_team<T>(count: usize, work: impl FnOnce(Team) -> T) -> T {
    let mut places = if count > 0 { ThreadPlaces::take(count) } else { ThreadPlaces::default() };
    let result = work(Team { threads: places.count(), ..ALONE });
    places.keep(0);
    result
}

/// What `max_parallel_workers` leaves beside the workers that are running.
pub fn unused() -> usize {
    // SAFETY: the array is never freed. Without its lock the count may be a moment old.
    unsafe {
        let all = &*pg_sys::ProcGlobal;
        let is_worker = |&process: &*mut pg_sys::PGPROC| {
            let leader = (&raw const (*process).lockGroupLeader).read_volatile();
            !leader.is_null() && leader != process
        };
        let processes = (0..all.allProcCount as usize).map(|number| all.allProcs.add(number));
        let most = pg_sys::max_parallel_workers.min(pg_sys::max_worker_processes) as usize;
        most.saturating_sub(processes.filter(is_worker).count())
    }
}

/// Places for threads. Each is a lock, so all backends share them with no memory of ours, and an
/// abort gives them back.
#[derive(Default)]
#[must_use]
pub struct ThreadPlaces(Vec<u32>);

impl ThreadPlaces {
    const MODE: pg_sys::LOCKMODE = pg_sys::ExclusiveLock as pg_sys::LOCKMODE;

    /// Nothing in the server takes a lock of this type.
    fn tag(place: u32) -> pg_sys::LOCKTAG {
        pg_sys::LOCKTAG {
            locktag_field2: u32::from_be_bytes(*b"bulk"),
            locktag_field3: place,
            locktag_type: pg_sys::LockTagType::LOCKTAG_USERLOCK as u8,
            locktag_lockmethodid: pg_sys::USER_LOCKMETHOD as u8,
            ..Default::default()
        }
    }

    /// Takes up to `count` of those that are free, without waiting.
    pub fn take(count: usize) -> Self {
        // SAFETY: the tag is valid. An outer COPY of this backend's may have the lock already.
        let is_ours = |&place: &u32| unsafe {
            use pg_sys::LockAcquireResult::{LOCKACQUIRE_NOT_AVAIL, LOCKACQUIRE_OK};
            let result = pg_sys::LockAcquire(&Self::tag(place), Self::MODE, false, true);
            if !matches!(result, LOCKACQUIRE_OK | LOCKACQUIRE_NOT_AVAIL) {
                pg_sys::LockRelease(&Self::tag(place), Self::MODE, false);
            }
            result == LOCKACQUIRE_OK
        };
        Self((0..unused() as u32).filter(is_ours).take(count).collect())
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    /// Gives back all but so many. Call where they were taken, and not in another subtransaction.
    pub fn keep(&mut self, count: usize) {
        for place in self.0.drain(count.min(self.0.len())..) {
            // SAFETY: we hold it.
            unsafe { pg_sys::LockRelease(&Self::tag(place), Self::MODE, false) };
        }
    }
}
