//! A vectorised Gymnasium environment with no Python in it: many cart-poles that step as one.
#![forbid(unsafe_code)]

mod physics;

use std::collections::HashMap;

use dlbridge::prelude::*;
use dlbridge::{FromValue, IntoValue};
use pyo3::prelude::*;

use self::physics::{Cart, advance, is_standing};

/// Observations are clipped to this size, which a standing pole never reaches.
const BOUND: f64 = 100.0;

#[pymodule(gil_used = false)]
fn dlbridge_env(module: &Bound<'_, PyModule>) -> PyResult<()> {
    dlbridge::add_to_module!(module, CartPoles)?;
    let entry = ("CartPoles-v0", "dlbridge_env:CartPoles");
    module.py().import("gymnasium")?.call_method1("register", entry).map(drop)
}

fn import(name: &str) -> Result<Opaque> {
    let import = |py: Python<'_>| dlbridge::python::extract(py.import(name)?.as_any());
    Python::attach(import).map_err(Error::from_std)
}

/// The options of `reset`.
#[derive(FromValue)]
struct Options {
    /// How far each starting value may be from 0.
    spread: Option<f64>,
}

/// What a step says besides the observation.
#[derive(IntoValue)]
struct Info {
    /// For each cart, whether its pole is still up.
    standing: Tensor,
}

/// All that changes, and so all that a pickle must add to the constructor's arguments.
#[derive(Clone, FromValue, IntoValue)]
struct State {
    /// It is empty until the first reset.
    carts: Vec<Cart>,
    steps: u32,
    // A space has a random generator of its own.
    observation_space: Opaque,
    action_space: Opaque,
}

struct CartPoles {
    count: usize,
    horizon: u32,
    state: State,
}

/// `count` carts that each balance a pole, for at most `horizon` steps.
///
/// An action has one push for each cart, from -1 to 1. The reward is the fraction of poles that
/// stand. A fallen pole stays as it fell, and the episode ends when all have.
#[dlbridge::class(base = "gymnasium.Env", tensor_cls = "numpy.ndarray")]
impl CartPoles {
    #[new]
    pub fn new(#[default(64)] count: usize, #[default(200)] horizon: u32) -> Result<Self> {
        if count == 0 || horizon == 0 {
            return Err(Error::value_error("CartPoles(): count and horizon must be positive"));
        }
        let spaces = import("gymnasium.spaces")?;
        let state = State {
            carts: Vec::new(),
            steps: 0,
            observation_space: spaces.call_method("Box", (-BOUND, BOUND, (count, 4)))?,
            action_space: spaces.call_method("Box", (-1.0, 1.0, (count,)))?,
        };
        Ok(Self { count, horizon, state })
    }

    /// A row for each cart: its position and speed, and its pole's angle and spin.
    #[getter]
    pub fn observation_space(&self) -> &Opaque {
        &self.state.observation_space
    }

    /// A push for each cart.
    #[getter]
    pub fn action_space(&self) -> &Opaque {
        &self.state.action_space
    }

    /// Starts an episode, and returns the observation and the info.
    pub fn reset(
        &mut self,
        #[this] this: Opaque,
        #[default(None)] seed: Option<u64>,
        #[default(None)] options: Option<Options>,
    ) -> Result<(Tensor, Info)> {
        let spread = options.and_then(|options| options.spread).unwrap_or(0.05);
        if !(0.0..=1.0).contains(&spread) {
            return Err(Error::value_error("reset(): the spread must be between 0 and 1"));
        }
        // This is `super().reset(seed=seed)`, which seeds `self.np_random`.
        let base: Opaque = import("gymnasium")?.attribute("Env")?;
        let reset: Callback = base.attribute("reset")?;
        reset.call_with_keywords::<()>((&this,), HashMap::from([("seed", seed)]))?;
        let random: Opaque = this.attribute("np_random")?;
        let start: Vec<f64> = random.call_method("uniform", (-spread, spread, 4 * self.count))?;
        (self.state.carts, self.state.steps) = (start.as_chunks().0.to_vec(), 0);
        self.observe()
    }

    /// Pushes every cart. It returns the observation, the reward, whether all poles have fallen,
    /// whether the time is up, and the info.
    pub fn step(&mut self, action: Vec<f64>) -> Result<(Tensor, f64, bool, bool, Info)> {
        let State { carts, steps, .. } = &mut self.state;
        if carts.is_empty() {
            return Err(Error::runtime_error("step(): call reset() first"));
        }
        if action.len() != self.count || action.iter().any(|push| push.is_nan()) {
            let message = format!("step(): the action must be {} numbers", self.count);
            return Err(Error::value_error(message));
        }
        for (cart, push) in carts.iter_mut().zip(action).filter(|(cart, _)| is_standing(**cart)) {
            *cart = advance(*cart, push.clamp(-1.0, 1.0));
        }
        *steps = steps.saturating_add(1);
        let standing = carts.iter().filter(|cart| is_standing(**cart)).count();
        let (reward, is_late) = (standing as f64 / self.count as f64, *steps >= self.horizon);
        let (observation, info) = self.observe()?;
        Ok((observation, reward, standing == 0, is_late, info))
    }

    pub fn __getnewargs__(&self) -> (usize, u32) {
        (self.count, self.horizon)
    }

    pub fn __getstate__(&self) -> State {
        self.state.clone()
    }

    pub fn __setstate__(&mut self, state: State) -> Result<()> {
        if ![0, self.count].contains(&state.carts.len()) {
            return Err(Error::value_error("__setstate__(): the state has another count of carts"));
        }
        self.state = state;
        Ok(())
    }

    fn observe(&self) -> Result<(Tensor, Info)> {
        let carts = &self.state.carts;
        let values = carts.as_flattened().iter().map(|value| value.clamp(-BOUND, BOUND) as f32);
        let standing = carts.iter().map(|&cart| is_standing(cart)).collect();
        let info = Info { standing: Tensor::from_vec(standing, [self.count])? };
        Ok((Tensor::from_vec(values.collect(), [self.count, 4])?, info))
    }
}
