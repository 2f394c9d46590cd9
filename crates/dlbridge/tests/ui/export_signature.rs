#[dlbridge::export]
async unsafe fn everything_at_once<T>((a, b): (i32, i32), lambda: f64, out: &mut f64, _x: T) {
    *out = lambda + f64::from(a + b);
}

#[dlbridge::export]
fn order(#[default(1)] _a: i32, _b: i32, #[rest] _c: Vec<i32>, #[rest] _d: Vec<i32>) {}

#[dlbridge::export]
fn marks(#[default] _a: i32, #[default(1)] #[rest] _b: i32, _c: impl Copy) {}

#[dlbridge::export(release_gil)]
fn option() {}

#[dlbridge::export(name = "two words")]
fn name() {}

#[dlbridge::export(tensor_cls = "ndarray")]
fn class() {}

#[dlbridge::export]
struct NotAFunction;

struct Counter;

impl Counter {
    #[dlbridge::export]
    fn method(&self) {}
}

#[dlbridge::export(hold_gil, hold_gil_below = 100)]
fn both_gil_options() {}

fn main() {}
