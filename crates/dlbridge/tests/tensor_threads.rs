//! Views on many threads, with nothing but the borrow table to order their reads and writes. Under
//! ThreadSanitizer, any access that it fails to order is reported.

mod tensor_support;

use std::thread;

use dlbridge::prelude::*;
use tensor_support::Window;

const THREADS: usize = 4;

/// Runs `work` on each thread. The sanitizer sees the order that joining gives, even though the
/// standard library is not built for it.
fn on_threads<R: Send>(work: impl Fn(usize) -> R + Sync) -> [R; THREADS] {
    let work = &work;
    thread::scope(|scope| {
        let threads = std::array::from_fn(|id| scope.spawn(move || work(id)));
        threads.map(|thread| thread.join().unwrap())
    })
}

fn pairs(count: usize) -> Vec<Tensor> {
    (0..count).map(|_| Tensor::zeros::<u32>([2]).unwrap()).collect()
}

/// Pairs whose bytes interleave, so that no thread can keep a lease on one.
fn columns(count: usize) -> Vec<Tensor> {
    let matrix = Tensor::zeros::<u32>([2, count]).unwrap();
    let column = |index| {
        let (dtype, shape, strides) = (matrix.dtype(), vec![2], vec![count as i64]);
        Window { dtype, offset: 4 * index, shape, strides }.on(&matrix, Device::CPU).unwrap()
    };
    (0..count).map(column).collect()
}

/// Raises both numbers of a pair, or checks that they are equal.
fn touch(pair: &Tensor, write: bool) -> Result<Box<dyn Send + '_>> {
    if write {
        let mut view = pair.view_mut::<u32, 1>()?;
        view.iter_mut().for_each(|number| *number += 1);
        return Ok(Box::new(view));
    }
    let view = pair.view::<u32, 1>()?;
    assert_eq!(view[0], view[1]);
    Ok(Box::new(view))
}

fn total(pairs: &[Tensor]) -> usize {
    pairs.iter().map(|pair| pair.view::<u32, 1>().unwrap()[0] as usize).sum()
}

#[test]
fn no_write_is_lost_however_many_views_each_thread_holds() {
    for (pairs, held) in [(pairs(2), 1), (pairs(40), 4), (pairs(400), 60), (columns(400), 60)] {
        let writes = on_threads(|id| {
            let (mut views, mut writes) = (Vec::new(), 0);
            for round in 0..1500 {
                let write = (round + id).is_multiple_of(3);
                let Ok(view) = touch(&pairs[round * (2 * id + 1) / 2 % pairs.len()], write) else {
                    continue;
                };
                writes += usize::from(write);
                views.push(view);
                if views.len() >= held {
                    views.swap_remove(round % held);
                }
            }
            writes
        });
        assert_eq!(total(&pairs), writes.iter().sum::<usize>());
        assert!(total(&pairs) > 0);
    }
}

#[test]
fn many_views_outlive_their_threads_and_end_on_others() {
    let pairs = pairs(50 * THREADS);
    for round in 1..=5 {
        let part = |id: usize| pairs.iter().skip((id + round) % THREADS).step_by(THREADS);
        let views = on_threads(|id| Vec::from_iter(part(id).map(|it| touch(it, true).unwrap())));
        assert_eq!(on_threads(|id| part(id).any(|it| touch(it, false).is_ok())), [false; THREADS]);
        drop(views);
        assert_eq!(total(&pairs), round * pairs.len());
    }
}
