//! The examples in a call's buffers, for each of which the kernel runs once.
//!
//! A call may say how many leading axes of each buffer the kernel does not see. Those of the last
//! result count the examples, and every buffer begins with as many. Along an axis of any other
//! size, and along any further ones, a buffer holds copies of one tensor, and the first is used.

use crate::{Error, Result};

/// One index into the axes that count examples.
#[derive(Clone, Copy)]
pub(super) struct Example<'a> {
    /// The number of leading axes of each argument, and then of each result.
    leading: &'a [i64],
    /// The sizes of the axes that count examples.
    sizes: &'a [i64],
    /// Its place among them, in C order.
    number: i64,
}

impl<'a> Example<'a> {
    /// The examples of a call whose last result has `shape`.
    pub fn all(leading: &'a [i64], shape: &'a [i64]) -> Result<impl Iterator<Item = Self>> {
        let (sizes, _) = split(shape, leading.last())?;
        let count = sizes.iter().try_fold(1_i64, |count, &size| count.checked_mul(size));
        Ok((0..count.ok_or_else(malformed)?).map(move |number| Self { leading, sizes, number }))
    }

    /// Where this example's part of a buffer of `shape` starts, in elements, and that part's shape.
    /// The part lies within the buffer.
    pub fn part<'s>(&self, position: usize, shape: &'s [i64]) -> Result<(i64, &'s [i64])> {
        let (leading, rest) = split(shape, self.leading.get(position))?;
        if leading.len() < self.sizes.len() || leading.contains(&0) {
            return Err(malformed());
        }
        if rest.contains(&0) {
            return Ok((0, rest));
        }
        let (counting, copying) = leading.split_at(self.sizes.len());
        let mut stride: i64 = copying.iter().chain(rest).product();
        let (mut number, mut offset) = (self.number, 0);
        for (&size, &count) in counting.iter().zip(self.sizes).rev() {
            if size == count {
                offset += number % count * stride;
            }
            number /= count;
            stride *= size;
        }
        Ok((offset, rest))
    }
}

fn split<'s>(shape: &'s [i64], leading: Option<&i64>) -> Result<(&'s [i64], &'s [i64])> {
    let leading = leading.and_then(|&count| usize::try_from(count).ok());
    leading.and_then(|count| shape.split_at_checked(count)).ok_or_else(malformed)
}

#[cold]
fn malformed() -> Error {
    Error::value_error("the leading axes of a dlbridge custom call do not fit its buffers")
}
