//! Conversions, containers, moves and the registry, with no Python in the process.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::Arc;

use dlbridge::prelude::*;
use dlbridge::{Array, Dict, FromValue, IntoValue, List, Map, Move, Shape};

fn failure<T: Debug>(result: Result<T>) -> String {
    result.unwrap_err().to_string()
}

#[derive(FromValue, IntoValue, Debug, PartialEq, Clone)]
struct Node<T> {
    r#type: Kind,
    payload: T,
    next: Option<Box<Node<T>>>,
}

#[derive(FromValue, IntoValue, Debug, PartialEq, Clone)]
enum Kind {
    Leaf,
    InnerNode,
}

#[derive(FromValue, IntoValue)]
struct Borrowing<'a> {
    name: &'a str,
    data: &'a [u8],
}

#[dlbridge::export]
fn total_length(x: Borrowing<'_>) -> usize {
    x.name.len() + x.data.len()
}

#[test]
fn derives_handle_generic_recursive_and_borrowing_structs() -> Result<()> {
    let leaf = Node { r#type: Kind::Leaf, payload: 300u16, next: None };
    let node = Node { r#type: Kind::InnerNode, payload: 1, next: Some(Box::new(leaf)) };
    let value = Value::new(node.clone())?;
    assert_eq!(value.get::<Node<u16>>()?, node);
    assert_eq!(value.get::<Map>()?.get::<String>("type")?.as_deref(), Some("inner_node"));
    assert_eq!(
        failure(value.get::<Node<u8>>()),
        "OverflowError: the value['next']['payload'] is out of the range of u8 (0 to 255)"
    );
    let borrowing = Borrowing { name: "a name on the heap", data: b"ab" };
    assert_eq!(dlbridge::function!(total_length).call::<usize>((borrowing,))?, 20);
    Ok(())
}

#[test]
fn a_result_is_checked_with_its_path() {
    let f = Function::new(|| (1, BTreeMap::from([("mask", "all")])));
    assert_eq!(
        failure(f.call::<(i32, BTreeMap<String, Tensor>)>(())),
        "TypeError: the function's result[1]['mask'] must be a tensor, got str"
    );
}

#[test]
fn keys_are_equal_as_in_python() -> Result<()> {
    let dict = Dict::new();
    dict.insert(1, "one")?;
    dict.insert(Shape(vec![2, 3]), "pair")?;
    dict.insert(1u128 << 100, "power")?;
    dict.insert((1u128 << 53 | 1) << 40, "54 bits")?;
    dict.insert(-((1i128 << 53) - 1) << 40, "53 bits")?;
    let get = |key: Value| dict.get::<String>(key).map(Option::unwrap_or_default);
    assert_eq!([get(true.into())?, get(1.0.into())?, get("1".into())?], ["one", "one", ""]);
    assert_eq!(get(Value::new((2, 3.0))?)?, "pair");
    assert_eq!(get(2f64.powi(100).into())?, "power");
    assert_eq!(get(2f64.powi(93).into())?, "");
    assert_eq!(get((2f64.powi(40) - 2f64.powi(93)).into())?, "53 bits");
    Ok(())
}

#[test]
fn a_map_keeps_the_first_place_and_the_last_value_of_a_key() -> Result<()> {
    let map = Map::new([("b", 1), ("a", 2), ("b", 3)])?;
    assert_eq!(format!("{map:?}"), "{'b': 3, 'a': 2}");
    Ok(())
}

#[test]
fn a_list_refuses_bad_indices_and_stays_whole() -> Result<()> {
    let list = List::new();
    list.assign([1, 2])?;
    assert_eq!(failure(list.set(2, 0)), "IndexError: list index 2 is out of range");
    assert!(list.remove(usize::MAX).is_err());
    assert!(list.assign([Ok(0), Err(Error::value_error("no"))]).is_err());
    list.insert(99, 3)?;
    assert_eq!((format!("{list:?}").as_str(), list.get::<i32>(3)?), ("[1, 2, 3]", None));
    Ok(())
}

#[test]
fn nesting_stops_at_256_levels_and_at_cycles() -> Result<()> {
    let deepest = (0..256).try_fold(Value::NONE, |inner, _| Value::new([inner]))?;
    let list = List::new();
    for refused in [Array::new([&deepest]).map(drop), list.push(&deepest)] {
        assert!(failure(refused).contains("nests deeper than 256"));
    }
    assert_eq!(failure(list.push(([&list],))), "ValueError: a container cannot hold itself");
    assert!(list.is_empty());
    Ok(())
}

#[test]
fn a_long_chain_of_lists_is_dropped_on_a_small_stack() -> Result<()> {
    let (head, token) = (List::new(), Arc::new(()));
    let last = (0..200_000).try_fold(head.clone(), |last, _| {
        let next = List::new();
        last.push(&next).map(|()| next)
    })?;
    let held = token.clone();
    last.push(Function::new(move || Arc::strong_count(&held)))?;
    drop(last);
    std::thread::Builder::new().stack_size(128 << 10).spawn(|| drop(head))?.join().unwrap();
    assert_eq!(Arc::strong_count(&token), 1);
    Ok(())
}

#[test]
fn a_move_leaves_the_callee_sole_owner() -> Result<()> {
    let is_sole = Function::new(|x: Option<Tensor>| x.is_some_and(|x| x.is_unique()));
    let tensor = Tensor::zeros::<f32>([1])?;
    assert!(!is_sole.call::<bool>((&tensor,))?);
    assert!(!is_sole.call::<bool>((Move(tensor.clone()),))?);
    assert!(is_sole.call::<bool>((Move(tensor),))?);
    Ok(())
}

#[test]
fn a_move_is_taken_once_or_else_released() -> Result<()> {
    let tensor = Tensor::zeros::<f32>([1])?;
    let twice = Function::variadic(|args| args[0].to_value().and_then(|_| args[0].to_value()));
    assert_eq!(
        failure(twice.call::<()>((Move(tensor.clone()),))),
        "ValueError: the value has already been moved"
    );
    Function::variadic(|_| Ok(Value::NONE)).call::<()>((Move(tensor.clone()),))?;
    assert!(tensor.is_unique());
    Ok(())
}

#[test]
fn the_registry_registers_replaces_lists_and_removes() -> Result<()> {
    let constant = |number: i32| Function::new(move || number);
    let call = |f: Option<Function>| f.map(|f| f.call::<i32>(())).transpose();
    dlbridge::register_global_func("b", constant(1))?;
    assert!(dlbridge::replace_global_func("a", constant(2)).is_none());
    assert_eq!(
        failure(dlbridge::register_global_func("b", constant(3))),
        "ValueError: a global function named 'b' is already registered"
    );
    assert_eq!(dlbridge::list_global_funcs(), ["a", "b"]);
    assert_eq!(call(dlbridge::replace_global_func("b", constant(4)))?, Some(1));
    assert_eq!(call(dlbridge::get_global_func("b"))?, Some(4));
    assert_eq!(call(dlbridge::remove_global_func("b"))?, Some(4));
    assert_eq!(call(dlbridge::get_global_func("b"))?, None);
    Ok(())
}
