//! How the library came into this backend, and what that means for the tables that it covers.

use std::sync::OnceLock;

use crate::pg::sys::shared_memory;
use crate::pg::{Format, session};
use crate::settings;

#[derive(Clone, Copy, PartialEq, Eq, strum::IntoStaticStr)]
pub enum Loading {
    #[strum(to_string = "shared_preload_libraries")]
    Shared,
    /// Or by `local_preload_libraries`.
    #[strum(to_string = "session_preload_libraries")]
    Session,
    #[strum(to_string = "a statement")]
    OnDemand,
}

static LOADING: OnceLock<Loading> = OnceLock::new();

pub fn library_loaded() {
    LOADING.get_or_init(|| match shared_memory::is_preloading() {
        true => Loading::Shared,
        false if session::has_statement() => Loading::OnDemand,
        false => Loading::Session,
    });
}

pub fn loading() -> Loading {
    *LOADING.get().expect("the library is loaded")
}

pub fn is_preloaded() -> bool {
    loading() != Loading::OnDemand
}

pub fn covered_tables() -> &'static str {
    match settings::covers(Format::Heap) {
        _ if !settings::ENABLED.get() => "none",
        true if is_preloaded() => "all",
        true => "all, but only in connections that have loaded the library",
        false => "those USING bulkheap",
    }
}

/// The next step towards batching and reporting every write.
pub fn advice() -> Option<&'static str> {
    match loading() {
        _ if !settings::ENABLED.get() => Some("Set bulkheap.enabled to on."),
        Loading::OnDemand => {
            Some("Add bulkheap to shared_preload_libraries, and restart the server.")
        }
        _ if !settings::covers(Format::Heap) => {
            Some("Set bulkheap.tables to 'all', to cover plain heap tables too.")
        }
        Loading::Session => {
            Some("Add bulkheap to shared_preload_libraries, to get history, progress and stats.")
        }
        Loading::Shared => None,
    }
}
