//! Python objects that Rust holds without converting them.

use std::fmt;

use crate::convert::{Question, Read, Reader, hint_kinds as kinds, into_value, read_value};
use crate::error::memory;
use crate::process::host;
use crate::sys::scratch::Scratch;
use crate::{Error, FromValue, Function, Hint, IntoArgs, Items, Result, Source, Value};

/// Any Python object, held untouched. Python gets it back as itself.
///
/// It can be stored, cloned, used and dropped on any thread. Each method takes the GIL for as long
/// as it needs it.
///
/// ```
/// use dlbridge::{Opaque, Result};
///
/// /// Encodes `text`, and says which tokenizer did that.
/// #[dlbridge::export]
/// fn encode(tokenizer: Opaque, text: &str) -> Result<(String, Vec<u32>)> {
///     Ok((tokenizer.attribute("name_or_path")?, tokenizer.call_method("encode", (text,))?))
/// }
/// ```
///
/// From a native caller it holds whichever value that passed, and [`get`](Self::get) reads that
/// without Python.
#[derive(Clone)]
pub struct Opaque(Value);

impl Opaque {
    /// Converts the object, as if it were the argument for a parameter of type `T`.
    pub fn get<T: for<'a> FromValue<'a>>(&self) -> Result<T> {
        let get = || read_value(&self.0).map_err(|mismatch| mismatch.about("the object"));
        if self.0.is_unconverted() { host::attached(get) } else { get() }
    }

    /// Reads an attribute. One that is missing is an `AttributeError`.
    pub fn attribute<T: for<'a> FromValue<'a>>(&self, name: &str) -> Result<T> {
        host::attached(|| {
            let found = Question::ATTRIBUTE.ask(&self.0, &*Value::text(name)?);
            let found =
                found.map_err(|mismatch| mismatch.about("the object"))?.ok_or_else(|| {
                    Error::type_error(format!(
                        "a {} has no attributes without Python",
                        self.type_name()
                    ))
                })?;
            read_value(&found).map_err(|mismatch| {
                mismatch.about(format_args!("the attribute '{}'", memory::brief(name)))
            })
        })
    }

    /// Calls a method, which gets real lists, tuples and dicts. With `R = ()` the result is ignored.
    ///
    /// To pass keywords, or to call it often, read the method as an attribute of type `Callback`.
    pub fn call_method<R: for<'a> FromValue<'a>>(
        &self,
        name: &str,
        args: impl IntoArgs,
    ) -> Result<R> {
        self.attribute::<Function>(name)?.call_with_builtins(args, None::<()>)
    }

    /// Iterates the object, and converts each item when it is asked for.
    ///
    /// An exception ends the iteration. An item that does not convert is an error of its own. Like
    /// a `for` loop, and unlike a parameter of type [`Items`], this leaves a generator open.
    pub fn iter<T: for<'a> FromValue<'a>>(&self) -> Result<Items<T>> {
        Scratch::with(|scratch| Items::over(&Reader::new(&self.0, scratch), false))
            .map_err(|mismatch| mismatch.about("the object"))
    }

    /// The name of the object's class, as an error message would give it.
    pub fn type_name(&self) -> String {
        Scratch::with(|scratch| Reader::new(&self.0, scratch).type_name())
    }

    /// The value that carries the object.
    #[doc(hidden)]
    pub fn as_value(&self) -> &Value {
        &self.0
    }
}

impl<'a> FromValue<'a> for Opaque {
    fn from_value<S: Source<'a>>(source: &S) -> Read<Self> {
        source.unconverted().map(Self)
    }

    fn input_hint() -> Hint {
        kinds::OPAQUE.hint()
    }
}

into_value! {
    [] Opaque => kinds::OPAQUE.hint(), |opaque, sink| sink.owned(opaque.0);
    [] &Opaque => kinds::OPAQUE.hint(), |opaque, sink| sink.borrowed(&opaque.0);
}

impl From<Opaque> for Value {
    fn from(opaque: Opaque) -> Self {
        opaque.0
    }
}

/// It does not take the GIL, and so cannot say what the object is.
impl fmt::Debug for Opaque {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Opaque").field(&self.0).finish()
    }
}
