//! A memory fence that one thread runs on behalf of all, where the system has one.
#![allow(unsafe_code)]

pub(crate) use self::system::{is_available, on_every_thread};

#[cfg(target_os = "linux")]
mod system {
    use std::ffi::{c_int, c_long};
    use std::io;

    fn membarrier(command: c_int) -> c_long {
        // SAFETY: the call takes three numbers, and touches no memory.
        unsafe { libc::syscall(libc::SYS_membarrier, command, 0, 0) }
    }

    pub fn is_available() -> bool {
        let commands = membarrier(libc::MEMBARRIER_CMD_QUERY).max(0);
        commands & c_long::from(libc::MEMBARRIER_CMD_GLOBAL) != 0
    }

    /// Makes every thread of the process pass a full fence, which takes some milliseconds.
    ///
    /// It can fail although [`is_available`] said yes, since a sandbox may have been set up since.
    #[must_use]
    pub fn on_every_thread() -> bool {
        membarrier(libc::MEMBARRIER_CMD_GLOBAL) == 0 || run_on_each_cpu().is_ok()
    }

    /// One bit for each CPU. Linux can be built for at most 8,192.
    type CpuSet = [u64; WORDS];
    const WORDS: usize = 8192 / 64;

    /// Moves this thread to each CPU in turn. Whichever thread ran there has then been switched
    /// out, and the kernel runs a full fence at every switch.
    fn run_on_each_cpu() -> io::Result<()> {
        let mut before: CpuSet = [0; WORDS];
        // SAFETY: the size is that of the buffer.
        if unsafe { libc::sched_getaffinity(0, size_of::<CpuSet>(), (&raw mut before).cast()) } != 0
        {
            return Err(io::Error::last_os_error());
        }
        // This thread may be bound to fewer CPUs than the others, so it tries them all.
        let outcome = (0..8 * size_of::<CpuSet>()).try_for_each(|cpu| {
            let mut only: CpuSet = [0; WORDS];
            only[cpu / 64] = 1 << (cpu % 64);
            // `EINVAL` is for a CPU that does not exist, or that the process may not use.
            let is_absent = |error: &io::Error| error.raw_os_error() == Some(libc::EINVAL);
            bind_to(&only).or_else(|error| if is_absent(&error) { Ok(()) } else { Err(error) })
        });
        bind_to(&before).and(outcome)
    }

    fn bind_to(cpus: &CpuSet) -> io::Result<()> {
        // SAFETY: the size is that of the set, which is only read.
        match unsafe { libc::sched_setaffinity(0, size_of::<CpuSet>(), cpus.as_ptr().cast()) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

#[cfg(not(target_os = "linux"))]
mod system {
    pub fn is_available() -> bool {
        false
    }

    pub fn on_every_thread() -> bool {
        false
    }
}
