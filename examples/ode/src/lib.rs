//! An ODE solver in safe Rust whose right-hand side is a Python function on NumPy or torch.
#![forbid(unsafe_code)]

mod dormand_prince;

use dlbridge::prelude::*;

use crate::dormand_prince::{System, Tolerance, integrate};

#[pyo3::pymodule(gil_used = false)]
mod dlbridge_ode {
    #[pymodule_export]
    use super::solve;
}

/// Integrates dy/dt = f(t, y) from t = 0 to t_end, and returns y there.
///
/// y0 is a 1-d float64 tensor. The argument of f and the result are tensors of the same kind.
#[dlbridge::export]
fn solve(
    f: Callback,
    y0: TensorView<'_, f64, 1>,
    t_end: f64,
    #[default(1e-6)] rtol: f64,
    #[default(1e-9)] atol: f64,
) -> Result<Tensor> {
    let mut system = PythonSystem { f, state: Tensor::zeros::<f64>(y0.shape())? };
    let y =
        integrate(&mut system, y0.to_vec()?, t_end, Tolerance { relative: rtol, absolute: atol })?;
    Tensor::from_vec(y, y0.shape())
}

/// The solver writes each trial state straight into the tensor that `f` then sees.
struct PythonSystem {
    f: Callback,
    state: Tensor,
}

impl System for PythonSystem {
    fn slope(
        &mut self,
        t: f64,
        write_state: impl FnOnce(&mut [f64]),
        slope: &mut [f64],
    ) -> Result<()> {
        // `f` may have kept the last state, which must not change under it.
        if !self.state.is_unique() {
            self.state = Tensor::zeros::<f64>(self.state.shape())?;
        }
        write_state(TensorMut::<f64, 1, COrder>::new(&self.state)?.as_mut_slice());

        let result: Tensor = self.f.call((t, &self.state))?;
        if result.dtype() != self.state.dtype() || result.shape() != self.state.shape() {
            return Err(Error::value_error(format!(
                "f must return {}, got {}",
                *self.state, *result
            )));
        }
        result.view::<f64, 1>()?.iter().enumerate().for_each(|(i, &value)| slope[i] = value);
        Ok(())
    }
}
