//! `Callback`, and structs that read what a callback returns.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::Duration;

use dlbridge::prelude::*;
use dlbridge::{FromValue, IntoValue};

crate::members! {
    give, give_others, give_as_function, give_keywords, call_back, call_with_mapping, logits_of,
    logits_of_function, loss_of_function, scores_of, same_callback, lend_views, lend_view_to_function,
    total_of_result, is_unique_while_viewing, nested_total, encode_texts,
}

#[derive(IntoValue)]
struct Batch {
    ids: Tensor,
}

fn sample() -> Result<((i32, i32), Vec<&'static str>, Batch)> {
    Ok(((1, 2), vec!["a", "b"], Batch { ids: Tensor::from_slice(&[1i64, 2, 3], [3])? }))
}

/// Returns `f((1, 2), ["a", "b"], {"ids": array})`.
#[dlbridge::export(tensor_cls = "numpy.ndarray")]
fn give(f: Callback) -> Result<Opaque> {
    f.call(sample()?)
}

/// Like `give`, through a `Function`.
#[dlbridge::export(tensor_cls = "numpy.ndarray")]
fn give_as_function(f: Callback) -> Result<Opaque> {
    Function::from(f).call(sample()?)
}

/// Calls `f` with the types that the call ABI lacks.
#[dlbridge::export]
fn give_others(f: Callback) -> Result<Opaque> {
    let (path, members) = (PathBuf::from("a/b"), BTreeSet::from([(1, 2)]));
    f.call((vec![path], members, Duration::from_millis(1500)))
}

#[derive(IntoValue)]
struct Settings {
    padding: bool,
    sizes: Vec<u8>,
}

/// Calls `f` with keywords from a struct, from a map and from pairs.
#[dlbridge::export]
fn give_keywords(f: Callback) -> Result<[Opaque; 3]> {
    Ok([
        f.call_with_keywords((0,), Settings { padding: true, sizes: vec![1] })?,
        f.call_with_keywords((), BTreeMap::from([("span", (1, 2))]))?,
        f.call_with_keywords((), [("axis", 0)])?,
    ])
}

/// Returns `f(*args)`, called from another thread.
#[dlbridge::export]
fn call_back(f: Callback, #[rest] args: Vec<Value>) -> Result<Opaque> {
    std::thread::spawn(move || f.call(args)).join().expect("the call does not panic")
}

/// Returns `f(**keywords)`.
#[dlbridge::export]
fn call_with_mapping(f: Callback, keywords: Opaque) -> Result<Opaque> {
    f.call_with_keywords((), keywords)
}

#[dlbridge::export]
fn same_callback(f: Function) -> Callback {
    f.into()
}

#[derive(FromValue)]
#[dlbridge(ignore_unknown)]
struct Output {
    logits: Tensor,
}

/// The field `logits` of what `f()` returns.
#[dlbridge::export]
fn logits_of(f: Callback) -> Result<Tensor> {
    Ok(f.call::<Output>(())?.logits)
}

#[dlbridge::export]
fn logits_of_function(f: Function) -> Result<Tensor> {
    Ok(f.call::<Output>(())?.logits)
}

/// The number in the pair that `f()` returns.
#[dlbridge::export]
fn loss_of_function(f: Function) -> Result<f64> {
    Ok(f.call::<(f64, Vec<Tensor>)>(())?.0)
}

#[derive(FromValue, IntoValue)]
struct Scores {
    values: Vec<f64>,
    label: Option<String>,
}

/// What `f()` returns, read as a struct that refuses unknown keys.
#[dlbridge::export]
fn scores_of(f: Callback) -> Result<Scores> {
    f.call(())
}

/// Calls `f([x], out, also=x)`.
#[dlbridge::export]
fn lend_views(f: Callback, x: TensorView<'_, f32>, out: TensorMut<'_, f32>) -> Result<()> {
    f.call_with_keywords((vec![&x], &out), [("also", &x)])
}

#[dlbridge::export]
fn lend_view_to_function(x: TensorView<'_, f32>, f: Function) -> Result<()> {
    f.call((&x,))
}

/// The sum of the vector that `f()` returns.
#[dlbridge::export(hold_gil)]
fn total_of_result(f: Callback) -> Result<f32> {
    f.call_and_view((), |x: TensorView<'_, f32, 1>| Ok(x.iter().sum()))
}

/// Whether a new tensor that `f` was given has no other owner while the result is read.
#[dlbridge::export]
fn is_unique_while_viewing(f: Callback) -> Result<bool> {
    let state = Tensor::zeros::<f32>([2])?;
    f.call_and_view((&state,), |_: TensorView<'_, f32, 1>| Ok(state.is_unique()))
}

/// Like `total_of_result`, but another thread calls `meanwhile` before the view is read.
#[dlbridge::export]
fn nested_total(f: Callback, meanwhile: Callback) -> Result<f32> {
    f.call_and_view((), |x: TensorView<'_, f32, 1>| {
        std::thread::spawn(move || meanwhile.call::<()>(())).join().expect("it does not panic")?;
        Ok(x.iter().sum())
    })
}

#[derive(IntoValue)]
struct Tokenizing {
    padding: bool,
    return_tensors: &'static str,
}

#[derive(FromValue)]
#[dlbridge(ignore_unknown)]
struct Encoded {
    last_hidden_state: Tensor,
}

/// The hidden states that a Hugging Face model gives `texts`.
#[dlbridge::export(tensor_cls = "torch.Tensor")]
fn encode_texts(tokenizer: Callback, model: Callback, texts: Vec<String>) -> Result<Tensor> {
    let options = Tokenizing { padding: true, return_tensors: "pt" };
    let batch: Opaque = tokenizer.call_with_keywords((texts,), options)?;
    Ok(model.call_with_keywords::<Encoded>((), batch)?.last_hidden_state)
}
