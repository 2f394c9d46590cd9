//! Compiles C against the header in the `jaxlib` wheel, asserting every size, offset and constant
//! of the `xla` module.
//!
//! `PYO3_PYTHON` (default `python3`) must have that package; `make test` sees to it.

#[macro_use]
mod facts;

use std::ffi::c_void;

use dlbridge_abi::xla::{self, data_type, *};
use facts::Facts;

type StreamArgs = GetArgs<*mut c_void>;
type OrdinalArgs = GetArgs<i32>;

fn whole_structs() -> Facts {
    layouts! {
        Extension as XLA_FFI_InternalExtension { struct_size, kind as type, next }
        MetadataExtension as XLA_FFI_Metadata_Extension { base as extension_base, metadata }
        ApiVersion as XLA_FFI_Api_Version {
            struct_size, extensions as extension_start, major as major_version,
            minor as minor_version
        }
        Buffer as XLA_FFI_Buffer {
            struct_size, extensions as extension_start, dtype, data, rank, dims
        }
        Scalar as XLA_FFI_Scalar { dtype, value }
        Numbers as XLA_FFI_Array { dtype, count as size, data }
        Text as XLA_FFI_ByteSpan { data as ptr, len }
        Operands as XLA_FFI_Args {
            struct_size, extensions as extension_start, count as size, kinds as types, items as args
        }
        Operands as XLA_FFI_Rets {
            struct_size, extensions as extension_start, count as size, kinds as types, items as rets
        }
        Attributes as XLA_FFI_Attrs {
            struct_size, extensions as extension_start, count as size, kinds as types, names,
            items as attrs
        }
        ErrorCreateArgs as XLA_FFI_Error_Create_Args {
            struct_size, extensions as extension_start, message, code as errc
        }
        StreamArgs as XLA_FFI_Stream_Get_Args {
            struct_size, extensions as extension_start, context as ctx, answer as stream
        }
        OrdinalArgs as XLA_FFI_DeviceOrdinal_Get_Args {
            struct_size, extensions as extension_start, context as ctx, answer as device_ordinal
        }
    }
}

/// The structs of which Rust declares only the start, so that their sizes differ.
fn prefixes() -> Facts {
    let mut facts: Facts = layouts! {
        Metadata as XLA_FFI_Metadata { struct_size, api_version, traits }
        CallFrame as XLA_FFI_CallFrame {
            struct_size, extensions as extension_start, api, context as ctx, stage,
            arguments as args, results as rets, attributes as attrs
        }
        Api as XLA_FFI_Api {
            struct_size, extensions as extension_start, api_version, internal_api,
            error_create as XLA_FFI_Error_Create, stream_get as XLA_FFI_Stream_Get,
            device_ordinal_get as XLA_FFI_DeviceOrdinal_Get
        }
    };
    for (c, value) in facts.iter_mut().filter(|(c, _)| c.starts_with("sizeof(XLA")) {
        (*c, *value) = (format!("({c} >= {value})"), 1);
    }
    facts
}

fn constants() -> Facts {
    macro_rules! data_types {
        ($($name:ident)*) => {
            [$((format!("XLA_FFI_DataType_{}", stringify!($name)), data_type::$name.into())),*]
        };
    }
    let mut facts: Facts = constants! {
        XLA_FFI_API_MAJOR = xla::API_MAJOR,
        XLA_FFI_API_MINOR = xla::API_MINOR,
        XLA_FFI_Extension_Metadata = EXTENSION_METADATA,
        XLA_FFI_HANDLER_TRAITS_COMMAND_BUFFER_COMPATIBLE = xla::TRAIT_CAPTURABLE,
        XLA_FFI_ArgType_BUFFER = KIND_BUFFER,
        XLA_FFI_RetType_BUFFER = KIND_BUFFER,
        XLA_FFI_AttrType_ARRAY = KIND_NUMBERS,
        XLA_FFI_AttrType_SCALAR = KIND_SCALAR,
        XLA_FFI_AttrType_STRING = KIND_TEXT,
    };
    facts.extend(data_types! {
        PRED S8 S16 S32 S64 U8 U16 U32 U64 F16 F32 F64 BF16 C64 C128 F8E5M2 F8E4M3FN F8E4M3B11FNUZ
        F8E5M2FNUZ F8E4M3FNUZ F8E4M3 F8E3M4 F8E8M0FNU
    });
    facts
}

#[test]
fn every_size_offset_and_constant_matches_the_header() {
    let facts = [whole_structs(), prefixes(), constants()].concat();
    let include_dir = facts::include_dir("jaxlib");
    let compiled = facts::compile("xla.c", "xla/ffi/api/c_api.h", &include_dir, &facts);
    assert!(compiled.status.success(), "{}", String::from_utf8_lossy(&compiled.stderr));
}
