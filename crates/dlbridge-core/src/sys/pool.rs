//! Threads for calls that may block, so that they stall no async runtime.

use std::collections::VecDeque;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{io, thread};

/// A job may wait for a later one, so the limit is only there to stop a flood.
const MAX_THREADS: usize = 512;
const IDLE_LIMIT: Duration = Duration::from_secs(2);
/// Jobs are often Python, which expects a stack of the main thread's size.
const STACK_SIZE: usize = 8 << 20;

type Job = Box<dyn FnOnce(Starting) + Send>;

/// Threads that start when there is work, and end when there has been none for a while.
///
/// Another thread is called in only once the jobs before have got going. Many short jobs that all
/// need one lock, as the GIL, therefore do not each get a thread to wait on.
#[derive(Default)]
pub struct Pool {
    state: Mutex<State>,
    summoned: Condvar,
}

#[derive(Default)]
struct State {
    jobs: VecDeque<Job>,
    threads: usize,
    /// The threads that are about to take a job, or whose job still has its [`Starting`].
    starting: usize,
    /// The sleeping threads that nobody has summoned.
    idle: usize,
    /// The summons that no sleeping thread has answered yet.
    summons: usize,
}

/// A job drops this when it has got going, which lets the next job have a thread.
pub struct Starting(&'static Pool);

impl Drop for Starting {
    fn drop(&mut self) {
        let mut state = self.0.state();
        state.starting -= 1;
        // If no thread can be started, this one takes the next job afterwards.
        let _ = self.0.summon(&mut state);
    }
}

impl Pool {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Has a thread run `job`, which must not panic. It fails if there is none and none can start.
    pub fn run(&'static self, job: impl FnOnce(Starting) + Send + 'static) -> io::Result<()> {
        let mut state = self.state();
        state.jobs.push_back(Box::new(job));
        match self.summon(&mut state) {
            Err(error) if state.threads == 0 => {
                let refused = state.jobs.pop_back();
                drop(state);
                drop(refused);
                Err(error)
            }
            _ => Ok(()),
        }
    }

    fn summon(&'static self, state: &mut State) -> io::Result<()> {
        if state.jobs.is_empty() || state.starting != 0 {
            return Ok(());
        }
        if state.idle != 0 {
            state.idle -= 1;
            state.summons += 1;
            self.summoned.notify_one();
        } else if state.threads < MAX_THREADS {
            let builder = thread::Builder::new().name("dlbridge-call".into());
            builder.stack_size(STACK_SIZE).spawn(|| self.work())?;
            state.threads += 1;
        } else {
            return Ok(());
        }
        state.starting += 1;
        Ok(())
    }

    fn work(&'static self) {
        let mut state = self.state();
        loop {
            while let Some(job) = state.jobs.pop_front() {
                drop(state);
                job(Starting(self));
                state = self.state();
                state.starting += 1;
            }
            state.starting -= 1;
            state.idle += 1;
            let sleep = self.summoned.wait_timeout_while(state, IDLE_LIMIT, |it| it.summons == 0);
            state = sleep.unwrap_or_else(PoisonError::into_inner).0;
            if state.summons == 0 {
                state.idle -= 1;
                state.threads -= 1;
                return;
            }
            state.summons -= 1;
        }
    }
}
