use dlbridge::prelude::*;

struct Unknown;

#[dlbridge::export]
fn parameter(_fine: i32, _unknown: Unknown) {}

#[dlbridge::export]
fn result() -> Unknown {
    Unknown
}

#[dlbridge::export]
fn default(#[default("one")] _count: i32) {}

#[dlbridge::export]
fn element(_mask: TensorView<'_, bool>) {}

fn main() {}
