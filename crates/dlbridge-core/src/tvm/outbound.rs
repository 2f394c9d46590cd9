//! Translates values where they leave for code that knows only the call ABI.
//!
//! The ABI has no layout for our maps and no flag for a read-only tensor. So foreign code gets a
//! stand-in: a map of `libtvm_ffi`, or a copy of the tensor. A container of ours that holds such a
//! value gets a stand-in too. Nor is there a flag for padded elements, which are refused.
//! A Python object that has one of `tvm_ffi`'s conversion protocols leaves as the value that it gives.

use std::collections::{HashMap, HashSet};

use dlbridge_abi::call::type_index as index;
use smallvec::SmallVec;

use super::{Api, allocator};
use crate::convert::Question;
use crate::error::memory;
use crate::layout::COrder;
use crate::object::{Object, Role};
use crate::tensor::{CurrentGpu, Lender, StreamVisit};
use crate::value::Unpacked;
use crate::value::container::{MAX_DEPTH, too_deep};
use crate::{
    Array, Device, Dict, Error, IntoArgs, List, Map, Result, Stream, StreamGuard, Tensor,
    TensorView, Value, ValueRef,
};

/// A cheap first check, which is `false` for scalars, text, functions and ordinary CPU tensors.
#[inline]
pub(crate) fn may_need_translation(value: &ValueRef) -> bool {
    match value.as_raw().type_index {
        ..index::OBJECT_RVALUE_REF | index::SMALL_STR | index::STR | index::FUNCTION => false,
        index::TENSOR => matches!(
            value.unpack(),
            Unpacked::Tensor(tensor) if tensor.raw().flags != 0 || tensor.device() != Device::CPU
        ),
        index::OPAQUE_PY_OBJECT => is_adaptable(value),
        index::OBJECT_RVALUE_REF | index::OBJECT | index::ARRAY | index::LIST | index::BIG_INT => {
            true
        }
        _ => false,
    }
}

fn is_adaptable(value: &ValueRef) -> bool {
    value.as_object().is_some_and(|object| object.role() == Some(Role::ADAPTABLE))
}

/// The form of `value` that foreign code may keep.
pub(crate) fn give_away(value: Value) -> Result<Value> {
    Ok(Translation::default().translate(&value, 0)?.unwrap_or(value))
}

/// Runs `call` with stand-ins for the values that need them. Afterwards, changes to lists and dicts
/// are copied back, and a write to the copy of a read-only tensor is an error.
#[inline(never)]
pub(crate) fn call_translated(
    values: &[ValueRef],
    call: impl FnOnce(&[ValueRef]) -> Result<Value>,
) -> Result<Value> {
    memory::make_room_for_arguments(values.len())?;
    let mut translation = Translation::default();
    translation.is_call = true;
    let stand_ins = values
        .iter()
        .map(|value| translation.translate(value, 0))
        .collect::<Result<SmallVec<[_; 8]>>>()?;
    let passed: SmallVec<[&ValueRef; 8]> =
        values.iter().zip(&stand_ins).map(|(value, new)| new.as_deref().unwrap_or(value)).collect();
    let result = {
        let _gpu = CurrentGpu::first_of(translation.devices.iter().copied())?;
        let _allocator = allocator::lend(std::mem::take(&mut translation.lenders));
        passed.as_slice().lend(call)
    };
    // A call that fails may have written too.
    let written_back = translation.write_back();
    let result = result.and_then(|result| written_back.map(|()| translation.original(result)))?;
    // Adopting a foreign tensor records the current stream as its own. So a tensor result is
    // adopted now, while the streams that were entered for the call are still current.
    if !translation.streams.is_empty() && matches!(result.unpack(), Unpacked::ForeignTensor(_)) {
        return result.get::<Tensor>().map(Value::from);
    }
    Ok(result)
}

fn address(value: &ValueRef) -> usize {
    value.as_object().map_or(0, |object| object.as_raw().addr())
}

/// What to do about a stand-in after the call.
enum AfterCall {
    CheckUnwritten { copy: Tensor, checksum: u64 },
    UpdateList { ours: List, copy: List, sent: Vec<Value> },
    UpdateDict { ours: Dict, copy: Dict, sent: Vec<(Value, Value)> },
}

#[derive(Default)]
struct Translation {
    /// The values are arguments, and not given away for good.
    is_call: bool,
    /// By address: an object, which is kept so that the address is not reused, and its stand-in.
    seen: HashMap<usize, (Value, Option<Value>)>,
    /// By the address of a stand-in: what it stands for.
    originals: HashMap<usize, Value>,
    after_call: Vec<AfterCall>,
    streams: Vec<StreamGuard>,
    visits: Vec<StreamVisit>,
    /// Those of the arguments, other than the CPU.
    devices: Vec<Device>,
    /// The first argument on each of them that came from a framework.
    lenders: Vec<Lender>,
}

impl Translation {
    /// The stand-in of `value`, if it needs one.
    fn translate(&mut self, value: &ValueRef, depth: usize) -> Result<Option<Value>> {
        if !may_need_translation(value) {
            return Ok(None);
        }
        if let Unpacked::Moved(slot) = value.unpack() {
            let Some(object) = slot.take_object() else { return Ok(None) };
            let stand_in = object.with_value(|value| self.translate(value, depth));
            slot.put_back(object);
            return stand_in;
        }
        if let Some((_, stand_in)) = self.seen.get(&address(value)) {
            return Ok(stand_in.clone());
        }
        match depth {
            ..8 => {}
            MAX_DEPTH.. => return Err(too_deep().about("a container")),
            _ => crate::process::host::check_stack()?,
        }
        let is_ours = value.as_object().is_some_and(Object::is_ours);
        let stand_in = match value.unpack() {
            Unpacked::BigInt(_) if Api::find().is_some_and(|api| !api.has_big_ints) => {
                let why = "this release of libtvm_ffi has no integers beyond 64 bits";
                return Err(Error::new("OverflowError", why));
            }
            _ if !is_ours => return Ok(None),
            Unpacked::Opaque(_) => return self.adapted(value, depth),
            Unpacked::Tensor(tensor) => self.tensor(tensor)?,
            Unpacked::Array(array) => {
                self.elements(array, depth)?.map(Array::new).transpose()?.map(Value::from)
            }
            Unpacked::List(list) => self.list(list, depth)?,
            Unpacked::Map(map) => self.map(map, depth)?,
            _ => return Ok(None),
        };
        if let Some(stand_in) = &stand_in {
            memory::insert(&mut self.originals, address(stand_in), value.to_value()?)?;
        }
        // Nested containers are remembered even without a stand-in. Otherwise a value that was
        // built by repeating `x = [x, x]` would take exponential time.
        if stand_in.is_some() || (depth > 0 && !matches!(value.unpack(), Unpacked::Tensor(_))) {
            memory::insert(&mut self.seen, address(value), (value.to_value()?, stand_in.clone()))?;
        }
        Ok(stand_in)
    }

    /// What the protocol of an adaptable object gives. It does not turn back into that object.
    #[cold]
    fn adapted(&mut self, object: &ValueRef, depth: usize) -> Result<Option<Value>> {
        let form = Question::FOREIGN_FORM.ask(object, &Value::NONE);
        let Some(form) = form.map_err(|mismatch| mismatch.about("an object"))? else {
            return Ok(None);
        };
        Ok(Some(self.translate(&form, depth + 1)?.unwrap_or(form)))
    }

    /// The translated elements, if any of them changes.
    fn elements(&mut self, values: &[Value], depth: usize) -> Result<Option<Vec<Value>>> {
        let mut changed = None;
        for (index, value) in values.iter().enumerate().filter(|it| may_need_translation(it.1)) {
            if let Some(stand_in) = self.translate(value, depth + 1)? {
                let mut copy = changed.map_or_else(|| memory::copy(values), Ok)?;
                copy[index] = stand_in;
                changed = Some(copy);
            }
        }
        Ok(changed)
    }

    fn tensor(&mut self, tensor: &Tensor) -> Result<Option<Value>> {
        let (device, ready_on) = (tensor.device(), tensor.stream());
        if self.is_call && device.needs_allocator() {
            if !self.devices.contains(&device) {
                self.devices.push(device);
            }
            if !self.lenders.iter().any(|lender| lender.is_on(device)) {
                self.lenders.extend(Lender::of(tensor)?);
            }
        }
        if device.has_streams() {
            // The other side takes every tensor to be ready on the current stream.
            if self.is_call && Stream::entered(device).is_none() {
                self.streams.push(ready_on.enter(device));
            }
            let current = Stream::current(device);
            current.wait_for(ready_on, device)?;
            if self.is_call && !tensor.is_read_only() {
                self.visits.extend(StreamVisit::new(device, ready_on, current));
            }
        }
        let Some(copy) = tensor.stand_in_for("another library")? else { return Ok(None) };
        if self.is_call {
            self.after_call
                .push(AfterCall::CheckUnwritten { checksum: checksum(&copy)?, copy: copy.clone() });
        }
        Ok(Some(copy.into()))
    }

    fn list(&mut self, list: &List, depth: usize) -> Result<Option<Value>> {
        let elements = list.try_to_vec()?;
        let translated = self.elements(&elements, depth)?;
        if Api::find().is_some_and(|api| !api.has_lists) {
            return Ok(Some(Array::new(translated.unwrap_or(elements))?.into()));
        }
        let Some(sent) = translated else { return Ok(None) };
        let copy = List::new();
        copy.assign(&sent)?;
        self.after_call.push(AfterCall::UpdateList {
            ours: list.clone(),
            copy: copy.clone(),
            sent,
        });
        Ok(Some(copy.into()))
    }

    /// The stand-in of a map. Without `libtvm_ffi` there is none, and foreign code gets our own
    /// object, which it can hold but not read.
    fn map(&mut self, map: &Map, depth: usize) -> Result<Option<Value>> {
        let Some(api) = Api::find() else { return Ok(None) };
        let flat =
            memory::collect(map.try_entries()?.into_iter().flat_map(|(k, v)| [Ok(k), Ok(v)]))?;
        let flat = self.elements(&flat, depth)?.unwrap_or(flat);
        let Some((ours, functions)) = map.as_dict().zip(api.dict.as_ref()) else {
            return api.map.make(&flat).map(Some);
        };
        let copy: Dict = functions.make(&flat)?.get()?;
        self.after_call.push(AfterCall::UpdateDict {
            ours,
            sent: copy.try_entries()?,
            copy: copy.clone(),
        });
        Ok(Some(copy.into()))
    }

    /// What `value` stands for, or else itself.
    fn original(&self, value: Value) -> Value {
        self.originals.get(&address(&value)).cloned().unwrap_or(value)
    }

    fn write_back(&self) -> Result<()> {
        self.after_call.iter().map(|step| self.apply(step)).fold(Ok(()), Result::and)
    }

    fn apply(&self, step: &AfterCall) -> Result<()> {
        match step {
            AfterCall::CheckUnwritten { copy, checksum: before } => {
                if checksum(copy)? == *before {
                    return Ok(());
                }
                let message = format!(
                    "a function of another library wrote to a read-only tensor ({}), which is \
                     unchanged; pass a writable one",
                    **copy
                );
                Err(Error::new("BufferError", message))
            }
            AfterCall::UpdateList { ours, copy, sent } => {
                let now = copy.try_to_vec()?;
                if now.iter().map(|it| it.bits()).eq(sent.iter().map(|it| it.bits())) {
                    return Ok(());
                }
                ours.assign(now.into_iter().map(|value| self.original(value)))
            }
            // Only what the callee changed is written back, so that changes which others made to
            // the dict during the call are kept.
            AfterCall::UpdateDict { ours, copy, sent } => {
                let bits = |(key, value): &(Value, Value)| (key.bits(), value.bits());
                memory::make_room_for::<[(Value, Value); 3]>(sent.len())?;
                let before: HashSet<_> = sent.iter().map(bits).collect();
                for (key, _) in sent {
                    if copy.get::<()>(key)?.is_none() {
                        ours.remove(self.original(key.clone()))?;
                    }
                }
                for (key, value) in
                    copy.try_entries()?.into_iter().filter(|it| !before.contains(&bits(it)))
                {
                    ours.insert(self.original(key), self.original(value))?;
                }
                Ok(())
            }
        }
    }
}

impl Drop for Translation {
    fn drop(&mut self) {
        // Each guard restores the stream before it, so they must be dropped in reverse order.
        while self.streams.pop().is_some() {}
    }
}

/// A checksum of a contiguous host tensor. A change to a single word always changes it.
fn checksum(tensor: &Tensor) -> Result<u64> {
    const ODD: u64 = 0x9e37_79b9_7f4a_7c15;
    let mix = |sum: u64, word: u64| (sum ^ word).wrapping_mul(ODD).rotate_left(29);
    let bytes = tensor.to_bytes()?;
    let view = TensorView::<u8, 1, COrder>::new(&bytes)?;
    let (words, rest) = view.as_slice().as_chunks();
    let sum = words.iter().copied().map(u64::from_ne_bytes).fold(0, mix);
    Ok(rest.iter().copied().map(u64::from).fold(sum, mix))
}
