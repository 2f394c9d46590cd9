//! Rust's side of what `libtvm_ffi` adds.

use std::collections::BTreeMap;

use dlbridge::prelude::*;
use dlbridge::tvm_ffi::{self, ForeignClass, ForeignObject};
use dlbridge::{Dict, FromValue, List, Move, ValueRef};

crate::members!(
    foreign_construct,
    foreign_get,
    foreign_set,
    foreign_call,
    foreign_pair,
    allocate_for,
    move_into,
    fill_from_threads,
);

#[dlbridge::export]
fn foreign_construct(
    key: &str,
    args: Vec<Value>,
    named: BTreeMap<String, Value>,
) -> Result<ForeignObject> {
    let keywords = named.iter().map(|(name, value)| (name.as_str(), value));
    ForeignClass::named(key)?.construct_with_keywords(args, keywords)
}

#[dlbridge::export]
fn foreign_get(object: ForeignObject, name: &str) -> Result<(&'static str, Value)> {
    Ok((object.class().key(), object.get(name)?))
}

#[dlbridge::export]
fn foreign_set(object: ForeignObject, name: &str, value: Value) -> Result<()> {
    object.set(name, value)
}

#[dlbridge::export]
fn foreign_call(object: ForeignObject, name: &str, #[rest] args: Vec<&ValueRef>) -> Result<Value> {
    object.call(name, args)
}

#[derive(FromValue)]
struct Pair {
    a: i64,
    b: i64,
}

#[dlbridge::export]
fn foreign_pair(pair: Pair) -> (i64, i64) {
    (pair.a, pair.b)
}

/// A tensor like `x` from the caller's allocator, and whether dlbridge made it after all.
#[dlbridge::export]
fn allocate_for(x: &TensorRef) -> Result<(Tensor, bool)> {
    let tensor = tvm_ffi::allocate(x.dtype(), x.shape(), x.device())?;
    let is_ours = tensor.is_unique();
    Ok((tensor, is_ours))
}

#[dlbridge::export]
fn move_into(f: Function, value: Value) -> Result<Value> {
    f.call((Move(value),))
}

/// Four threads each add `count` elements and entries.
#[dlbridge::export]
fn fill_from_threads(list: List, dict: Dict, count: usize) -> Result<()> {
    let fill = |first: usize| {
        (first..first + count)
            .try_for_each(|key| list.push(key).and(dict.insert(key, key).map(drop)))
    };
    std::thread::scope(|scope| {
        let threads = [0, 1, 2, 3].map(|thread| scope.spawn(move || fill(thread * count)));
        threads.into_iter().try_for_each(|thread| thread.join().expect("no thread panics"))
    })
}
