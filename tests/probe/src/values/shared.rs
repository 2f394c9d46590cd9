//! Containers, moves and global functions.

use dlbridge::prelude::*;
use dlbridge::{Array, Dict, List, Map, Move, Pointer, Shape};

crate::members! {
    new_list, new_dict, list_push, dict_insert, dict_lookup, freeze, map_with_native_keys,
    lend_nested, new_tensor, is_sole_owner, move_tensor_into, result_is_sole_owner, call_global,
    register_adder, unregister, global_names,
}

#[dlbridge::export]
fn new_list() -> List {
    List::new()
}

#[dlbridge::export]
fn new_dict() -> Dict {
    Dict::new()
}

#[dlbridge::export]
fn list_push(list: List, value: Value) -> Result<()> {
    list.push(value)
}

#[dlbridge::export]
fn dict_insert(dict: Dict, key: Value, value: Value) -> Result<Option<Value>> {
    dict.insert(key, value)
}

#[dlbridge::export]
fn dict_lookup(dict: Dict, key: Value) -> Result<Option<Value>> {
    dict.get(key)
}

#[dlbridge::export]
fn freeze(array: Array, map: Map) -> (Array, Map) {
    (array, map)
}

/// A map whose keys are of types that a Python dict never brings.
#[dlbridge::export]
fn map_with_native_keys() -> Result<Map> {
    Map::new([(Value::new(Shape(vec![2, 3]))?, "shape"), (Pointer(8).into(), "pointer")])
}

/// Calls `f([{"deep": (tensor,)}])` with a new tensor `[0, 1]`.
#[dlbridge::export]
fn lend_nested(f: Function) -> Result<Value> {
    f.call(([Map::new([("deep", (new_tensor()?,))])?],))
}

#[dlbridge::export]
fn new_tensor() -> Result<Tensor> {
    Tensor::from_slice(&[0f32, 1.0], [2])
}

#[dlbridge::export]
fn is_sole_owner(x: Tensor) -> bool {
    x.is_unique()
}

#[dlbridge::export]
fn move_tensor_into(f: Function) -> Result<Value> {
    f.call((Move(new_tensor()?),))
}

/// Moves a new tensor into `f`, and says whether nothing else holds the one that comes back.
#[dlbridge::export]
fn result_is_sole_owner(f: Function) -> Result<bool> {
    Ok(f.call::<Tensor>((Move(new_tensor()?),))?.is_unique())
}

#[dlbridge::export]
fn call_global(name: &str, #[rest] args: Vec<Value>) -> Result<Option<Value>> {
    dlbridge::get_global_func(name).map(|function| function.call(args)).transpose()
}

#[dlbridge::export]
fn register_adder(name: &str, amount: i64) -> Result<()> {
    dlbridge::register_global_func(name, Function::new(move |x: i64| x + amount))
}

#[dlbridge::export]
fn unregister(name: &str) -> Option<Function> {
    dlbridge::remove_global_func(name)
}

#[dlbridge::export]
fn global_names() -> Vec<String> {
    dlbridge::list_global_funcs()
}
