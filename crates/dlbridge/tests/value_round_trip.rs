//! Random nested values cross a call unchanged, and leave nothing alive.

use std::collections::BTreeMap;
use std::sync::Arc;

use dlbridge::prelude::*;
use dlbridge::{Array, Bytes, Dict, Handle, List, Map, Move, Shape};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngAlgorithm, TestRng, TestRunner};

/// Holds a share of the test's token, whose count is then the number of live objects.
struct Tracked(#[allow(dead_code, reason = "only its count matters")] Arc<()>, u8);

#[dlbridge::class]
impl Tracked {}

#[derive(Clone, Debug)]
enum Model {
    None,
    Bool(bool),
    Int(i128),
    Float(f64),
    Text(String),
    Bytes(Vec<u8>),
    Shape(Vec<i64>),
    Tensor(Vec<i32>),
    Instance(u8),
    Function(u8),
    Array(Vec<Model>),
    List(Vec<Model>),
    Map(BTreeMap<String, Model>),
    Dict(BTreeMap<i64, Model>),
}

fn models() -> impl Strategy<Value = Model> {
    use prop::collection::{btree_map, vec};
    let leaves = prop_oneof![
        Just(Model::None),
        any::<bool>().prop_map(Model::Bool),
        (any::<i128>(), 0..128).prop_map(|(int, shift)| Model::Int(int >> shift)),
        prop::num::f64::ANY.prop_map(Model::Float),
        "(?s).{0,10}".prop_map(Model::Text),
        vec(any::<u8>(), 0..12).prop_map(Model::Bytes),
        vec(any::<i64>(), 0..4).prop_map(Model::Shape),
        vec(any::<i32>(), 0..4).prop_map(Model::Tensor),
        any::<u8>().prop_map(Model::Instance),
        any::<u8>().prop_map(Model::Function),
    ];
    leaves.prop_recursive(6, 64, 5, |inner| {
        prop_oneof![
            vec(inner.clone(), 0..5).prop_map(Model::Array),
            vec(inner.clone(), 0..5).prop_map(Model::List),
            btree_map(".{0,9}", inner.clone(), 0..5).prop_map(Model::Map),
            btree_map(any::<i64>(), inner, 0..5).prop_map(Model::Dict),
        ]
    })
}

fn build(model: &Model, token: &Arc<()>) -> Result<Value> {
    let build = |model| build(model, token);
    match model {
        Model::None => Ok(Value::NONE),
        Model::Bool(value) => Value::new(value),
        Model::Int(value) => Value::new(value),
        Model::Float(value) => Value::new(value),
        Model::Text(text) => Value::new(text),
        Model::Bytes(bytes) => Value::new(bytes.as_slice()),
        Model::Shape(sizes) => Value::new(Shape(sizes.clone())),
        Model::Tensor(elements) => Value::new(Tensor::from_slice(elements, [elements.len()])),
        Model::Instance(number) => Value::new(Tracked(token.clone(), *number)),
        Model::Function(number) => {
            let captured = Handle::new(Tracked(token.clone(), *number));
            Value::new(Function::new(move || captured.1))
        }
        Model::Array(items) => Value::new(Array::new(items.iter().map(build))),
        Model::List(items) => {
            let list = List::new();
            list.assign(items.iter().map(build)).map(|()| list.into())
        }
        Model::Map(entries) => Value::new(Map::new(entries.iter().map(|(k, v)| (k, build(v))))),
        Model::Dict(entries) => {
            let dict = Dict::new();
            entries.iter().try_for_each(|(key, value)| dict.insert(key, build(value)).map(drop))?;
            Ok(dict.into())
        }
    }
}

fn check_all<'m>(models: impl ExactSizeIterator<Item = &'m Model>, values: &[Value]) -> Result<()> {
    assert_eq!(models.len(), values.len());
    models.zip(values).try_for_each(|(model, value)| check(model, value))
}

fn check(model: &Model, value: &Value) -> Result<()> {
    match model {
        Model::None => assert!(value.is_none()),
        Model::Bool(expected) => assert_eq!(value.get::<bool>()?, *expected),
        Model::Int(expected) => assert_eq!(value.get::<i128>()?, *expected),
        Model::Float(expected) => assert_eq!(value.get::<f64>()?.to_bits(), expected.to_bits()),
        Model::Text(expected) => assert_eq!(value.get::<String>()?, *expected),
        Model::Bytes(expected) => assert_eq!(value.get::<Bytes>()?.0, *expected),
        Model::Shape(expected) => assert_eq!(value.get::<Shape>()?.0, *expected),
        Model::Tensor(expected) => {
            assert_eq!(value.get::<Tensor>()?.view::<i32, 1>()?.to_vec()?, *expected);
        }
        Model::Instance(expected) => assert_eq!(value.get::<Handle<Tracked>>()?.1, *expected),
        Model::Function(expected) => {
            assert_eq!(value.get::<Function>()?.call::<u8>(())?, *expected)
        }
        Model::Array(items) => check_all(items.iter(), &value.get::<Array>()?)?,
        Model::List(items) => check_all(items.iter(), &value.get::<List>()?.to_vec())?,
        Model::Map(entries) => {
            let found = value.get::<BTreeMap<String, Value>>()?;
            assert!(found.keys().eq(entries.keys()));
            check_all(entries.values(), &found.into_values().collect::<Vec<_>>())?;
        }
        Model::Dict(entries) => {
            let dict = value.get::<Dict>()?;
            assert_eq!(dict.len(), entries.len());
            for (key, model) in entries {
                check(model, &dict.get(key)?.expect("the key is there"))?;
            }
        }
    }
    Ok(())
}

#[test]
fn random_values_round_trip_and_leave_nothing_alive() {
    let echo = Function::new(|x: Value| x);
    let refuse = Function::new(|_: Value, _: bool| ());
    let config = Config { failure_persistence: None, ..Config::with_cases(500) };
    let seeded = TestRng::deterministic_rng(RngAlgorithm::ChaCha);
    let outcome = TestRunner::new_with_rng(config, seeded).run(&models(), |model| {
        let token = Arc::new(());
        let value = build(&model, &token)?;
        check(&model, &echo.call((&value,))?)?;
        prop_assert!(refuse.call::<()>((Move(value.clone()), "no bool")).is_err());
        check(&model, &echo.call((Move(value),))?)?;
        prop_assert_eq!(Arc::strong_count(&token), 1);
        Ok(())
    });
    outcome.unwrap();
}
