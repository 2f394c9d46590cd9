use std::cell::Cell;
use std::rc::Rc;

use dlbridge::Stream;
use dlbridge::prelude::*;

fn a_closure_that_threads_cannot_share(count: Cell<u8>) -> Function {
    Function::variadic(move |_| Value::new(count.replace(1)))
}

fn a_closure_that_threads_cannot_drop(count: Rc<u8>) -> Function {
    Function::variadic(move |_| Value::new(*count))
}

fn a_stream_is_restored_on_another_thread() {
    fn send(_: impl Send) {}
    send(Stream::DEFAULT.enter(Device::CPU));
}

fn main() {}
