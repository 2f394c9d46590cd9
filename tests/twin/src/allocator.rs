//! An allocator that counts, and whose blocks no other allocator could free.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering};

/// Each block starts with this many bytes of [`MARK`], before what the caller gets.
const MARGIN: usize = 256;
const MARK: u8 = 0xd1;

pub static ALLOCATED: AtomicUsize = AtomicUsize::new(0);
pub static FREED: AtomicUsize = AtomicUsize::new(0);

struct Marking;

#[global_allocator]
static ALLOCATOR: Marking = Marking;

fn with_margin(layout: Layout) -> Layout {
    Layout::from_size_align(layout.size() + MARGIN, layout.align()).unwrap_or(layout)
}

// SAFETY: each block is the system's, shifted by a multiple of every alignment in use.
unsafe impl GlobalAlloc for Marking {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATED.fetch_add(1, Ordering::Relaxed);
        // SAFETY: the margin lies within the block.
        unsafe {
            let block = System.alloc(with_margin(layout));
            if block.is_null() {
                return block;
            }
            block.write_bytes(MARK, MARGIN);
            block.add(MARGIN)
        }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        FREED.fetch_add(1, Ordering::Relaxed);
        // SAFETY: `alloc` put a margin before the block. If it is not there, the test fails loudly.
        unsafe {
            let block = pointer.sub(MARGIN);
            if block.cast::<[u8; MARGIN]>().read() != [MARK; MARGIN] {
                std::process::abort();
            }
            System.dealloc(block, with_margin(layout));
        }
    }
}
