//! Compiles C against the headers of the `apache-tvm-ffi` wheel, asserting every size, offset
//! and constant that this crate declares.
//!
//! `PYO3_PYTHON` (default `python3`) must have that package; `make test` sees to it.

#[macro_use]
mod facts;

use std::fs;
use std::path::PathBuf;
use std::process::Output;

use dlbridge_abi::call::{self, type_index, *};
use dlbridge_abi::dlpack::{self, device_type, type_code, *};
use facts::Facts;

fn layouts() -> Facts {
    layouts! {
        DLPackVersion as DLPackVersion { major, minor }
        DLDevice as DLDevice { device_type, device_id }
        DLDataType as DLDataType { code, bits, lanes }
        DLTensor as DLTensor { data, device, ndim, dtype, shape, strides, byte_offset }
        DLManagedTensor as DLManagedTensor { dl_tensor, manager_ctx, deleter }
        DLManagedTensorVersioned as DLManagedTensorVersioned {
            version, manager_ctx, deleter, flags, dl_tensor
        }
        DLPackExchangeAPIHeader as DLPackExchangeAPIHeader { version, prev_api }
        DLPackExchangeAPI as DLPackExchangeAPI {
            header, managed_tensor_allocator, managed_tensor_from_py_object_no_sync,
            managed_tensor_to_py_object_no_sync, dltensor_from_py_object_no_sync,
            current_work_stream
        }
        Any as TVMFFIAny {
            type_index, small_len as small_str_len, payload as v_int64, payload as v_float64,
            payload as v_ptr, payload as v_obj, payload as v_device, payload as v_bytes
        }
        ObjectHeader as TVMFFIObject {
            ref_counts as combined_ref_count, type_index, padding as __padding, deleter
        }
        AllocHeader as TVMFFIObjectAllocHeader { delete_space }
        ByteArray as TVMFFIByteArray { data, size }
        ShapeCell as TVMFFIShapeCell { data, size }
        SeqCell as TVMFFISeqCell { data, size, capacity, data_deleter }
        ErrorCell as TVMFFIErrorCell {
            kind, message, backtrace, update_backtrace, cause_chain, extra_context
        }
        FunctionCell as TVMFFIFunctionCell { safe_call, cpp_call }
        OpaqueCell as TVMFFIOpaqueObjectCell { handle }
    }
}

fn constants() -> Facts {
    constants! {
        DLPACK_MAJOR_VERSION = dlpack::VERSION.major,
        DLPACK_MINOR_VERSION = dlpack::VERSION.minor,
        DLPACK_FLAG_BITMASK_READ_ONLY = FLAG_READ_ONLY,
        DLPACK_FLAG_BITMASK_IS_COPIED = FLAG_IS_COPIED,
        DLPACK_FLAG_BITMASK_IS_SUBBYTE_TYPE_PADDED = FLAG_IS_SUBBYTE_TYPE_PADDED,
        kTVMFFIObjectDeleterFlagBitMaskStrong = call::DELETE_STRONG,
        kTVMFFIObjectDeleterFlagBitMaskWeak = call::DELETE_WEAK,
        kTVMFFIBacktraceUpdateModeReplace = call::BACKTRACE_REPLACE,
        kTVMFFIBacktraceUpdateModeAppend = call::BACKTRACE_APPEND,
        kTVMFFIStaticObjectBegin = type_index::OBJECT,
        kDLCPU = device_type::CPU,
        kDLCUDA = device_type::CUDA,
        kDLCUDAHost = device_type::CUDA_HOST,
        kDLOpenCL = device_type::OPENCL,
        kDLVulkan = device_type::VULKAN,
        kDLMetal = device_type::METAL,
        kDLVPI = device_type::VPI,
        kDLROCM = device_type::ROCM,
        kDLROCMHost = device_type::ROCM_HOST,
        kDLExtDev = device_type::EXT_DEV,
        kDLCUDAManaged = device_type::CUDA_MANAGED,
        kDLOneAPI = device_type::ONE_API,
        kDLWebGPU = device_type::WEBGPU,
        kDLHexagon = device_type::HEXAGON,
        kDLMAIA = device_type::MAIA,
        kDLTrn = device_type::TRN,
        kDLTPU = device_type::TPU,
        kDLTPUHost = device_type::TPU_HOST,
        kDLAscend = device_type::ASCEND,
        kDLInt = type_code::INT,
        kDLUInt = type_code::UINT,
        kDLFloat = type_code::FLOAT,
        kDLOpaqueHandle = type_code::OPAQUE_HANDLE,
        kDLBfloat = type_code::BFLOAT,
        kDLComplex = type_code::COMPLEX,
        kDLBool = type_code::BOOL,
        kDLFloat8_e3m4 = type_code::FLOAT8_E3M4,
        kDLFloat8_e4m3 = type_code::FLOAT8_E4M3,
        kDLFloat8_e4m3b11fnuz = type_code::FLOAT8_E4M3B11FNUZ,
        kDLFloat8_e4m3fn = type_code::FLOAT8_E4M3FN,
        kDLFloat8_e4m3fnuz = type_code::FLOAT8_E4M3FNUZ,
        kDLFloat8_e5m2 = type_code::FLOAT8_E5M2,
        kDLFloat8_e5m2fnuz = type_code::FLOAT8_E5M2FNUZ,
        kDLFloat8_e8m0fnu = type_code::FLOAT8_E8M0FNU,
        kDLFloat6_e2m3fn = type_code::FLOAT6_E2M3FN,
        kDLFloat6_e3m2fn = type_code::FLOAT6_E3M2FN,
        kDLFloat4_e2m1fn = type_code::FLOAT4_E2M1FN,
        kDLBcomplex = type_code::BCOMPLEX,
        kTVMFFINone = type_index::NONE,
        kTVMFFIInt = type_index::INT,
        kTVMFFIBool = type_index::BOOL,
        kTVMFFIFloat = type_index::FLOAT,
        kTVMFFIOpaquePtr = type_index::OPAQUE_PTR,
        kTVMFFIDataType = type_index::DATA_TYPE,
        kTVMFFIDevice = type_index::DEVICE,
        kTVMFFIDLTensorPtr = type_index::DL_TENSOR_PTR,
        kTVMFFIRawStr = type_index::RAW_STR,
        kTVMFFIByteArrayPtr = type_index::BYTE_ARRAY_PTR,
        kTVMFFIObjectRValueRef = type_index::OBJECT_RVALUE_REF,
        kTVMFFISmallStr = type_index::SMALL_STR,
        kTVMFFISmallBytes = type_index::SMALL_BYTES,
        kTVMFFIUnchanged = type_index::UNCHANGED,
        kTVMFFIObject = type_index::OBJECT,
        kTVMFFIStr = type_index::STR,
        kTVMFFIBytes = type_index::BYTES,
        kTVMFFIError = type_index::ERROR,
        kTVMFFIFunction = type_index::FUNCTION,
        kTVMFFIShape = type_index::SHAPE,
        kTVMFFITensor = type_index::TENSOR,
        kTVMFFIArray = type_index::ARRAY,
        kTVMFFIMap = type_index::MAP,
        kTVMFFIModule = type_index::MODULE,
        kTVMFFIOpaquePyObject = type_index::OPAQUE_PY_OBJECT,
        kTVMFFIList = type_index::LIST,
        kTVMFFIDict = type_index::DICT,
        kTVMFFIVisitInterrupt = type_index::VISIT_INTERRUPT,
        kTVMFFIBigInt = type_index::BIG_INT,
        kTVMFFIDynObjectBegin = type_index::DYN_OBJECT_BEGIN,
    }
}

fn include_dir() -> PathBuf {
    facts::include_dir("tvm_ffi")
}

fn compile(name: &str, facts: &Facts) -> Output {
    facts::compile(name, "tvm/ffi/c_api.h", &include_dir(), facts)
}

#[test]
fn every_size_offset_and_constant_matches_the_headers() {
    let compiled = compile("abi.c", &[layouts(), constants()].concat());
    let errors = String::from_utf8_lossy(&compiled.stderr);
    assert!(compiled.status.success(), "{errors}");
}

#[test]
fn a_wrong_size_is_noticed() {
    let compiled = compile("wrong.c", &vec![("sizeof(TVMFFIAny)".into(), 24)]);
    assert!(!compiled.status.success());
    assert!(String::from_utf8_lossy(&compiled.stderr).contains("sizeof(TVMFFIAny)"));
}

#[test]
fn no_enumerator_of_the_headers_is_left_out() {
    let known: Vec<_> = constants().into_iter().map(|(name, _)| name).collect();
    for (header, start, end) in [
        ("dlpack/dlpack.h", "kDLCPU =", "} DLDataTypeCode"),
        ("tvm/ffi/c_api.h", "kTVMFFINone =", "TVMFFITypeIndex.end"),
    ] {
        let text = fs::read_to_string(include_dir().join(header)).unwrap();
        let enums = &text[text.find(start).unwrap()..text.find(end).unwrap()];
        for (name, _) in enums.lines().filter_map(|l| l.trim().split_once(" = ")) {
            assert!(!name.starts_with('k') || known.iter().any(|k| k == name), "{name}");
        }
    }
}
