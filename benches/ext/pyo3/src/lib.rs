//! PyO3, with rust-numpy for the NumPy rows and dlpark for the torch and JAX rows.
#![allow(non_snake_case)] // `row__variant` names

#[pyo3::pymodule]
mod pb_pyo3 {
    use dlpark::ffi::DLDevice;
    use dlpark::metadata::Fixed;
    use dlpark::python::{consumer::exchange::ExchangeApi, from_dlpack};
    use dlpark::{DlpackElement, TensorRef, versioned::Dlpack};
    use numpy::ndarray::ArrayView1;
    use numpy::prelude::*;
    use numpy::{PyArray1, PyReadonlyArray1, PyReadwriteArray1};
    use pyo3::buffer::PyUntypedBuffer;
    use pyo3::exceptions::{PyTypeError, PyValueError};
    use pyo3::prelude::*;
    use pyo3::types::{PyDict, PyList};
    use std::collections::BTreeMap;
    use std::sync::{Arc, LazyLock, OnceLock};

    type Obj<'py> = Bound<'py, PyAny>;
    type Array<'py> = Bound<'py, PyArray1<f32>>;
    type Data = Arc<[f32; 4]>;

    fn data(first: f32) -> Data {
        Arc::new(std::array::from_fn(|i| first + i as f32))
    }

    /// The long-lived tensors that callbacks receive.
    static HELD: LazyLock<[Data; 3]> = LazyLock::new(|| [0., 10., 20.].map(data));

    #[pyclass(frozen)]
    struct Native(Data);

    #[pymethods]
    impl Native {
        fn tolist(&self) -> [f32; 4] {
            *self.0
        }
    }

    fn type_error(e: impl ToString) -> PyErr {
        PyTypeError::new_err(e.to_string())
    }

    fn read_array(a: &Array) -> i64 {
        // SAFETY: the harness passes non-empty arrays.
        unsafe { *a.data() as i64 + a.shape()[0] as i64 }
    }

    fn read_ref(t: TensorRef) -> PyResult<i64> {
        if t.ndim() != 1 || t.device() != DLDevice::CPU {
            return Err(type_error("expected a 1-D CPU tensor"));
        }
        // SAFETY: the harness passes non-empty tensors.
        Ok(unsafe { *t.offset_data_ptr::<f32>().map_err(type_error)? } as i64 + t.shape()[0])
    }

    fn read_dlpack(o: &Obj) -> PyResult<i64> {
        read_ref(from_dlpack(o.as_borrowed(), None, None)?.validate().map_err(type_error)?)
    }

    /// torch's exchange table, looked up once.
    fn torch_api(py: Python) -> &'static ExchangeApi {
        struct Table(ExchangeApi);
        // SAFETY: the table lives as long as the process and belongs to no thread.
        unsafe impl Send for Table {}
        // SAFETY: the table is immutable.
        unsafe impl Sync for Table {}
        static TABLE: OnceLock<Table> = OnceLock::new();
        let find = || {
            let tensor = py.import("torch")?.call_method1("empty", (0,))?;
            ExchangeApi::from_object(tensor.as_borrowed())
        };
        &TABLE.get_or_init(|| Table(find().unwrap().unwrap())).0
    }

    fn read_torch_view(o: &Obj) -> PyResult<i64> {
        torch_api(o.py()).with_tensor_view_no_sync(o.as_borrowed(), |t, _stream| {
            // SAFETY: torch has just filled `t`.
            read_ref(unsafe { TensorRef::from_raw(t) }.map_err(type_error)?)
        })?
    }

    fn read_buffer(o: &Obj) -> PyResult<i64> {
        let b = PyUntypedBuffer::get(o)?;
        if b.dimensions() != 1 || !b.format().to_bytes().ends_with(b"f") {
            return Err(type_error("expected 1-D float32"));
        }
        // SAFETY: the harness passes non-empty arrays.
        let r = unsafe { *b.buf_ptr().cast::<f32>() } as i64 + b.shape()[0] as i64;
        b.release(o.py());
        Ok(r)
    }

    fn to_torch(py: Python<'_>, d: Data) -> PyResult<Obj<'_>> {
        let ptr = d.as_ptr();
        let mut t = Fixed::new([4i64], [1i64]).prepare().map_err(type_error)?.initialize(d);
        t.set_data(ptr as *mut _).set_dtype(f32::DTYPE).set_device(DLDevice::CPU);
        // SAFETY: the context owns the four floats at `ptr`.
        let t: Dlpack = unsafe { t.finish() };
        torch_api(py).managed_tensor_to_py_object_no_sync(t, py)
    }

    #[pyfunction]
    fn nop() {}

    #[pyfunction(signature = (a, b, /))]
    fn add(a: i64, b: i64) -> i64 {
        a + b
    }

    #[pyfunction(signature = (s, /))]
    fn str_arg(s: &str) -> usize {
        s.len() + s.as_bytes()[0] as usize
    }

    #[pyfunction(signature = (v, /))]
    fn int_list(v: Vec<i64>) -> i64 {
        v.iter().sum()
    }

    #[pyfunction(signature = (list, /))]
    fn int_list__pylist(list: &Bound<PyList>) -> PyResult<i64> {
        let mut v = Vec::with_capacity(list.len());
        for item in list {
            v.push(item.extract::<i64>()?);
        }
        Ok(v.iter().sum())
    }

    #[pyfunction]
    fn error() -> PyResult<()> {
        Err(PyValueError::new_err("boom"))
    }

    #[pyfunction(signature = (a, b, c, /))]
    fn in_numpy(
        a: PyReadonlyArray1<f32>,
        b: PyReadonlyArray1<f32>,
        c: PyReadonlyArray1<f32>,
    ) -> i64 {
        read_array(&a) + read_array(&b) + read_array(&c)
    }

    /// Skips rust-numpy's borrow tracking.
    #[pyfunction(signature = (a, b, c, /))]
    fn in_numpy__untracked(a: &Array, b: &Array, c: &Array) -> i64 {
        read_array(a) + read_array(b) + read_array(c)
    }

    #[pyfunction(signature = (a, b, c, /))]
    fn in_torch(a: &Obj, b: &Obj, c: &Obj) -> PyResult<i64> {
        Ok(read_dlpack(a)? + read_dlpack(b)? + read_dlpack(c)?)
    }

    #[pyfunction(signature = (a, b, c, /))]
    fn in_torch__view(a: &Obj, b: &Obj, c: &Obj) -> PyResult<i64> {
        Ok(read_torch_view(a)? + read_torch_view(b)? + read_torch_view(c)?)
    }

    #[pyfunction(signature = (a, b, c, /))]
    fn in_jax(a: &Obj, b: &Obj, c: &Obj) -> PyResult<i64> {
        in_torch(a, b, c)
    }

    #[pyfunction(signature = (a, b, c, /))]
    fn in_jax__buffer(a: &Obj, b: &Obj, c: &Obj) -> PyResult<i64> {
        Ok(read_buffer(a)? + read_buffer(b)? + read_buffer(c)?)
    }

    #[pyfunction(signature = (a, b, c, /))]
    fn in_own__class(a: &Bound<Native>, b: &Bound<Native>, c: &Bound<Native>) -> i64 {
        [a, b, c].iter().map(|t| t.get().0[0] as i64 + t.get().0.len() as i64).sum()
    }

    #[pyfunction(signature = (tensors, /))]
    fn in_dict(tensors: BTreeMap<String, PyReadonlyArray1<f32>>) -> i64 {
        tensors.values().map(|a| read_array(a)).sum()
    }

    /// Skips the borrow tracking, and builds no map.
    #[pyfunction(signature = (tensors, /))]
    fn in_dict__untracked(tensors: &Bound<PyDict>) -> PyResult<i64> {
        tensors.iter().map(|(_, a)| Ok(read_array(a.cast()?))).sum()
    }

    #[pyfunction(signature = (x, out, /))]
    fn out_numpy(x: PyReadonlyArray1<f32>, mut out: PyReadwriteArray1<f32>) {
        out.as_array_mut()[0] = x.as_array()[0];
    }

    /// Skips the borrow tracking.
    #[pyfunction(signature = (x, out, /))]
    fn out_numpy__untracked(x: &Array, out: &Array) {
        // SAFETY: the harness passes non-empty, writable arrays.
        unsafe { *out.data() = *x.data() }
    }

    #[pyfunction]
    fn new_numpy(py: Python<'_>) -> Array<'_> {
        PyArray1::from_slice(py, &[0., 1., 2., 3.])
    }

    #[pyfunction]
    fn new_numpy__native_memory(py: Python<'_>) -> Array<'_> {
        PyArray1::from_vec(py, vec![0., 1., 2., 3.])
    }

    #[pyfunction]
    fn new_torch(py: Python<'_>) -> PyResult<Obj<'_>> {
        to_torch(py, data(0.))
    }

    #[pyfunction]
    fn new_own__class() -> Native {
        Native(data(0.))
    }

    #[pyfunction]
    fn cb_nop(f: &Obj, n: i64) -> PyResult<()> {
        (0..n).try_for_each(|_| f.call0().map(drop))
    }

    #[pyfunction]
    fn cb_ints(f: &Obj, n: i64) -> PyResult<()> {
        (0..n).try_for_each(|i| f.call1((i, i + 1, i + 2)).map(drop))
    }

    #[pyfunction]
    fn cb_numpy(f: &Obj, n: i64) -> PyResult<()> {
        let owner = Bound::new(f.py(), Native(HELD[0].clone()))?.into_any();
        // SAFETY: HELD is never freed or moved.
        let view = |i: usize| unsafe {
            PyArray1::borrow_from_array(&ArrayView1::from(&HELD[i][..]), owner.clone())
        };
        (0..n).try_for_each(|_| f.call1((view(0), view(1), view(2))).map(drop))
    }

    #[pyfunction]
    fn cb_torch(f: &Obj, n: i64) -> PyResult<()> {
        let view = |i: usize| to_torch(f.py(), HELD[i].clone());
        (0..n).try_for_each(|_| f.call1((view(0)?, view(1)?, view(2)?)).map(drop))
    }

    #[pyfunction]
    fn cb_own__class(f: &Obj, n: i64) -> PyResult<()> {
        let view = |i: usize| Native(HELD[i].clone());
        (0..n).try_for_each(|_| f.call1((view(0), view(1), view(2))).map(drop))
    }

    #[pyfunction]
    fn cb_fresh(f: &Obj, n: i64) -> PyResult<()> {
        (0..n).try_for_each(|_| f.call1((new_numpy(f.py()),)).map(drop))
    }

    #[pyfunction]
    fn cb_ret_numpy(f: &Obj, n: i64) -> PyResult<i64> {
        (0..n).map(|_| Ok(read_array(&*f.call0()?.extract::<PyReadonlyArray1<f32>>()?))).sum()
    }

    #[pyfunction]
    fn cb_ret_numpy__untracked(f: &Obj, n: i64) -> PyResult<i64> {
        (0..n).map(|_| Ok(read_array(f.call0()?.cast()?))).sum()
    }

    #[pyfunction]
    fn cb_ret_torch(f: &Obj, n: i64) -> PyResult<i64> {
        (0..n).map(|_| read_dlpack(&f.call0()?)).sum()
    }

    #[pyfunction]
    fn cb_ret_torch__view(f: &Obj, n: i64) -> PyResult<i64> {
        (0..n).map(|_| read_torch_view(&f.call0()?)).sum()
    }

    #[pyfunction]
    fn cb_raise(f: &Obj, n: i64) -> usize {
        (0..n)
            .filter(|_| f.call0().is_err_and(|e| e.is_instance_of::<PyValueError>(f.py())))
            .count()
    }

    fn attach_per_call(f: &Py<PyAny>, n: i64) -> PyResult<()> {
        (0..n).try_for_each(|i| Python::attach(|py| f.bind(py).call1((i, i + 1, i + 2)).map(drop)))
    }

    fn on_new_thread(py: Python, body: impl FnOnce() -> PyResult<()> + Send) -> PyResult<()> {
        py.detach(|| std::thread::scope(|s| s.spawn(body).join().unwrap()))
    }

    #[pyfunction]
    fn cb_thread(py: Python, f: Py<PyAny>, n: i64) -> PyResult<()> {
        on_new_thread(py, || attach_per_call(&f, n))
    }

    #[pyfunction]
    fn cb_thread_kept(py: Python, f: Py<PyAny>, n: i64) -> PyResult<()> {
        on_new_thread(py, || Python::attach(|py| py.detach(|| attach_per_call(&f, n))))
    }
}
