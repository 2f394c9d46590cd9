"""The `ndarray` feature works with the older releases that the manual names, chosen as it says."""

import pytest
from manual import rust

TEST = """
use dlbridge::Tensor;
use ndarray::{Array2, ArrayView2, array, s};

#[test]
fn both_ways() -> dlbridge::Result<()> {
    let part = array![[1, 2, 3], [4, 5, 6], [7, 8, 9]].slice_move(s![1.., ..;-2]);
    let address = part.as_ptr();
    let tensor = Tensor::try_from(part)?;
    tensor.view_mut::<i32, 2>()?.as_ndarray_mut()[[0, 0]] = 0;
    let view = tensor.view::<i32, 2>()?;
    let back: ArrayView2<'_, i32> = view.as_ndarray();
    assert_eq!((back.to_owned(), back.as_ptr()), (array![[0, 4], [9, 7]], address));
    assert_eq!(Tensor::try_from(Array2::<u8>::zeros((0, 3)))?.shape(), [0, 3]);
    Ok(())
}
"""


@pytest.mark.parametrize("release", ["0.15.6", "0.16.1"])
def test_an_older_release(release):
    name = "ndarray_" + release.replace(".", "_")
    manifest = rust.write_crate(name, {"lib.rs": TEST}, [], [f'ndarray = "{release}"'])
    rust.cargo("update", manifest, "ndarray@0.17", "--precise", release)
    assert "1 passed" in rust.cargo("test", manifest, "--lib")
