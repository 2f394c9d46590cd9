//! Python objects that Rust holds untouched.

use std::collections::BTreeMap;

use dlbridge::prelude::*;

crate::members! {
    keep, keep_all, attribute_of, method_of, method_with_zeros, items_of, opaque_as_table, opaque_as_total,
    opaque_type_name, pass_opaque,
}

fn on_a_thread<R: Send>(work: impl FnOnce() -> R + Send) -> R {
    std::thread::scope(|scope| scope.spawn(work).join().expect("the work does not panic"))
}

/// Takes any object and returns it.
#[dlbridge::export]
fn keep(x: Opaque) -> Opaque {
    x
}

#[dlbridge::export]
fn keep_all(
    first: Value,
    #[rest] _others: Vec<Value>,
    objects: Vec<Option<Opaque>>,
) -> (Value, Vec<Option<Opaque>>) {
    (first, objects)
}

#[dlbridge::export]
fn attribute_of(x: Opaque, name: &str) -> Result<Opaque> {
    on_a_thread(|| x.attribute(name))
}

/// Returns `x.name((1, 2), ["a"])`.
#[dlbridge::export]
fn method_of(x: Opaque, name: &str) -> Result<Opaque> {
    on_a_thread(|| x.call_method(name, ((1, 2), vec!["a"])))
}

/// Returns `x.name(t)` for a new tensor with the shape of `like`.
#[dlbridge::export]
fn method_with_zeros(x: Opaque, name: &str, like: &TensorRef) -> Result<Opaque> {
    x.call_method(name, (Tensor::zeros::<f32>(like.shape())?,))
}

/// The first `count` outcomes of iterating `x` as ints: each an int, or the text of an error.
#[dlbridge::export]
fn items_of(x: Opaque, count: usize) -> Result<Vec<Value>> {
    let items = x.iter::<i64>()?.take(count);
    let outcome = |item: Result<i64>| item.map_or_else(|e| Value::new(e.to_string()), Value::new);
    on_a_thread(|| items.map(outcome).collect())
}

type Table = BTreeMap<String, Vec<(u8, Option<f64>)>>;

#[dlbridge::export]
fn opaque_as_table(x: Opaque) -> Result<Table> {
    on_a_thread(|| x.get())
}

/// The sum of the tensors that `x` turns out to be a list of.
#[dlbridge::export]
fn opaque_as_total(x: Opaque) -> Result<f32> {
    let tensors: Vec<Tensor> = x.get()?;
    tensors.iter().map(|tensor| Ok(tensor.view::<f32, ANY_RANK>()?.iter().sum::<f32>())).sum()
}

#[dlbridge::export]
fn opaque_type_name(x: Opaque) -> String {
    x.type_name()
}

/// Returns `f(x)`, with neither converted.
#[dlbridge::export]
fn pass_opaque(f: Function, x: Opaque) -> Result<Opaque> {
    f.call((&x,))
}
