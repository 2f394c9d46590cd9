//! A program loads a library, and only then joins a Python in which another copy came first.
#![cfg(all(feature = "python", feature = "loader"))]

use dlbridge::{Module, Tensor};
use pyo3::prelude::*;

#[test]
#[ignore = "`make test-python` runs it, once the package and the plugin are built"]
fn a_loaded_library_follows_its_loader_to_another_table() {
    let plugin = Module::load(std::env::var("DLBRIDGE_PLUGIN").unwrap()).unwrap();
    let function = |name| plugin.function(name).unwrap();
    Python::initialize();
    Python::attach(|py| {
        py.import("dlbridge").unwrap();
        dlbridge::python::initialize(py).unwrap();
    });

    let tensor = Tensor::zeros::<f32>([4]).unwrap();
    for _ in 0..2 {
        function("fill_f32").call::<()>((&tensor, 1.0)).unwrap();
    }
    let view = tensor.view::<f32, 1>().unwrap();
    let write = function("fill_f32").call::<()>((&tensor, 2.0));
    let alias: Tensor = function("read_only_alias").call((&tensor,)).unwrap();
    assert_eq!((write.is_err(), view[0], alias.is_read_only()), (true, 1.0, true));
}
