//! A Rust program that starts Python and ends it again, while its threads go on.
#![cfg(feature = "python")]
#![allow(unsafe_code)]

use std::sync::mpsc;
use std::thread;

use dlbridge::prelude::*;
use dlbridge::python::convert_func;
use dlbridge::{Status, call_by_token};
use pyo3::prelude::*;

/// One test, because the process has one Python and each step is a stage of its life.
#[test]
fn callbacks_work_from_many_threads_until_python_ends() {
    let early = call_by_token::<()>("pyfunc_0", ()).unwrap_err();
    assert_eq!(early.status(), Status::InvalidArgument);
    assert!(early.message().contains("no trampoline"), "{early}");
    dlbridge::register_global_func("before_python", Function::new(|| 1)).unwrap();

    let (working, at_work) = mpsc::channel();
    let start = |py: Python<'_>| {
        let function = |source| convert_func(&py.eval(source, None, None).unwrap(), None).unwrap();
        let total = function(c"lambda x: sum(memoryview(x))");
        let work = |size: usize| {
            let (total, mut working) = (total.clone(), Some(working.clone()));
            let tensor = Tensor::from_vec(vec![2i32; size], [size]).unwrap();
            thread::spawn(move || {
                loop {
                    match total.call::<usize>((&tensor,)) {
                        Ok(sum) => assert_eq!(sum, 2 * size),
                        Err(error) => return error,
                    }
                    working.take().inspect(|working| working.send(()).unwrap());
                }
            })
        };
        let workers: Vec<_> = (0..8).map(work).collect();
        py.detach(move || (0..8).for_each(|_| at_work.recv().unwrap()));

        let unknown = call_by_token::<()>("pyfunc_0", ()).unwrap_err();
        assert!(unknown.message().contains("is unknown"), "{unknown}");
        (workers, total, function(c"lambda: 1 / 0").call::<()>(()).unwrap_err())
    };
    // SAFETY: Python starts once in this process, and what outlives it is made to.
    let (workers, total, error) = unsafe { pyo3::with_embedded_python_interpreter(start) };

    for worker in workers {
        let refusal = worker.join().unwrap();
        assert!(refusal.is_shutdown() && !refusal.is_worth_logging(), "{refusal}");
    }
    assert!(total.call::<()>(()).unwrap_err().is_shutdown());
    assert_eq!(error.to_string(), "ZeroDivisionError: <lost, because Python has shut down>");
    assert_eq!(dlbridge::get_global_func("before_python").unwrap().call::<i32>(()).unwrap(), 1);
}
