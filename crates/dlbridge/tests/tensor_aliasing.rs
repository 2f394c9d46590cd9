//! The aliasing rule, against sets of bytes and against other threads.

mod tensor_support;

use std::collections::BTreeSet;
use std::sync::Barrier;
use std::sync::atomic::{AtomicI32, Ordering::SeqCst};
use std::thread;

use dlbridge::place::Anywhere;
use dlbridge::prelude::*;
use proptest::prelude::{Just, Strategy, prop_assert, prop_assert_eq, proptest};
use proptest::test_runner::{Config, RngSeed};
use proptest::{collection, sample};
use tensor_support::Window;

/// A live view of any of the dtypes below, or the reason for none.
fn lend(tensor: &Tensor, writes: bool) -> Result<Box<dyn Send>> {
    dlbridge::match_dtype!(tensor.dtype(), T in [u8, u16, u32, u64] => {
        Ok(if writes {
            Box::new(TensorMut::<T, ANY_RANK, Strided, Anywhere>::from_tensor(tensor)?) as Box<dyn Send>
        } else {
            Box::new(TensorView::<T, ANY_RANK, Strided, Anywhere>::from_tensor(tensor)?)
        })
    })
}

fn window(item: usize, first: i64, axes: &[(i64, i64)]) -> Window {
    let (shape, strides) = axes.iter().copied().unzip();
    let dtype = DataType::new(1, 8 * item as u8, 1);
    Window { dtype, offset: first as usize * item, shape, strides }
}

fn bytes(window: &Window) -> Vec<i64> {
    let item = i64::from(window.dtype.bits() / 8);
    window.offsets().into_iter().flat_map(|offset| offset..offset + item).collect()
}

fn share_a_byte(a: &Window, b: &Window) -> bool {
    !BTreeSet::from_iter(bytes(a)).is_disjoint(&BTreeSet::from_iter(bytes(b)))
}

fn overlaps_itself(window: &Window) -> bool {
    BTreeSet::from_iter(bytes(window)).len() < bytes(window).len()
}

fn on_new_memory<const N: usize>(windows: [&Window; N]) -> [Tensor; N] {
    let base = Tensor::zeros::<u8>([1 << 17]).unwrap();
    windows.map(|window| window.on(&base, Device::CPU).unwrap())
}

/// A window on these axes, which starts near the start of the memory.
fn placed(axes: impl Strategy<Value = Vec<(i64, i64)>>) -> impl Strategy<Value = Window> {
    (sample::select(&[1, 2, 4, 8][..]), 0..12i64, axes).prop_map(|(item, start, axes)| {
        let behind: i64 =
            axes.iter().map(|(size, stride)| (size - 1).max(0) * -stride.min(&0)).sum();
        window(item, start + behind, &axes)
    })
}

fn any_window() -> impl Strategy<Value = Window> {
    let size = sample::select(&[0, 1, 2, 2, 2, 3, 3, 3, 4, 5][..]);
    placed(collection::vec((size, -14..15i64), 0..4))
}

/// With more gaps than the table records exactly.
fn deep_window() -> impl Strategy<Value = Window> {
    let widen = |axis: usize, extra: i64| (2, 2 * 3i64.pow(axis as u32) + extra);
    placed(collection::vec(0..2i64, 5..9).prop_map(move |extras| {
        extras.into_iter().enumerate().map(|(axis, extra)| widen(axis, extra)).collect()
    }))
}

/// What slicing, reversing and transposing can make of a 6 by 6 by 6 array.
fn slice_of_a_cube() -> impl Strategy<Value = Window> {
    let axis = |stride: i64| {
        (0..6i64, 1..4i64, 1..7i64, proptest::bool::ANY).prop_map(
            move |(start, step, most, flip)| {
                let size = most.min((5 - start) / step + 1);
                let (first, step) =
                    if flip { (start + (size - 1) * step, -step) } else { (start, step) };
                (first * stride, (size, step * stride))
            },
        )
    };
    [axis(36), axis(6), axis(1)].prop_flat_map(|axes| {
        let first = axes.iter().map(|axis| axis.0).sum();
        let order = Just(axes.map(|axis| axis.1).to_vec()).prop_shuffle();
        order.prop_map(move |axes| window(4, first, &axes))
    })
}

fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() }
}

proptest! {
    #![proptest_config(seeded(3000))]

    #[test]
    fn a_second_view_is_refused_exactly_when_it_conflicts(
        a in any_window(), b in any_window(), a_writes: bool, b_writes: bool,
    ) {
        let [x, y] = on_new_memory([&a, &b]);
        let is_possible = |tensor, writes| lend(tensor, writes).is_ok();
        prop_assert!(!(overlaps_itself(&a) && is_possible(&x, true)));
        let (a_writes, b_writes) = (a_writes && is_possible(&x, true), b_writes && is_possible(&y, true));
        let first = lend(&x, a_writes).unwrap();
        let conflicts = (a_writes || b_writes) && share_a_byte(&a, &b);
        prop_assert_eq!(is_possible(&y, b_writes), !conflicts);
        drop(first);
        prop_assert!(is_possible(&y, b_writes));
    }

    #[test]
    fn slices_are_writable_together_exactly_when_disjoint(a in slice_of_a_cube(), b in slice_of_a_cube()) {
        let [x, y] = on_new_memory([&a, &b]);
        let _first = lend(&x, true).unwrap();
        prop_assert_eq!(lend(&y, true).is_ok(), !share_a_byte(&a, &b));
    }
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn a_conflict_is_never_allowed_at_a_high_rank(a in deep_window(), b in deep_window()) {
        let [x, y] = on_new_memory([&a, &b]);
        let _first = lend(&x, true).unwrap();
        prop_assert!(!(lend(&y, false).is_ok() && share_a_byte(&a, &b)));
    }
}

#[test]
fn all_rows_columns_or_interleavings_are_writable_at_once() {
    const SIDE: i64 = 100;
    let base = Tensor::zeros::<u32>([SIDE as usize; 2]).unwrap();
    let rows = |index| window(4, index * SIDE, &[(SIDE, 1)]);
    let columns = |index| window(4, index, &[(SIDE, SIDE)]);
    let phases = |index| window(4, index / 10 * SIDE + index % 10, &[(10, 10 * SIDE), (10, 10)]);
    for part in [rows, columns, phases] as [fn(i64) -> Window; 3] {
        let parts: Vec<_> = (0..SIDE).map(|i| part(i).on(&base, Device::CPU).unwrap()).collect();
        let _views: Vec<_> = parts.iter().map(|part| lend(part, true).unwrap()).collect();
        assert!(parts.iter().chain([&base]).all(|part| lend(part, false).is_err()));
    }
    assert!(lend(&base, true).is_ok());
}

#[test]
fn one_address_on_two_devices_is_no_conflict() {
    let base = Tensor::zeros::<u8>([4]).unwrap();
    let on = |device: &str| window(1, 0, &[(4, 1)]).on(&base, device.parse().unwrap()).unwrap();
    let devices = ["cpu", "cuda:0", "cuda:1", "rocm:0", "opencl:0"];
    let _views = devices.map(|device| lend(&on(device), true).unwrap());
    for device in devices.into_iter().chain(["cuda_host:0", "cuda_managed:1"]) {
        assert!(lend(&on(device), false).is_err(), "{device}");
    }
}

#[test]
fn a_loan_outlives_its_thread_and_ends_on_another() {
    let tensor = Tensor::zeros::<u8>([4]).unwrap();
    let on_a_thread = || thread::scope(|s| s.spawn(|| lend(&tensor, true)).join().unwrap());
    let view = on_a_thread().unwrap();
    assert!(on_a_thread().is_err() && lend(&tensor, false).is_err());
    drop(view);
    assert!(on_a_thread().is_ok());
}

#[test]
fn racing_threads_never_conflict_and_never_refuse_a_disjoint_view() {
    const THREADS: usize = 4;
    let base = Tensor::zeros::<u32>([64, THREADS + 1]).unwrap();
    let column = |index: usize| {
        window(4, index as i64, &[(64, THREADS as i64 + 1)]).on(&base, Device::CPU).unwrap()
    };
    // Readers add 1 while they hold the contested column, and writers take away a lot.
    let (holders, start) = (AtomicI32::new(0), Barrier::new(THREADS));
    let race = |id: usize| {
        let (contested, own, mut writes) = (column(THREADS), column(id), 0);
        start.wait();
        for round in 0..20_000 {
            own.view_mut::<u32, 1>().unwrap()[0] += 1;
            if (round + id).is_multiple_of(3) {
                let Ok(mut view) = contested.view_mut::<u32, 1>() else { continue };
                assert_eq!(holders.fetch_sub(100, SeqCst), 0);
                (view[0], writes) = (view[0] + 1, writes + 1);
                holders.fetch_add(100, SeqCst);
            } else if let Ok(_view) = contested.view::<u32, 1>() {
                assert!(holders.fetch_add(1, SeqCst) >= 0);
                holders.fetch_sub(1, SeqCst);
            }
        }
        writes
    };
    let writes: u32 = thread::scope(|scope| {
        let racers: [_; THREADS] = std::array::from_fn(|id| scope.spawn(move || race(id)));
        racers.into_iter().map(|racer| racer.join().unwrap()).sum()
    });
    assert!(writes > 0);
    let totals = base.view::<u32, 2>().unwrap();
    assert_eq!(
        totals.try_as_slice().unwrap()[..=THREADS],
        [20_000, 20_000, 20_000, 20_000, writes]
    );
}
