//! References to instances: shared ones, and those that an argument lends.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::{fmt, ptr};

use super::lock::Lock;
use super::{AnyClass, Class, LockedClass};
use crate::convert::{Hint, Question, Read, Unnameable, hint_kinds as kinds};
use crate::export::function::Call;
use crate::export::hint::Inferred;
use crate::export::signature::Signature;
use crate::object::Object;
use crate::process::host;
use crate::value::Unpacked;
use crate::value::instance::local_struct;
use crate::{Error, FromValue, IntoValue, Mismatch, Result, Source, Value, ValueRef};

/// A shared reference to an instance of a class, like an `Arc` that Python can hold too.
///
/// It dereferences to a [`Class`], and has `read` and `write` for a [`LockedClass`]. If it came from
/// an instance of a Python subclass, it keeps that very object alive, and goes back as it.
///
/// ```
/// use dlbridge::{Handle, Value};
///
/// struct Model {
///     rate: f64,
/// }
///
/// #[dlbridge::class]
/// impl Model {}
///
/// let value = Value::new(Handle::new(Model { rate: 0.5 }))?;
/// assert_eq!(value.get::<Handle<Model>>()?.rate, 0.5);
/// # dlbridge::Result::<()>::Ok(())
/// ```
pub struct Handle<T>(pub(super) Object, PhantomData<T>);

impl<T: AnyClass> Handle<T> {
    /// Moves `value` into a new object.
    pub fn new(value: T) -> Self {
        Self(T::STORAGE.instance(value), PhantomData)
    }
}

/// What `handle` keeps: a `T`, or the lock around one.
fn stored<T, S: 'static>(handle: &Handle<T>) -> &S {
    local_struct(&handle.0).expect("a handle holds an instance of its class")
}

fn refused<T: AnyClass>(mismatch: Mismatch) -> Error {
    mismatch.about(format_args!("the {}", T::info().name()))
}

impl<T: LockedClass> Handle<T> {
    /// Waits until nothing changes the struct, and shares it until the result is dropped.
    ///
    /// It waits without the GIL, and fails on Ctrl-C and on re-entry. A method that holds the lock
    /// must not join a thread that asks for it, since that deadlock is not always seen.
    pub fn read(&self) -> Result<impl Deref<Target = T>> {
        stored::<T, Lock<T>>(self).read().map_err(refused::<T>)
    }

    /// Waits until nothing else uses the struct, and has it alone until the result is dropped. It
    /// waits and fails as [`Handle::read`] does.
    ///
    /// ```
    /// struct Total(i64);
    ///
    /// #[dlbridge::class]
    /// impl Total {
    ///     pub fn add(&mut self, amount: i64) {
    ///         self.0 += amount;
    ///     }
    /// }
    ///
    /// let total = dlbridge::Handle::new(Total(1));
    /// total.write()?.add(2);
    /// let reading = total.read()?;
    /// assert_eq!(reading.0, 3);
    /// assert!(total.write().is_err());
    /// # dlbridge::Result::<()>::Ok(())
    /// ```
    pub fn write(&self) -> Result<impl DerefMut<Target = T>> {
        stored::<T, Lock<T>>(self).write().map_err(refused::<T>)
    }
}

impl<T: Class> Deref for Handle<T> {
    type Target = T;

    fn deref(&self) -> &T {
        stored(self)
    }
}

impl<T> Clone for Handle<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone(), PhantomData)
    }
}

impl<T: AnyClass + fmt::Debug> fmt::Debug for Handle<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !T::STORAGE.is_locked {
            return T::fmt(stored(self), f);
        }
        match stored::<T, Lock<T>>(self).read() {
            Ok(value) => T::fmt(&value, f),
            Err(mismatch) => write!(f, "<{}>", refused::<T>(mismatch).message()),
        }
    }
}

fn class_hint<T: AnyClass>() -> Hint {
    kinds::CLASS.of([Hint::text(T::info().name())])
}

fn not_an_instance<'a, T: AnyClass>(source: &impl Source<'a>) -> Mismatch {
    source.mismatch(format_args!("an instance of {}", T::info().name()))
}

/// What the instance in `source` keeps: a `T`, or the lock around one.
#[inline]
fn borrow<'a, T: AnyClass, S: 'static>(source: &impl Source<'a>) -> Read<&'a S> {
    let object = match source.quick_instance() {
        Some(instance) => Some(instance.0),
        None => source.value_ref()?.as_object(),
    };
    if let Some(stored) = object.and_then(local_struct) {
        return Ok(stored);
    }
    let object = converted_again(source.value_ref()?)?.and_then(|it| source.keep(it).as_object());
    object.and_then(local_struct).ok_or_else(|| not_an_instance::<T>(source))
}

/// What a Python object converts to in this release. Revision 0 takes an instance of a class with
/// `subclass` or `gc` for an unknown object, and passes it on as that.
#[cold]
fn converted_again(value: &ValueRef) -> Read<Option<Value>> {
    let is_unknown = matches!(value.unpack(), Unpacked::Opaque(_)) && host::is_there();
    if is_unknown { Question::VALUE.ask(value, &Value::NONE) } else { Ok(None) }
}

impl<'a, T: AnyClass> FromValue<'a> for &'a T {
    #[inline]
    fn from_value<S: Source<'a>>(source: &S) -> Read<Self> {
        if T::STORAGE.is_locked {
            borrow::<T, Lock<T>>(source)?.read_during(source.scratch(Unnameable))
        } else {
            borrow::<T, T>(source)
        }
    }

    fn input_hint() -> Hint {
        class_hint::<T>()
    }
}

impl<'a, T: LockedClass> FromValue<'a> for &'a mut T {
    #[inline]
    fn from_value<S: Source<'a>>(source: &S) -> Read<Self> {
        borrow::<T, Lock<T>>(source)?.write_during(source.scratch(Unnameable))
    }

    fn input_hint() -> Hint {
        class_hint::<T>()
    }
}

/// The address of the struct, if `object` is an instance of `T`.
fn address<T: AnyClass>(object: &Object) -> Option<usize> {
    if T::STORAGE.is_locked {
        local_struct(object).map(Lock::<T>::address)
    } else {
        local_struct::<T>(object).map(|value| ptr::from_ref(value).addr())
    }
}

impl<'a, T: AnyClass> FromValue<'a> for Handle<T> {
    fn from_value<S: Source<'a>>(source: &S) -> Read<Self> {
        let is_instance = |value: &Value| value.as_object().and_then(address::<T>).is_some();
        let value = match source.value()? {
            value if is_instance(&value) => Some(value),
            value => converted_again(&value)?.filter(is_instance),
        };
        let object = value.and_then(|value| value.into_object().ok());
        Ok(Self(object.ok_or_else(|| not_an_instance::<T>(source))?, PhantomData))
    }

    fn input_hint() -> Hint {
        class_hint::<T>()
    }
}

crate::convert::object_into_value!([T: AnyClass] Handle<T> => class_hint::<T>(), |handle| handle.0);

/// The instance that a method was called on.
pub struct Receiver(Value, &'static Signature);

impl Receiver {
    /// That of `call`.
    pub fn of<'a>(call: &impl Call<'a>) -> Result<Self> {
        Ok(Self(call.required(0)?, call.signature()))
    }
}

/// The result of a method that returns a reference to its receiver.
#[diagnostic::on_unimplemented(
    message = "a method cannot return its own instance inside `{Self}`",
    note = "return `&Self`, `&mut Self`, or an `Option` or `Result` of one",
    note = "to put the instance anywhere else, take it as `#[this] this: Handle<Self>`"
)]
pub trait OwnInstance {
    /// The same result with a [`Handle`] for the reference.
    type Shared: IntoValue;

    /// Replaces the reference by `receiver`.
    fn shared(self, receiver: &Receiver) -> Result<Self::Shared>;
}

impl<R: OwnInstance> Inferred<R> {
    /// The type that Python gets instead.
    pub const fn shared(&self) -> Inferred<R::Shared> {
        Inferred::NEW
    }
}

impl<T: AnyClass> OwnInstance for &T {
    type Shared = Handle<T>;

    fn shared(self, receiver: &Receiver) -> Result<Handle<T>> {
        let this: Handle<T> = receiver.0.get()?;
        if address::<T>(&this.0) == Some(ptr::from_ref(self).addr()) {
            return Ok(this);
        }
        let (method, class) = (receiver.1.summary.name(), T::info().name());
        Err(Error::type_error(format!(
            "{method}() returned a reference to another {class} than `self`; return a Handle"
        )))
    }
}

impl<T: AnyClass> OwnInstance for &mut T {
    type Shared = Handle<T>;

    fn shared(self, receiver: &Receiver) -> Result<Handle<T>> {
        (&*self).shared(receiver)
    }
}

impl<R: OwnInstance> OwnInstance for Option<R> {
    type Shared = Option<R::Shared>;

    fn shared(self, receiver: &Receiver) -> Result<Self::Shared> {
        self.map(|inner| inner.shared(receiver)).transpose()
    }
}

impl<R: OwnInstance, E: Into<Box<dyn std::error::Error + Send + Sync>> + 'static> OwnInstance
    for Result<R, E>
{
    type Shared = R::Shared;

    fn shared(self, receiver: &Receiver) -> Result<Self::Shared> {
        self.map_err(Error::from_std)?.shared(receiver)
    }
}
