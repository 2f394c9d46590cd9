//! `dlbridge.Moved`. Its value waits in a list, from which exactly one callee can pop it.

use dlbridge_core::for_python::Object;
use dlbridge_core::{Error, List, Result, Value};

use super::{Definition, wrapped};
use crate::convert::Frame;
use crate::cpython::OrError;
use crate::wrapper::{self, Behaviour};
use crate::{Obj, TypeObj, tensor};

pub(super) fn define<'py>(base: &TypeObj<'py>) -> Result<TypeObj<'py>> {
    let doc = c"A value on its way to one callee; see move().";
    let class = Definition::new(base, c"dlbridge.Moved", doc, Behaviour::None)?;
    class.constructor(|class, arguments| {
        let [object] = arguments.without_first().exactly()?;
        new(class.cast().or_error(class.py())?, object)
    })?;
    Ok(class.finish())
}

fn new<'py>(class: &TypeObj<'py>, object: &Obj<'py>) -> Result<Obj<'py>> {
    let (py, holder) = (object.py(), List::new());
    Frame::with(py, |frame| {
        let value = frame.read::<Value>(object);
        holder.push(value.map_err(|mismatch| mismatch.about("move(): argument 'value'"))?)?;
        wrapper::wrap_as(class, holder.into(), frame.tensor_class())
    })
}

/// Takes the value out of `moved`, as if its object had been passed to the call of `frame`.
pub(crate) fn take(moved: &Obj<'_>, frame: &Frame<'_>) -> Result<Value> {
    let value = wrapped::<List>(moved)?.pop();
    let value = value.ok_or_else(|| Error::value_error("the value has already been moved"))?;
    if value.as_object().is_some_and(Object::drop_may_block) {
        frame.guard_moved(&value);
    }
    frame.note_tensor_class(wrapper::tensor_class_of(moved));
    frame.lose_count();
    tensor::order_before_call(value, frame).map_err(|mismatch| mismatch.about("a moved tensor"))
}
