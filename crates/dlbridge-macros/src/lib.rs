//! The procedural macros of dlbridge. Use them through the `dlbridge` crate.
//!
//! Each parses its input, reports every mistake at once, and expands to thin calls into the core.

mod class;
mod derive;
mod exception;
mod expand;
mod function;
mod generic;
mod hint;
mod invoke;
mod python_text;
mod report;
mod result;
mod shape;
mod special;
mod traverse;

use proc_macro::TokenStream;

/// Makes a function callable from Python and through the call ABI.
///
/// The function stays an ordinary Rust function. Its parameters are `FromValue`, its result is
/// `IntoValue`, and its doc comment becomes the docstring.
///
/// | option | effect |
/// | --- | --- |
/// | `#[export(hold_gil)]` | keeps the GIL, for functions that take less than a microsecond |
/// | `#[export(hold_gil_below = 1000)]` | keeps the GIL if the call's tensors have fewer elements than that in all |
/// | `#[export(capturable)]` | promises that its work on a GPU can be recorded and replayed, so that XLA may put its op in a command buffer |
/// | `#[export(name = "other")]` | the name that callers see |
/// | `#[export(tensor_cls = "numpy.ndarray")]` | the class that tensors always go out as |
/// | `#[export(T in [f32, f64])]` | the types that `T` may be; the dtypes of a call's tensors choose one |
/// | `#[shape(m, 3)]` on a tensor | checks its axes before the function runs; `..s` names a run of leading axes |
/// | `#[default(EXPR)]` on a parameter | its value when the argument is left out |
/// | `#[rest]` on a `Vec` parameter | takes surplus arguments; later ones are keyword-only |
///
/// ```
/// /// Adds up its arguments.
/// #[dlbridge::export(hold_gil)]
/// fn total(#[rest] terms: Vec<f64>, #[default(1.0)] scale: f64) -> f64 {
///     scale * terms.iter().sum::<f64>()
/// }
///
/// // In Python: total(1, 2, scale=10)
/// let total = dlbridge::function!(total);
/// assert_eq!(total.call_with_keywords::<f64>((1, 2), [("scale", 10)])?, 30.0);
/// # dlbridge::Result::<()>::Ok(())
/// ```
///
/// Axes of one name must have one size. A call from Rust to the function itself is not checked.
///
/// ```
/// use dlbridge::element::Float;
/// use dlbridge::prelude::*;
///
/// #[dlbridge::export(T in [f32, f64])]
/// fn dot<T: Element + Float>(
///     #[shape(n)] a: TensorView<'_, T, 1>,
///     #[shape(n)] b: TensorView<'_, T, 1>,
/// ) -> T {
///     (0..a.len()).fold(T::zero(), |sum, i| sum + a[i] * b[i])
/// }
///
/// let (a, b) = (Tensor::zeros::<f32>([3])?, Tensor::zeros::<f32>([2])?);
/// let error = dlbridge::function!(dot).call::<f64>((&a, &b)).unwrap_err();
/// assert_eq!(error.message(), "dot(): axis 0 of 'b' is 2, but n is 3 (axis 0 of 'a')");
/// # Result::<()>::Ok(())
/// ```
///
/// An `async fn` gives Python a coroutine, and cancelling its task drops the future. What the function
/// borrows stays alive until then. Its future must be `Send`, and must need no runtime unless the
/// feature `tokio` is on. The part before its first wait runs on the event loop's thread.
///
/// ```
/// use dlbridge::prelude::*;
///
/// // In Python: await total(x)
/// #[dlbridge::export]
/// async fn total(x: TensorView<'_, f64, 1>) -> f64 {
///     x.iter().sum()
/// }
/// ```
#[proc_macro_attribute]
pub fn export(options: TokenStream, item: TokenStream) -> TokenStream {
    expand::export(options.into(), item.into()).into()
}

/// Exposes a struct, with the `pub` functions of this `impl` block, as a class.
///
/// The struct must be `Send + Sync`. A function without `self` is a static method. If any method
/// takes `&mut self`, each instance has a lock, which calls take. A method may return `&Self` or
/// `&mut Self`, which is its own Python object. Parameters take the options of `#[export]`.
///
/// An `async` method holds the lock until it ends. Meanwhile a call on the same event loop that would
/// have to wait for the lock fails instead, since waiting would stop that loop.
///
/// | option | effect |
/// | --- | --- |
/// | `#[class(tensor_cls = "numpy.ndarray")]` | that option for every member that lacks its own |
/// | `#[class(subclass)]` | Python classes may derive from it |
/// | `#[class(base = "gymnasium.Env")]` | it derives from that Python class; implies `subclass` |
/// | `#[class(gc)]` | the garbage collector sees into the struct, which derives `Traverse` |
///
/// | attribute on a function | effect |
/// | --- | --- |
/// | `#[new]` | the constructor |
/// | `#[getter]` | a property of the function's name |
/// | `#[setter]` on `set_x` | makes the property `x` writable |
/// | `#[export(…)]` | the options of an exported function |
/// | `#[hold_gil]` | short for `#[export(hold_gil)]` |
/// | `#[this]` on the parameter after `self` | the instance again, as a `Handle<Self>` or an `Opaque` |
///
/// ```
/// struct Line(f64);
///
/// /// A line through the origin.
/// #[dlbridge::class]
/// impl Line {
///     #[new]
///     pub fn new(slope: f64) -> Self {
///         Self(slope)
///     }
///
///     pub fn at(&self, x: f64) -> f64 {
///         self.0 * x
///     }
/// }
///
/// #[dlbridge::export]
/// fn steeper(line: &Line) -> Line {
///     Line(2.0 * line.0)
/// }
///
/// let line: dlbridge::Handle<Line> = dlbridge::function!(steeper).call((Line(1.5),))?;
/// assert_eq!(line.at(2.0), 6.0);
/// # dlbridge::Result::<()>::Ok(())
/// ```
#[proc_macro_attribute]
pub fn class(options: TokenStream, item: TokenStream) -> TokenStream {
    class::expand(options.into(), item.into()).into()
}

/// Gives a Rust error type an exception class of its name, with its named fields as attributes.
///
/// The type must implement `std::error::Error`, as `thiserror` does for it. Its `Display` is the
/// message, and its `source` is `__cause__`. Add it to a module as you would a function.
///
/// | option | effect |
/// | --- | --- |
/// | `#[exception(base = "ValueError")]` | derives from that builtin; the default is `Exception` |
/// | `#[exception(base = "package.Class")]` | derives from that Python class |
/// | `#[exception(base = Other)]` | derives from another declared error, whose fields it must have |
/// | `#[skip]` on a field | the field stays in Rust; all others are `Clone` and `IntoValue` |
///
/// ```
/// /// The solver gave up.
/// #[dlbridge::exception(base = "ArithmeticError")]
/// #[derive(Debug, thiserror::Error)]
/// #[error("diverged at step {step}")]
/// struct Diverged {
///     step: u64,
/// }
///
/// let error = dlbridge::Error::from(Diverged { step: 7 });
/// assert!(error.is_instance_of("Diverged") && error.is_instance_of("ArithmeticError"));
/// assert_eq!(error.attribute::<u64>("step")?, 7);
/// # dlbridge::Result::<()>::Ok(())
/// ```
#[proc_macro_attribute]
pub fn exception(options: TokenStream, item: TokenStream) -> TokenStream {
    exception::expand(options.into(), item.into()).into()
}

/// Reads a struct or an enum from a value.
///
/// Named fields come from a dict or from an object's attributes, unnamed ones from a tuple, and a
/// single unnamed one from the value itself. A variant without fields comes from its name in
/// `snake_case`, or from a member of an `enum.Enum`. One with fields comes from `{name: fields}`.
///
/// | `#[dlbridge(…)]` | goes on | effect |
/// | --- | --- | --- |
/// | `ignore_unknown` | a struct | a key that is no field is ignored, and its value is not converted |
/// | `default`, `default = EXPR` | a named field | it may be missing from a dict, as an `Option` may |
/// | `rename = "other"` | a named field or a variant | the name that callers use |
/// | `untagged` | an enum | fields come without the name, as the first variant that they fit |
///
/// ```
/// use dlbridge::{FromValue, Map, Value};
///
/// #[derive(FromValue)]
/// struct Options {
///     rate: f64,
///     limit: Option<u32>,
/// }
///
/// let options: Options = Value::from(Map::new([("rate", 0.5)])?).get()?;
/// assert_eq!((options.rate, options.limit), (0.5, None));
/// # dlbridge::Result::<()>::Ok(())
/// ```
#[proc_macro_derive(FromValue, attributes(dlbridge))]
pub fn derive_from_value(item: TokenStream) -> TokenStream {
    derive::from_value(item.into()).unwrap_or_else(syn::Error::into_compile_error).into()
}

/// Writes a struct or an enum as a value, in the form that `FromValue` reads.
///
/// ```
/// use dlbridge::{IntoValue, Value};
///
/// #[derive(IntoValue)]
/// enum Method {
///     RungeKutta,
/// }
///
/// assert_eq!(Value::new(Method::RungeKutta)?.get::<String>()?, "runge_kutta");
/// # dlbridge::Result::<()>::Ok(())
/// ```
#[proc_macro_derive(IntoValue, attributes(dlbridge))]
pub fn derive_into_value(item: TokenStream) -> TokenStream {
    derive::into_value(item.into()).unwrap_or_else(syn::Error::into_compile_error).into()
}

/// Shows Python's garbage collector what a struct or an enum holds; see `#[class(gc)]`.
///
/// Every field must implement `Traverse` too, or have `#[traverse(skip)]`. A cycle through a
/// skipped field is never freed.
///
/// ```
/// use std::sync::Arc;
///
/// #[derive(dlbridge::Traverse)]
/// struct Engine {
///     hooks: Vec<dlbridge::Function>,
///     #[traverse(skip)]
///     table: Arc<[f32]>,
/// }
///
/// #[dlbridge::class(gc)]
/// impl Engine {}
/// ```
#[proc_macro_derive(Traverse, attributes(traverse))]
pub fn derive_traverse(item: TokenStream) -> TokenStream {
    traverse::derive(item.into()).unwrap_or_else(syn::Error::into_compile_error).into()
}
