//! A Rust program starts Python, and runs a torch model on its own buffers from several threads.
#![forbid(unsafe_code)]

use std::thread;

use dlbridge::prelude::*;
use dlbridge::python::{Exception, convert_func};
use pyo3::ffi::c_str;
use pyo3::prelude::*;

const THREADS: usize = 4;
const BATCHES: usize = 250;
const ROWS: usize = 16;

fn main() -> Result<()> {
    Python::initialize();
    let [predict, parameters] = Python::attach(load_model).map_err(Exception::from)?;
    let (weight, bias): (Tensor, Tensor) = parameters.call(())?;

    let worst = thread::scope(|scope| {
        let (predict, weight, bias) = (&predict, &weight, &bias);
        let workers: Vec<_> = (0..THREADS)
            .map(|seed| scope.spawn(move || serve(seed, predict, weight, bias)))
            .collect();
        let mut errors = workers.into_iter().map(|worker| worker.join().expect("no panic"));
        errors.try_fold(0f32, |worst, error| error.map(|error| worst.max(error)))
    })?;
    println!(
        "{} batches on {THREADS} threads; largest difference from Rust: {worst:e}",
        THREADS * BATCHES
    );

    let wrong = Tensor::zeros::<f32>([1, 1])?;
    if let Err(error) = predict.call::<()>((&wrong, &wrong)) {
        println!("a wrong shape gives {error:?}");
    }
    Ok(())
}

fn load_model(py: Python<'_>) -> PyResult<[Callback; 2]> {
    let module =
        PyModule::from_code(py, c_str!(include_str!("../model.py")), c"model.py", c"model")?;
    let tensor_cls = py.import("torch")?.getattr("Tensor")?;
    let callback =
        |name| convert_func(&module.getattr(name)?, Some(&tensor_cls)).map(Callback::from);
    Ok([callback("predict")?, callback("parameters")?])
}

/// Runs batches through the model, and returns how far it strayed from the same sums in Rust.
fn serve(seed: usize, predict: &Callback, weight: &Tensor, bias: &Tensor) -> Result<f32> {
    let (weight, bias) = (weight.view::<f32, 2>()?, bias.view::<f32, 1>()?);
    let (classes, features) = (weight.shape()[0], weight.shape()[1]);
    let (inputs, outputs) =
        (Tensor::zeros::<f32>([ROWS, features])?, Tensor::zeros::<f32>([ROWS, classes])?);
    let mut worst = 0f32;
    for batch in 0..BATCHES {
        for (index, input) in inputs.view_mut::<f32, 2>()?.iter_mut().enumerate() {
            *input = ((seed * BATCHES + batch + index) as f32).sin();
        }
        predict.call::<()>((&inputs, &outputs))?;

        let (x, y) = (inputs.view::<f32, 2>()?, outputs.view::<f32, 2>()?);
        for (row, class) in (0..ROWS).flat_map(|row| (0..classes).map(move |class| (row, class))) {
            let sum: f32 = (0..features).map(|i| x[[row, i]] * weight[[class, i]]).sum();
            worst = worst.max((y[[row, class]] - sum - bias[class]).abs());
        }
    }
    Ok(worst)
}
