//! Functions from Rust closures.

use super::{Args, Callee, Function, Reply};
use crate::convert::Reader;
use crate::process::user_code::run_user_code;
use crate::sys::scratch::Scratch;
use crate::{Error, FromValue, IntoValue, Result, Value, ValueRef};

impl Function {
    /// A function from a closure of up to 12 owned parameters.
    ///
    /// For parameters that borrow, such as tensor views, write an exported function.
    pub fn new<Params>(closure: impl TypedClosure<Params>) -> Self {
        Self::variadic(move |args| closure.call_with(args))
    }

    /// A function from a closure that takes any number of arguments.
    ///
    /// ```
    /// use dlbridge::{Function, Value};
    ///
    /// let count = Function::variadic(|args| Value::new(args.len()));
    /// assert_eq!(count.call::<usize>((1, "two", 3.0))?, 3);
    /// # dlbridge::Result::<()>::Ok(())
    /// ```
    pub fn variadic(
        closure: impl Fn(&[ValueRef]) -> Result<Value> + Send + Sync + 'static,
    ) -> Self {
        Self::from_callee(Closure(Box::new(closure)), None)
    }
}

/// Boxed, because a closure may be aligned more strictly than an object.
struct Closure<F>(Box<F>);

impl<F: Fn(&[ValueRef]) -> Result<Value> + Send + Sync + 'static> Callee for Closure<F> {
    fn call(&self, args: Args<'_>, reply: Reply<'_>) -> Result<()> {
        match args.names() {
            [] => reply.send(run_user_code(|| (self.0)(args.values()))),
            [name, ..] => Err(Error::type_error(format!(
                "the function takes no keyword arguments, got {}",
                crate::error::memory::brief(format_args!("{name:?}"))
            ))),
        }
    }
}

/// A closure that [`Function::new`] accepts. Only dlbridge implements this.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot become a `Function`",
    note = "it must be `Fn + Send + Sync + 'static`, with owned parameters that are `FromValue` and a result that is `IntoValue`"
)]
pub trait TypedClosure<Params>:
    crate::convert::sealed::Closure<Params> + Send + Sync + 'static
{
    /// Converts the arguments, calls the closure and converts its result.
    #[doc(hidden)]
    fn call_with(&self, args: &[ValueRef]) -> Result<Value>;
}

fn argument<T: for<'a> FromValue<'a>>(args: &[ValueRef], index: usize) -> Result<T> {
    Scratch::with(|scratch| T::from_value(&Reader::new(&args[index], scratch)))
        .map_err(|mismatch| mismatch.about(format_args!("argument {}", index + 1)))
}

fn check_count(args: &[ValueRef], wanted: usize) -> Result<()> {
    if args.len() == wanted {
        return Ok(());
    }
    let (s, given) = (if wanted == 1 { "" } else { "s" }, args.len());
    Err(Error::type_error(format!("the function takes {wanted} argument{s}, got {given}")))
}

macro_rules! typed_closure {
    ($($T:ident $index:tt),*) => {
        impl<Func, Out, $($T),*> TypedClosure<($($T,)*)> for Func
        where
            Func: Fn($($T),*) -> Out + Send + Sync + 'static,
            Out: IntoValue,
            $($T: for<'a> FromValue<'a>,)*
        {
            fn call_with(&self, args: &[ValueRef]) -> Result<Value> {
                check_count(args, <[usize]>::len(&[$($index),*]))?;
                Value::new(self($(argument::<$T>(args, $index)?),*))
            }
        }
    };
}

typed_closure!();
crate::convert::for_each_tuple!(typed_closure);
