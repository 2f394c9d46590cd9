//! Keeps the process alive when Python ends a thread that is inside dlbridge.
//!
//! Once Python is finalizing, it ends any other thread that asks for the GIL. Before 3.14 it calls
//! `pthread_exit` for that, which in glibc unwinds the stack. Unwinding aborts the process when it
//! reaches Rust, or a C++ destructor such as the one in which torch takes the GIL back. Any Python
//! code can let the GIL go and ask for it again, so no list of guarded places would be complete.
//!
//! Instead each thread gets a clean-up handler when it first enters dlbridge. The handler runs
//! before any frame is unwound, and puts the thread to sleep for good, as Python 3.14 does.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::atomic::{AtomicUsize, Ordering};

use dlbridge_core::for_python::code_of_each_copy;

/// Room for glibc's `struct _pthread_cleanup_buffer`.
type Link = [usize; 4];

unsafe extern "C" {
    fn _pthread_cleanup_push(link: *mut Link, handler: extern "C" fn(*mut c_void), _: *mut c_void);
    fn _pthread_cleanup_pop(link: *mut Link, run: c_int);
    #[cfg_attr(not(Py_3_13), link_name = "_Py_IsFinalizing")]
    safe fn Py_IsFinalizing() -> c_int;
}

/// A live thread that is known to be guarded, or 0. Comparing with this is cheaper than reaching
/// a thread-local from a shared library.
static LATEST: AtomicUsize = AtomicUsize::new(0);

/// Guards this thread, which has the GIL.
#[inline(always)]
pub fn guard_attached_thread() {
    #[cold]
    #[inline(never)]
    extern "C" fn become_latest() {
        if GUARD.try_with(|_| ()).is_ok() {
            LATEST.store(thread_pointer(), Ordering::Relaxed);
        }
    }
    if LATEST.load(Ordering::Relaxed) != thread_pointer() {
        become_latest();
    }
}

/// Guards this thread. It writes nothing that is shared, so many threads can call it at once.
#[inline]
pub fn guard_thread() {
    let _ = GUARD.try_with(|_| ());
}

/// A new thread may get the pointer of one that has ended, or that a fork has left behind.
pub fn forget_latest_thread() {
    LATEST.store(0, Ordering::Relaxed);
}

#[inline(always)]
fn thread_pointer() -> usize {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: on x86-64 Linux, this word holds the address of the thread's control block.
    unsafe {
        let pointer;
        std::arch::asm!("mov {}, fs:0", out(reg) pointer, options(nostack, readonly, pure));
        pointer
    }
    #[cfg(not(target_arch = "x86_64"))]
    // SAFETY: the call always succeeds.
    unsafe {
        libc::pthread_self() as usize
    }
}

/// This thread's entry in glibc's list of clean-up handlers.
///
/// glibc runs a handler once unwinding has passed the address of its entry. An entry on the heap
/// counts as deeper than every frame, so its handler runs first.
struct Guard(*mut Link);

thread_local!(static GUARD: Guard = Guard::new());

impl Guard {
    fn new() -> Self {
        let link = Box::into_raw(Box::default());
        // SAFETY: the entry stays allocated until `drop` has taken it out of the list.
        unsafe { _pthread_cleanup_push(link, sleep_if_ended_by_python, ptr::null_mut()) };
        Self(link)
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        forget_latest_thread();
        // SAFETY: `new` boxed the entry and added it on this thread. Thread-locals are destroyed
        // newest first, so the entries that other copies of dlbridge added later are gone.
        unsafe {
            _pthread_cleanup_pop(self.0, 0);
            drop(Box::from_raw(self.0));
        }
    }
}

extern "C" fn sleep_if_ended_by_python(_: *mut c_void) {
    // A thread that has left dlbridge again ends as it would have, since someone may join it.
    if Py_IsFinalizing() != 0 && is_inside_dlbridge() {
        loop {
            std::thread::park();
        }
    }
}

/// Whether the code that `pthread_exit` is about to unwind includes a binary with dlbridge in it.
fn is_inside_dlbridge() -> bool {
    const MOST_FRAMES: usize = 4096;
    let mut frames = vec![ptr::null_mut(); MOST_FRAMES];
    // SAFETY: there is room for that many addresses.
    let count = unsafe { libc::backtrace(frames.as_mut_ptr(), MOST_FRAMES as c_int) } as usize;
    let ours: Vec<_> = code_of_each_copy().filter_map(binary_with).collect();
    let is_ours = |frame: &*mut c_void| binary_with(*frame).is_some_and(|it| ours.contains(&it));
    // The first frames are the handler's own.
    count == MOST_FRAMES || frames[..count].iter().skip_while(|it| is_ours(it)).any(is_ours)
}

/// The start of the program or shared library that holds `code`.
fn binary_with(code: *const c_void) -> Option<*mut c_void> {
    let mut info = MaybeUninit::uninit();
    // SAFETY: the call takes any address, and fills `info` when it succeeds.
    unsafe { (libc::dladdr(code, info.as_mut_ptr()) != 0).then(|| info.assume_init().dli_fbase) }
}
