//! Keeps nested containers from overflowing the stack or leaking in cycles.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::error::memory;
use crate::object::{Object, ObjectInfo, Role};
use crate::process::shared::shared;
use crate::sys::fork::at_fork;
use crate::sys::lock::SpinLock;
use crate::value::Unpacked;
use crate::{Error, Mismatch, Result, Value, ValueRef};

/// How deeply containers may nest.
pub const MAX_DEPTH: usize = 256;

/// The error for a container beyond [`MAX_DEPTH`].
#[cold]
pub fn too_deep() -> Mismatch {
    Mismatch::new(
        "ValueError",
        format_args!("holds itself or nests deeper than {MAX_DEPTH} levels"),
    )
}

/// Completes `info` for an immutable container of `values`, which decide its depth, whether
/// dropping it may block, and whether it holds tensors. It fails beyond [`MAX_DEPTH`].
pub(super) fn info_around<'v>(
    info: ObjectInfo,
    values: impl Iterator<Item = &'v Value>,
) -> Result<ObjectInfo> {
    let inherit = |info: ObjectInfo, inner: &Object| ObjectInfo {
        depth: info.depth.max(inner.depth() + 1),
        may_block: info.may_block || inner.drop_may_block(),
        holds_tensors: info.holds_tensors || inner.with_value(may_bring_tensors),
        ..info
    };
    let info =
        values.filter_map(|value| value.as_object()).fold(ObjectInfo { depth: 1, ..info }, inherit);
    if usize::from(info.depth) <= MAX_DEPTH {
        Ok(info)
    } else {
        Err(too_deep().about("a container"))
    }
}

/// Completes `info` for a mutable container. That may come to hold anything, so dropping it may
/// block.
pub(super) const fn mutable(info: ObjectInfo) -> ObjectInfo {
    ObjectInfo { depth: 1, may_block: true, ..info }
}

/// Whether a tensor may be reached through `value`. That is always so for a mutable container,
/// since it can be given a tensor later, without the containers around it being told.
fn may_bring_tensors(value: &ValueRef) -> bool {
    match value.unpack() {
        Unpacked::Tensor(_) | Unpacked::ForeignTensor(_) | Unpacked::List(_) => true,
        Unpacked::Array(array) => array.0.may_hold_tensors(),
        Unpacked::Map(map) => map.0.role() == Some(Role::DICT) || map.0.may_hold_tensors(),
        _ => false,
    }
}

/// What to put into the mutable `container` for `value`. For another library's container, that is
/// the value's foreign form.
pub(super) fn prepare_insert(container: &Object, value: Value) -> Result<Value> {
    if may_bring_tensors(&value) {
        container.note_tensors();
    }
    if container.is_ours() { Ok(value) } else { crate::tvm::give_away(value) }
}

/// Lets `insert` put `values` into the mutable `container`, unless that would close a cycle or nest
/// too deep. It may run under a lock, so it must not drop the last reference to a value.
pub(super) fn insert_checked<V: AsRef<[Value]>, R>(
    container: &Object,
    values: &mut V,
    insert: impl FnOnce(&mut V) -> Result<R>,
) -> Result<R> {
    let queue = to_search(values.as_ref(), 1)?;
    if queue.is_empty() {
        return insert(values);
    }
    // Two threads could each add one half of a cycle, so the search and the insertion are one step.
    let mut search = Search { queue, ..Search::default() };
    shared().nesting_lock().with(|| search.check(container).and_then(|()| insert(values)))
}

/// This copy's lock for [`insert_checked`]. All copies use that of the first.
pub(crate) extern "C" fn local_nesting_lock() -> &'static SpinLock {
    static LOCK: SpinLock = SpinLock::new();
    static IS_WATCHING_FORKS: AtomicBool = AtomicBool::new(false);
    // It guards no data of its own, so a child can simply take it from a thread that is gone.
    extern "C" fn release() {
        LOCK.release();
    }
    if !IS_WATCHING_FORKS.swap(true, Ordering::Relaxed) {
        at_fork(None, None, Some(release));
    }
    &LOCK
}

/// Those of `values` through which a mutable container may be reached. The depth of the others is
/// known, and is checked here. The values lie within `depth` containers.
fn to_search(values: &[Value], depth: usize) -> Result<Vec<Value>> {
    let mut found = Vec::new();
    for value in values.iter().filter(|value| is_container(value)) {
        if depth + usize::from(value.as_object().map_or(0, Object::depth).max(1)) > MAX_DEPTH {
            return Err(too_deep().about("a container"));
        }
        if may_bring_tensors(value) {
            memory::push(&mut found, value.clone())?;
        }
    }
    Ok(found)
}

fn is_container(value: &ValueRef) -> bool {
    matches!(value.unpack(), Unpacked::Array(_) | Unpacked::List(_) | Unpacked::Map(_))
}

/// A search through nested containers, one level at a time.
///
/// It keeps all that it has met, so that no address is reused and nothing dies under the lock.
#[derive(Default)]
struct Search {
    /// The containers to look into, in the order in which they were met.
    queue: Vec<Value>,
    /// The addresses of those that have been looked into.
    seen: HashMap<usize, ()>,
    /// What the lists and maps among them held.
    copies: Vec<Vec<Value>>,
}

impl Search {
    fn check(&mut self, container: &Object) -> Result<()> {
        let (mut depth, mut next) = (1, 0);
        while next < self.queue.len() {
            depth += 1;
            for index in std::mem::replace(&mut next, self.queue.len())..self.queue.len() {
                self.visit(self.queue[index].clone(), depth, container)?;
            }
        }
        Ok(())
    }

    fn visit(&mut self, value: Value, depth: usize, container: &Object) -> Result<()> {
        let address = value.as_object().map_or(0, |object| object.as_raw().addr());
        if address == container.as_raw().addr() {
            return Err(Error::value_error("a container cannot hold itself"));
        }
        if memory::insert(&mut self.seen, address, ())?.is_some() {
            return Ok(());
        }
        let children = match value.unpack() {
            Unpacked::Array(array) => to_search(array, depth)?,
            Unpacked::List(list) => to_search(self.keep(list.try_to_vec()?)?, depth)?,
            Unpacked::Map(map) => {
                let flat = map.try_entries()?.into_iter().flat_map(<[Value; 2]>::from);
                to_search(self.keep(memory::collect(flat.map(Ok))?)?, depth)?
            }
            _ => Vec::new(),
        };
        children.into_iter().try_for_each(|child| memory::push(&mut self.queue, child))
    }

    fn keep(&mut self, contents: Vec<Value>) -> Result<&[Value]> {
        memory::push(&mut self.copies, contents)?;
        Ok(&self.copies[self.copies.len() - 1])
    }
}

/// Drops the values in a container or an error with bounded recursion.
///
/// Mutable containers can be chained to any depth by growing the innermost one, and errors by
/// giving each a cause.
pub(crate) fn drop_values(values: impl Iterator<Item = Value>) {
    const DEEPEST: usize = 32;
    // Neither has a destructor, so both still work while the thread exits.
    thread_local! {
        static DEPTH: Cell<usize> = const { Cell::new(0) };
        static POSTPONED: RefCell<ManuallyDrop<Vec<Value>>> =
            const { RefCell::new(ManuallyDrop::new(Vec::new())) };
    }
    if DEPTH.get() >= DEEPEST {
        for value in values.filter(|value| value.as_object().is_some()) {
            // Without memory to postpone it, the value is dropped here after all.
            if POSTPONED.with_borrow_mut(|postponed| postponed.try_reserve(1)).is_ok() {
                POSTPONED.with_borrow_mut(|postponed| postponed.push(value));
            }
        }
        return;
    }
    // A destructor may switch greenlets, so these calls need not end in the reverse order of their
    // start. Hence the depth is counted and not restored, and every call drops what is postponed.
    DEPTH.set(DEPTH.get() + 1);
    values.for_each(drop);
    while let postponed = POSTPONED.with_borrow_mut(|postponed| std::mem::take(&mut **postponed))
        && !postponed.is_empty()
    {
        drop(postponed);
    }
    DEPTH.set(DEPTH.get() - 1);
}
