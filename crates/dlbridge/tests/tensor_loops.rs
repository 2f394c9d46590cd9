//! `zip`, copies, conversions, joins and constructors, on tensors of every layout.

mod tensor_support;

use std::panic::{AssertUnwindSafe, catch_unwind};

use dlbridge::element::{Bool, Complex, Numeric, bf16, f16};
use dlbridge::prelude::*;
use dlbridge::{Converted, Element};
use proptest::prelude::*;
use tensor_support::Window;

/// A tensor whose elements are their own positions in `base`, and those in C order.
struct Sample {
    base: Tensor,
    tensor: Tensor,
    expected: Vec<i32>,
}

impl Sample {
    fn of(window: &Window) -> Self {
        let expected = Vec::from_iter(window.offsets().into_iter().map(|bytes| bytes as i32 / 4));
        let len = expected.iter().max().map_or(1, |&last| last as usize + 2);
        let base = Tensor::from_fn([len], |[at]| at as i32).unwrap();
        Self { tensor: window.on(&base, Device::CPU).unwrap(), base, expected }
    }

    fn view(&self) -> TensorView<'_, i32> {
        self.tensor.view().unwrap()
    }
}

fn elements(tensor: &Tensor) -> Vec<i32> {
    tensor.view::<i32, ANY_RANK>().unwrap().iter().copied().collect()
}

/// The axes lie in memory in `order`, innermost first. Each has a step, and a gap after it.
fn window(shape: &[i64], order: &[usize], spacing: &[(i64, i64)]) -> Window {
    let (mut strides, mut first, mut reach) = (vec![0; shape.len()], 0, 1);
    for (&axis, &(step, gap)) in order.iter().zip(spacing) {
        strides[axis] = reach * step;
        first += (-strides[axis] * (shape[axis] - 1).max(0)).max(0);
        reach = reach * step.abs().max(1) * shape[axis].max(1) + gap;
    }
    Window {
        dtype: DataType::of::<i32>(),
        offset: 4 * first as usize,
        shape: shape.into(),
        strides,
    }
}

fn layouts(shape: Vec<i64>, steps: &'static [i64]) -> impl Strategy<Value = Window> {
    let order = Vec::from_iter((0..shape.len()).rev());
    let order = prop_oneof![Just(order.clone()), Just(order).prop_shuffle()];
    let spacing = (prop::sample::select(steps), prop_oneof![3 => Just(0), 1 => 1..3i64]);
    (order, prop::collection::vec(spacing, shape.len()))
        .prop_map(move |(order, spacing)| window(&shape, &order, &spacing))
}

/// A layout that can be written and two that may be broadcast. Some shapes span several tiles.
fn three_layouts() -> impl Strategy<Value = (Window, Window, Window)> {
    let shapes = prop_oneof![
        20 => prop::collection::vec(prop_oneof![1 => Just(0), 15 => 1..5i64], 0..6),
        1 => (prop_oneof![60..150i64, 256..260i64], 1..3i64, 60..70i64).prop_map(|(a, b, c)| vec![a, b, c]),
    ];
    shapes.prop_flat_map(|shape| {
        let readable = || layouts(shape.clone(), &[1, 1, 1, 1, 1, -1, 2, 0]);
        (layouts(shape.clone(), &[1, 1, 1, 1, -1, 2]), readable(), readable())
    })
}

fn mixed(a: &Sample, b: &Sample) -> Vec<i32> {
    a.expected.iter().zip(&b.expected).map(|(a, b)| 3 * a - b).collect()
}

/// `add` must add `3 * a - b` to each element of `y` once, and touch nothing in its gaps.
fn check_update(
    (y, a, b): &(Window, Window, Window),
    add: impl Fn(&mut TensorMut<'_, i32>, &TensorView<'_, i32>, &TensorView<'_, i32>),
) {
    let [y, a, b] = [y, a, b].map(Sample::of);
    let mut expected = elements(&y.base);
    y.expected.iter().zip(mixed(&a, &b)).for_each(|(&at, added)| expected[at as usize] += added);
    add(&mut y.tensor.view_mut().unwrap(), &a.view(), &b.view());
    assert_eq!(elements(&y.base), expected);
}

macro_rules! converters {
    ($($name:ident: $type:ty),*) => {
        $(#[dlbridge::export]
        fn $name(x: Converted<'_, $type>) -> Result<Tensor> {
            x.tensor().share()
        })*

        /// The elements that a parameter of type `Converted<T>` gets for `tensor`.
        fn converted<T: Numeric>(tensor: &Tensor) -> Result<Vec<T>> {
            let all = [$((DataType::of::<$type>(), dlbridge::function!($name))),*];
            let (_, function) = all.iter().find(|(dtype, _)| *dtype == T::DTYPE).unwrap();
            function.call::<Tensor>((tensor,))?.view::<T, ANY_RANK>()?.to_vec()
        }
    };
}

converters! {
    to_bool: Bool, to_u8: u8, to_i16: i16, to_i32: i32, to_u32: u32, to_i64: i64, to_u64: u64,
    to_f16: f16, to_bf16: bf16, to_f32: f32, to_complex: Complex<f32>
}

/// What becomes of `value` among enough zeros for a vectorised loop. `None` if it is refused.
fn convert_one<S: Element, T: Numeric>(value: S) -> Option<T> {
    let tensor = Tensor::from_fn([99], |[at]| if at == 40 { value } else { S::default() }).unwrap();
    let all = converted(&tensor).inspect_err(|error| assert_eq!(error.kind(), "ValueError"));
    all.ok().map(|all| all[40])
}

/// `value` must become a `T` exactly if it is whole and in range, from every type that holds it.
fn check_integer<T: Numeric + TryFrom<i128> + PartialEq + std::fmt::Debug>(value: f64) {
    let whole = (value.fract() == 0.0).then_some(value as i128);
    let expected = whole.and_then(|whole| T::try_from(whole).ok());
    assert_eq!(convert_one(value), expected, "{value}");
    if f64::from(value as f32) == value || value.is_nan() {
        assert_eq!(convert_one(value as f32), expected, "{value}");
    }
    for near in whole.iter().flat_map(|whole| [whole.saturating_sub(1), *whole]) {
        let results = [i64::try_from(near).map(convert_one), u64::try_from(near).map(convert_one)];
        assert!(results.iter().flatten().all(|result| *result == T::try_from(near).ok()), "{near}");
    }
}

#[test]
fn conversions_to_integers_are_exact_or_refused() {
    let powers = (-1..67).map(|exponent| 2f64.powi(exponent));
    let edges =
        powers.flat_map(|at| [at, at - 1.0, at - 0.5, at.next_up(), at.next_down(), 1.5 * at]);
    let odd = [0.0, f64::NAN, f64::INFINITY, f64::MAX, f64::MIN_POSITIVE, 5e-324];
    for value in edges.chain(odd).flat_map(|value| [value, -value]) {
        check_integer::<u8>(value);
        check_integer::<i16>(value);
        check_integer::<i32>(value);
        check_integer::<u32>(value);
        check_integer::<i64>(value);
        check_integer::<u64>(value);
    }
    let truth = [0, 1, 2, 256, -1].map(|value| convert_one(value).map(Bool::get));
    assert_eq!(truth, [Some(false), Some(true), None, None, None]);
    assert_eq!(convert_one(Bool(7)), Some(1u8));
}

#[test]
fn conversions_to_floats_round_but_do_not_overflow() {
    let largest = f64::from(f32::MAX);
    let tie = largest + 2f64.powi(103);
    assert_eq!(convert_one(tie.next_down()), Some(f32::MAX));
    assert_eq!([tie, -tie, f64::MAX].map(convert_one::<_, f32>), [None; 3]);
    assert_eq!(convert_one(f64::NEG_INFINITY), Some(f32::NEG_INFINITY));
    assert!(convert_one(f64::NAN).is_some_and(f32::is_nan));
    // Rounding to `f64` first would make a tie of this one, and round it down.
    assert_eq!(convert_one((1i64 << 60) + (1 << 36) + 1), Some(2f32.powi(60).next_up()));

    assert_eq!([65519, 65520].map(convert_one), [Some(f16::MAX), None]);
    let ties = (65520.0 - 2f64.powi(-9), 2f64.powi(128) - 2f64.powi(119) - 2f64.powi(103));
    assert_eq!([ties.0.next_down(), ties.0].map(convert_one), [Some(f16::MAX), None]);
    assert_eq!([ties.1.next_down(), ties.1].map(convert_one), [Some(bf16::MAX), None]);
    assert_eq!([65520f32.next_down(), 65520.0].map(convert_one), [Some(f16::MAX), None]);
    assert_eq!([f32::MAX, f32::INFINITY].map(convert_one), [None, Some(bf16::INFINITY)]);
    assert!(convert_one(f32::from_bits(0x7f80_0001)).is_some_and(bf16::is_nan));
    assert_eq!(convert_one(f16::MIN_POSITIVE_SUBNORMAL), Some(2f32.powi(-24)));
    assert_eq!(convert_one(bf16::NEG_ONE), Some(-1i32));

    assert_eq!(convert_one(3u8), Some(Complex::new(3f32, 0.0)));
    assert_eq!(convert_one(Complex::new(1.0, 1e300)), None::<Complex<f32>>);
    assert_eq!(convert_one(Complex::new(1.0, 2.0)), None::<f32>);
}

#[test]
fn conversions_gather_long_and_unaligned_rows() -> Result<()> {
    let bytes = Vec::from_iter([0].into_iter().chain((0..9000i32).flat_map(i32::to_ne_bytes)));
    let (base, dtype) = (Tensor::from_slice(&bytes, [bytes.len()])?, DataType::of::<i32>());
    for (shape, strides) in [([1, 9000], [0, 1]), ([2, 1500], [4000, 2]), ([2000, 3], [4, 1])] {
        let window = Window { dtype, offset: 1, shape: shape.into(), strides: strides.into() };
        let expected = Vec::from_iter(window.offsets().into_iter().map(|at| at / 4));
        assert_eq!(converted::<i64>(&window.on(&base, Device::CPU)?)?, expected);
    }
    Ok(())
}

proptest! {
    #[test]
    fn conversions_see_each_element_and_no_gap((_, layout, _) in three_layouts()) {
        let Sample { tensor, expected, .. } = Sample::of(&layout);
        let wide = Vec::from_iter(expected.iter().map(|&at| i64::from(at)));
        let bytes: Option<Vec<u8>> = expected.iter().map(|&at| at.try_into().ok()).collect();
        prop_assert_eq!((converted(&tensor)?, converted(&tensor).ok()), (wide, bytes));
    }

    #[test]
    fn for_each_visits_each_index_once(layouts in three_layouts()) {
        check_update(&layouts, |y, a, b| {
            zip((a, y, b)).unwrap().for_each(|(a, y, b)| *y += 3 * a - b);
        });
    }

    #[test]
    fn map_fold_and_sum_see_matching_elements((_, a, b) in three_layouts()) {
        let (a, b) = (Sample::of(&a), Sample::of(&b));
        let (expected, a, b) = (mixed(&a, &b), a.view(), b.view());
        let mapped = zip((&a, &b))?.map(|(a, b)| 3 * a - b)?;
        prop_assert_eq!((mapped.shape(), &elements(&mapped)), (a.shape(), &expected));
        prop_assert!(mapped.is_dense() && mapped.data_ptr().addr() % 64 == 0);

        let square = |value: i32| i128::from(value).pow(2);
        let total: i128 = expected.into_iter().map(square).sum();
        prop_assert_eq!(zip((&a, &b))?.sum(|(a, b)| square(3 * a - b)), total);
        prop_assert_eq!(zip((&a, &b))?.fold(0, |sum, (a, b)| sum + square(3 * a - b)), total);
    }

    #[cfg(feature = "rayon")]
    #[test]
    fn parallel_loops_agree(layouts in three_layouts()) {
        check_update(&layouts, |y, a, b| {
            zip((y, a, b)).unwrap().par_for_each(|(y, a, b)| *y += 3 * a - b);
        });
        let (a, b) = (Sample::of(&layouts.1), Sample::of(&layouts.2));
        let mapped = zip((&a.view(), &b.view()))?.par_map(|(a, b)| 3 * a - b)?;
        prop_assert_eq!(elements(&mapped), mixed(&a, &b));
    }

    #[test]
    fn iterators_and_copies_are_in_c_order((_, layout, _) in three_layouts()) {
        let sample = Sample::of(&layout);
        let (view, copy) = (sample.view(), sample.tensor.copy()?);
        let mut iter = view.iter();
        for (at, expected) in sample.expected.iter().enumerate() {
            prop_assert_eq!((iter.len(), iter.next()), (view.len() - at, Some(expected)));
        }
        prop_assert_eq!((iter.next(), iter.next(), iter.len()), (None, None, 0));
        prop_assert_eq!(&view.to_vec()?, &sample.expected);
        prop_assert!(copy.is_c_contiguous());
        prop_assert_eq!(&elements(&copy), &sample.expected);
    }

    #[test]
    fn joins_put_each_part_in_its_place((_, a, b) in three_layouts(), axis in 0..6usize) {
        let (a, b) = (Sample::of(&a), Sample::of(&b));
        let (shape, parts) = (a.tensor.shape(), [&a.tensor, &b.tensor]);
        let axis = axis % (shape.len() + 1);
        let run = shape[axis..].iter().product::<usize>().max(1);
        let runs = a.expected.chunks(run).zip(b.expected.chunks(run));
        let expected = Vec::from_iter(runs.flat_map(|(a, b)| [a, b].concat()));

        let stacked = Tensor::stack(parts, axis)?;
        prop_assert_eq!(stacked.shape(), [&shape[..axis], &[2], &shape[axis..]].concat());
        prop_assert_eq!(&elements(&stacked), &expected);
        if axis < shape.len() {
            let joined = Tensor::concat(parts, axis)?;
            prop_assert_eq!(joined.shape()[axis], 2 * shape[axis]);
            prop_assert_eq!(&elements(&joined), &expected);
        }
    }
}

#[test]
fn copies_move_unaligned_elements_of_any_size() -> Result<()> {
    let base = Tensor::from_fn([256], |[at]| at as u8)?;
    for size in [1, 2, 3, 4, 8, 12, 16] {
        for strides in [[1, 3], [4, 1], [4, 2], [1, 0]] {
            let dtype = DataType::new(dlbridge::dlpack::type_code::UINT, 8, size);
            let window = Window { dtype, offset: 1, shape: vec![3, 2], strides: strides.into() };
            let copy = window.on(&base, Device::CPU)?.copy()?.to_bytes()?;
            // `Window::offsets` counts in single lanes.
            let starts = window.offsets().into_iter().map(|at| 1 + (at - 1) as u8 * size as u8);
            let expected = Vec::from_iter(starts.flat_map(|start| start..start + size as u8));
            assert_eq!(copy.view::<u8, 1>()?.to_vec()?, expected);
        }
    }
    Ok(())
}

#[test]
fn loops_follow_memory() -> Result<()> {
    let spacings = [[(1, 0), (1, 0), (1, 0)], [(-1, 1), (2, 0), (-1, 0)]];
    for (order, spacing) in [[0, 1, 2], [1, 2, 0]].iter().zip(spacings) {
        let sample = Sample::of(&window(&[3, 4, 5], order, &spacing));
        let mut seen = Vec::new();
        zip(&sample.view())?.for_each(|&position| seen.push(position));
        assert!(seen.len() == 60 && seen.is_sorted());

        let dense = window(&[3, 4, 5], order, &[(1, 0); 3]).strides;
        let mapped = zip(&sample.view())?.map(|&position| position as u8)?;
        assert!(mapped.strides().iter().map(|&stride| stride as i64).eq(dense));
    }
    Ok(())
}

#[test]
fn six_views_may_differ_in_type_and_access() -> Result<()> {
    let (a, b) = (Tensor::full([70], 1u8)?, Tensor::from_fn([70], |[at]| at as f64)?);
    let (c, d, e) = (Tensor::full([70], 2i16)?, Tensor::zeros_like(&b)?, Tensor::zeros_like(&a)?);
    let (a, b) = (a.view::<u8, 1>()?, TensorView::<f64, 1, COrder>::new(&b)?);
    let (c, mut d, mut e) =
        (c.view_mut::<i16, ANY_RANK>()?, d.view_mut::<f64, 1>()?, e.view_mut::<u8, 1>()?);
    let mapped = zip((&a, &b, &c, &mut d, &mut e, &b))?.map(|(&a, b, &c, d, e, again)| {
        (*d, *e) = (b + again, a + 1);
        i32::from(c) + *b as i32
    })?;
    assert_eq!(elements(&mapped), Vec::from_iter(2..72));
    assert_eq!((d[69], e.to_vec()?), (138.0, vec![2; 70]));
    Ok(())
}

#[test]
fn unequal_shapes_are_refused() -> Result<()> {
    let a = Tensor::zeros::<i32>([2, 3])?;
    for other in [&[3, 2][..], &[6], &[2, 3, 1], &[1, 3], &[]] {
        let b = Tensor::zeros::<i32>(other)?;
        let (a, b) = (a.view::<i32, 2>()?, b.view::<i32, ANY_RANK>()?);
        let error = zip((&a, &a, &b)).unwrap_err();
        let message = format!("zip: view 2 has shape {other:?}, but view 0 has [2, 3]");
        assert_eq!((error.kind(), error.message()), ("ValueError", &*message));
    }
    Ok(())
}

#[test]
fn a_panic_in_map_leaves_the_views_usable() -> Result<()> {
    let x = Tensor::from_fn([100], |[at]| at as i32)?;
    let mut x = x.view_mut::<i32, 1>()?;
    let failing = AssertUnwindSafe(|| zip(&mut x)?.map(|x| 100 / (*x - 50)));
    assert!(catch_unwind(failing).is_err());
    assert_eq!(zip(&x)?.sum(|&x| x), 4950);
    Ok(())
}

#[test]
fn constructors_take_any_rank() -> Result<()> {
    let digits = Tensor::from_fn([2, 2, 2], |[i, j, k]| (100 * i + 10 * j + k) as i32)?;
    assert_eq!(elements(&digits), [0, 1, 10, 11, 100, 101, 110, 111]);
    assert_eq!(elements(&Tensor::from_fn([], |[]| 7)?), [7]);
    assert_eq!(Tensor::from_fn([3, 0], |_| -> i32 { unreachable!() })?.shape(), [3, 0]);
    assert_eq!(elements(&Tensor::full([], 7)?), [7]);
    assert_eq!(elements(&Tensor::full([3, 1, 11], 7)?), [7; 33]);
    assert_eq!(Tensor::full([1 << 40, 1 << 40], 7).unwrap_err().kind(), "MemoryError");

    let transposed = window(&[2, 4], &[0, 1], &[(1, 0); 2]);
    let zeros = Tensor::zeros_like(&*transposed.on(&digits, Device::CPU)?.to_read_only()?)?;
    assert_eq!((zeros.to_string(), elements(&zeros)), ("int32[2, 4]".into(), vec![0; 8]));
    let on_gpu = transposed.on(&digits, Device::cuda(0))?;
    assert_eq!(Tensor::zeros_like(&on_gpu).unwrap_err().kind(), "BufferError");
    assert_eq!(Tensor::stack([&on_gpu], 0).unwrap_err().kind(), "BufferError");
    Ok(())
}

#[test]
fn concat_takes_parts_of_any_length_and_refuses_misfits() -> Result<()> {
    let parts = [2, 0, 1].map(|len| Tensor::full([2, len], len as i32).unwrap());
    assert_eq!(elements(&Tensor::concat(&parts, 1)?), [2, 2, 1, 2, 2, 1]);

    let (floats, flat) = (Tensor::zeros::<f32>([2, 2])?, Tensor::zeros::<i32>([2])?);
    let failures = [
        (Tensor::concat(&parts[..0], 0), "concat: expected at least one tensor"),
        (Tensor::concat(&parts, 2), "axis 2 is out of range for int32[2, 2]"),
        (Tensor::stack(&parts, 3), "stack: axis 3 is out of range"),
        (Tensor::concat(&parts, 0), "tensor 1 is int32[2, 0], but tensor 0 is int32[2, 2]"),
        (Tensor::stack(&parts, 1), "the shapes must be equal"),
        (Tensor::concat([&parts[0], &flat], 1), "the shapes must be equal but for axis 1"),
        (Tensor::concat([&parts[0], &floats], 0), "the dtypes must be equal"),
    ];
    for (failure, expected) in failures {
        let error = failure.unwrap_err();
        assert!(error.message().contains(expected), "{error}");
    }
    let _writer = parts[2].view_mut::<i32, 2>()?;
    assert!(Tensor::concat(&parts, 1).unwrap_err().message().contains("borrowed for writing"));
    Ok(())
}
