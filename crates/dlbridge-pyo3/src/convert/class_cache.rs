//! Remembers which item of a list each Python class was found to need.

use std::sync::atomic::{AtomicU64, Ordering};

use dlbridge_core::Result;

use super::Lineage;
use crate::TypeObj;
use crate::cpython::version_tag;

/// Each entry is a class's version tag, some bits of its address, and an index.
///
/// Python never reuses a tag and gives a changed class a new one, so the table holds no
/// references and needs no invalidation.
pub(super) struct ClassCache([AtomicU64; 512]);

const INDEX_BITS: u64 = 0xff;

impl ClassCache {
    pub const fn new() -> Self {
        Self([const { AtomicU64::new(0) }; 512])
    }

    #[inline(always)]
    fn place(&self, class: &TypeObj<'_>) -> (&AtomicU64, u64) {
        let tag = version_tag(class);
        let address = (class.as_ptr().addr() as u32) << 4;
        let key = u64::from(tag) << 32 | u64::from(address) | INDEX_BITS;
        (&self.0[tag as usize % self.0.len()], key)
    }

    #[inline(always)]
    pub fn get(&self, class: &TypeObj<'_>) -> Option<usize> {
        let (entry, key) = self.place(class);
        let entry = entry.load(Ordering::Relaxed);
        (entry | INDEX_BITS == key && entry != 0).then_some((entry & INDEX_BITS) as usize)
    }

    /// Finds the index of the first of `count` items that `claims` the class, or else `count`.
    #[cold]
    pub fn decide(
        &self,
        class: &TypeObj<'_>,
        count: usize,
        claims: fn(usize, &Lineage<'_>) -> Result<bool>,
    ) -> Result<usize> {
        let lineage = Lineage::of(class);
        // An interrupt may have hidden a name, and a wrong answer would be cached.
        crate::error::check_postponed()?;
        // A lookup gives the class a tag if it has none.
        lineage.has("__dlpack__")?;
        let (entry, key) = self.place(class);
        let mut index = 0;
        while index < count && !claims(index, &lineage)? {
            index += 1;
        }
        if key >> 32 != 0 {
            entry.store(key & !INDEX_BITS | index as u64, Ordering::Relaxed);
        }
        Ok(index)
    }
}
