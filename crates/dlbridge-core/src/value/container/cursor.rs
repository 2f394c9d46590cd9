//! Walks the keys of a map without first copying all of them.

use std::ops::Range;

use crate::error::memory;
use crate::{Map, Result, Value};

/// The entries that a walk has yet to visit. A map numbers its entries as they are inserted.
#[repr(C)]
pub(super) struct Unvisited {
    pub first: u64,
    pub end: u64,
}

impl Unvisited {
    pub const ALL: Self = Self { first: 0, end: u64::MAX };

    pub fn range(&self) -> Range<u64> {
        self.first..self.end
    }
}

/// A place among the keys of one map, which may change meanwhile. It visits no key that is
/// inserted after its first batch.
pub struct KeyCursor {
    unvisited: Unvisited,
    batch_size: usize,
}

impl KeyCursor {
    /// The place before the first key.
    pub const START: Self = Self { unvisited: Unvisited::ALL, batch_size: 16 };

    /// Whether there will be no more keys.
    pub fn is_done(&self) -> bool {
        self.unvisited.range().is_empty()
    }

    /// The next keys of `map`.
    ///
    /// The map finds the place by counting from its first entry. Each batch is twice as large as
    /// the one before, so a whole walk still takes linear time.
    pub fn next_batch(&mut self, map: &Map) -> Result<Vec<Value>> {
        if self.is_done() {
            return Ok(Vec::new());
        }
        let Some(additions) = map.additions() else {
            let keys = memory::collect(map.try_entries()?.into_iter().map(|(key, _)| Ok(key)))?;
            self.unvisited.end = 0;
            return Ok(keys);
        };
        let room = self.batch_size.min(map.len());
        let mut keys = memory::collect(std::iter::repeat_n(Ok(Value::NONE), room))?;
        let count = additions.fill_with_keys(map, &mut self.unvisited, &mut keys);
        keys.truncate(count);
        self.batch_size *= 2;
        Ok(keys)
    }
}
