//! Sharing jobs that never call the server among threads.

use std::mem::MaybeUninit;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};
use std::thread;

use crate::memory::can_spare;

/// No job recurses deeply.
pub(crate) const STACK_SIZE: usize = 512 * 1024;

/// The backend, and the threads that it may start.
#[derive(Clone, Copy)]
pub struct Team {
    pub threads: usize,
    /// Whether `check_for_cancel` has anything to do.
    pub is_interrupted: fn() -> bool,
    /// It may end the process without unwinding, so it is called only while no thread runs.
    pub check_for_cancel: fn(),
}

/// Runs `work` with every signal blocked, as a thread that it starts then has for good.
#[allow(unsafe_code)]
pub(crate) fn without_signals<T>(work: impl FnOnce() -> T) -> T {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each set is filled before it is read.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
        scopeguard::defer!(
            _ = libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), null_mut())
        );
        work()
    }
}

impl Team {
    /// For work inside a job, which is short and may be on any thread.
    pub const ALONE: Self = Self { threads: 0, is_interrupted: || false, check_for_cancel: || {} };

    /// Does every job, in no fixed order. An interrupt waits for the jobs that have begun.
    pub fn share<J: Send>(self, jobs: Vec<J>, work: impl Fn(J) + Sync) {
        let threads = self.threads.min(jobs.len().saturating_sub(1));
        if threads == 0 || !can_spare(threads * STACK_SIZE) {
            for job in jobs {
                (self.check_for_cancel)();
                work(job);
            }
            return;
        }
        let jobs = Mutex::new(jobs.into_iter());
        let left = || jobs.lock().unwrap_or_else(PoisonError::into_inner);
        let do_next = || { left().next() }.map(&work).is_some();
        let work_until = |is_due: &dyn Fn() -> bool| while do_next() && !is_due() {};
        while left().len() > 0 {
            let must_stop = AtomicBool::new(false);
            let help = || work_until(&|| must_stop.load(Relaxed));
            thread::scope(|scope| {
                let builder =
                    || thread::Builder::new().name("bulkheap sorter".into()).stack_size(STACK_SIZE);
                // The share of a thread that cannot start falls to the others.
                let start = |_| builder().spawn_scoped(scope, help).ok();
                let helpers: Vec<_> = without_signals(|| (0..threads).map_while(start).collect());
                work_until(&self.is_interrupted);
                must_stop.store(true, Relaxed);
                for helper in helpers {
                    helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
                }
            });
            (self.check_for_cancel)();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicUsize;

    use super::*;

    #[test]
    fn interrupts_meet_no_running_job_and_lose_none() {
        static RUNNING: AtomicUsize = AtomicUsize::new(0);
        let check_for_cancel = || assert_eq!(RUNNING.load(Relaxed), 0);
        let mut counts = [0; 500];
        Team { threads: 3, is_interrupted: || true, check_for_cancel }.share(
            counts.iter_mut().collect(),
            |count| {
                RUNNING.fetch_add(1, Relaxed);
                thread::yield_now();
                *count += 1;
                RUNNING.fetch_sub(1, Relaxed);
            },
        );
        assert_eq!(counts, [1; 500]);
    }
}
