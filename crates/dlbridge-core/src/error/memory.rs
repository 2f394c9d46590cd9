//! Turns a shortage of memory into a `MemoryError`, where Rust would abort the process.
//!
//! Many allocations have no fallible form: a box, the node of a tree, or the error itself. So work
//! whose size comes from an argument announces what it is about to allocate, and fails while there
//! is still `HEADROOM` for such small things. The allocator is asked only once per `ALLOWANCE`.

use std::cell::Cell;
use std::collections::HashMap;
use std::fmt::{self, Display, Write};
use std::hash::{BuildHasher, Hash};

use super::{Error, Result};
use crate::sys::heap::can_allocate;

/// How many bytes a thread may announce before the allocator is asked again.
const ALLOWANCE: usize = 256 << 10;
/// What must stay free. It is many allowances, since [`ITEM`] is only a guess.
const HEADROOM: usize = 16 * ALLOWANCE;
/// A guess at the small allocations that converting one element makes.
const ITEM: usize = 256;

thread_local!(static LEFT: Cell<usize> = const { Cell::new(ALLOWANCE) });

/// Fails unless about `bytes` can be allocated next.
#[inline]
pub fn make_room(bytes: usize) -> Result<()> {
    match LEFT.get().checked_sub(bytes) {
        Some(left) => LEFT.set(left),
        None => ask_allocator(bytes)?,
    }
    Ok(())
}

#[cold]
fn ask_allocator(bytes: usize) -> Result<()> {
    if !can_allocate(bytes.saturating_add(HEADROOM)) {
        return Err(Error::new("MemoryError", format!("no memory for {bytes} more bytes")));
    }
    LEFT.set(ALLOWANCE);
    Ok(())
}

/// Makes room for a container of `count` items of type `T`.
#[inline]
pub fn make_room_for<T>(count: usize) -> Result<()> {
    make_room(count.saturating_mul(size_of::<T>()).saturating_add(2 * ITEM))
}

/// Makes room for the lists that a call keeps of its `count` arguments, if those are many.
#[inline(always)]
pub fn make_room_for_arguments(count: usize) -> Result<()> {
    if count > 8 { make_room_for::<[usize; 8]>(count) } else { Ok(()) }
}

/// Makes room for the small allocations of a loop, which calls this with the index of each turn.
#[inline(always)]
pub fn pace(index: usize) -> Result<()> {
    const BATCH: usize = 16;
    if index % BATCH == BATCH - 1 { make_room(BATCH * ITEM) } else { Ok(()) }
}

/// Makes room for one more `T` in a container that doubles when it is full.
#[inline]
pub(crate) fn before_insert<T>(len: usize, capacity: usize) -> Result<()> {
    if len == capacity { make_room_for::<T>(2 * len) } else { pace(len) }
}

/// Like `Vec::with_capacity`.
#[inline]
pub fn with_capacity<T>(capacity: usize) -> Result<Vec<T>> {
    make_room_for::<T>(capacity)?;
    // The headroom covers a small vector, and the infallible way is shorter.
    if capacity.saturating_mul(size_of::<T>()) <= ALLOWANCE {
        return Ok(Vec::with_capacity(capacity));
    }
    let mut items = Vec::new();
    items.try_reserve_exact(capacity)?;
    Ok(items)
}

/// Like `Vec::push`.
#[inline]
pub fn push<T>(items: &mut Vec<T>, item: T) -> Result<()> {
    before_insert::<T>(items.len(), items.capacity())?;
    items.try_reserve(1)?;
    items.push(item);
    Ok(())
}

/// Like `HashMap::insert`.
pub fn insert<K: Eq + Hash, V>(
    map: &mut HashMap<K, V, impl BuildHasher>,
    key: K,
    value: V,
) -> Result<Option<V>> {
    before_insert::<(K, V, usize)>(map.len(), map.capacity())?;
    map.try_reserve(1)?;
    Ok(map.insert(key, value))
}

/// Like `Iterator::collect`. It stops at the first error.
#[inline]
pub fn collect<T>(items: impl Iterator<Item = Result<T>>) -> Result<Vec<T>> {
    let mut collected = with_capacity(items.size_hint().0)?;
    for item in items {
        push(&mut collected, item?)?;
    }
    Ok(collected)
}

/// Like `to_vec`, for items whose clones allocate nothing.
#[inline]
pub fn copy<T: Clone>(items: &[T]) -> Result<Vec<T>> {
    let mut copy = with_capacity(items.len())?;
    copy.extend_from_slice(items);
    Ok(copy)
}

/// Like `to_string`, but cut short. A message quotes an argument through this, since that may be
/// of any size.
#[cold]
pub fn brief(text: impl Display) -> String {
    const LONGEST: usize = 2000;
    struct Bounded(String);
    impl Write for Bounded {
        fn write_str(&mut self, text: &str) -> fmt::Result {
            let room = LONGEST - self.0.len();
            let fitting = (0..=room.min(text.len())).rev().find_map(|end| text.get(..end));
            self.0.push_str(fitting.unwrap_or_default());
            if text.len() <= room { Ok(()) } else { Err(fmt::Error) }
        }
    }
    let mut bounded = Bounded(String::new());
    if write!(bounded, "{text}").is_err() {
        bounded.0.push_str("...");
    }
    bounded.0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_impossible_size_is_a_memory_error() {
        for count in [1 << 58, usize::MAX] {
            assert_eq!(with_capacity::<u64>(count).unwrap_err().kind(), "MemoryError");
        }
    }

    #[test]
    fn long_text_is_cut_between_characters() {
        assert_eq!(brief("short"), "short");
        assert_eq!(
            brief(format_args!("a{}", "é".repeat(5000))),
            format!("a{}...", "é".repeat(999))
        );
    }
}
