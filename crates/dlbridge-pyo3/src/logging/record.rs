//! One event, on its way to becoming a `logging.LogRecord`.

use std::thread::{self, ThreadId};
use std::time::{SystemTime, UNIX_EPOCH};

use dlbridge_core::for_python::LogEvent;
use dlbridge_core::{Result, Value};
use pyo3::prelude::*;
use pyo3::types::IntoPyDict;

use crate::Obj;
use crate::convert::PySink;
use crate::cpython::{OrError, new_str, thread_ident};
use crate::error::{Exception, Fallback, is_ordinary};

pub(super) struct Record {
    logger: String,
    level: u8,
    file: String,
    line: u32,
    message: String,
    fields: Value,
    created: SystemTime,
    thread: ThreadId,
    thread_name: String,
    thread_ident: Option<usize>,
}

impl Record {
    /// `event`, which occurs now on this thread.
    pub fn of(event: &LogEvent<'_>) -> Self {
        Self {
            logger: event.logger.get().into(),
            level: event.level,
            file: event.file.get().into(),
            line: event.line,
            message: event.message.get().into(),
            fields: event.fields.clone().into(),
            created: SystemTime::now(),
            thread: thread::current().id(),
            thread_name: event.thread_name.get().into(),
            thread_ident: thread_ident(),
        }
    }

    /// Logs it. Nobody could catch what a filter raises, so that is only reported.
    pub fn emit(&self, py: Python<'_>) {
        match self.try_to_emit(py) {
            Err(error) if is_ordinary(py, &error) => {
                PyErr::from(Exception::from(error)).write_unraisable(py, None);
            }
            outcome => drop(outcome.ok_for_now(py)),
        }
    }

    fn try_to_emit(&self, py: Python<'_>) -> Result<()> {
        let message = new_str(py, self.message.as_bytes())?;
        let fields = PySink::new(py, None).builtins(&self.fields)?;
        let emit = || {
            let logger = py.import("logging")?.call_method1("getLogger", (&self.logger,))?;
            if !logger.call_method1("isEnabledFor", (self.level,))?.is_truthy()? {
                return Ok(());
            }
            let (name, extra) = (logger.getattr("name")?, [("fields", fields)].into_py_dict(py)?);
            let (no_exception, function) = (py.None(), "(unknown function)");
            let Self { level, file, line, .. } = self;
            let parts = (name, level, file, line, message, (), no_exception, function, extra);
            let record = logger.call_method1("makeRecord", parts)?;
            self.set_time(&record)?;
            self.set_thread(&record)?;
            logger.call_method1("handle", (record,)).map(drop)
        };
        emit().or_error(py)
    }

    /// A new record has the time of its delivery.
    fn set_time(&self, record: &Obj<'_>) -> PyResult<()> {
        let created = self.created.duration_since(UNIX_EPOCH).unwrap_or_default();
        let delay = record.getattr("created")?.extract::<f64>()? - created.as_secs_f64();
        record.setattr("relativeCreated", record.getattr("relativeCreated")?.sub(delay * 1e3)?)?;
        record.setattr("created", created.as_secs_f64())?;
        record.setattr("msecs", f64::from(created.subsec_millis()))
    }

    /// A new record has the thread that delivers it.
    fn set_thread(&self, record: &Obj<'_>) -> PyResult<()> {
        if self.thread == thread::current().id() {
            return Ok(());
        }
        record.setattr("thread", self.thread_ident)?;
        record.setattr("taskName", record.py().None())?;
        if !self.thread_name.is_empty() {
            return record.setattr("threadName", &self.thread_name);
        }
        for known in record.py().import("threading")?.call_method0("enumerate")?.try_iter()? {
            let known = known?;
            if known.getattr("ident")?.eq(self.thread_ident)? {
                return record.setattr("threadName", known.getattr("name")?);
            }
        }
        record.setattr("threadName", format!("{:?}", self.thread))
    }
}
