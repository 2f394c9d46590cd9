//! The lock of an instance whose methods take `&mut self`.
//!
//! It is one word, and an uncontended use costs two atomic operations. The word alone keeps the
//! references apart; [`queue`] only decides who tries next, and who gives up.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::Arc;

use super::queue;
use super::word::{Access, Word};
use crate::Mismatch;
use crate::convert::Read;
use crate::process::host;
use crate::sys::scratch::Scratch;

/// Like a `RwLock` that a panic does not poison.
pub(super) struct Lock<T> {
    /// A box, which is leaked if the lock is dropped while it is held. See [`Hold`].
    word: NonNull<Word>,
    /// Whether `value` is initialised. Only the garbage collector takes it out.
    is_present: UnsafeCell<bool>,
    value: UnsafeCell<MaybeUninit<T>>,
}

// SAFETY: the word is atomic, and the lock owns the value.
unsafe impl<T: Send> Send for Lock<T> {}
// SAFETY: the word gives the cells to one writer, or to any number of readers.
unsafe impl<T: Send + Sync> Sync for Lock<T> {}

/// One thread's hold on a lock. It has no lifetime, so that a scratch space can keep it.
struct Hold(NonNull<Word>, Access);

impl Drop for Hold {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: a word is never freed while it is held, and only its address is used afterwards.
        let must_wake = unsafe { self.0.as_ref() }.release(self.1);
        queue::released(self.0.addr().get(), self.1, must_wake);
    }
}

impl Hold {
    #[inline]
    fn keep_in(self, scratch: &Scratch) {
        if scratch.is_lasting() {
            scratch.keep(self.into_lasting());
        } else {
            scratch.keep(self);
        }
    }

    #[cold]
    fn into_lasting(self) -> LastingHold {
        let Self(word, access) = *ManuallyDrop::new(self);
        LastingHold(word, queue::make_lasting((word.addr().get(), access)))
    }
}

/// An async method's hold, which any thread may end.
struct LastingHold(NonNull<Word>, Arc<queue::Claim>);

impl Drop for LastingHold {
    fn drop(&mut self) {
        let (lock, access) = *self.1;
        // SAFETY: a word is never freed while it is held.
        if unsafe { self.0.as_ref() }.release(access) {
            queue::wake(lock);
        }
    }
}

impl<T> Lock<T> {
    pub fn new(value: T) -> Self {
        let word = NonNull::from(Box::leak(Box::new(Word::new())));
        Self { word, is_present: true.into(), value: MaybeUninit::new(value).into() }
    }

    #[inline]
    fn word(&self) -> &Word {
        // SAFETY: the box lives at least as long as the lock.
        unsafe { self.word.as_ref() }
    }

    /// Where the value is.
    pub fn address(&self) -> usize {
        self.value.get().addr()
    }

    /// The value is initialised, and may be accessed in that way, for as long as the hold lasts.
    #[inline]
    fn hold(&self, access: Access) -> Read<(Hold, *mut T)> {
        queue::acquire(self.word(), access)?;
        let hold = Hold(self.word, access);
        // SAFETY: the flag changes only under the collector's hold, which excludes this one.
        if !unsafe { *self.is_present.get() } {
            return Err(collected());
        }
        Ok((hold, self.value.get().cast()))
    }

    pub fn read(&self) -> Read<impl Deref<Target = T>> {
        let (hold, value) = self.hold(Access::Read)?;
        Ok(Guard::<T, false> { _hold: hold, value, lock: PhantomData })
    }

    pub fn write(&self) -> Read<impl DerefMut<Target = T>> {
        let (hold, value) = self.hold(Access::Write)?;
        Ok(Guard::<T, true> { _hold: hold, value, lock: PhantomData })
    }

    /// Like [`Lock::read`], until `scratch` ends.
    #[inline]
    pub fn read_during<'a>(&'a self, scratch: &'a Scratch) -> Read<&'a T> {
        let (hold, value) = self.hold(Access::Read)?;
        hold.keep_in(scratch);
        // SAFETY: both the lock and the hold outlive `'a`.
        Ok(unsafe { &*value })
    }

    /// Like [`Lock::write`], until `scratch` ends.
    #[inline]
    #[allow(clippy::mut_from_ref, reason = "the hold makes it the only reference")]
    pub fn write_during<'a>(&'a self, scratch: &'a Scratch) -> Read<&'a mut T> {
        let (hold, value) = self.hold(Access::Write)?;
        hold.keep_in(scratch);
        // SAFETY: both the lock and the hold outlive `'a`.
        Ok(unsafe { &mut *value })
    }

    /// Lends the value to `body`, unless it is in use or gone. See [`Word::take_for_collector`].
    pub fn show(&self, body: impl FnOnce(&mut T)) {
        // SAFETY: the hold is exclusive, and the value is there.
        self.hold_for_collector().inspect(|_| body(unsafe { &mut *self.value.get().cast() }));
    }

    /// Takes the value out for good, unless it is in use or gone.
    pub fn take(&self) -> Option<T> {
        // SAFETY: the hold is exclusive, the value is there, and the flag keeps others from it.
        self.hold_for_collector().map(|_hold| unsafe {
            *self.is_present.get() = false;
            self.value.get().cast::<T>().read()
        })
    }

    fn hold_for_collector(&self) -> Option<Hold> {
        let is_taken = self.word().take_for_collector(host::collector_round());
        let hold = is_taken.then(|| Hold(self.word, Access::Write))?;
        // SAFETY: the hold is exclusive.
        unsafe { *self.is_present.get() }.then_some(hold)
    }
}

#[cold]
fn collected() -> Mismatch {
    Mismatch::new("ReferenceError", "was garbage, and the collector has dropped its Rust struct")
}

impl<T> Drop for Lock<T> {
    fn drop(&mut self) {
        // SAFETY: the word came from a box, and only a hold could use it from now on. Nothing
        // borrows the value any more, and the flag says whether it is there.
        unsafe {
            if !self.word().is_held() {
                drop(Box::from_raw(self.word.as_ptr()));
            }
            if *self.is_present.get_mut() {
                self.value.get_mut().assume_init_drop();
            }
        }
    }
}

struct Guard<'a, T, const WRITES: bool> {
    _hold: Hold,
    value: *mut T,
    lock: PhantomData<&'a Lock<T>>,
}

impl<T, const WRITES: bool> Deref for Guard<'_, T, WRITES> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: the guard has a hold, and borrows the lock.
        unsafe { &*self.value }
    }
}

impl<T> DerefMut for Guard<'_, T, true> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as in `deref`, and the hold is exclusive.
        unsafe { &mut *self.value }
    }
}
