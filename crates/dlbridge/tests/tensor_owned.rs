//! Allocation, ownership, DLPack in and out, names and streams.
#![allow(unsafe_code)]

mod tensor_support;

use std::ptr;

use dlbridge::Stream;
use dlbridge::dlpack::FLAG_READ_ONLY;
use dlbridge::element::*;
use dlbridge::prelude::*;
use tensor_support::Window;

fn kind(result: Result<Tensor>) -> String {
    result.unwrap_err().kind().to_owned()
}

#[test]
fn new_tensors_are_zeroed_and_aligned_to_64_bytes() -> Result<()> {
    for rank in 0..9 {
        for size in [0, 1, 3] {
            let shape = vec![size; rank];
            let zeros = Tensor::zeros::<u8>(&shape)?;
            let filled = Tensor::from_slice(&vec![7u8; zeros.len()], &shape)?;
            assert!(zeros.view::<u8, ANY_RANK>()?.iter().all(|&byte| byte == 0));
            for tensor in [zeros, filled.copy()?, filled] {
                assert_eq!((tensor.data_ptr().addr() % 64, tensor.shape()), (0, &shape[..]));
            }
        }
    }
    Ok(())
}

#[test]
fn what_cannot_be_allocated_is_a_memory_error() {
    for shape in [&[1 << 55][..], &[1 << 59], &[1 << 62], &[usize::MAX], &[1 << 32, 1 << 32]] {
        assert_eq!(kind(Tensor::zeros::<u8>(shape)), "MemoryError", "{shape:?}");
        assert_eq!(kind(Tensor::zeros::<f64>(shape)), "MemoryError", "{shape:?}");
    }
}

#[test]
fn an_impossible_shape_is_a_value_error() {
    assert!(Tensor::zeros::<u8>([1; 64]).is_ok());
    let results = [
        Tensor::zeros::<u8>([1; 65]),
        Tensor::zeros::<u8>([usize::MAX, 0]),
        Tensor::zeros_of(DataType::new(2, 0, 1), [1]),
        Tensor::from_slice(&[1u8, 2], [3]),
        Tensor::from_vec(vec![1u8, 2], [1]),
        Tensor::from_vec(Vec::<u8>::new(), [1 << 32, 1 << 32]),
    ];
    assert_eq!(results.map(kind), ["ValueError"; 6]);
}

#[test]
fn sizes_round_up_to_whole_bytes() -> Result<()> {
    let sizes =
        [("bool", 5), ("float32x4", 80), ("float4_e2m1fn", 3), ("float6_e2m3fn", 4), ("int1", 1)];
    for (name, nbytes) in sizes {
        let tensor = Tensor::zeros_of(name.parse()?, [5])?;
        assert_eq!((tensor.nbytes(), tensor.to_bytes()?.len()), (nbytes, nbytes), "{name}");
    }
    Ok(())
}

#[test]
fn a_vec_is_taken_over() -> Result<()> {
    let elements = vec![1u16, 2, 3];
    let address = elements.as_ptr();
    assert_eq!(Tensor::from_vec(elements, [3, 1])?.view::<u16, 2>()?.as_ptr(), address);
    Ok(())
}

#[test]
fn every_kind_of_sharing_ends_uniqueness() -> Result<()> {
    let tensor = Tensor::zeros::<f32>([2])?;
    let shares: [fn(&Tensor) -> Result<Tensor>; 4] =
        [|x| Ok(x.clone()), |x| x.share(), Tensor::to_bytes, Tensor::to_read_only];
    for share in shares {
        let other = share(&tensor)?;
        assert!(!tensor.is_unique() && !other.is_unique());
        assert_eq!(other.data_ptr(), tensor.data_ptr());
        drop(other);
        assert!(tensor.is_unique());
    }
    Ok(())
}

#[test]
fn dlpack_out_and_in() -> Result<()> {
    let tensor = Tensor::from_slice(&[1i16, 2, 3, 4], [2, 2])?;
    let managed = tensor.to_read_only()?.into_dlpack();
    // SAFETY: we own the managed tensor, and hand it on once.
    let back = unsafe {
        assert_eq!((managed.as_ref().version.major, managed.as_ref().flags), (1, FLAG_READ_ONLY));
        assert_eq!(managed.as_ref().dl_tensor.strides.cast::<[i64; 2]>().read(), [2, 1]);
        Tensor::from_dlpack(managed)?
    };
    assert_eq!(back.to_string(), "read-only int16[2, 2]");
    assert!(back.data_ptr() == tensor.data_ptr() && !tensor.is_unique());
    drop(back);
    assert!(tensor.is_unique());
    Ok(())
}

#[test]
fn a_refused_import_runs_the_deleter() -> Result<()> {
    let base = Tensor::zeros::<u8>([1])?;
    let deep = Window { dtype: base.dtype(), offset: 0, shape: vec![1; 65], strides: vec![1; 65] };
    assert_eq!(kind(deep.on(&base, Device::CPU)), "ValueError");
    assert!(base.is_unique());

    let mut managed = base.clone().into_dlpack();
    // SAFETY: we own the managed tensor, and hand it on once.
    let imported = unsafe {
        managed.as_mut().version.major = 2;
        Tensor::from_dlpack(managed)
    };
    assert_eq!((kind(imported), base.is_unique()), ("BufferError".into(), true));
    Ok(())
}

#[test]
fn every_dtype_name_parses_back() {
    for code in 0..=u8::MAX {
        for bits in [1, 4, 6, 8, 16, 32, 64, 128, 255] {
            for lanes in [1, 2, u16::MAX] {
                let dtype = DataType::new(code, bits, lanes);
                assert_eq!(dtype.to_string().parse::<DataType>().unwrap(), dtype);
            }
        }
    }
    for name in ["", "float", "float0", "float32x0", "int+8", "int256", "Float32", "code1", "x2"] {
        assert_eq!(name.parse::<DataType>().unwrap_err().kind(), "ValueError", "{name}");
    }
}

#[test]
fn element_types_have_their_dtypes() {
    macro_rules! check {
        ($($type:ty = $name:literal),*) => {$(
            assert_eq!(DataType::of::<$type>().to_string(), $name);
            assert_eq!(Tensor::zeros::<$type>([3]).unwrap().nbytes(), 3 * size_of::<$type>());
        )*};
    }
    check! {
        Bool = "bool", i8 = "int8", u64 = "uint64", f16 = "float16", bf16 = "bfloat16",
        Complex<f32> = "complex64", Complex<f64> = "complex128", F8E3M4 = "float8_e3m4",
        F8E4M3 = "float8_e4m3", F8E4M3B11Fnuz = "float8_e4m3b11fnuz", F8E4M3Fn = "float8_e4m3fn",
        F8E4M3Fnuz = "float8_e4m3fnuz", F8E5M2 = "float8_e5m2", F8E5M2Fnuz = "float8_e5m2fnuz",
        F8E8M0Fnu = "float8_e8m0fnu", F4E2M1FnX2 = "float4_e2m1fnx2"
    }
}

#[test]
fn every_device_name_parses_back() {
    for device_type in 0..40 {
        for index in [0, 1, i32::MAX] {
            let device = Device::new(device_type, index);
            assert_eq!(device.to_string().parse::<Device>().unwrap(), device);
        }
    }
    assert_eq!([Device::CPU, Device::cuda(1)].map(|device| device.to_string()), ["cpu", "cuda:1"]);
    for name in ["", "gpu", "cuda:", "cuda:+1", "cuda:-1", "cuda:x", "device"] {
        assert_eq!(name.parse::<Device>().unwrap_err().kind(), "ValueError", "{name}");
    }
}

#[test]
fn a_stream_is_current_for_one_guard_thread_and_device() -> Result<()> {
    // SAFETY: nothing follows these handles.
    let [a, b] = [16, 32].map(|at| unsafe { Stream::from_raw(ptr::without_provenance_mut(at)) });
    let gpu = Device::cuda(0);
    let outer = a.enter(gpu);
    let unwound = std::panic::catch_unwind(|| {
        let _inner = b.enter(gpu);
        std::panic::resume_unwind(Box::new(Stream::current(gpu)))
    });
    assert_eq!(unwound.unwrap_err().downcast_ref(), Some(&b));
    assert_eq!([gpu, Device::cuda(1)].map(Stream::current), [a, Stream::DEFAULT]);
    assert_eq!(std::thread::spawn(move || Stream::current(gpu)).join().unwrap(), Stream::DEFAULT);

    let base = Tensor::zeros::<u8>([1])?;
    let scalar = Window { dtype: base.dtype(), offset: 0, shape: vec![], strides: vec![] };
    let imported = scalar.on(&base, gpu)?;
    drop(outer);
    assert_eq!((imported.stream(), Stream::current(gpu)), (a, Stream::DEFAULT));
    Ok(())
}
