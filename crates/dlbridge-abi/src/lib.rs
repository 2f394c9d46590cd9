//! The C types that dlbridge speaks: [DLPack](dlpack) and the Apache TVM FFI [call] ABI.
//!
//! C enums are plain integers or integer newtypes here, so that a code from a newer producer is
//! still a valid value.
#![no_std]

pub mod call;
pub mod dlpack;
