//! The C types that dlbridge speaks: [DLPack](dlpack), the Apache TVM FFI [call] ABI and
//! [XLA](xla)'s FFI.
//!
//! C enums are plain integers or integer newtypes here, so that a code from a newer producer is
//! still a valid value.
#![no_std]

pub mod call;
pub mod dlpack;
pub mod xla;
