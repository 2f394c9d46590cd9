//! Arbitrary tensor descriptors, against arithmetic that cannot overflow, and arbitrary names.
#![allow(unsafe_code)]

use std::fmt::Display;
use std::ptr::{self, NonNull};
use std::str::FromStr;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use dlbridge::dlpack::{DLManagedTensorVersioned, DLTensor, VERSION};
use dlbridge::place::Anywhere;
use dlbridge::prelude::*;
use proptest::collection::vec;
use proptest::prelude::{Strategy, any, prop_oneof, proptest};
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed};

fn config() -> Config {
    let setting = |name| std::env::var(name).ok().map(|number| number.parse::<u32>().unwrap());
    Config {
        cases: setting("DLBRIDGE_FUZZ_CASES").unwrap_or(5000),
        rng_seed: RngSeed::Fixed(setting("DLBRIDGE_FUZZ_SEED").unwrap_or(0).into()),
        failure_persistence: None,
        ..Config::default()
    }
}

/// Half of the memory lies before the data pointer, for negative strides.
const HALF: usize = 1024;
const READ_ONLY_OR_COPIED: u64 = 0b11;
const PADDED: u64 = 0b100;

#[derive(Clone, Debug)]
struct Descriptor {
    axes: Vec<(i64, i64)>,
    has_strides: bool,
    dtype: DataType,
    device: Device,
    has_data: bool,
    byte_offset: u64,
    flags: u64,
}

/// Mostly small, since one wild number spoils a whole descriptor.
fn number(small: std::ops::Range<i64>) -> impl Strategy<Value = i64> {
    let near_a_power = (0..64u32, -1..=1i64, select(vec![1, -1]))
        .prop_map(|(power, off, sign)| (1i64 << power).wrapping_add(off).wrapping_mul(sign));
    prop_oneof![16 => small, 3 => near_a_power, 1 => any::<i64>()]
}

fn descriptors() -> impl Strategy<Value = Descriptor> {
    let axes = prop_oneof![
        20 => vec((number(0..5), number(-9..10)), 0..5),
        1 => vec((select(vec![1, 1, 1, 1, 1, 1, 1, 2]), number(0..3)), 60..68),
    ];
    let dtype = prop_oneof![
        4 => select(vec![DataType::of::<u8>(), DataType::of::<u32>()]),
        2 => (0..20u8, 0..17u8, 0..4u16).prop_map(|(c, bits, n)| DataType::new(c, bits, n)),
        1 => any::<(u8, u8, u16)>().prop_map(|(c, bits, n)| DataType::new(c, bits, n)),
    ];
    let device = prop_oneof![
        3 => select(vec![Device::CPU]),
        1 => (number(0..24), number(0..2)).prop_map(|(a, b)| Device::new(a as i32, b as i32)),
    ];
    let often = || proptest::bool::weighted(0.9);
    (axes, often(), dtype, device, often(), number(0..9), number(0..8)).prop_map(
        |(axes, has_strides, dtype, device, has_data, offset, flags)| {
            let (byte_offset, flags) = (offset as u64, flags as u64);
            Descriptor { axes, has_strides, dtype, device, has_data, byte_offset, flags }
        },
    )
}

impl Descriptor {
    fn bits(&self) -> i128 {
        let bits = u32::from(self.dtype.bits()) * u32::from(self.dtype.lanes());
        (if self.flags & PADDED == 0 { bits } else { bits.next_multiple_of(8) }).into()
    }

    /// The number of elements, and the lowest and highest one's index. `None` if it is nonsense.
    fn extent(&self) -> Option<(i128, i128, i128)> {
        let (mut count, mut low, mut high) = (1i128, 0i128, 0i128);
        for &(size, stride) in self.axes.iter().rev() {
            let size = Some(i128::from(size)).filter(|&size| size >= 0)?;
            let stride = if self.has_strides { stride.into() } else { count };
            let reach = stride.saturating_mul((size - 1).max(0));
            (low, high) = (low.saturating_add(reach.min(0)), high.saturating_add(reach.max(0)));
            count = count.saturating_mul(size);
        }
        let is_sane = self.axes.len() <= 64 && self.bits() > 0 && (self.has_data || count == 0);
        is_sane.then_some(if count == 0 { (0, 0, 0) } else { (count, low, high) })
    }

    /// The position of each element's first byte in the memory, if all are few, whole and there.
    fn places(&self) -> Option<Vec<usize>> {
        let (count, low, high) = self.extent().filter(|_| self.bits() % 8 == 0)?;
        let (item, first) = (self.bits() / 8, HALF as i128 + i128::from(self.byte_offset));
        let at = |index: i128| first.saturating_add(index.saturating_mul(item));
        let is_within = at(low) >= 0 && at(high.saturating_add(1)) <= 2 * HALF as i128;
        let sizes_are_small = self.axes.iter().all(|axis| axis.0 < 10);
        (is_within && sizes_are_small && count < 4096).then_some(())?;
        let index_of = |mut rest: i128| {
            let (mut index, mut dense) = (0, 1);
            for &(size, stride) in self.axes.iter().rev() {
                let size = i128::from(size);
                index += rest % size * if self.has_strides { stride.into() } else { dense };
                (rest, dense) = (rest / size, dense * size);
            }
            index
        };
        Some((0..count).map(|element| at(index_of(element)) as usize).collect())
    }

    /// Imports it, and lets `inspect` see the outcome. The deleter must then have run once.
    fn import(&self, memory: &mut [u8], inspect: impl FnOnce(Result<Tensor>)) {
        unsafe extern "C" fn count(managed: *mut DLManagedTensorVersioned) {
            // SAFETY: the context is the counter below.
            unsafe { (*(*managed).manager_ctx.cast::<AtomicUsize>()).fetch_add(1, Relaxed) };
        }
        let (mut shape, mut strides): (Vec<_>, Vec<_>) = self.axes.iter().copied().unzip();
        let (data, deletions) = (memory.as_mut_ptr().wrapping_add(HALF), AtomicUsize::new(0));
        let mut managed = DLManagedTensorVersioned {
            version: VERSION,
            manager_ctx: deletions.as_ptr().cast(),
            deleter: Some(count),
            flags: self.flags,
            dl_tensor: DLTensor {
                data: if self.has_data { data.cast() } else { ptr::null_mut() },
                device: self.device.into(),
                ndim: shape.len() as i32,
                dtype: self.dtype.into(),
                shape: shape.as_mut_ptr(),
                strides: if self.has_strides { strides.as_mut_ptr() } else { ptr::null_mut() },
                byte_offset: self.byte_offset,
            },
        };
        // SAFETY: all of it outlives `inspect`, which touches only elements that `places` has found.
        inspect(unsafe { Tensor::from_dlpack(NonNull::from(&mut managed)) });
        assert_eq!(deletions.load(Relaxed), 1);
    }
}

/// Checks what reads no element.
fn check_description(descriptor: &Descriptor, tensor: &Tensor) {
    let (count, low, high) = descriptor.extent().expect("nonsense was accepted");
    assert!((high - low + 1) * descriptor.bits() / 8 <= isize::MAX as i128);
    assert_eq!(tensor.len() as i128, count);
    assert_eq!(tensor.nbytes() as i128, (count * descriptor.bits() + 7) / 8);
    assert_eq!(tensor.is_read_only(), descriptor.flags & READ_ONLY_OR_COPIED != 0);
    if count > 0 && (tensor.is_c_contiguous() || tensor.is_f_contiguous()) {
        assert_eq!((low, high), (0, count - 1));
    }
    assert!(tensor.to_read_only().unwrap().to_string().starts_with("read-only"));
    assert_eq!(tensor.to_bytes().is_ok(), tensor.is_c_contiguous());
    if let Ok(_writer) = TensorMut::<u8, ANY_RANK, Strided, Anywhere>::new(tensor) {
        assert!(high - low + 1 >= count, "a mutable view overlaps itself");
        let reader = TensorView::<u8, ANY_RANK, Strided, Anywhere>::new(tensor);
        assert_eq!(reader.is_ok(), count == 0);
    }
}

fn check_elements(tensor: &Tensor, expected: &[u8]) {
    let copy = tensor.copy().unwrap().to_bytes().unwrap();
    assert_eq!(copy.view::<u8, 1>().unwrap().to_vec().unwrap(), expected);
    if let Ok(view) = tensor.view::<u32, ANY_RANK>() {
        assert!(view.iter().flat_map(|word| word.to_ne_bytes()).eq(expected.iter().copied()));
        #[cfg(feature = "ndarray")]
        assert!(view.as_ndarray().iter().eq(view.iter()));
    }
}

const DTYPE: &str = concat!(
    "(u?int|b?float|b?complex|bool|handle|code|float[468]_e[2-5]m[1-4](fn|fnuz)?)",
    "[-+]?[0-9]{0,4}(_[0-9]{0,4})?(_?x[-+]?[0-9]{0,6})?",
);
const DEVICE: &str = "(cpu|cuda|cuda_host|mps|xpu|device[-+]?[0-9]{0,11})(:[-+]?[0-9]{0,11}){0,2}";

/// Near misses of `pattern`, and any text.
fn names(pattern: &str) -> impl Strategy<Value = String> + use<> {
    proptest::string::string_regex(&format!("{pattern}.|{pattern}|.{{0,12}}")).unwrap()
}

/// What parses must print as a name of the same thing, and what does not must be quoted.
fn check_name<T: FromStr<Err = Error> + Display + PartialEq>(text: &str) {
    match text.parse::<T>() {
        Ok(parsed) => assert!(parsed.to_string().parse::<T>().unwrap() == parsed),
        Err(error) => assert!(error.kind() == "ValueError" && error.message().contains(text)),
    }
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn a_descriptor_is_followed_exactly_or_refused(descriptor in descriptors()) {
        let mut memory: Vec<u8> = (0..2 * HALF).map(|at| (at % 251) as u8).collect();
        let item = descriptor.bits() as usize / 8;
        let expected: Option<Vec<u8>> = descriptor.places().map(|places| {
            places.into_iter().flat_map(|at| &memory[at..at + item]).copied().collect()
        });
        descriptor.import(&mut memory, |outcome| match outcome {
            Ok(tensor) => {
                check_description(&descriptor, &tensor);
                if let Some(expected) = expected.filter(|_| descriptor.device.is_host()) {
                    check_elements(&tensor, &expected);
                }
            }
            Err(error) => {
                assert_eq!(error.kind(), "ValueError");
                // On some devices the pointer is a handle, before which there is nothing.
                assert!(expected.is_none() || !descriptor.device.is_host(), "{error}");
            }
        });
    }

    #[test]
    fn a_dtype_name_parses_or_is_refused(text in names(DTYPE)) {
        check_name::<DataType>(&text);
    }

    #[test]
    fn a_device_name_parses_or_is_refused(text in names(DEVICE)) {
        check_name::<Device>(&text);
    }
}
