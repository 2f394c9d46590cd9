//! Finds the objects that an instance alone keeps alive, for the host's garbage collector.

use std::collections::HashMap;

use super::Unpacked;
use crate::Value;
use crate::object::Object;

/// How any copy of dlbridge reaches into an instance of a class that has the option `gc`.
#[repr(C)]
pub(crate) struct Contents {
    /// Shows what the struct holds, unless it is in use. The thread must have the GIL.
    pub show: extern "C" fn(&Object, &mut Visitor<'_>),
    /// Drops the struct, unless it is in use.
    pub clear: extern "C" fn(&Object),
}

/// What a struct shows its values to.
#[repr(C)]
pub struct Visitor<'a> {
    /// Only the copy that made the visitor knows this vector's layout, and `note` is that copy's.
    shown: &'a mut Vec<Value>,
    note: extern "C" fn(&mut Vec<Value>, &Object),
    met_destructor: bool,
}

impl Visitor<'_> {
    /// Counts one reference to `object`.
    pub(crate) fn visit(&mut self, object: &Object) {
        (self.note)(self.shown, object);
    }

    /// Says that the struct has a destructor, which may use what it shows.
    pub fn note_destructor(&mut self) {
        self.met_destructor = true;
    }
}

/// What would be freed with an instance.
#[derive(Default)]
pub struct Holdings {
    /// The objects that hold no other native ones, such as functions and tensors.
    pub leaves: Vec<Value>,
    /// Whether a user's destructor may use them.
    pub has_destructor: bool,
}

/// Counts references, until it has met all that an object has.
#[derive(Default)]
struct Census {
    met: HashMap<usize, usize>,
    /// The objects that nothing outside the instance refers to, and that are yet to be opened.
    owned: Vec<Value>,
}

/// Clones of the references that `instance` shows, and whether it has a destructor.
fn open(instance: &Object) -> (Vec<Value>, bool) {
    extern "C" fn note(shown: &mut Vec<Value>, object: &Object) {
        shown.push(object.clone().into());
    }
    let mut shown = Vec::new();
    let mut visitor = Visitor { shown: &mut shown, note, met_destructor: false };
    instance.instance_contents().inspect(|contents| (contents.show)(instance, &mut visitor));
    let has_destructor = visitor.met_destructor;
    (shown, has_destructor)
}

impl Census {
    /// Counts one reference to `object`, and the clone of it that the caller keeps.
    fn count(&mut self, object: &Object) {
        let is_owned = object.has_only(2) || {
            let met = self.met.entry(object.as_raw().addr()).or_default();
            *met += 2;
            object.has_only(*met)
        };
        // What another library's object holds is unknown.
        if is_owned && object.is_ours() {
            self.owned.push(object.clone().into());
        }
    }
}

impl Holdings {
    /// The holdings of `instance`. The thread must have the GIL.
    ///
    /// An object that has a reference from anywhere else is left out, with all that it holds. So is
    /// a struct with a destructor, unless `can_run_destructors`. No thread can reach the rest
    /// without the GIL, so until that is released the result can only grow.
    pub fn of(instance: &Object, can_run_destructors: bool) -> Self {
        let (mut census, mut holdings) = (Census::default(), Self::default());
        // Clones count as references for as long as they are kept.
        let mut clones = Vec::new();
        census.owned.push(instance.clone().into());
        while let Some(value) = census.owned.pop() {
            let elements = match value.unpack() {
                Unpacked::Array(array) => array.to_vec(),
                Unpacked::List(list) => list.to_vec(),
                Unpacked::Map(map) => map.entries().into_iter().flat_map(<[_; 2]>::from).collect(),
                Unpacked::Object(instance) => {
                    let (shown, has_destructor) = open(instance);
                    if has_destructor && !can_run_destructors {
                        continue;
                    }
                    holdings.has_destructor |= has_destructor;
                    shown
                }
                _ => {
                    holdings.leaves.push(value);
                    continue;
                }
            };
            elements.iter().filter_map(|it| it.as_object()).for_each(|it| census.count(it));
            clones.push(elements);
        }
        holdings
    }
}

/// Drops the struct in `instance`, which is garbage, unless it is in use. Any later use is an error.
pub fn clear_instance(instance: &Object) {
    instance.instance_contents().inspect(|contents| (contents.clear)(instance));
}
