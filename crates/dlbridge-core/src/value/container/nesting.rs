//! Keeps nested containers from overflowing the stack or leaking in cycles.

use std::cell::{Cell, RefCell};
use std::collections::HashSet;

use crate::object::{Object, ObjectInfo, Role};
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

/// Prepares the mutable `container` for `value`, unless that would close a cycle or nest too deep.
///
/// Returns what to put in, which for another library's container is the value's foreign form.
pub(super) fn prepare_insert(container: &Object, value: Value) -> Result<Value> {
    if is_container(&value) {
        check_nesting(container, &value)?;
    }
    if may_bring_tensors(&value) {
        container.note_tensors();
    }
    if container.is_ours() { Ok(value) } else { crate::tvm::give_away(value) }
}

fn check_nesting(container: &Object, value: &ValueRef) -> Result<()> {
    let mut level = vec![value.to_value()?];
    // The containers that were seen stay alive here, so that no address is reused meanwhile.
    let (mut seen, mut alive) = (HashSet::new(), Vec::new());
    for _ in 0..MAX_DEPTH {
        if level.is_empty() {
            return Ok(());
        }
        for value in std::mem::take(&mut level) {
            let address = value.as_object().map(Object::as_raw);
            if address == Some(container.as_raw()) {
                return Err(Error::value_error("a container cannot hold itself"));
            }
            if seen.insert(address) {
                level.extend(children(&value).into_iter().filter(|child| is_container(child)));
                alive.push(value);
            }
        }
    }
    Err(too_deep().about("a container"))
}

fn is_container(value: &ValueRef) -> bool {
    matches!(value.unpack(), Unpacked::Array(_) | Unpacked::List(_) | Unpacked::Map(_))
}

fn children(value: &ValueRef) -> Vec<Value> {
    match value.unpack() {
        Unpacked::Array(array) => array.to_vec(),
        Unpacked::List(list) => list.to_vec(),
        Unpacked::Map(map) => map.entries().into_iter().flat_map(<[Value; 2]>::from).collect(),
        _ => Vec::new(),
    }
}

/// Drops a container's values with bounded recursion.
///
/// Mutable containers can be chained to any depth by growing the innermost one.
pub(super) fn drop_values(values: impl Iterator<Item = Value>) {
    const DEEPEST: usize = 32;
    thread_local! {
        static DEPTH: Cell<usize> = const { Cell::new(0) };
        static POSTPONED: RefCell<Vec<Value>> = const { RefCell::new(Vec::new()) };
    }
    let depth = DEPTH.get();
    if depth >= DEEPEST {
        // The outermost call drops these later. While the thread exits, `POSTPONED` may be gone
        // already, and the values are then dropped here, with the unused closure.
        let _ = POSTPONED.try_with(|postponed| postponed.borrow_mut().extend(values));
        return;
    }
    DEPTH.set(depth + 1);
    values.for_each(drop);
    while depth == 0
        && let Ok(Some(value)) = POSTPONED.try_with(|postponed| postponed.borrow_mut().pop())
    {
        drop(value);
    }
    DEPTH.set(depth);
}
