//! Wakes an event loop from a thread that does not have the GIL.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::{Read, Write};
use std::sync::{Arc, mpsc};

use dlbridge_core::Result;
use pyo3::prelude::*;
use pyo3::types::PyWeakrefReference;

use super::embedded::Embedded;
use super::inbox::Signal;
use crate::Obj;
use crate::cpython::{OrError, call, call_with, new_int};
use crate::runtime::{StrongRef, with_python};

#[derive(Clone)]
#[cfg_attr(not(unix), allow(dead_code))]
pub(super) enum Bell {
    /// The ends to read from and to write to. The loop watches the first.
    Descriptor(Arc<File>, Arc<File>),
    /// For a loop that cannot watch a descriptor, a thread of ours passes each ring on.
    Relay(mpsc::Sender<()>),
}

impl Signal for Bell {
    fn raise(&self) {
        // A full buffer has raised the signal already, and a relay ends only with its loop.
        match self {
            Self::Descriptor(_, writer) => drop((&**writer).write(&1_u64.to_ne_bytes())),
            Self::Relay(relay) => relay.send(()).unwrap_or_default(),
        }
    }

    fn clear(&self) {
        if let Self::Descriptor(reader, _) = self {
            drop((&**reader).read(&mut [0; 256]));
        }
    }
}

/// A bell that no loop listens to yet.
pub(super) enum Wiring {
    Descriptor(i64),
    Relay(mpsc::Receiver<()>),
}

impl Bell {
    pub fn for_loop(event_loop: &Obj<'_>) -> Result<(Self, Wiring)> {
        if can_watch_descriptors(event_loop)?
            && let Some((bell, descriptor)) = Self::with_descriptor().transpose()?
        {
            return Ok((bell, Wiring::Descriptor(descriptor)));
        }
        let (sender, receiver) = mpsc::channel();
        Ok((Self::Relay(sender), Wiring::Relay(receiver)))
    }

    /// A bell, and the descriptor that it makes readable, where the system has such.
    pub fn with_descriptor() -> Option<Result<(Self, i64)>> {
        #[cfg(unix)]
        return Some(new_descriptors().map_err(Into::into).map(|(reader, writer)| {
            let descriptor = std::os::fd::AsRawFd::as_raw_fd(&*reader);
            (Self::Descriptor(reader, writer), descriptor.into())
        }));
        #[cfg(not(unix))]
        None
    }
}

impl Wiring {
    /// Has `event_loop` call `listener` after each ring. The loop becomes the listener's owner, and
    /// closes it when it closes itself. This works on any thread.
    pub fn connect<'py>(self, event_loop: &Obj<'py>, listener: &Obj<'py>) -> Result<()> {
        static CONNECT: Embedded = Embedded::new(include_str!("bell.py"), "connect");
        let py = event_loop.py();
        let descriptor = match self {
            Self::Descriptor(descriptor) => descriptor,
            Self::Relay(rings) => {
                let listener = PyWeakrefReference::new(listener).or_error(py)?;
                start_relay(rings, StrongRef::new(listener.into_any()))?;
                -1
            }
        };
        call_soon(event_loop, &[CONNECT.get(py)?, listener, &new_int(py, descriptor)?])
    }
}

fn call_soon<'py>(event_loop: &Obj<'py>, callback_and_args: &[&Obj<'py>]) -> Result<()> {
    let py = event_loop.py();
    // A copy of the current context would keep the caller's variables alive as long as the loop.
    let context = py.import("contextvars").and_then(|it| it.getattr("Context")).or_error(py)?;
    let schedule = event_loop.getattr("call_soon_threadsafe").or_error(py)?;
    call_with(&schedule, callback_and_args, &[("context", call(&context, &[])?)]).map(drop)
}

fn start_relay(rings: mpsc::Receiver<()>, weak_listener: StrongRef) -> Result<()> {
    let pass_on = move |py: Python<'_>| {
        let listener = call(weak_listener.bind(py), &[])?;
        call_soon(&listener.getattr("event_loop").or_error(py)?, &[&listener])
    };
    let relay = move || while rings.recv().is_ok() && with_python(&pass_on).is_ok() {};
    std::thread::Builder::new().name("dlbridge-relay".into()).spawn(relay)?;
    Ok(())
}

/// A loop that cannot, as the proactor loop, leaves these methods abstract.
fn can_watch_descriptors(event_loop: &Obj<'_>) -> Result<bool> {
    let py = event_loop.py();
    let base = py.import("asyncio").and_then(|it| it.getattr("AbstractEventLoop")).or_error(py)?;
    let method = |class: &Obj<'_>| class.getattr("add_reader").map(Bound::unbind).or_error(py);
    Ok(!method(event_loop.get_type().as_any())?.is(method(&base)?))
}

#[cfg(target_os = "linux")]
fn new_descriptors() -> std::io::Result<(Arc<File>, Arc<File>)> {
    use std::os::fd::FromRawFd;
    // SAFETY: the call takes no pointer. Unless it fails, it gives a descriptor that nobody owns.
    let file = unsafe {
        match libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK) {
            -1 => return Err(std::io::Error::last_os_error()),
            descriptor => Arc::new(File::from_raw_fd(descriptor)),
        }
    };
    Ok((Arc::clone(&file), file))
}

#[cfg(all(unix, not(target_os = "linux")))]
fn new_descriptors() -> std::io::Result<(Arc<File>, Arc<File>)> {
    use std::os::fd::OwnedFd;
    use std::os::unix::net::UnixStream;
    let file = |end: UnixStream| {
        end.set_nonblocking(true).map(|()| Arc::new(File::from(OwnedFd::from(end))))
    };
    let (reader, writer) = UnixStream::pair()?;
    Ok((file(reader)?, file(writer)?))
}
