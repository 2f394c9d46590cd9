//! Handlers around `fork`.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU16};

use once_cell::race::OnceBox;

/// A handler. In the child it must not wait for anything, since only the forking thread is there.
type Handler = Option<extern "C" fn()>;

/// Runs `before` ahead of every later `fork`, and the others after it.
pub fn at_fork(before: Handler, in_parent: Handler, in_child: Handler) {
    #[cfg(unix)]
    // SAFETY: the handlers are safe functions of a library that is never unloaded.
    unsafe {
        let coerce = |handler: Handler| handler.map(|f| f as unsafe extern "C" fn());
        libc::pthread_atfork(coerce(before), coerce(in_parent), coerce(in_child));
    }
    #[cfg(not(unix))]
    let _ = (before, in_parent, in_child);
}

/// Whether the process began with this thread, by a fork or otherwise. Only Linux ever says so.
pub fn is_initial_thread() -> bool {
    #[cfg(target_os = "linux")]
    // SAFETY: neither call takes an argument or can fail.
    return unsafe { libc::syscall(libc::SYS_gettid) == libc::getpid().into() };
    #[cfg(not(target_os = "linux"))]
    false
}

static GENERATION: AtomicU16 = AtomicU16::new(0);

/// Makes [`generation`] count the forks from now on.
pub fn count_forks() {
    static IS_COUNTING: AtomicBool = AtomicBool::new(false);
    extern "C" fn count_fork() {
        GENERATION.fetch_add(1, Relaxed);
    }
    if !IS_COUNTING.load(Relaxed) && !IS_COUNTING.swap(true, Relaxed) {
        at_fork(None, None, Some(count_fork));
    }
}

/// How many forks lie between this process and the first that called [`count_forks`].
#[inline]
pub fn generation() -> u16 {
    GENERATION.load(Relaxed)
}

/// A static of which the child of a fork gets a new one, since the parent's may be locked for good.
pub struct PerProcess<T>(OnceBox<(u16, T, Self)>);

impl<T: Default> PerProcess<T> {
    /// One whose value is not made yet.
    #[expect(clippy::new_without_default, reason = "it is only for statics")]
    pub const fn new() -> Self {
        Self(OnceBox::new())
    }

    /// The value of this process.
    pub fn get(&self) -> &T {
        count_forks();
        let (made_in, value, in_child) =
            self.0.get_or_init(|| Box::new((generation(), T::default(), Self::new())));
        if *made_in == generation() { value } else { in_child.get() }
    }
}
