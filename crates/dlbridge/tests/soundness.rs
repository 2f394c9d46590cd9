//! Attempts to reach undefined behaviour from safe Rust, which `make sanitize` would notice.
//!
//! Those that the compiler stops are in `ui/soundness_*.rs`.
#![forbid(unsafe_code)]

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::{mem, thread};

use dlbridge::prelude::*;
use dlbridge::{Array, Dict, FromValue, IntoValue, List, Map, Mismatch, Move, Sink, Source};

/// Long enough to be an object of its own, which can dangle.
const TEXT: &str = "a text that lives on the heap";

#[test]
fn a_forgotten_view_keeps_its_memory_reserved() -> Result<()> {
    // The tensor is kept, or a later one at its address would be refused too.
    static KEPT: std::sync::OnceLock<Tensor> = std::sync::OnceLock::new();
    let tensor = KEPT.get_or_init(|| Tensor::zeros::<f32>([4]).unwrap());
    thread::scope(|scope| scope.spawn(|| tensor.view_mut::<f32, 1>().map(mem::forget)).join())
        .unwrap()?;
    assert!(tensor.view::<f32, 1>().is_err() && tensor.copy().is_err());
    assert!(tensor.to_bytes()?.view_mut::<u8, 1>().is_err());
    Ok(())
}

#[test]
fn no_second_description_escapes_a_mutable_view() -> Result<()> {
    let tensor = Tensor::zeros::<u32>([4])?;
    let writer = tensor.view_mut::<u32, 1>()?;
    let through_a_value: Tensor = Value::new(&writer)?.get()?;
    let aliases = [writer.tensor().share()?, tensor.to_read_only()?, through_a_value];
    assert!(aliases.iter().all(|alias| alias.view::<u32, 1>().is_err() && alias.copy().is_err()));
    let reads = Function::new(|x: Tensor| x.to_bytes()?.view::<u8, 1>().map(|view| view[0]));
    assert_eq!(reads.call::<u8>((&writer,)).unwrap_err().kind(), "ValueError");
    Ok(())
}

#[test]
fn a_shape_or_index_that_changes_is_read_once() -> Result<()> {
    struct Growing(Cell<&'static [usize]>);
    impl AsRef<[usize]> for Growing {
        fn as_ref(&self) -> &[usize] {
            self.0.replace(&[1 << 20])
        }
    }
    let growing = || Growing(Cell::new(&[1]));
    let tensors = [
        Tensor::zeros::<u8>(growing())?,
        Tensor::from_slice(&[0u8], growing())?,
        Tensor::from_vec(vec![0u8], growing())?,
    ];
    assert!(tensors.iter().all(|tensor| tensor.shape() == [1]));
    let pair = Tensor::from_slice(&[1u8, 2], [2])?;
    assert_eq!(pair.view_mut::<u8, 1>()?.get_mut(growing()), Some(&mut 2));
    Ok(())
}

#[test]
fn sizes_that_wrap_around_are_refused() {
    // Each product is 0 or 4 modulo 2⁶⁴, in elements or in bits.
    for shape in [[1 << 32, 1 << 32], [(1 << 62) + 1, 4], [1 << 58, 1], [usize::MAX - 1; 2]] {
        assert!(Tensor::zeros::<u64>(shape).is_err());
        assert!(Tensor::from_vec(Vec::<u64>::new(), shape).is_err());
        assert!(Tensor::from_slice(&[0u64; 4], shape).is_err());
        assert!(dlbridge::tvm_ffi::allocate(DataType::of::<u64>(), shape, Device::CPU).is_err());
    }
}

#[test]
fn an_iterator_may_lie_about_its_length() -> Result<()> {
    struct Liar(std::ops::Range<usize>, usize);
    impl Iterator for Liar {
        type Item = &'static str;

        fn next(&mut self) -> Option<Self::Item> {
            self.0.next().map(|_| TEXT)
        }

        fn size_hint(&self) -> (usize, Option<usize>) {
            (self.1, Some(self.1))
        }
    }
    for claimed in [0, 1, 1000] {
        assert_eq!(Value::from(Array::new(Liar(0..9, claimed))?).get::<Vec<String>>()?, [TEXT; 9]);
        assert_eq!(Map::new(Liar(0..9, claimed).enumerate())?.len(), 9);
    }
    assert_eq!(Array::new(Liar(0..9, usize::MAX)).unwrap_err().kind(), "MemoryError");
    Ok(())
}

/// Runs its closure while it is being converted.
struct Meddler<F>(F);

impl<F: FnOnce()> IntoValue for Meddler<F> {
    fn into_value<'a, S: Sink<'a>>(self, sink: S) -> Result<S::Output>
    where
        Self: 'a,
    {
        self.0();
        TEXT.into_value(sink)
    }
}

#[test]
fn a_conversion_may_empty_the_container_that_it_goes_into() -> Result<()> {
    let (list, dict) = (List::new(), Dict::new());
    let empty = || list.assign([(); 0]).unwrap();
    list.assign([TEXT; 9])?;
    assert_eq!(list.set(8, Meddler(empty)).unwrap_err().kind(), "IndexError");
    list.assign([TEXT; 9])?;
    list.insert(8, Meddler(empty))?;
    assert_eq!(list.len(), 1);
    dict.insert(TEXT, TEXT)?;
    assert!(dict.insert(TEXT, Meddler(|| drop(dict.remove(TEXT))))?.is_none());
    Ok(())
}

#[test]
fn a_conversion_may_empty_the_container_that_it_borrows_from() -> Result<()> {
    thread_local!(static LIST: List = List::new());
    struct Emptier;
    impl<'a> FromValue<'a> for Emptier {
        fn from_value<S: Source<'a>>(_: &S) -> Result<Self, Mismatch> {
            LIST.with(|list| list.assign([(); 0])).unwrap();
            Ok(Self)
        }
    }
    #[dlbridge::export]
    fn first(list: (&str, TensorView<'_, u8, 1>, Emptier)) -> (String, u8) {
        (list.0.into(), list.1[0])
    }
    let list = LIST.with(List::clone);
    list.assign([TEXT.into(), Tensor::from_vec(vec![7u8], [1])?.into(), Value::NONE])?;
    assert_eq!(dlbridge::function!(first).call::<(String, u8)>((list,))?, (TEXT.into(), 7));
    Ok(())
}

#[test]
fn a_destructor_may_use_the_container_that_drops_it() -> Result<()> {
    struct Refill(List);
    impl Drop for Refill {
        fn drop(&mut self) {
            (0..100).for_each(|_| self.0.push(TEXT).unwrap());
        }
    }
    let list = List::new();
    let refill = Refill(list.clone());
    list.push(Function::new(move || refill.0.len()))?;
    list.assign([TEXT])?;
    assert_eq!(list.len(), 101);
    Ok(())
}

#[test]
fn a_function_may_drop_its_last_other_reference_while_it_runs() -> Result<()> {
    let text = TEXT.to_owned();
    let suicidal = Function::new(move || {
        dlbridge::remove_global_func("suicidal");
        text.clone()
    });
    dlbridge::register_global_func("suicidal", suicidal)?;
    assert_eq!(dlbridge::get_global_func("suicidal").unwrap().call::<String>(())?, TEXT);
    Ok(())
}

#[test]
fn a_panic_halfway_through_a_conversion_releases_each_value_once() {
    let witness = Arc::new(());
    let counted = || {
        let witness = witness.clone();
        Function::new(move || Arc::strong_count(&witness))
    };
    let panics = || Meddler(|| panic!("halfway"));
    let attempts: [&dyn Fn() -> Result<Value>; 3] = [
        &|| Value::new((counted(), vec![counted()], panics())),
        &|| Map::new([(0, counted()), (1, counted())].map(|it| (it, panics()))).map(Value::from),
        &|| counted().call((counted(), Move(counted()), panics())),
    ];
    assert!(attempts.iter().all(|attempt| catch_unwind(AssertUnwindSafe(attempt)).is_err()));
    assert_eq!(Arc::strong_count(&witness), 1);
}

#[test]
fn threads_that_race_for_a_moved_argument_get_it_once() -> Result<()> {
    let race = Function::variadic(|args| {
        let winners = AtomicUsize::new(0);
        let take = || winners.fetch_add(args[0].get::<Tensor>().is_ok().into(), Relaxed);
        thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(take))));
        Value::new(winners.into_inner())
    });
    for _ in 0..50 {
        assert_eq!(race.call::<usize>((Move(Tensor::zeros::<u8>([1])?),))?, 1);
    }
    Ok(())
}

#[test]
fn a_threads_last_destructors_can_use_views_and_containers() {
    struct Last(Tensor, List);
    impl Drop for Last {
        fn drop(&mut self) {
            self.0.view_mut::<u8, 1>().unwrap()[0] += 1;
            assert!(
                Function::new(|| Err::<(), _>(Error::value_error(TEXT))).call::<()>(()).is_err()
            );
            self.1.assign([[[TEXT]]]).unwrap();
        }
    }
    thread_local!(static LAST: Cell<Option<Last>> = const { Cell::new(None) });
    let tensor = Tensor::zeros::<u8>([1]).unwrap();
    let shared = tensor.clone();
    let worker = thread::spawn(move || {
        // Set first, so that it is destroyed after what dlbridge keeps for the thread.
        LAST.set(Some(Last(shared.clone(), List::new())));
        drop(Last(shared, List::new()));
    });
    worker.join().unwrap();
    assert_eq!(tensor.view::<u8, 1>().unwrap()[0], 2);
}

#[test]
fn a_closure_keeps_its_alignment() -> Result<()> {
    #[repr(align(256))]
    struct Aligned(u8);
    let aligned = Aligned(1);
    let address = Function::new(move || {
        let whole = &aligned;
        std::ptr::from_ref(&whole.0).addr()
    });
    assert_eq!(address.call::<usize>(())? % 256, 0);
    Ok(())
}
