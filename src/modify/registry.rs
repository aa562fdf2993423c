//! The writers that commands can use, and `bulkheap.writer`, which chooses between them.

use std::ffi::CStr;

use super::plugin::{self, Plugged};
use super::{Multi, Pages, Single, Target, Writer};
use crate::pg::sys::guc::OpenEnum;
use crate::pg::{Format, Relation, ServerText, catalog};
use crate::settings;

/// The `pages` writer is called directly, since an indirect call for each row shows in profiles.
pub(super) enum Chosen {
    Pages(Pages),
    Other(Box<dyn Writer>),
}

impl Chosen {
    fn boxed<W: Writer + 'static>(target: &Target<'_>) -> Self {
        Self::Other(Box::new(W::begin(target)))
    }

    #[inline]
    pub fn any(&mut self) -> &mut dyn Writer {
        match self {
            Self::Pages(pages) => pages,
            Self::Other(writer) => &mut **writer,
        }
    }
}

type Begin = fn(&Target<'_>) -> Chosen;

/// A new writer of ours needs a line at the end of this list, and nothing else.
const BUILT_IN: &[(&CStr, Begin)] = &[
    (c"pages", |target| Chosen::Pages(Pages::begin(target))),
    (c"multi", Chosen::boxed::<Multi>),
    (c"single", Chosen::boxed::<Single>),
];

/// The number of the first writer of another extension. Those extensions have it compiled in.
pub(super) const FIRST_PLUGGED: i32 = 1000;

pub(super) static SETTING: OpenEnum = OpenEnum::new(c"bulkheap.writer", WriterId::PAGES.0);

pub(super) fn is_built_in(name: &CStr) -> bool {
    BUILT_IN.iter().any(|(ours, _)| ours.to_bytes().eq_ignore_ascii_case(name.to_bytes()))
}

/// Call when the library is loaded.
pub(crate) fn register_own_writers() {
    plugin::publish_version();
    BUILT_IN.iter().zip(0..).for_each(|(&(name, _), number)| SETTING.add_option(name, number));
    SETTING.define(c"Selects how batched rows are written.");
}

/// A registered writer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct WriterId(i32);

impl WriterId {
    pub const PAGES: Self = Self(0);
    pub const MULTI: Self = Self(1);
    pub const SINGLE: Self = Self(2);

    pub fn of_setting() -> Self {
        Self(SETTING.get())
    }

    /// `None` if loads into this table are not ours to batch or to report.
    #[inline]
    pub fn for_table(table: Relation<'_>) -> Option<Self> {
        Self::for_storage(table.format(), || table.access_method_name())
    }

    /// The writer of a table that does not exist yet, if the settings cover it.
    pub fn for_access_method(name: &ServerText) -> Option<Self> {
        Self::for_storage(catalog::format_named(name), || Some(name.clone()))
    }

    #[inline]
    fn for_storage(format: Format, method: impl FnOnce() -> Option<ServerText>) -> Option<Self> {
        match format {
            Format::Other => plugin::find_for(method).map(|number| Self(FIRST_PLUGGED + number)),
            format => settings::covers(format).then(Self::of_setting),
        }
    }

    fn plugged(self) -> Option<&'static plugin::Routine> {
        plugin::routine(usize::try_from(self.0 - FIRST_PLUGGED).ok()?)
    }

    /// Whether it comes with an access method, and so no setting chose it.
    pub fn has_access_method(self) -> bool {
        self.plugged().is_some_and(|routine| routine.access_method().is_some())
    }

    pub fn name(self) -> &'static CStr {
        self.plugged().map_or_else(|| BUILT_IN[self.0 as usize].0, plugin::Routine::name)
    }

    pub(super) fn begin(self, target: &Target<'_>) -> Chosen {
        match self.plugged() {
            Some(routine) => Chosen::Other(Box::new(Plugged::new(routine, target))),
            None => BUILT_IN[self.0 as usize].1(target),
        }
    }
}
