//! The borrows for which a thread's eight slots had no room.

use std::ptr::NonNull;
use std::sync::Arc;

use super::footprint::Footprint;
use super::index::Index;
use super::search::Search;
use super::slot::{OVERFLOW, Slot};

/// The most slots that a thread keeps for reuse.
pub(super) const MAX_SPARES: usize = 256;

/// Slots on the heap. Each is an `Arc`, which unlike a `Box` may move while a guard points into it.
#[derive(Default)]
pub(super) struct Overflow {
    /// These are kept apart so that a reader need not pass other readers.
    readers: Index,
    writers: Index,
    spares: Vec<Arc<Slot>>,
    ticks_since_sweep: usize,
}

impl Overflow {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    #[inline(always)]
    fn len(&self) -> usize {
        self.readers.slots().len() + self.writers.slots().len()
    }

    /// It may still say yes for a while after the last writer has ended.
    #[inline(always)]
    pub fn has_writers(&self) -> bool {
        !self.writers.slots().is_empty()
    }

    pub fn slots(&self) -> impl Iterator<Item = &Arc<Slot>> {
        self.readers.slots().iter().chain(self.writers.slots())
    }

    /// Records a borrow. The slot is valid until that ends.
    pub fn add(&mut self, footprint: &Footprint, write: bool, state: u64) -> NonNull<Slot> {
        let slot = self.spares.pop().unwrap_or_else(|| Arc::new(Slot::new()));
        slot.publish_footprint(footprint, state | OVERFLOW);
        let address = NonNull::from(&*slot);
        if write { &mut self.writers } else { &mut self.readers }.push(slot);
        address
    }

    /// Whether any of these borrows conflicts with that of `search`.
    pub fn has_conflict(&mut self, search: &mut Search<'_>) -> bool {
        self.tick();
        self.writers.has_hit(search) || search.write && self.readers.has_hit(search)
    }

    /// Notes that a borrow begins or has ended, and now and then frees the slots of ended ones.
    ///
    /// A sweep is due after half as many ticks as there are slots. So each tick pays for two slots,
    /// and none is left when the last borrow has ended with a tick.
    #[inline(never)]
    pub fn tick(&mut self) {
        self.ticks_since_sweep += 1;
        if 2 * self.ticks_since_sweep < self.len() {
            return;
        }
        self.ticks_since_sweep = 0;
        for index in [&mut self.readers, &mut self.writers] {
            index.sweep(|slot| {
                if self.spares.len() < MAX_SPARES {
                    self.spares.push(slot);
                }
            });
        }
    }
}
