//! The columns of pyo3-async-runtimes, and of PyO3's own `async fn`, whose names end in `__pyo3`.
#![allow(non_snake_case)]

#[path = "../work.rs"]
mod work;

#[pyo3::pymodule]
mod pb_awaits_peers {
    use std::pin::pin;
    use std::sync::Arc;

    use futures_util::StreamExt;
    use numpy::{PyArray1, PyReadonlyArray1};
    use pyo3::exceptions::PyStopAsyncIteration;
    use pyo3::prelude::*;
    use pyo3_async_runtimes::tokio::{future_into_py, into_future, into_stream_v2};
    use tokio::sync::{Mutex, mpsc};

    use crate::work;

    type Obj<'py> = Bound<'py, PyAny>;

    #[pymodule_init]
    fn init(_module: &Bound<'_, PyModule>) -> PyResult<()> {
        pyo3_async_runtimes::tokio::init_with_runtime(&work::RUNTIME).expect("it has no runtime");
        Ok(())
    }

    #[pyfunction]
    fn woken(py: Python<'_>, x: i64) -> PyResult<Obj<'_>> {
        future_into_py(py, async move { Ok(work::woken(x).await) })
    }

    #[pyfunction]
    async fn woken__pyo3(x: i64) -> i64 {
        work::woken(x).await
    }

    #[pyfunction]
    fn await_python(py: Python<'_>, f: Py<PyAny>, count: i64) -> PyResult<Obj<'_>> {
        future_into_py(py, async move {
            let (mut total, mut result) = (0, None::<Py<PyAny>>);
            // Reading a result and making the next call share one hold of the GIL.
            for index in 0..=count {
                let next = Python::attach(|py| {
                    total += result.take().map_or(Ok(0), |result| result.extract::<i64>(py))?;
                    (index < count).then(|| into_future(f.bind(py).call1((index,))?)).transpose()
                })?;
                if let Some(next) = next {
                    result = Some(next.await?);
                }
            }
            Ok(total)
        })
    }

    #[pyclass(frozen)]
    struct Tensors(Arc<Mutex<mpsc::Receiver<Vec<f32>>>>);

    struct Floats(Vec<f32>);

    impl<'py> IntoPyObject<'py> for Floats {
        type Target = PyArray1<f32>;
        type Output = Bound<'py, PyArray1<f32>>;
        type Error = PyErr;

        fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
            Ok(PyArray1::from_vec(py, self.0))
        }
    }

    #[pymethods]
    impl Tensors {
        fn __aiter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
            this
        }

        fn __anext__<'py>(&self, py: Python<'py>) -> PyResult<Obj<'py>> {
            let receiver = Arc::clone(&self.0);
            future_into_py(py, async move {
                let item = receiver.lock().await.recv().await;
                item.map(Floats).ok_or_else(|| PyStopAsyncIteration::new_err(()))
            })
        }
    }

    #[pyfunction]
    fn tensors(count: usize) -> Tensors {
        Tensors(Arc::new(Mutex::new(work::produce(count))))
    }

    #[pyfunction]
    fn sum_tensors(items: Obj<'_>) -> PyResult<Obj<'_>> {
        let (py, items) = (items.py(), into_stream_v2(items)?);
        future_into_py(py, async move {
            let (mut total, mut items) = (0., pin!(items));
            while let Some(item) = items.next().await {
                total += Python::attach(|py| {
                    PyResult::Ok(
                        item.into_bound(py).extract::<PyReadonlyArray1<f32>>()?.as_array()[0],
                    )
                })?;
            }
            Ok(total)
        })
    }
}
