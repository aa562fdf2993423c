//! The one owner of what a backend keeps between calls from the server.
//!
//! Each value is found by its type, and belongs to the session or to one subtransaction. The end
//! of its owner drops it, so cleaning up is each type's own `Drop`. That holds too in a backend
//! that is told to exit, which aborts without unwinding.

use std::any::{Any, TypeId};
use std::cell::RefCell;
use std::hash::{BuildHasher, Hash};
use std::mem::ManuallyDrop;
use std::rc::Rc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::pg::access::xact::{self, TOP_SUBTRANSACTION};
use crate::pg::sys::invalidations;

/// Below every subtransaction's id, so that none takes the session's values with it.
const SESSION: u32 = 0;

struct Entry {
    kind: TypeId,
    owner: u32,
    serial: u64,
    value: Rc<dyn Any>,
}

struct Backend {
    /// Oldest first.
    entries: Vec<Entry>,
    serials: u64,
}

thread_local! {
    // By the time that the process exits, the server's memory is gone.
    static BACKEND: ManuallyDrop<RefCell<Backend>> =
        const { ManuallyDrop::new(RefCell::new(Backend { entries: Vec::new(), serials: 0 })) };
}

/// No fewer than there are values of each type, by a hash of the type. Most questions are about a type that
/// has none, are asked for every statement, and end here.
static COUNTS: [AtomicU32; 1024] = [const { AtomicU32::new(0) }; _];

#[inline(always)]
fn count_of(kind: TypeId) -> &'static AtomicU32 {
    &COUNTS[FxBuildHasher.hash_one(kind) as usize % COUNTS.len()]
}

#[inline(always)]
fn may_have<T: Any>() -> bool {
    count_of(TypeId::of::<T>()).load(Relaxed) > 0
}

impl Drop for Entry {
    fn drop(&mut self) {
        count_of(self.kind).fetch_sub(1, Relaxed);
    }
}

/// `work` must drop no value: a value's `Drop` may come back here.
#[inline]
fn with<T>(work: impl FnOnce(&mut Backend) -> T) -> T {
    BACKEND.with(|backend| work(&mut backend.borrow_mut()))
}

impl Entry {
    #[inline]
    fn is<T: Any>(&self) -> bool {
        self.kind == TypeId::of::<T>()
    }

    #[inline]
    fn get<T: Any>(&self) -> Option<Rc<T>> {
        self.is::<T>().then(|| self.value.clone().downcast().ok())?
    }
}

fn add<T: Any>(owner: u32, value: Rc<T>) -> u64 {
    with(|backend| {
        count_of(TypeId::of::<T>()).fetch_add(1, Relaxed);
        backend.serials += 1;
        let serial = backend.serials;
        backend.entries.push(Entry { kind: TypeId::of::<T>(), owner, serial, value });
        serial
    })
}

fn remove(is_ended: impl Fn(&Entry) -> bool) -> Vec<Entry> {
    with(|backend| backend.entries.extract_if(.., |entry| is_ended(entry)).collect())
}

/// Whether there is any `T`.
#[inline]
pub fn has<T: Any>() -> bool {
    may_have::<T>() && with(|backend| backend.entries.iter().any(Entry::is::<T>))
}

/// The newest `T`, which is that of the innermost command.
#[inline]
pub fn find<T: Any>() -> Option<Rc<T>> {
    may_have::<T>().then(|| with(|backend| backend.entries.iter().rev().find_map(Entry::get)))?
}

/// Every `T`, oldest first.
pub fn all<T: Any>() -> Vec<Rc<T>> {
    with(|backend| backend.entries.iter().filter_map(Entry::get).collect())
}

#[inline]
fn find_or_add<T: Any + Default>(owner: u32) -> Rc<T> {
    find().unwrap_or_else(|| {
        let value = Rc::<T>::default();
        add(owner, value.clone());
        value
    })
}

/// The session's `T`, made on first use.
#[inline]
pub fn of_session<T: Any + Default>() -> Rc<T> {
    find_or_add(SESSION)
}

/// The current transaction's `T`, made on first use.
#[inline]
pub fn of_transaction<T: Any + Default>() -> Rc<T> {
    find_or_add(TOP_SUBTRANSACTION)
}

/// What has been read from the catalogs, or worked out from them.
struct Cache<K, V>(RefCell<FxHashMap<K, V>>, invalidations::Watch);

impl<K, V> Default for Cache<K, V> {
    fn default() -> Self {
        Self(RefCell::default(), Default::default())
    }
}

/// What `work` has given for this key, unless [the catalogs](invalidations::Watch) have changed since. No two
/// callers may have the same types.
pub fn cached<K: Any + Hash + Eq, V: Any + Clone>(key: K, work: impl FnOnce() -> V) -> V {
    const MOST_ENTRIES: usize = 1024;
    let (cache, since) = (of_session::<Cache<K, V>>(), invalidations::Watch::default());
    if cache.1.catch_up() || cache.0.borrow().len() > MOST_ENTRIES {
        cache.0.take();
    }
    let known = cache.0.borrow().get(&key).cloned();
    known.unwrap_or_else(|| {
        since.catch_up();
        let value = work();
        if since.is_current() {
            cache.0.borrow_mut().insert(key, value.clone());
        }
        value
    })
}

/// Gives a value to the current subtransaction, and when that commits, to its parent.
pub fn keep<T: Any>(value: T) -> Rc<T> {
    let value = Rc::new(value);
    add(xact::subtransaction(), value.clone());
    value
}

/// Takes back the `T`s that `is_wanted`, oldest first.
pub fn take<T: Any>(is_wanted: impl Fn(&T) -> bool) -> Vec<Rc<T>> {
    let is_taken =
        |entry: &Entry| entry.is::<T>() && entry.value.downcast_ref().is_some_and(&is_wanted);
    if !may_have::<T>() || !with(|backend| backend.entries.iter().any(is_taken)) {
        return Vec::new();
    }
    let taken = remove(is_taken);
    taken.iter().filter_map(Entry::get).collect()
}

/// A value that is kept until this is dropped, if its subtransaction lasts that long.
pub struct Hold(u64);

impl Hold {
    pub fn new<T: Any>(value: T) -> Self {
        Self(add(xact::subtransaction(), Rc::new(value)))
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let _entry = with(|backend| {
            let at = backend.entries.iter().rposition(|entry| entry.serial == self.0)?;
            Some(backend.entries.remove(at))
        });
    }
}

/// Drops the values of `subtransaction` and of those within it.
#[inline]
pub fn end_since(subtransaction: u32) {
    let is_ended = |entry: &Entry| entry.owner >= subtransaction;
    if with(|backend| backend.entries.iter().any(is_ended)) {
        remove(is_ended);
    }
}
