//! One library, with no Python in it, for Python, Rust and C to call.

use dlbridge::layout::COrder;
use dlbridge::prelude::*;

/// Writes `x`, scaled to a root mean square of 1, into `out`. Returns the factor.
#[dlbridge::export]
fn rms_norm(
    x: TensorView<'_, f32, 1>,
    mut out: TensorMut<'_, f32, 1, COrder>,
    #[default(1e-6)] eps: f32,
) -> Result<f32> {
    if x.len() != out.len() {
        let (x, out) = (x.len(), out.len());
        return Err(Error::value_error(format!("x has {x} elements, but out has {out}")));
    }
    let mean_square = zip(&x)?.sum(|x| x * x) / x.len() as f32;
    let factor = (mean_square + eps).sqrt().recip();
    zip((&mut out, &x))?.for_each(|(out, x)| *out = x * factor);
    Ok(factor)
}
