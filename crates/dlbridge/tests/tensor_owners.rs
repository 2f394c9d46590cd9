//! Tensors on memory that a user's value owns.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use dlbridge::Element;
use dlbridge::element::Complex;
use dlbridge::prelude::*;

fn elements<T: Element>(tensor: &Tensor) -> Result<Vec<T>> {
    tensor.view::<T, ANY_RANK>()?.to_vec()
}

#[test]
fn the_memory_is_shared_and_kept_until_the_last_alias_ends() -> Result<()> {
    let shared: Arc<[u16]> = Arc::new([1, 2, 3, 4, 5, 6]);
    let tensor = Tensor::from_owner(shared.clone(), [2, 3])?;
    assert_eq!(tensor.view::<u16, 2>()?.as_ptr(), shared.as_ptr());
    assert!(!tensor.is_unique(), "the `Arc` can still reach the memory");
    let bytes = tensor.to_bytes()?;
    drop(tensor);
    assert_eq!(Arc::strong_count(&shared), 2);
    drop(bytes);
    assert_eq!(Arc::strong_count(&shared), 1);
    Ok(())
}

#[test]
fn only_a_mutable_owner_can_be_written() -> Result<()> {
    let as_int = |bytes: Tensor| bytes.bytes_as(DataType::of::<i32>(), [1]);
    let fixed = as_int(Tensor::from_owner::<u32>(&[7], [1])?)?;
    assert_eq!(fixed.view_mut::<i32, 1>().unwrap_err().kind(), "TypeError");
    let free = Tensor::from_owner_mut::<u32>(Box::<[u32]>::from([7]), [1])?;
    as_int(free.clone())?.view_mut::<i32, 1>()?.fill(-1);
    assert_eq!(elements::<u32>(&free)?, [u32::MAX]);
    Ok(())
}

/// Its elements lie inside it, and each request gets a shorter slice than the last.
#[repr(C, align(256))]
struct Fickle([i32; 4], Arc<AtomicUsize>);

impl AsRef<[i32]> for Fickle {
    fn as_ref(&self) -> &[i32] {
        &self.0[self.1.fetch_add(1, Relaxed)..]
    }
}

impl AsMut<[i32]> for Fickle {
    fn as_mut(&mut self) -> &mut [i32] {
        &mut self.0[self.1.fetch_add(1, Relaxed)..]
    }
}

#[test]
fn an_owner_is_asked_once_and_only_after_it_has_stopped_moving() -> Result<()> {
    for make in [Tensor::from_owner, Tensor::from_owner_mut] {
        let requests = Arc::new(AtomicUsize::new(0));
        let tensor = make(Fickle([1, 2, 3, 4], requests.clone()), [4])?;
        let other = make(Fickle([9; 4], Arc::default()), [4])?;
        assert_eq!((elements(&tensor)?, elements(&other)?), (vec![1, 2, 3, 4], vec![9; 4]));
        assert_eq!((requests.load(Relaxed), tensor.data_ptr().addr() % 256), (1, 0));
    }
    Ok(())
}

#[test]
fn a_shape_that_does_not_fit_is_an_error_and_frees_the_owner() {
    let shared: Arc<[f32]> = Arc::new([0.0; 6]);
    let message = |shape: &[usize]| {
        Tensor::from_owner(shared.clone(), shape).unwrap_err().message().to_owned()
    };
    assert_eq!(message(&[2, 4]), "6 elements do not make a tensor of shape [2, 4]");
    assert!(message(&[usize::MAX, 2]).starts_with("6 elements do not make"));
    assert!(message(&[[6].as_slice(), &[1; 64]].concat()).contains("has rank 65"));
    assert_eq!(Arc::strong_count(&shared), 1);
}

#[test]
fn a_destructor_that_panics_is_contained() -> Result<()> {
    struct Loud(Arc<[u8]>);
    impl AsRef<[u8]> for Loud {
        fn as_ref(&self) -> &[u8] {
            &self.0
        }
    }
    impl Drop for Loud {
        fn drop(&mut self) {
            panic!("as intended");
        }
    }
    let shared: Arc<[u8]> = Arc::new([]);
    drop(Tensor::from_owner(Loud(shared.clone()), [0])?);
    assert_eq!(Arc::strong_count(&shared), 1);
    Ok(())
}

#[test]
fn bytes_must_fill_the_shape_and_be_aligned() -> Result<()> {
    #[repr(C, align(8))]
    struct Aligned([u8; 16], usize);
    impl AsRef<[u8]> for Aligned {
        fn as_ref(&self) -> &[u8] {
            &self.0[self.1..][..8]
        }
    }
    let bytes_at = |offset| Tensor::from_owner(Aligned([0; 16], offset), [8]);
    let message = |tensor: Result<Tensor>| tensor.unwrap_err().message().to_owned();
    let float = DataType::of::<f32>();

    assert_eq!(elements::<f32>(&bytes_at(4)?.bytes_as(float, [2, 1])?)?, [0.0; 2]);
    assert!(bytes_at(4)?.bytes_as(DataType::of::<Complex<f32>>(), [1]).is_ok());
    assert!(bytes_at(1)?.bytes_as("float4_e2m1fn".parse()?, [16]).is_ok());
    assert_eq!(
        message(bytes_at(0)?.bytes_as(float, [3])),
        "the new tensor (read-only float32[3]) needs 12 bytes, got 8"
    );
    assert!(message(bytes_at(0)?.bytes_as(float, [usize::MAX])).contains("impossible shape"));
    assert_eq!(
        message(bytes_at(6)?.bytes_as(float, [2])),
        "float32 needs an address that is a multiple of 4, and that of the bytes is off by 2; copy \
         them first"
    );
    Ok(())
}
