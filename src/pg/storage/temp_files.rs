//! The server's temporary files, which obey `temp_file_limit` and `temp_tablespaces`. An abort removes them.

use std::ffi::CString;

use pgrx::pg_sys::{BufFile, SharedFileSet};

use crate::btree::build::Files;
use crate::pg::sys::raw::{self, guarded};
use crate::pg::version;

/// Those of one process in a build. Each is opened when it is first used.
#[derive(Default)]
pub struct TempFiles {
    /// Where the workers' files are, and the number of this process, which is 0 for the leader.
    shared: Option<(*mut SharedFileSet, usize)>,
    open: Vec<Option<*mut BufFile>>,
}

impl TempFiles {
    /// # Safety
    /// This process stays attached to the set until it has closed them.
    pub(in crate::pg) unsafe fn of_set(set: *mut SharedFileSet, process: usize) -> Self {
        Self { shared: Some((set, process)), open: Vec::new() }
    }

    fn seek(&mut self, number: usize, start: u64) -> *mut BufFile {
        self.open.resize(self.open.len().max(number + 1), None);
        let name = |process: usize| CString::new(process.to_string()).expect("it has digits");
        // SAFETY: the set is attached. The leader asks for a worker's file only once that has closed it.
        unsafe {
            let file = *self.open[number].get_or_insert_with(|| match (self.shared, number) {
                (Some((set, _)), 1..) => version::open_shared_file(set, &name(number)),
                (Some((set, own @ 1..)), _) => version::create_shared_file(set, &name(own)),
                _ => guarded(|| raw::BufFileCreateTemp(false)),
            });
            let failure = guarded(|| raw::BufFileSeek(file, 0, start as _, libc::SEEK_SET));
            assert!(failure == 0, "could not seek in a temporary file");
            file
        }
    }

    pub fn close(&mut self) {
        for file in self.open.drain(..).flatten() {
            // SAFETY: we have opened it.
            unsafe { guarded(|| raw::BufFileClose(file)) }
        }
    }
}

impl Files for TempFiles {
    fn write(&mut self, start: u64, bytes: &[u8]) {
        let file = self.seek(0, start);
        // SAFETY: it is open, and only reads the bytes.
        unsafe { guarded(|| raw::BufFileWrite(file, bytes.as_ptr() as _, bytes.len())) }
    }

    fn read(&mut self, file: usize, start: u64, out: &mut [u8]) {
        let (file, size) = (self.seek(file, start), out.len());
        // SAFETY: it is open, and `out` has that size.
        let read = unsafe { guarded(|| raw::BufFileRead(file, out.as_mut_ptr().cast(), size)) };
        assert!(read == size, "a temporary file has ended early");
    }
}
