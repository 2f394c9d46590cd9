//! The standard ways for a Python object to offer a tensor, which no one framework owns.

pub(crate) mod buffer;
pub(crate) mod capsule;
pub(crate) mod dunder;
pub(crate) mod exchange;
pub(crate) mod own_table;
