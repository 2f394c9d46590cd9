//! What the table's logic takes from the system. `tests/loom.rs` compiles that logic again, with a
//! module of its own in place of this one.

pub(super) use std::sync::atomic::{AtomicU64, compiler_fence, fence};

pub(super) use crate::sys::locked::{Guard, Locked};
pub(super) use crate::sys::membarrier;

/// Marks one step of a loop whose length depends on the number of borrows or of threads. The tests
/// of growth count these.
#[inline(always)]
pub(super) fn count_step() {
    #[cfg(test)]
    super::tests::STEPS.set(super::tests::STEPS.get() + 1);
}
