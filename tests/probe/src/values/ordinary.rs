//! The Rust types that take Python's other sequences, its sets, time spans, enums and text columns.

use std::collections::{BTreeSet, HashSet};
use std::time::Duration;

use dlbridge::prelude::*;
use dlbridge::{Bytes, FromValue, IntoValue, Map};

super::typed::through! {
    as_floats: Vec<f32>,
    as_bools: Vec<bool>,
    as_strings: Vec<String>,
    as_byte_strings: Vec<Bytes>,
    as_nullable_strings: Vec<Option<String>>,
    as_nullable_u64s: Vec<Option<u64>>,
    as_set: HashSet<i64>,
    as_sorted_set: BTreeSet<char>,
    as_map: Map,
    as_char: char,
    as_duration: Duration,
    as_figure: Figure,
    as_size: Size,
    ;
    nanoseconds_of, result_as_strings, zeros_shaped
}

#[derive(FromValue, IntoValue)]
enum Figure {
    Point,
    #[dlbridge(rename = "no-figure")]
    Nothing,
    Circle(f64),
    Line(i32, i32),
    #[dlbridge(rename = "box")]
    Square {
        #[dlbridge(rename = "side-length")]
        side: u32,
        #[dlbridge(default)]
        filled: bool,
    },
    Group(Vec<Figure>),
}

#[derive(FromValue, IntoValue)]
#[dlbridge(untagged)]
enum Size {
    Auto,
    Square(u32),
    Pair(u32, u32),
    Named { width: u32, height: u32 },
}

#[dlbridge::export]
fn nanoseconds_of(spans: Vec<Duration>) -> Vec<u128> {
    spans.iter().map(Duration::as_nanos).collect()
}

#[dlbridge::export]
fn result_as_strings(f: Function) -> Result<Vec<String>> {
    f.call(())
}

/// Zeros of `shape`, with the dtype and kind of `like`.
#[dlbridge::export]
fn zeros_shaped(shape: Vec<usize>, like: &TensorRef) -> Result<Tensor> {
    Tensor::zeros_of(like.dtype(), shape)
}
