//! Python code that runs while dlbridge starts, as a destructor or a signal handler may.
#![cfg(feature = "python")]

use std::sync::mpsc;

use dlbridge::python::initialize;
use pyo3::prelude::*;
use pyo3::types::PyCFunction;

#[test]
fn a_call_during_the_start_is_refused_rather_than_left_waiting() {
    Python::initialize();
    Python::attach(|py| {
        let (report, nested) = mpsc::channel();
        let intrude = PyCFunction::new_closure(py, None, None, move |args, _| {
            report.send(initialize(args.py()).map_err(|error| error.to_string())).unwrap();
        });
        py.import("atexit").unwrap().setattr("register", intrude.unwrap()).unwrap();

        initialize(py).unwrap();
        let refusal = "RuntimeError: dlbridge was called while it was starting";
        assert_eq!(nested.try_iter().collect::<Vec<_>>(), [Err(refusal.to_owned())]);
        initialize(py).unwrap();
    });
}
