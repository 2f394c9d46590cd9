//! Corrects PyO3's record of the GIL, which goes stale when other code releases the GIL.
//!
//! The record is a thread-local count of the PyO3 frames that hold the GIL. PyO3 has no way to read
//! it, and clears it only for a thread that has the GIL, whereas a native call or a drop must not
//! wait for that. So this finds the count among the extension's thread-locals, by what PyO3's own
//! functions do to it. If no single word behaves like it, nothing is ever written.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::hint::black_box;
use std::num::NonZeroIsize;
use std::ops::Range;
use std::ptr;
use std::sync::atomic::{AtomicIsize, Ordering};

use dlbridge_core::for_python::LockRecord;
use pyo3::Python;

use super::is_attached;

const WORD: usize = size_of::<isize>();

thread_local!(static ANCHOR: usize = const { 0 });

/// The distance in bytes from `ANCHOR` to the count. It is the same on every thread.
static OFFSET: AtomicIsize = AtomicIsize::new(0);

/// Finds the record, and has the core correct it on the way into a user's code.
pub(crate) fn correct_from_now_on(py: Python<'_>) {
    static RECORD: LockRecord = LockRecord { clear_if_stale, restore };
    if let Some(address) = find_count(py) {
        OFFSET.store(address.wrapping_sub(anchor()) as isize, Ordering::Relaxed);
        // The compiler must take these for unknown functions, which may change any thread-local.
        black_box(&RECORD).install();
    }
}

fn clear_if_stale() -> Option<NonZeroIsize> {
    // SAFETY: this is installed only once the count has been found, and the count is this thread's.
    // 0 is what PyO3 itself stores while the GIL is released.
    unsafe {
        let count = count();
        let stale = NonZeroIsize::new(count.read_volatile().max(0)).filter(|_| !is_attached())?;
        count.write_volatile(0);
        Some(stale)
    }
}

fn restore(stale: NonZeroIsize) {
    // SAFETY: as in `clear_if_stale`. The frames that made the count are still on the stack.
    unsafe { count().write_volatile(stale.get()) }
}

fn anchor() -> usize {
    ANCHOR.with(|anchor| ptr::from_ref(anchor).expose_provenance())
}

fn count() -> *mut isize {
    ptr::with_exposed_provenance_mut(anchor().wrapping_add_signed(OFFSET.load(Ordering::Relaxed)))
}

/// The address of the one word that each `attach` raises by one, and that `detach` clears.
fn find_count(py: Python<'_>) -> Option<usize> {
    // The loader's lock must not be awaited with the GIL, since its holder may be waiting for that.
    let block = py.detach(thread_local_block)?;
    let addresses = (block.start.next_multiple_of(WORD)..=block.end - WORD).step_by(WORD);
    // SAFETY: the words lie in this thread's block, which lasts as long as the thread.
    let read = |address| unsafe { ptr::with_exposed_provenance::<isize>(address).read_volatile() };
    let snapshot = || addresses.clone().map(read).collect::<Vec<_>>();
    // Before an unknown function runs, the compiler must really store the count.
    let snapshot: &(dyn Fn() -> Vec<isize> + Sync) = black_box(&snapshot);
    // SAFETY: `py` proves that the thread is attached.
    let [once, twice, detached] = unsafe {
        Python::attach_unchecked(|py| {
            [snapshot(), Python::attach_unchecked(|_| snapshot()), py.detach(snapshot)]
        })
    };
    let is_count =
        |at: usize| once[at] > 0 && twice[at].wrapping_sub(1) == once[at] && detached[at] == 0;
    let mut found = addresses.clone().enumerate().filter(|&(at, _)| is_count(at));
    found.next().filter(|_| found.next().is_none()).map(|(_, address)| address)
}

/// The addresses of this thread's thread-locals in this extension.
fn thread_local_block() -> Option<Range<usize>> {
    unsafe extern "C" fn visit(info: *mut libc::dl_phdr_info, _: usize, out: *mut c_void) -> c_int {
        // SAFETY: the loader describes one binary with its headers, and passes on `&mut found`.
        let (info, headers, found) = unsafe {
            let headers = std::slice::from_raw_parts((*info).dlpi_phdr, (*info).dlpi_phnum.into());
            (&*info, headers, &mut *out.cast::<Option<Range<usize>>>())
        };
        let start = info.dlpi_tls_data.expose_provenance();
        *found = (headers.iter().find(|header| header.p_type == libc::PT_TLS))
            .map(|header| start..start + header.p_memsz as usize)
            .filter(|block| start != 0 && block.contains(&anchor()));
        found.is_some().into()
    }
    // A thread gets its block when it first uses it.
    black_box(anchor());
    let mut found: Option<Range<usize>> = None;
    // SAFETY: `visit` matches its last argument.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut found).cast()) };
    found
}
