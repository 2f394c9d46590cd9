//! The type for calling Python.
//!
//! It is defined here because an extension and a plain library convert its arguments differently, as
//! they do an export's, and because PyO3's traits can only be implemented beside it.

use dlbridge_core::layout::Layout;
use dlbridge_core::place::Place;
#[cfg(feature = "python")]
pub(crate) use dlbridge_pyo3::for_callback::async_calls;
#[cfg(feature = "python")]
use dlbridge_pyo3::for_callback::{call, call_and_view};

use crate::{
    Element, FromValue, Function, Hint, IntoArgs, IntoValue, Mismatch, Result, Sink, Source,
    TensorView,
};

/// Any Python callable or native function, to be called with Python's own values.
///
/// Its arguments convert as an export's result does, so Python gets real lists, tuples and dicts.
/// Its result converts as an export's argument does. It can be stored, cloned, called and dropped on
/// any thread, and converts to and from [`Function`] at no cost.
///
/// ```
/// use dlbridge::prelude::*;
///
/// #[derive(dlbridge::FromValue)]
/// #[dlbridge(ignore_unknown)]
/// struct Output {
///     logits: Tensor,
/// }
///
/// #[dlbridge::export]
/// fn score(tokenize: Callback, model: Callback, texts: Vec<String>) -> Result<Tensor> {
///     let batch: Opaque = tokenize.call((texts,))?;
///     let output: Output = model.call_with_keywords((), batch)?;
///     Ok(output.logits)
/// }
/// ```
///
/// A [`TensorView`] among the arguments stays read-only. NumPy gets a read-only array, and the call
/// fails if torch has counted a write.
#[derive(Clone, Debug, crate::Traverse)]
pub struct Callback(Function);

impl Callback {
    /// Calls it with a tuple or a `Vec` of arguments. With `R = ()` the result is ignored.
    #[inline]
    pub fn call<R: for<'a> FromValue<'a>>(&self, args: impl IntoArgs) -> Result<R> {
        call(&self.0, args, None::<()>)
    }

    /// Like [`Callback::call`], with keyword arguments after the positional ones.
    ///
    /// `keywords` is a struct, a map, an array of pairs such as `[("axis", 0)]`, or an
    /// [`Opaque`](crate::Opaque) that holds any mapping.
    pub fn call_with_keywords<R: for<'a> FromValue<'a>>(
        &self,
        args: impl IntoArgs,
        keywords: impl IntoValue,
    ) -> Result<R> {
        call(&self.0, args, Some(keywords))
    }

    /// Like [`Callback::call`], for async code. It takes a `def` and an `async def` alike.
    ///
    /// A coroutine runs as a task on the event loop that the callable came from. Any other function
    /// runs on a thread of dlbridge's, and what it returns is awaited on that loop if it can be. A
    /// runtime's worker that awaits this never waits for the GIL. Do not block the loop's own thread
    /// on it, since the coroutine could then never run.
    ///
    /// The call has a copy of the `contextvars` of the Python task that awaits the exported function.
    /// In a task that Rust has spawned, it has those that the callable came with.
    ///
    /// The call starts when the future is first polled. Dropping the future cancels the task, but a
    /// plain function that has started runs to its end.
    ///
    /// ```
    /// use dlbridge::prelude::*;
    ///
    /// async fn embed(tokenize: &Callback, model: &Callback, text: &str) -> Result<Tensor> {
    ///     let tokens: Opaque = tokenize.call_async((text,)).await?;
    ///     model.call_async_with_keywords((), tokens).await
    /// }
    /// ```
    pub fn call_async<R: for<'a> FromValue<'a> + Send + 'static>(
        &self,
        args: impl IntoArgs,
    ) -> impl Future<Output = Result<R>> + Send {
        self.0.call_awaited(args, None::<()>, async_calls())
    }

    /// Like [`Callback::call_async`], with keywords as for [`Callback::call_with_keywords`].
    pub fn call_async_with_keywords<R: for<'a> FromValue<'a> + Send + 'static>(
        &self,
        args: impl IntoArgs,
        keywords: impl IntoValue,
    ) -> impl Future<Output = Result<R>> + Send {
        self.0.call_awaited(args, Some(keywords), async_calls())
    }

    /// Calls it, and lends the tensor that it returns to `read` as a view.
    ///
    /// In an extension that makes no [`Tensor`](crate::Tensor) and allocates nothing. `read` has the
    /// GIL only if this thread had it before.
    ///
    /// ```
    /// use dlbridge::prelude::*;
    ///
    /// let ones = Callback::from(Function::new(|| Tensor::from_slice(&[1.0, 1.0], [2])));
    /// let total = ones.call_and_view((), |x: TensorView<'_, f64, 1>| Ok(x[0] + x[1]))?;
    /// assert_eq!(total, 2.0);
    /// # Result::<()>::Ok(())
    /// ```
    #[inline]
    pub fn call_and_view<T: Element, const N: usize, L: Layout, P: Place, R: Send>(
        &self,
        args: impl IntoArgs,
        read: impl FnOnce(TensorView<'_, T, N, L, P>) -> Result<R> + Send,
    ) -> Result<R> {
        call_and_view(&self.0, args, read)
    }
}

#[cfg(not(feature = "python"))]
pub(crate) fn async_calls() -> Option<&'static dlbridge_core::for_python::AsyncCalls> {
    None
}

#[cfg(not(feature = "python"))]
fn call<R: for<'a> FromValue<'a>>(
    function: &Function,
    args: impl IntoArgs,
    keywords: Option<impl IntoValue>,
) -> Result<R> {
    function.call_with_builtins(args, keywords)
}

#[cfg(not(feature = "python"))]
fn call_and_view<T: Element, const N: usize, L: Layout, P: Place, R>(
    function: &Function,
    args: impl IntoArgs,
    read: impl FnOnce(TensorView<'_, T, N, L, P>) -> Result<R>,
) -> Result<R> {
    function.call_and_view(args, read)
}

impl From<Function> for Callback {
    fn from(function: Function) -> Self {
        Self(function)
    }
}

impl From<Callback> for Function {
    fn from(callback: Callback) -> Self {
        callback.0
    }
}

impl AsRef<Function> for Callback {
    fn as_ref(&self) -> &Function {
        &self.0
    }
}

impl<'a> FromValue<'a> for Callback {
    #[inline]
    fn from_value<S: Source<'a>>(source: &S) -> Result<Self, Mismatch> {
        Function::from_value(source).map(Self)
    }

    fn input_hint() -> Hint {
        Function::input_hint()
    }
}

impl IntoValue for Callback {
    fn into_value<'a, S: Sink<'a>>(self, sink: S) -> Result<S::Output> {
        self.0.into_value(sink)
    }

    fn output_hint() -> Hint {
        Function::output_hint()
    }
}

impl IntoValue for &Callback {
    fn into_value<'a, S: Sink<'a>>(self, sink: S) -> Result<S::Output>
    where
        Self: 'a,
    {
        (&self.0).into_value(sink)
    }

    fn output_hint() -> Hint {
        Function::output_hint()
    }
}

/// In a plain `#[pyfunction]`, a tensor goes to the callable as a `dlbridge.Tensor`, unless
/// `dlbridge.convert_func` has given it a class.
#[cfg(feature = "python")]
impl pyo3::FromPyObject<'_, '_> for Callback {
    type Error = pyo3::PyErr;

    fn extract(object: pyo3::Borrowed<'_, '_, pyo3::PyAny>) -> pyo3::PyResult<Self> {
        dlbridge_pyo3::extract(&object)
    }
}

#[cfg(feature = "python")]
impl<'py> pyo3::IntoPyObject<'py> for Callback {
    type Target = pyo3::PyAny;
    type Output = pyo3::Bound<'py, pyo3::PyAny>;
    type Error = pyo3::PyErr;

    fn into_pyobject(self, py: pyo3::Python<'py>) -> pyo3::PyResult<Self::Output> {
        dlbridge_pyo3::to_python(py, self)
    }
}
