//! Tells a type-erased caller which arguments of an export it must leave unconverted.

use std::sync::atomic::{AtomicU64, Ordering};

use super::function::Export;
use super::hint::FunctionHints;
use super::signature::Signature;
use crate::convert::{Hint, hint_kinds as kinds};
use crate::function::Summary;
use crate::sys::c_types::StrRef;

/// See [`Summary::takes_opaque`].
pub(super) extern "C" fn takes_opaque<E: Export>(position: usize, keyword: StrRef<'_>) -> bool {
    is_opaque(E::SIGNATURE, E::hints, position, keyword.get())
}

#[inline(never)]
fn is_opaque(
    signature: &Signature,
    hints: fn() -> FunctionHints,
    position: usize,
    keyword: &str,
) -> bool {
    if !has_any(hints) {
        return false;
    }
    // The hints are in the order of the source, with that of the rest after the positional ones.
    let index = match keyword {
        _ if position == Summary::ANY_POSITION => return true,
        "" => Some(position.min(signature.positional)),
        _ => (signature.params.iter().position(|param| param.name == keyword))
            .map(|at| at + usize::from(at >= signature.positional && signature.rest.is_some())),
    };
    index.is_some_and(|index| hints().params.get(index).is_some_and(stays_unconverted))
}

fn stays_unconverted(param: &Hint) -> bool {
    [&kinds::OPAQUE, &kinds::ITERATOR, &kinds::ASYNC_ITERATOR].iter().any(|it| param.mentions(it))
}

/// Making the hints is slow, so the answer is cached under the address of the function that does.
fn has_any(hints: fn() -> FunctionHints) -> bool {
    static ANSWERS: [AtomicU64; 256] = [const { AtomicU64::new(0) }; 256];
    let address = hints as usize;
    let (entry, key) = (&ANSWERS[(address >> 4) % ANSWERS.len()], (address as u64) << 1);
    let known = entry.load(Ordering::Relaxed);
    if known & !1 == key {
        return known & 1 != 0;
    }
    let answer = hints().params.iter().any(stays_unconverted);
    entry.store(key | u64::from(answer), Ordering::Relaxed);
    answer
}
