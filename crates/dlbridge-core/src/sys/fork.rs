//! Handlers around `fork`.
#![allow(unsafe_code)]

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
