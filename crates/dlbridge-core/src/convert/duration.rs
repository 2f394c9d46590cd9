//! Time spans.

use std::time::Duration;

use super::{Equivalent, FromValue, Mismatch, Read, Source, into_value};
use crate::convert::{Hint, hint_kinds as kinds};

const NANOS_PER_SECOND: i128 = 1_000_000_000;

fn out_of_range(seconds: f64) -> Mismatch {
    if seconds > 0.0 {
        return Mismatch::new("OverflowError", "is out of the range of Duration");
    }
    Mismatch::wrong_value("a duration of zero or more", format_args!("{seconds:?} seconds"))
}

impl<'a> FromValue<'a> for Duration {
    fn from_value<S: Source<'a>>(source: &S) -> Read<Self> {
        let is_number = source.quick_int().is_some() || source.quick_float().is_some();
        if !is_number && let Some(nanos) = source.equivalent::<i128>(Equivalent::NANOSECONDS)? {
            let seconds = nanos.div_euclid(NANOS_PER_SECOND).try_into();
            let seconds = seconds.map_err(|_| out_of_range(nanos as f64 / 1e9))?;
            return Ok(Self::new(seconds, nanos.rem_euclid(NANOS_PER_SECOND) as u32));
        }
        let seconds = super::number::float(source, "a timedelta or a number of seconds")?;
        Self::try_from_secs_f64(seconds).map_err(|_| out_of_range(seconds))
    }

    fn input_hint() -> Hint {
        kinds::DURATION.hint()
    }
}

into_value! {
    [] Duration => kinds::DURATION.hint(), |duration, sink| sink.duration(duration);
    [] &Duration => kinds::DURATION.hint(), |duration, sink| sink.duration(*duration);
}
