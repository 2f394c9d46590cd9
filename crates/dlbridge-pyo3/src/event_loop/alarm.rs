//! The waker of a coroutine.

use std::mem;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::Wake;

/// Rings when a future is woken. What it then does is set only after the poll, since a future that
/// is ready at once needs no event loop.
#[derive(Default)]
pub(super) struct Alarm {
    state: Mutex<State>,
    /// A task is asleep until it rings.
    pub has_sleeper: AtomicBool,
}

#[derive(Default)]
enum State {
    #[default]
    Quiet,
    Set(Box<dyn FnOnce() + Send>),
    Rung,
}

impl Alarm {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Forgets what came before. This precedes each poll.
    pub fn reset(&self) {
        let _earlier = mem::take(&mut *self.lock());
    }

    pub fn has_rung(&self) -> bool {
        matches!(*self.lock(), State::Rung)
    }

    /// Has `action` run when the alarm rings, on that thread, or now if it has rung.
    pub fn set(&self, action: impl FnOnce() + Send + 'static) {
        let mut state = self.lock();
        if matches!(*state, State::Rung) {
            drop(state);
            action();
        } else {
            *state = State::Set(Box::new(action));
        }
    }

    pub fn ring(&self) {
        let earlier = mem::replace(&mut *self.lock(), State::Rung);
        if let State::Set(action) = earlier {
            action();
        }
    }
}

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        self.ring();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.ring();
    }
}
