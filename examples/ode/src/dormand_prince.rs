//! The Dormand-Prince 5(4) method with adaptive steps.

use dlbridge::{Error, Result};

/// The right-hand side of dy/dt = f(t, y).
pub trait System {
    /// Sets `slope` to f(t, y), for the y that `write_state` writes.
    fn slope(
        &mut self,
        t: f64,
        write_state: impl FnOnce(&mut [f64]),
        slope: &mut [f64],
    ) -> Result<()>;
}

#[derive(Clone, Copy)]
pub struct Tolerance {
    pub relative: f64,
    pub absolute: f64,
}

/// For each stage after the first, its time within the step and the weights of the slopes so far.
/// The last stage is the new state, so its slope is the first of the next step.
const STAGES: [(f64, &[f64]); 6] = [
    (1. / 5., &[1. / 5.]),
    (3. / 10., &[3. / 40., 9. / 40.]),
    (4. / 5., &[44. / 45., -56. / 15., 32. / 9.]),
    (8. / 9., &[19372. / 6561., -25360. / 2187., 64448. / 6561., -212. / 729.]),
    (1., &[9017. / 3168., -355. / 33., 46732. / 5247., 49. / 176., -5103. / 18656.]),
    (1., &[35. / 384., 0., 500. / 1113., 125. / 192., -2187. / 6784., 11. / 84.]),
];

/// The fifth-order weights less the fourth-order ones.
const ERROR_WEIGHTS: [f64; 7] =
    [71. / 57600., 0., -71. / 16695., 71. / 1920., -17253. / 339200., 22. / 525., -1. / 40.];

/// Integrates from t = 0 to `t_end`, which may be negative.
pub fn integrate(
    system: &mut impl System,
    mut y: Vec<f64>,
    t_end: f64,
    tolerance: Tolerance,
) -> Result<Vec<f64>> {
    if !(t_end.is_finite() && tolerance.relative >= 0. && tolerance.absolute > 0.) {
        return Err(Error::value_error(
            "t_end must be finite, atol positive and rtol not negative",
        ));
    }
    if t_end == 0. || y.is_empty() {
        return Ok(y);
    }
    let mut slopes: [Vec<f64>; 7] = std::array::from_fn(|_| vec![0.; y.len()]);
    let (mut next, mut error) = (y.clone(), y.clone());
    system.slope(0., |state| state.copy_from_slice(&y), &mut slopes[0])?;
    let (mut t, mut step) = (0., first_step(&y, &slopes[0], tolerance).copysign(t_end));
    let mut most_growth = 10.;

    while t != t_end {
        let is_last = step.abs() >= (t_end - t).abs();
        let t_next = if is_last { t_end } else { t + step };
        if t_next == t {
            return Err(Error::new(
                "FloatingPointError",
                format!("the step size vanished at t = {t}"),
            ));
        }
        step = t_next - t;
        for (time, weights) in STAGES {
            let (known, unknown) = slopes.split_at_mut(weights.len());
            let write_state = |state: &mut [f64]| {
                state.copy_from_slice(&y);
                add_weighted(state, step, weights, known);
                if known.len() == STAGES.len() {
                    next.copy_from_slice(state);
                }
            };
            system.slope(t + time * step, write_state, &mut unknown[0])?;
        }
        error.fill(0.);
        add_weighted(&mut error, step, &ERROR_WEIGHTS, &slopes);
        let excess = tolerance.norm(&error, y.iter().zip(&next).map(|(a, b)| a.abs().max(b.abs())));

        // `max` passes over a NaN, so a step that gave one shrinks as far as it can.
        step *= (0.9 * excess.powf(-0.2)).max(0.2).min(most_growth);
        if excess < 1. {
            (t, most_growth) = (t_next, 10.);
            std::mem::swap(&mut y, &mut next);
            slopes.swap(0, STAGES.len());
        } else {
            most_growth = 1.;
        }
    }
    Ok(y)
}

fn add_weighted(sum: &mut [f64], step: f64, weights: &[f64], slopes: &[Vec<f64>]) {
    for (weight, slope) in weights.iter().zip(slopes).filter(|(weight, _)| **weight != 0.) {
        sum.iter_mut().zip(slope).for_each(|(sum, slope)| *sum += step * weight * slope);
    }
}

/// A step over which y changes by about a hundredth.
fn first_step(y: &[f64], slope: &[f64], tolerance: Tolerance) -> f64 {
    let [size, speed] = [y, slope].map(|values| tolerance.norm(values, y.iter().map(|y| y.abs())));
    if size > 1e-5 && speed > 1e-5 { 0.01 * size / speed } else { 1e-6 }
}

impl Tolerance {
    /// The root mean square of `values`, each in units of what is allowed at its magnitude.
    fn norm(self, values: &[f64], magnitudes: impl Iterator<Item = f64>) -> f64 {
        let square = |(value, magnitude): (&f64, f64)| {
            (value / (self.absolute + self.relative * magnitude)).powi(2)
        };
        (values.iter().zip(magnitudes).map(square).sum::<f64>() / values.len() as f64).sqrt()
    }
}
