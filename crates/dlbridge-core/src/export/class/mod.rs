//! Rust structs as objects that any caller can hold.

mod handle;
mod lock;
mod queue;
mod storage;
pub(crate) mod traverse;
mod word;

pub use self::handle::{Handle, OwnInstance, Receiver};
pub use self::storage::Storage;
use super::function::Export;
use crate::Function;
use crate::value::instance::{ClassInfo, Member, MemberKind};

/// A struct that `#[dlbridge::class]` exposes. Only that macro may implement this.
///
/// Callers on any thread share its instances, so it is `Send + Sync`. It is also either a [`Class`]
/// or a [`LockedClass`].
pub trait AnyClass: Send + Sync + Sized + 'static {
    /// How an instance keeps the struct.
    #[doc(hidden)]
    const STORAGE: Storage<Self>;

    /// Whether Python classes may derive from it, and the Python class that it derives from.
    #[doc(hidden)]
    const INHERITANCE: (bool, Option<&'static str>);

    /// The class's name and members.
    #[doc(hidden)]
    fn info() -> &'static ClassInfo;
}

/// A class without a lock: its methods take `&self`, and a [`Handle`] dereferences to it.
pub trait Class: AnyClass {}

/// A class that has a `&mut self` method or the option `gc`. Each of its instances has a lock,
/// which [`Handle::read`] and [`Handle::write`] take.
pub trait LockedClass: AnyClass {}

impl Member {
    /// The member that runs `E`.
    pub const fn new<E: Export>(kind: MemberKind) -> Self {
        Self { kind, function: Function::from_export::<E> }
    }

    /// The member that tells the host the options of `T`.
    pub const fn options<T: AnyClass>() -> Self {
        extern "C" fn function<T: AnyClass>() -> Function {
            Function::new(|| (T::INHERITANCE.0, T::INHERITANCE.1, T::STORAGE.is_collected()))
        }
        Self { kind: MemberKind::OPTIONS, function: function::<T> }
    }
}
