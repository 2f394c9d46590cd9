//! Ops as CPU kernels of torch's dispatcher, registered through its stable C ABI.
//!
//! Such a kernel gets a stack of words and no context. So each operator has an entry of its own,
//! which knows its place in a table.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_void};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::{ptr, slice};

use dlbridge_core::for_python::shapes::{ShapeRule, Spec};
use dlbridge_core::for_python::{LentKernel, Scratch, SharedLibrary, catch_panic};
use dlbridge_core::{Error, Function, Result, TensorRef, Value};
use smallvec::SmallVec;

use super::Handle;
use super::eager::Eager;
use super::handles::Owned;
use crate::cpython::entry::attached;
use crate::runtime::{is_attached, without_gil};
use crate::tensor::fits_an_op;

/// The release whose encoding of the stack this file follows: 2.13.
const ABI_VERSION: u64 = 2 << 56 | 13 << 48;

/// A kernel. It reports an error by a C++ exception, which is why it may unwind.
type Entry = unsafe extern "C-unwind" fn(*mut u64, u64, u64);

type Few<T> = SmallVec<[T; 6]>;

/// The type of an argument that follows the tensors in an operator's schema.
#[derive(Clone, Copy)]
pub(crate) enum Scalar {
    Bool,
    Float,
    Int,
    OptionalInt,
    Text,
}

/// What Python knows of an operator that it has defined.
pub(crate) struct Operator {
    pub kernel: LentKernel,
    pub rule: Arc<ShapeRule>,
    /// The kernel's attributes, and then arguments that only Python reads.
    pub scalars: Vec<Scalar>,
    /// Is called while forward mode may be on, and fails if tangents would be lost.
    pub refuse_tangents: Function,
}

struct Registered {
    operator: Operator,
    eager: &'static Eager,
    api: Api,
}

/// Operators are never removed, since a graph may run until the process ends.
static TABLE: [OnceLock<Box<Registered>>; PLACES] = [const { OnceLock::new() }; PLACES];
static USED_PLACES: AtomicUsize = AtomicUsize::new(0);
const PLACES: usize = 256;

macro_rules! entries {
    ($($row:literal)*) => { [$(entries!($row: 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15)),*] };
    ($row:literal: $($column:literal)*) => { [$(entry::<$row, $column> as Entry),*] };
}

static ENTRIES: [[Entry; 16]; PLACES / 16] = entries!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);

struct Api {
    new_library: unsafe extern "C" fn(
        *const c_char,
        *const c_char,
        *const c_char,
        u32,
        *mut *mut c_void,
    ) -> i32,
    implement: unsafe extern "C" fn(*mut c_void, *const c_char, Entry, u64) -> i32,
    throw: unsafe extern "C-unwind" fn(bool, *const c_char, *const c_char, u32, *const c_char),
    text_data: unsafe extern "C" fn(*mut c_void, *mut *const u8) -> i32,
    text_length: unsafe extern "C" fn(*mut c_void, *mut usize) -> i32,
    delete_text: unsafe extern "C" fn(*mut c_void) -> i32,
    delete_word: unsafe extern "C" fn(*mut u64) -> i32,
}

impl Api {
    fn link() -> Option<Self> {
        let library = SharedLibrary::find("torch_cpu")?;
        // SAFETY: the types are those of torch's `shim.h`.
        unsafe {
            Some(Self {
                new_library: library.symbol("aoti_torch_library_init_impl")?,
                implement: library.symbol("torch_library_impl")?,
                throw: library.symbol("aoti_torch_check")?,
                text_data: library.symbol("torch_string_c_str")?,
                text_length: library.symbol("torch_string_length")?,
                delete_text: library.symbol("torch_delete_string")?,
                delete_word: library.symbol("torch_delete_stable_ivalue")?,
            })
        }
    }

    /// Frees what `word` owns, and returns its value if that is wanted.
    ///
    /// # Safety
    /// `word` must be from the stack, for an argument of that type, and must not be used again.
    #[inline]
    unsafe fn take(&self, scalar: Scalar, word: u64, is_wanted: bool) -> Result<Value> {
        let pointer = ptr::with_exposed_provenance_mut::<c_void>(word as usize);
        // SAFETY: the caller's promise. An optional that is there points at a word of its own, and
        // a string's bytes live until it is deleted.
        unsafe {
            match scalar {
                Scalar::Bool => Ok((word as u8 != 0).into()),
                Scalar::Float => Ok(f64::from_bits(word).into()),
                Scalar::Int => Ok((word as i64).into()),
                Scalar::OptionalInt if pointer.is_null() => Ok(Value::NONE),
                Scalar::OptionalInt => {
                    let int = pointer.cast::<i64>().read();
                    (self.delete_word)(pointer.cast());
                    Ok(int.into())
                }
                Scalar::Text => {
                    let (mut data, mut length) = (ptr::dangling(), 0);
                    let text = if is_wanted {
                        (self.text_data)(pointer, &mut data);
                        (self.text_length)(pointer, &mut length);
                        Value::text(slice::from_raw_parts(data, length))
                    } else {
                        Ok(Value::NONE)
                    };
                    (self.delete_text)(pointer);
                    text
                }
            }
        }
    }
}

impl Operator {
    /// Makes this the CPU kernel of `dlbridge::<name>` for each of `names`. It returns `false` if
    /// this torch cannot do that, or if the table is full.
    ///
    /// Each name's schema must have the rule's inputs, then the scalars, and the rule's outputs.
    pub fn register(self, eager: &'static Eager, names: &[String]) -> Result<bool> {
        let handles = &eager.handles;
        let is_readable = self.rule.takes_only(|dtype| handles.number_of(dtype).is_some());
        let Some(api) = Api::link().filter(|_| is_readable) else { return Ok(false) };
        let place = USED_PLACES.fetch_add(1, Ordering::Relaxed);
        let Some(cell) = TABLE.get(place) else { return Ok(false) };
        let api = &cell.get_or_init(|| Box::new(Registered { operator: self, eager, api })).api;
        let (mut library, entry) = (ptr::null_mut(), ENTRIES.as_flattened()[place]);
        let [namespace, key] = [c"dlbridge", c"CPU"].map(CStr::as_ptr);
        // SAFETY: the library keeps only static strings, and is never deleted. The entry's place is
        // filled, and the package has taken `scalars` from the schemas.
        unsafe {
            handles.check((api.new_library)(namespace, key, namespace, 0, &mut library))?;
            for name in names {
                let name = CString::new(name.as_str())
                    .map_err(|_| Error::value_error("a name has a NUL"))?;
                handles.check((api.implement)(library, name.as_ptr(), entry, ABI_VERSION))?;
            }
        }
        Ok(true)
    }
}

/// # Safety
/// The dispatcher must call it, for an operator that [`Operator::register`] gave it to.
unsafe extern "C-unwind" fn entry<const ROW: usize, const COLUMN: usize>(
    stack: *mut u64,
    arguments: u64,
    results: u64,
) {
    // SAFETY: the caller's promise. The stack has room for the arguments and for the results.
    unsafe {
        enter(ROW * 16 + COLUMN, slice::from_raw_parts_mut(stack, arguments.max(results) as usize));
    }
}

/// # Safety
/// As for [`entry`].
#[inline(never)]
unsafe fn enter(place: usize, stack: &mut [u64]) {
    let Some(this) = TABLE[place].get() else { return };
    // SAFETY: the caller's promise.
    let mut run = || catch_panic(|| unsafe { this.run(stack) });
    // AOTInductor's runner keeps the GIL, which the kernel's threads may need.
    let outcome = if is_attached() {
        // SAFETY: the thread has just been found to be attached.
        unsafe { attached(|py| without_gil(py, run)) }
    } else {
        run()
    };
    let Err(message) = outcome.map_err(|error| message_of(&error, &this.operator.rule)) else {
        return;
    };
    // SAFETY: the strings are valid. The exception passes only this frame, whose `message` it drops,
    // and the entry, which allows unwinding.
    unsafe {
        (this.api.throw)(false, c"kernel".as_ptr(), c"dlbridge".as_ptr(), 0, message.as_ptr())
    }
}

#[cold]
fn message_of(error: &Error, rule: &ShapeRule) -> CString {
    let chain: Vec<_> = error.chain().map(Error::to_string).collect();
    let message = format!("{}\nIn the op {}()", chain.join("\nCaused by "), rule.name());
    CString::new(message.replace('\0', "\\0")).unwrap_or_default()
}

impl Registered {
    /// # Safety
    /// `stack` must be the dispatcher's, for this operator.
    unsafe fn run(&self, stack: &mut [u64]) -> Result<()> {
        let Operator { kernel, rule, scalars, refuse_tangents } = &self.operator;
        // The kernel owns its arguments, so all are taken before anything can fail.
        let (tensors, rest) = stack.split_at(rule.input_count());
        let handle = |&word: &u64| Handle(ptr::with_exposed_provenance(word as usize));
        // SAFETY: the caller's promise.
        let inputs: Few<_> =
            tensors.iter().map(|word| unsafe { self.eager.handles.adopt(handle(word)) }).collect();
        let (mut attributes, mut taken) = (Few::new(), Ok(()));
        for (index, (&scalar, &word)) in scalars.iter().zip(rest).enumerate() {
            let is_wanted = index < kernel.attribute_count();
            // SAFETY: the caller's promise.
            match unsafe { self.api.take(scalar, word, is_wanted) } {
                Ok(value) if is_wanted => attributes.push(value),
                other => taken = taken.and(other.map(drop)),
            }
        }
        taken?;
        if self.eager.may_have_tangents() {
            refuse_tangents.call::<()>(())?;
        }
        let outputs = Scratch::with(|scratch| self.call(&inputs, &attributes, scratch))?;
        for (word, output) in stack.iter_mut().zip(outputs) {
            *word = output.into_handle().0.expose_provenance() as u64;
        }
        Ok(())
    }

    fn call(
        &self,
        inputs: &[Owned<'_>],
        attributes: &[Value],
        scratch: &Scratch,
    ) -> Result<Few<Owned<'_>>> {
        let (Operator { kernel, rule, .. }, handles) = (&self.operator, &self.eager.handles);
        let (mut tensors, mut copies) = (Few::<&TensorRef>::new(), Vec::new());
        for input in inputs {
            tensors.push(input.describe(scratch)?);
        }
        let empty = |spec: Spec<'_>| handles.empty(spec.dtype, spec.sizes.unwrap_or_default());
        let mut outputs = Few::new();
        rule.for_each_output(&tensors, |output| empty(output).map(|it| outputs.push(it)))?;
        for (position, &tensor) in tensors.iter().enumerate().filter(|(_, it)| !fits_an_op(it)) {
            let copy = empty(tensor.into())?;
            copy.copy_from(&inputs[position])?;
            copies.push((position, copy));
        }
        let mut tensors: Few<&TensorRef> = tensors.iter().copied().collect();
        for (position, copy) in &copies {
            tensors[*position] = copy.describe(scratch)?;
        }
        for output in &outputs {
            tensors.push(output.describe(scratch)?);
        }
        for position in rule.mutated() {
            // SAFETY: we own the handle.
            unsafe { inputs[position].handle.advance_version() };
        }
        kernel.run(&tensors, inputs.len(), attributes, scratch)?;
        drop(tensors);
        for (position, copy) in copies.iter().filter(|(at, _)| rule.mutated().any(|it| it == *at)) {
            inputs[*position].copy_from(copy)?;
        }
        Ok(outputs)
    }
}
