//! Conversions to and from Rust types.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;

use dlbridge::prelude::*;
use dlbridge::{Bytes, FromValue, IntoValue, Pointer, Shape};

/// Defines functions that return their argument after it has been a Rust type.
macro_rules! through {
    ($($name:ident: $type:ty,)* ; $($other:ident),*) => {
        $(
            #[dlbridge::export]
            fn $name(x: $type) -> $type {
                x
            }
        )*
        crate::members!($($name,)* $($other),*);
    };
}
pub(super) use through;

through! {
    as_bool: bool,
    as_i8: i8,
    as_u8: u8,
    as_i32: i32,
    as_i64: i64,
    as_u64: u64,
    as_i128: i128,
    as_u128: u128,
    as_f32: f32,
    as_f64: f64,
    as_path: PathBuf,
    as_dtype: DataType,
    as_device: Device,
    as_shape: Shape,
    as_pointer: Pointer,
    as_option: Option<i32>,
    as_ints: Vec<i64>,
    as_triple: [u8; 3],
    as_pair: (String, f64),
    as_table: HashMap<String, Vec<u8>>,
    as_sorted: BTreeMap<i32, Bytes>,
    as_options: Options,
    as_tree: Tree,
    ;
    as_str, as_bytes, result_as_batch
}

#[dlbridge::export]
fn as_str(x: &str) -> &str {
    x
}

#[dlbridge::export]
fn as_bytes(x: &[u8]) -> &[u8] {
    x
}

#[derive(FromValue, IntoValue)]
struct Options {
    rate: Rate,
    method: Method,
    span: Span,
    limit: Option<u8>,
}

#[derive(FromValue, IntoValue)]
struct Rate(f64);

#[derive(FromValue, IntoValue)]
struct Span(i32, i32);

#[derive(FromValue, IntoValue)]
enum Method {
    Euler,
    RungeKutta,
}

#[derive(FromValue, IntoValue)]
struct Tree(Vec<Tree>);

#[derive(FromValue, IntoValue)]
struct Batch {
    mask: Tensor,
    dtype: Option<DataType>,
}

/// Returns `f()`, which must be a pair of a float and a `Batch`.
#[dlbridge::export]
fn result_as_batch(f: Function) -> Result<(f64, Batch)> {
    f.call(())
}
