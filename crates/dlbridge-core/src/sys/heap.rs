//! Asks the system's allocator how much it has left.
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
