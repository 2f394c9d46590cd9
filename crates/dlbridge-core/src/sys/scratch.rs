//! The scratch space: an arena for the temporaries that a call's arguments borrow from.
#![allow(unsafe_code)]

use std::cell::{Cell, UnsafeCell};
use std::mem::{self, MaybeUninit};
use std::ptr::{self, NonNull};

type Word = MaybeUninit<u64>;

/// Enough for eight borrowed tensors of rank 4, and for what keeps their memory alive.
const INLINE_WORDS: usize = 256;

/// The `used` of an arena that keeps nothing on the stack; see [`Scratch::lasting`].
const LASTING: usize = usize::MAX;

/// A bump arena that starts on the stack, and drops its contents in reverse order.
pub struct Scratch {
    used: Cell<usize>,
    cleanups: Cell<*mut Cleanup>,
    /// Caches the address of this thread's `ThreadSlots`, so that the borrow table needs only one
    /// thread-local lookup per call. It is null until then.
    pub(crate) cached_slots: Cell<*const ()>,
    inline: UnsafeCell<MaybeUninit<[Word; INLINE_WORDS]>>,
}

struct Cleanup {
    run: unsafe fn(*mut Cleanup),
    previous: *mut Cleanup,
}

#[repr(C)]
struct Node<T> {
    cleanup: Cleanup,
    value: T,
}

impl Scratch {
    /// Runs `body` with an empty arena. The arena holds pointers into itself and must not move, so
    /// it is only ever handed out by reference.
    #[inline(always)]
    pub fn with<R>(body: impl FnOnce(&Self) -> R) -> R {
        let mut place = MaybeUninit::<Self>::uninit();
        let this = place.as_mut_ptr();
        // Field by field, because the compiler would otherwise fill the whole buffer.
        // SAFETY: three fields are written here. The fourth, `inline`, is a `MaybeUninit`, so the
        // struct is then valid. `place` does not move, and outlives both `body` and the guard.
        let scratch = unsafe {
            (&raw mut (*this).used).write(Cell::new(0));
            (&raw mut (*this).cleanups).write(Cell::new(ptr::null_mut()));
            (&raw mut (*this).cached_slots).write(Cell::new(ptr::null()));
            &*this
        };
        let _guard = CleanUpOnDrop(scratch);
        body(scratch)
    }

    /// Runs `body` with an arena whose contents are all on the heap, and stay there until the second
    /// result is dropped. That is `None` if there are none.
    ///
    /// # Safety
    /// The contents need not be `Send`, so the caller must drop them on a thread that suits them.
    pub unsafe fn lasting<R>(body: impl FnOnce(&Self) -> R) -> (R, Option<Kept>) {
        Self::with(|scratch| {
            scratch.used.set(LASTING);
            (body(scratch), NonNull::new(scratch.cleanups.replace(ptr::null_mut())).map(Kept))
        })
    }

    /// Whether the contents outlast the call, and may be dropped by another thread.
    #[inline(always)]
    pub fn is_lasting(&self) -> bool {
        self.used.get() == LASTING
    }

    /// Uninitialised room for `count` words, if the stack has that much left.
    #[inline]
    pub(crate) fn inline_words(&self, count: usize) -> Option<*mut u64> {
        let used = self.used.get();
        (count <= INLINE_WORDS && used <= INLINE_WORDS - count).then(|| {
            self.used.set(used + count);
            self.inline.get().cast::<u64>().wrapping_add(used)
        })
    }

    /// Uninitialised room for `count` values, valid as long as the arena.
    #[inline]
    pub fn room<T>(&self, count: usize) -> *mut T {
        const { assert!(align_of::<T>() <= align_of::<Word>()) };
        let words = size_of::<T>().saturating_mul(count).div_ceil(size_of::<Word>());
        self.inline_words(words).unwrap_or_else(|| self.heap_words(words)).cast()
    }

    #[cold]
    fn heap_words(&self, count: usize) -> *mut u64 {
        let mut words = Vec::<u64>::with_capacity(count);
        let start = words.as_mut_ptr();
        self.keep_on_heap(words);
        start
    }

    /// Keeps `value` until the arena ends.
    #[inline]
    pub fn keep<T: 'static>(&self, value: T) -> &T {
        if !mem::needs_drop::<T>() {
            let place = self.room::<T>(1);
            // SAFETY: `room` returns memory that fits a `T`, is aligned for it and is handed out
            // only once. It stays valid as long as the arena, which the result borrows.
            return unsafe {
                place.write(value);
                &*place
            };
        }
        const { assert!(align_of::<T>() <= align_of::<Word>()) };
        let Some(place) = self.inline_words(size_of::<Node<T>>() / size_of::<Word>()) else {
            return self.keep_on_heap(value);
        };
        // SAFETY: the words are handed out only once. A node is aligned like a word, as asserted
        // above, so its size is a whole number of words and it fits. The arena does not move, and
        // the cleanup drops the node in place.
        unsafe { self.link(place.cast(), value, |node| node.cast::<Node<T>>().drop_in_place()) }
    }

    #[cold]
    fn keep_on_heap<T: 'static>(&self, value: T) -> &T {
        let place = Box::into_raw(Box::<Node<T>>::new_uninit());
        // SAFETY: the box fits a node, and the cleanup frees it.
        unsafe {
            self.link(place.cast(), value, |node| drop(Box::from_raw(node.cast::<Node<T>>())))
        }
    }

    /// # Safety
    /// `node` must be writable, and must not move or be freed until `run` is called with it. `run`
    /// must drop the value, and free the node if it is on the heap.
    #[inline]
    unsafe fn link<T>(&self, node: *mut Node<T>, value: T, run: unsafe fn(*mut Cleanup)) -> &T {
        let previous = self.cleanups.replace(node.cast());
        // SAFETY: the caller's promise.
        unsafe {
            node.write(Node { cleanup: Cleanup { run, previous }, value });
            &(*node).value
        }
    }
}

/// Lends `body` what `make` gives for each of `items`, on the stack if they are few.
///
/// Collecting a `SmallVec` would copy all of its room, which takes longer than a short call does.
#[inline(always)]
pub fn with_mapped<'i, A, T, R>(
    items: &'i [A],
    mut make: impl FnMut(&'i A) -> T,
    body: impl FnOnce(&[T]) -> R,
) -> R {
    const { assert!(!mem::needs_drop::<T>()) };
    let (mut inline, mut heap) = ([const { MaybeUninit::uninit() }; 8], Vec::new());
    let room = inline.get_mut(..items.len()).unwrap_or_else(|| {
        heap.reserve_exact(items.len());
        &mut heap.spare_capacity_mut()[..items.len()]
    });
    for (place, item) in room.iter_mut().zip(items) {
        place.write(make(item));
    }
    // SAFETY: the loop has written every place.
    body(unsafe { &*(ptr::from_mut(room) as *const [T]) })
}

/// The contents of an arena that has ended.
pub struct Kept(NonNull<Cleanup>);

// SAFETY: only `Scratch::lasting` hands one out, and its caller answers for the thread.
unsafe impl Send for Kept {}

impl Drop for Kept {
    fn drop(&mut self) {
        let mut next = self.0.as_ptr();
        while !next.is_null() {
            // SAFETY: `link` initialised every node of the list. A list is taken out of its arena
            // only once the arena's body has ended, so nothing borrows the values any more. Each
            // node is visited once, and its link is read before `run` frees it.
            unsafe {
                let Cleanup { run, previous } = next.read();
                run(next);
                next = previous;
            }
        }
    }
}

struct CleanUpOnDrop<'a>(&'a Scratch);

impl Drop for CleanUpOnDrop<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some(newest) = NonNull::new(self.0.cleanups.get()) {
            drop(Kept(newest));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;
    use std::rc::Rc;

    use super::*;

    #[test]
    fn values_stay_put_and_drop_in_reverse_order_past_the_inline_space() {
        struct Noisy(usize, Rc<RefCell<Vec<usize>>>);
        impl Drop for Noisy {
            fn drop(&mut self) {
                self.1.borrow_mut().push(self.0);
            }
        }
        let log = Rc::default();
        Scratch::with(|scratch| {
            let keep = |i| (scratch.keep(Noisy(i, Rc::clone(&log))), scratch.keep([i; 3]));
            let kept: Vec<_> = (0..500).map(keep).collect();
            assert!(kept.iter().enumerate().all(|(i, (a, b))| a.0 == i && **b == [i; 3]));
            assert!(log.borrow().is_empty());
        });
        assert!(log.borrow().iter().copied().eq((0..500).rev()));
    }
}
