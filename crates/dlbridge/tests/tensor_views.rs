//! Views, indexing, iteration, `ndarray` and rayon.

mod tensor_support;

use dlbridge::element::{Bool, Complex};
use dlbridge::place::{Anywhere, Cuda, Rocm};
use dlbridge::prelude::*;
use rayon::prelude::*;
use tensor_support::Window;

/// Each element is its own index in memory.
fn counting() -> Tensor {
    Tensor::from_slice(&Vec::from_iter(0..64), [64]).unwrap()
}

fn window(first: usize, shape: &[i64], strides: &[i64]) -> Window {
    let dtype = DataType::of::<i32>();
    Window { dtype, offset: 4 * first, shape: shape.into(), strides: strides.into() }
}

fn strided(first: usize, shape: &[i64], strides: &[i64]) -> Tensor {
    window(first, shape, strides).on(&counting(), Device::CPU).unwrap()
}

fn indices(window: &Window) -> Vec<i32> {
    window.offsets().into_iter().map(|offset| offset as i32 / 4).collect()
}

fn writable_layouts() -> Vec<Window> {
    vec![
        window(5, &[], &[]),
        window(0, &[2, 3, 4], &[12, 4, 1]),
        window(0, &[4, 3, 2], &[1, 4, 12]),
        window(23, &[2, 3, 4], &[-12, -4, -1]),
        window(9, &[3, 2, 2], &[20, -8, 3]),
        window(2, &[3, 1, 2], &[10, -1000, 1]),
        window(0, &[2, 0, 3], &[-7, 0, 100]),
        window(1, &[2, 1, 2, 1, 2, 1, 2, 1, 2], &[1, 0, 2, 0, 4, 0, 8, 0, 16]),
    ]
}

fn all_layouts() -> Vec<Window> {
    let overlapping = [window(3, &[2, 3], &[0, 1]), window(2, &[3, 3], &[-1, 1])];
    writable_layouts().into_iter().chain(overlapping).collect()
}

#[test]
fn iteration_is_in_c_order_from_any_point() -> Result<()> {
    for layout in all_layouts() {
        let (tensor, expected) = (layout.on(&counting(), Device::CPU)?, indices(&layout));
        let view = tensor.view::<i32, ANY_RANK>()?;
        assert_eq!(view.to_vec()?, expected);
        assert_eq!(tensor.copy()?.view::<i32, ANY_RANK>()?.try_as_slice(), Some(&expected[..]));
        for split in 0..=expected.len() {
            let mut iter = view.iter();
            let mut seen = Vec::from_iter((0..split).map(|_| *iter.next().unwrap()));
            assert_eq!(iter.len(), expected.len() - split);
            iter.for_each(|&element| seen.push(element));
            assert_eq!(seen, expected, "{layout:?}");
        }
    }
    Ok(())
}

/// `negate` must change the elements of each layout, and nothing else.
fn check_writes(negate: impl Fn(&mut TensorMut<'_, i32>)) -> Result<()> {
    for layout in writable_layouts() {
        let (base, inside) = (counting(), indices(&layout));
        negate(&mut layout.on(&base, Device::CPU)?.view_mut()?);
        let expected = Vec::from_iter((0..64).map(|i| if inside.contains(&i) { -i } else { i }));
        assert_eq!(base.view::<i32, 1>()?.to_vec()?, expected, "{layout:?}");
    }
    Ok(())
}

#[test]
fn mutable_iteration_reaches_each_element_once() -> Result<()> {
    check_writes(|view| view.iter_mut().for_each(|element| *element *= -1))?;
    check_writes(|view| {
        for element in view {
            *element *= -1;
        }
    })
}

#[test]
fn indexing() -> Result<()> {
    let tensor = strided(8, &[2, 3], &[-8, 2]);
    let mut matrix = tensor.view_mut::<i32, 2>()?;
    matrix[[1, 2]] += 100;
    *matrix.get_mut([0, 1]).unwrap() = -1;
    assert_eq!(matrix.to_vec()?, [8, -1, 12, 0, 2, 104]);
    for outside in [&[2, 0][..], &[0, 3], &[usize::MAX, 0], &[0], &[0, 0, 0]] {
        assert_eq!(matrix.get(outside), None);
    }
    drop(matrix);
    assert_eq!(tensor.view::<i32, ANY_RANK>()?[&[1, 1][..]], 2);
    assert_eq!(strided(5, &[], &[]).view::<i32, 0>()?[[]], 5);
    assert_eq!(strided(5, &[3], &[-2]).view::<i32, 1>()?[2], 1);
    assert_eq!(strided(0, &[3, 0], &[i64::MAX, 1]).view::<i32, 2>()?.get([2, 0]), None);
    Ok(())
}

#[test]
#[should_panic(expected = "index [64] is out of range for shape [64]")]
fn an_index_out_of_range_panics() {
    let _ = counting().view::<i32, 1>().unwrap()[64];
}

#[test]
#[should_panic(expected = "index [_, 3, _] is out of range for shape [2, 3, 4]")]
fn the_panic_shows_which_axis_is_out_of_range() {
    counting().narrow(0, ..24).unwrap().reshape([2, 3, 4]).unwrap().view_mut::<i32, 3>().unwrap()
        [[1, 3, 0]] = 0;
}

#[test]
fn parts_have_the_rank_and_layout_that_their_types_say() -> Result<()> {
    let tensor = counting();
    let mut cube = TensorMut::<i32, 1, COrder>::new(&tensor)?.reshape([2, 4, 8])?;
    assert_eq!(cube.dims(), [2, 4, 8]);
    let plane = cube.view().select(2, 7)?.permute([1, 0])?;
    assert_eq!((plane.dims(), plane[[3, 1]]), ([4, 2], 63));
    drop(plane);
    let mut item = cube.unstack_mut()?.next_back().unwrap();
    let mut chunk = item.chunks_mut(3)?.last().unwrap();
    let row = chunk.rows_mut().next().unwrap();
    assert_eq!(row.as_slice(), Vec::from_iter(56..64));
    assert_eq!(row.view().broadcast([9, 8])?[[8, 1]], 57);
    row.reshape([2, 4])?.narrow(1, 3..=3)?.select(0, 1)?.select(0, 0)?[[]] = -1;
    drop(chunk);
    drop(item);
    assert_eq!(cube[[1, 3, 7]], -1);
    // Above this rank, a view has no copy of its shape.
    assert_eq!(cube.reshape([2, 2, 2, 1, 2, 2, 2])?[[1, 0, 0, 0, 0, 1, 1]], 35);
    Ok(())
}

#[test]
fn a_part_keeps_the_whole_borrowed_and_alive() -> Result<()> {
    let tensor = counting();
    let mut part = TensorMut::<'static, i32, 1>::from_tensor(&tensor)?;
    for _ in 0..if cfg!(miri) { 3 } else { 100_001 } {
        part = part.step(0, -1)?;
    }
    let part = part.narrow(0, ..1)?;
    assert!(tensor.narrow(0, ..1)?.view::<i32, 1>().is_err());
    assert!(part.tensor().view::<i32, 1>().is_err());
    let shared = part.tensor().share()?;
    drop(tensor);
    assert_eq!(std::thread::spawn(move || part[0]).join().unwrap(), 63);
    assert_eq!(shared.view_mut::<i32, 1>()?.to_vec()?, [63]);
    Ok(())
}

#[test]
fn rayon_takes_mutable_rows() -> Result<()> {
    check_writes(|view| {
        view.rows_mut().par_bridge().for_each(|mut row| row.iter_mut().for_each(|x| *x *= -1));
    })
}

#[test]
fn only_dense_views_are_slices() -> Result<()> {
    let (c, f) = (strided(0, &[2, 3], &[3, 1]), strided(0, &[2, 3], &[1, 2]));
    assert_eq!(TensorView::<i32, 2, COrder>::new(&c)?.as_slice(), [0, 1, 2, 3, 4, 5]);
    TensorMut::<i32, 2, FOrder>::new(&f)?.as_mut_slice()[1] = 9;
    assert_eq!(f.view::<i32, 2>()?[[1, 0]], 9);
    assert!(TensorView::<i32, 2, FOrder>::new(&c).is_err());
    for tensor in [f, strided(0, &[2], &[2]), strided(1, &[2], &[-1])] {
        assert!(TensorView::<i32, ANY_RANK, COrder>::new(&tensor).is_err());
        assert!(tensor.view_mut::<i32, ANY_RANK>()?.try_as_mut_slice().is_none());
        assert!(tensor.view::<i32, ANY_RANK>()?.try_as_slice().is_none());
    }
    assert!(TensorView::<i32, 1, FOrder>::new(&strided(1, &[2], &[-1])).is_err());
    Ok(())
}

#[test]
fn a_view_checks_dtype_rank_alignment_and_access() -> Result<()> {
    let tensor = counting();
    let misaligned = Window { offset: 2, ..window(0, &[2], &[1]) }.on(&tensor, Device::CPU)?;
    let refusals = [
        (tensor.view::<u32, 1>().err(), "got tensor int32[64]; convert it to uint32 first"),
        (tensor.view::<i32, 2>().err(), "got tensor int32[64]; reshape it first"),
        (misaligned.view::<i32, 1>().err(), "not aligned to 4 bytes, so copy it first"),
        (tensor.to_read_only()?.view_mut::<i32, 1>().err(), "; pass a writable tensor"),
    ];
    for (error, ending) in refusals {
        let error = error.unwrap();
        assert!(error.kind() == "TypeError" && error.message().ends_with(ending), "{error}");
    }
    Ok(())
}

#[test]
fn a_view_checks_the_place() -> Result<()> {
    let base = counting();
    let places = |device: &str| {
        let x = window(0, &[2], &[1]).on(&base, device.parse()?)?;
        assert_eq!(
            TensorView::<i32, 1, COrder, Anywhere>::new(&x)?.as_ptr(),
            base.data_ptr().cast()
        );
        Result::<_>::Ok([
            x.view::<i32, 1>().is_ok(),
            TensorView::<i32, 1, COrder, Cuda>::new(&x).is_ok(),
            TensorView::<i32, 1, COrder, Rocm>::new(&x).is_ok(),
        ])
    };
    assert_eq!(places("cuda_host")?, [true, false, false]);
    assert_eq!(places("cuda_managed")?, [true, true, false]);
    assert_eq!(places("cuda:1")?, [false, true, false]);
    assert_eq!(places("rocm")?, [false, false, true]);
    assert_eq!(places("device99")?, [false, false, false]);
    Ok(())
}

#[test]
fn a_view_can_own_its_tensor() -> Result<()> {
    let view: TensorView<'static, i32, 1> = TensorView::from_tensor(&counting())?;
    assert_eq!(std::thread::spawn(move || view[63]).join().unwrap(), 63);
    Ok(())
}

#[test]
fn bools_and_complex_numbers() -> Result<()> {
    let flags = Tensor::from_slice(&[Bool(0), Bool(24)], [2])?;
    assert_eq!(flags.view::<Bool, 1>()?.to_vec()?, [false, true].map(Bool::from));
    let z = Tensor::from_slice(&[Complex::new(1f32, -2.0)], [])?;
    let parts = [1f32, -2.0].map(f32::to_ne_bytes).concat();
    assert_eq!(z.to_bytes()?.view::<u8, 1>()?.to_vec()?, parts);
    Ok(())
}

#[test]
fn rayon_shares_views_and_splits_slices() -> Result<()> {
    let (x, out) = (strided(63, &[64], &[-1]), Tensor::zeros::<i32>([64])?);
    let (x, mut out) = (x.view::<i32, 1>()?, TensorMut::<i32, 1, COrder>::new(&out)?);
    out.as_mut_slice().par_iter_mut().enumerate().for_each(|(i, out)| *out = x[i] + i as i32);
    assert_eq!(out.as_slice(), [63; 64]);
    check_writes(|view| view.iter_mut().par_bridge().for_each(|element| *element *= -1))
}

#[cfg(feature = "ndarray")]
mod with_ndarray {
    use ndarray::{Array, Array2, s};

    use super::*;

    #[test]
    fn a_view_is_the_same_memory() -> Result<()> {
        for layout in all_layouts() {
            let tensor = layout.on(&counting(), Device::CPU)?;
            let view = tensor.view::<i32, ANY_RANK>()?;
            let array = view.as_ndarray();
            assert_eq!((array.shape(), array.as_ptr()), (view.shape(), view.as_ptr()));
            assert_eq!(Vec::from_iter(array.iter().copied()), indices(&layout));
        }
        assert_eq!(strided(4, &[2, 2], &[-4, 1]).view::<i32, 2>()?.as_ndarray()[(1, 1)], 1);
        check_writes(|view| view.as_ndarray_mut().par_mapv_inplace(|element| -element))
    }

    #[test]
    fn an_array_of_bool_is_a_result() -> Result<()> {
        let mask = ndarray::array![[true, false], [true, true]].reversed_axes();
        let tensor: Tensor = Value::new(mask)?.get()?;
        let flags = tensor.view::<dlbridge::element::Bool, 2>()?;
        assert_eq!(Vec::from_iter(flags.iter().map(|flag| flag.get())), [true, true, false, true]);
        Ok(())
    }

    #[test]
    fn an_array_is_taken_over() -> Result<()> {
        let new = || Array::from_iter(0..12).into_shape_with_order((3, 4)).unwrap();
        let arrays: [Array2<i32>; 4] = [
            new(),
            new().reversed_axes(),
            new().slice_move(s![1..;-1, 1..;2]),
            new().slice_move(s![..0, ..]),
        ];
        for array in arrays {
            let (expected, address) = (array.clone(), array.as_ptr());
            let tensor = Tensor::try_from(array)?;
            assert!(tensor.is_unique());
            let view = tensor.view::<i32, 2>()?;
            assert_eq!(view.as_ndarray(), expected);
            assert!(view.is_empty() || view.as_ptr() == address);
        }
        Ok(())
    }
}
