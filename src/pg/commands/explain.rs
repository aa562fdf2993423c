//! The output of EXPLAIN, in any of its formats.

use std::ffi::CStr;
use std::ptr::null;
use std::sync::OnceLock;

use pgrx::pg_sys::{self, ExplainFormat};

use crate::pg::executor::query_desc::PlanId;
use crate::pg::{ServerText, version};

/// An EXPLAIN that has just printed a plan.
pub struct ExplainState(*mut pg_sys::ExplainState);

/// Call once, when the library is loaded.
pub fn install(print: fn(PlanId, &ExplainState)) {
    static PRINT: OnceLock<fn(PlanId, &ExplainState)> = OnceLock::new();
    PRINT.get_or_init(|| print);
    version::install_explain_hooks(|plan, state| {
        // SAFETY: it is the plan that has been printed.
        PRINT.wait()(unsafe { PlanId::of(plan) }, &ExplainState(state))
    });
}

impl ExplainState {
    pub fn is_text(&self) -> bool {
        // SAFETY: it is running, as for each call below. Every string outlives its call.
        unsafe { (*self.0).format == ExplainFormat::EXPLAIN_FORMAT_TEXT }
    }

    /// Text shows nothing of it.
    pub fn list(&self, name: &CStr, print_items: impl FnOnce()) {
        // SAFETY: the state is that of a running EXPLAIN, and the group is closed again.
        unsafe {
            pg_sys::ExplainOpenGroup(name.as_ptr(), name.as_ptr(), false, self.0);
            print_items();
            pg_sys::ExplainCloseGroup(name.as_ptr(), name.as_ptr(), false, self.0);
        }
    }

    /// Text only indents its properties.
    pub fn item(&self, kind: &CStr, print_properties: impl FnOnce()) {
        // SAFETY: the state is that of a running EXPLAIN, and the group is closed again.
        unsafe {
            pg_sys::ExplainOpenGroup(kind.as_ptr(), null(), true, self.0);
            (*self.0).indent += i32::from(self.is_text());
            print_properties();
            (*self.0).indent -= i32::from(self.is_text());
            pg_sys::ExplainCloseGroup(kind.as_ptr(), null(), true, self.0);
        }
    }

    pub fn text(&self, label: &[u8], value: &[u8]) {
        let [label, value] = [label, value].map(|text| ServerText(text.into()).to_c_string());
        // SAFETY: the state is that of a running EXPLAIN, which copies the strings.
        unsafe { pg_sys::ExplainPropertyText(label.as_ptr(), value.as_ptr(), self.0) }
    }

    pub fn number(&self, label: &CStr, value: u64) {
        // SAFETY: the state is that of a running EXPLAIN.
        unsafe { pg_sys::ExplainPropertyUInteger(label.as_ptr(), null(), value, self.0) }
    }

    pub fn boolean(&self, label: &CStr, value: bool) {
        // SAFETY: the state is that of a running EXPLAIN.
        unsafe { pg_sys::ExplainPropertyBool(label.as_ptr(), value, self.0) }
    }
}
