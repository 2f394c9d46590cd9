//! What `#[export]`, `#[class]` and the derives expand to.

pub(crate) mod adapt;
pub(crate) mod asynchronous;
pub(crate) mod class;
pub(crate) mod defaulted;
pub(crate) mod function;
pub(crate) mod generic;
pub(crate) mod hint;
#[cfg(feature = "library")]
mod lent;
pub(crate) mod library;
mod opaque_params;
pub(crate) mod record;
pub(crate) mod shape;
pub(crate) mod signature;
pub(crate) mod variant;
