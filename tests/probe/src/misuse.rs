//! Safe Rust that tries to outlive what it borrows from Python.

use std::cell::Cell;

use dlbridge::prelude::*;

crate::members!(read_after, store_with_the_thread, panic_with_a_bomb);

type Borrowed<'a> = (&'a str, &'a [u8], TensorView<'a, u8>);
type Copied = (String, Vec<u8>, Vec<u8>);

/// Calls `f()`, and only then reads what the items borrow.
#[dlbridge::export]
fn read_after(items: Vec<Borrowed<'_>>, f: Function) -> Result<Vec<Copied>> {
    f.call::<()>(())?;
    items
        .iter()
        .map(|(text, bytes, x)| Ok((text.to_string(), bytes.to_vec(), x.to_vec()?)))
        .collect()
}

/// Keeps `value` until the thread ends. The main thread ends after Python has.
#[dlbridge::export]
fn store_with_the_thread(value: Value) {
    thread_local!(static KEPT: Cell<Value> = const { Cell::new(Value::NONE) });
    KEPT.set(value);
}

/// Panics with a payload whose destructor panics.
#[dlbridge::export]
fn panic_with_a_bomb(x: Tensor) {
    struct Bomb(Tensor);
    impl Drop for Bomb {
        fn drop(&mut self) {
            panic!("the payload panicked, holding {}", *self.0);
        }
    }
    std::panic::panic_any(Bomb(x));
}
