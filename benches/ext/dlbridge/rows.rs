//! The rows, written once for both modules, on the public and safe API.

/// Defines the rows, each exported with the given options.
macro_rules! rows {
    ($($option:ident)?) => {
        use std::collections::BTreeMap;
        use std::sync::LazyLock;

        use dlbridge::prelude::*;
        #[cfg(feature = "python")]
        use pyo3::prelude::*;

        type Floats<'a> = TensorView<'a, f32, 1>;

        fn fresh(first: f32) -> Result<Tensor> {
            Tensor::from_slice(&[first, first + 1., first + 2., first + 3.], [4])
        }

        /// The long-lived tensors that callbacks receive.
        static HELD: LazyLock<Result<[Tensor; 3]>> =
            LazyLock::new(|| Ok([fresh(0.)?, fresh(10.)?, fresh(20.)?]));

        fn read(tensor: &Floats<'_>) -> i64 {
            tensor[0] as i64 + tensor.len() as i64
        }

        #[dlbridge::export($($option)?)]
        fn nop() {}

        #[dlbridge::export($($option)?)]
        fn add(a: i64, b: i64) -> i64 {
            a + b
        }

        #[dlbridge::export($($option)?)]
        fn str_arg(s: &str) -> usize {
            s.len() + usize::from(s.as_bytes()[0])
        }

        #[dlbridge::export($($option)?)]
        fn int_list(v: Vec<i64>) -> i64 {
            v.iter().sum()
        }

        #[dlbridge::export($($option)?)]
        fn error() -> Result<()> {
            Err(Error::value_error("boom"))
        }

        #[dlbridge::export($($option)?)]
        fn in_own(a: Floats<'_>, b: Floats<'_>, c: Floats<'_>) -> i64 {
            read(&a) + read(&b) + read(&c)
        }

        #[dlbridge::export($($option)?)]
        fn in_dict(tensors: BTreeMap<&str, Floats<'_>>) -> i64 {
            tensors.values().map(read).sum()
        }

        #[dlbridge::export($($option)?)]
        fn out_numpy(x: Floats<'_>, mut out: TensorMut<'_, f32, 1>) {
            out[0] = x[0];
        }

        #[dlbridge::export($($option)?)]
        fn new_own() -> Result<Tensor> {
            fresh(0.)
        }

        #[dlbridge::export(tensor_cls = "numpy.ndarray" $(, $option)?)]
        fn new_numpy() -> Result<Tensor> {
            fresh(0.)
        }

        #[dlbridge::export(tensor_cls = "torch.Tensor" $(, $option)?)]
        fn new_torch() -> Result<Tensor> {
            fresh(0.)
        }

        #[dlbridge::export($($option)?)]
        fn cb_nop(f: Callback, n: i64) -> Result<()> {
            (0..n).try_for_each(|_| f.call(()))
        }

        #[dlbridge::export($($option)?)]
        fn cb_ints(f: Callback, n: i64) -> Result<()> {
            (0..n).try_for_each(|i| f.call((i, i + 1, i + 2)))
        }

        #[dlbridge::export($($option)?)]
        fn cb_own(f: Callback, n: i64) -> Result<()> {
            let [a, b, c] = HELD.as_ref().map_err(Error::clone)?;
            (0..n).try_for_each(|_| f.call((a, b, c)))
        }

        #[dlbridge::export(tensor_cls = "numpy.ndarray" $(, $option)?)]
        fn cb_numpy(f: Callback, n: i64) -> Result<()> {
            cb_own(f, n)
        }

        #[dlbridge::export(tensor_cls = "torch.Tensor" $(, $option)?)]
        fn cb_torch(f: Callback, n: i64) -> Result<()> {
            cb_own(f, n)
        }

        #[dlbridge::export(tensor_cls = "numpy.ndarray" $(, $option)?)]
        fn cb_fresh(f: Callback, n: i64) -> Result<()> {
            (0..n).try_for_each(|_| f.call((fresh(0.)?,)))
        }

        #[dlbridge::export($($option)?)]
        fn cb_ret_numpy(f: Callback, n: i64) -> Result<i64> {
            (0..n).map(|_| f.call_and_view((), |result| Ok(read(&result)))).sum()
        }

        #[dlbridge::export($($option)?)]
        fn cb_raise(f: Callback, n: i64) -> usize {
            (0..n).filter(|_| f.call::<()>(()).is_err_and(|e| e.kind() == "ValueError")).count()
        }

        #[cfg(feature = "python")]
        fn add_rows(module: &Bound<'_, PyModule>) -> PyResult<()> {
            dlbridge::add_to_module!(
                module, nop, add, str_arg, int_list, error, in_own, new_own, new_numpy, new_torch,
                cb_nop, cb_ints, cb_own, cb_numpy, cb_torch, cb_ret_numpy, cb_raise, in_dict,
                out_numpy, cb_fresh,
            )?;
            // One function takes every framework's tensors.
            for row in ["in_numpy", "in_torch", "in_jax"] {
                module.add(row, module.getattr("in_own")?)?;
            }
            module.add("cb_ret_torch", module.getattr("cb_ret_numpy")?)
        }
    };
}
pub(crate) use rows;
