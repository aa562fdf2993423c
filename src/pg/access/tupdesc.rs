//! The columns of a row type.

use std::marker::PhantomData;
use std::ops::Deref;

use pgrx::pg_sys::{self, FormData_pg_attribute};

use crate::pg::version;

/// A borrowed descriptor. pgrx's may own its own, and so costs calls that show when made for each row.
#[derive(Clone, Copy)]
pub(in crate::pg) struct TupleDesc<'a>(pg_sys::TupleDesc, PhantomData<&'a ()>);

impl TupleDesc<'_> {
    /// # Safety
    /// The descriptor lasts for the chosen lifetime.
    #[inline(always)]
    pub unsafe fn from_raw(descriptor: pg_sys::TupleDesc) -> Self {
        Self(descriptor, PhantomData)
    }

    #[inline(always)]
    pub fn as_ptr(self) -> pg_sys::TupleDesc {
        self.0
    }
}

impl Deref for TupleDesc<'_> {
    type Target = [FormData_pg_attribute];

    #[inline(always)]
    fn deref(&self) -> &Self::Target {
        // SAFETY: a descriptor has `natts` attributes in a row.
        unsafe {
            std::slice::from_raw_parts(version::first_attribute(self.0), (*self.0).natts as usize)
        }
    }
}
