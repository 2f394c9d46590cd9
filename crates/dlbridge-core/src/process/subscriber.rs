//! The `tracing` subscriber that passes events to the host's log.

use std::fmt::{Debug, Write};
use std::sync::OnceLock;
use std::thread;

use tracing::field::{Field, Visit};
use tracing::span::{Attributes, Id, Record};
use tracing::subscriber::set_global_default;
use tracing::{Event, Level, Metadata, Subscriber};

use super::host;
use super::log_sink::{LogEvent, LogSink};
use crate::sys::c_types::StrRef;
use crate::{Error, Map, Result, Value};

/// Makes the host's log the subscriber of this copy's `tracing`.
pub fn log_to_host() -> Result<()> {
    extern "C" fn forget_levels() {
        tracing::callsite::rebuild_interest_cache();
    }
    static IS_INSTALLED: OnceLock<bool> = OnceLock::new();
    let refuse = |why| Error::runtime_error(format!("log_to_python(): {why}"));
    if IS_INSTALLED.get().is_none() {
        let sink = host::log_slot().and_then(|slot| slot.load());
        let sink = sink.ok_or_else(|| refuse("this code was not started or loaded by Python"))?;
        // Subscribing waits for the GIL, so it must happen outside the once-cell's lock.
        (sink.subscribe)(forget_levels).map_or(Ok(()), Err)?;
        IS_INSTALLED.get_or_init(|| set_global_default(Forwarder(sink)).is_ok());
    }
    match IS_INSTALLED.get() {
        Some(true) => Ok(()),
        _ => Err(refuse("another `tracing` subscriber is installed already")),
    }
}

/// It leaves `register_callsite` as it is, so `tracing` remembers each answer of `enabled` until
/// the levels change, and an event that is off costs one load.
struct Forwarder(&'static LogSink);

fn logger_and_level(metadata: &Metadata<'_>) -> (String, u8) {
    let level = match *metadata.level() {
        Level::ERROR => 40,
        Level::WARN => 30,
        Level::INFO => 20,
        Level::DEBUG => 10,
        Level::TRACE => 5,
    };
    (metadata.target().replace("::", "."), level)
}

impl Subscriber for Forwarder {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        let (logger, level) = logger_and_level(metadata);
        !metadata.is_span() && (self.0.is_enabled)(StrRef::new(&logger), level)
    }

    fn event(&self, event: &Event<'_>) {
        let (metadata, mut fields) = (event.metadata(), Fields::default());
        event.record(&mut fields);
        let (logger, level) = logger_and_level(metadata);
        let skipped = usize::from(fields.message.is_empty()).min(fields.text.len());
        let message = fields.message + &fields.text[skipped..];
        // Without memory there is nothing to do but lose the event.
        let Ok(fields) = Map::new(fields.values) else { return };
        (self.0.log)(&LogEvent {
            logger: StrRef::new(&logger),
            level,
            line: metadata.line().unwrap_or(0),
            file: StrRef::new(metadata.file().unwrap_or_default()),
            message: StrRef::new(&message),
            fields: &fields,
            thread_name: StrRef::new(thread::current().name().unwrap_or_default()),
        });
    }

    // `logging` has nothing like a span, and `enabled` turns them off.

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn enter(&self, _: &Id) {}

    fn exit(&self, _: &Id) {}
}

#[derive(Default)]
struct Fields {
    message: String,
    /// ` name=value` for each of `values`.
    text: String,
    values: Vec<(&'static str, Value)>,
}

impl Fields {
    fn add(&mut self, field: &Field, text: &dyn Debug, value: Result<Value>) {
        let _ = write!(self.text, " {field}={text:?}");
        self.values.push((field.name(), value.unwrap_or_default()));
    }
}

macro_rules! record_as_they_are {
    ($($method:ident: $type:ty),*) => {$(
        fn $method(&mut self, field: &Field, value: $type) {
            self.add(field, &value, Value::new(value));
        }
    )*};
}

impl Visit for Fields {
    record_as_they_are!(record_bool: bool, record_i64: i64, record_u64: u64, record_f64: f64);

    fn record_str(&mut self, field: &Field, value: &str) {
        match field.name() {
            "message" => self.message.push_str(value),
            _ => self.add(field, &value, Value::text(value)),
        }
    }

    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        // `format!` would panic if the value's `Debug` failed.
        let mut text = String::new();
        let _ = write!(text, "{value:?}");
        match field.name() {
            "message" => self.message.push_str(&text),
            _ => self.add(field, &format_args!("{text}"), Value::text(&text)),
        }
    }
}
