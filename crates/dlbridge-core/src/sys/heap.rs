//! Asks the system's allocator how much it has left, and advises the kernel on large blocks.
#![allow(unsafe_code)]

/// Whether a block of `size` bytes could be allocated now. No memory is touched.
pub(crate) fn can_allocate(size: usize) -> bool {
    // SAFETY: the block is freed unused, and `free` accepts null. Without `black_box` the compiler
    // would remove both calls and assume success.
    unsafe {
        let block = std::hint::black_box(libc::malloc(size));
        libc::free(block);
        !block.is_null()
    }
}

/// Asks Linux to back a new, large block with huge pages, as NumPy does from the same size on.
/// The first write to 2 MiB then costs one page fault instead of 512.
#[inline]
pub(crate) fn prefer_huge_pages(start: *mut u8, size: usize) {
    #[cold]
    fn advise(start: *mut u8, size: usize) {
        /// A multiple of every size that Linux's ordinary pages have.
        const PAGE: usize = 64 << 10;
        let skipped = start.addr().next_multiple_of(PAGE) - start.addr();
        let (_start, _size) = (start.wrapping_add(skipped), (size - skipped) / PAGE * PAGE);
        // SAFETY: this advice changes no contents, and a refusal does no harm.
        #[cfg(all(target_os = "linux", not(miri)))]
        unsafe {
            libc::madvise(_start.cast(), _size, libc::MADV_HUGEPAGE)
        };
    }
    if size >= 4 << 20 {
        advise(start, size);
    }
}
