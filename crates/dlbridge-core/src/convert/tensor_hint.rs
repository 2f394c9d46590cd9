//! What a hint says of a tensor: to people in words, and to programs in lists.

use crate::{Array, DataType, Result, Value};

/// The description of a tensor parameter or result.
#[derive(Clone, Debug, Default)]
pub(super) struct TensorHint {
    /// The words before the dtype, such as "writable 2-d ".
    pub adjectives: String,
    /// One for each instantiation of the function, or none if any dtype will do.
    pub dtypes: Vec<DataType>,
    /// The words after "tensor", such as " on a CUDA device".
    pub place: &'static str,
    pub writable: bool,
    /// The items of `#[shape(…)]`, as they were written.
    pub shape: Option<&'static [&'static str]>,
}

/// "float32", "float32 or float64", or "int8, float32 or float64". Repeats are left out.
pub(crate) fn one_of(dtypes: impl Iterator<Item = DataType>) -> String {
    let mut names = Vec::new();
    for name in dtypes.map(|dtype| dtype.to_string()) {
        if !names.contains(&name) {
            names.push(name);
        }
    }
    let last = names.pop().unwrap_or_default();
    if names.is_empty() { last } else { format!("{} or {last}", names.join(", ")) }
}

impl TensorHint {
    fn words(&self) -> String {
        let Self { adjectives, place, .. } = self;
        let dtypes = one_of(self.dtypes.iter().copied());
        let space = if dtypes.is_empty() { "" } else { " " };
        let shape = self.shape.map(|items| format!(" of shape ({})", items.join(", ")));
        format!("{adjectives}{dtypes}{space}tensor{}{place}", shape.unwrap_or_default())
    }

    /// The parts of the encoded hint: the words, and then those of these lists that apply.
    ///
    /// | list | says |
    /// | --- | --- |
    /// | `["dtypes", "float32", "float64"]` | the dtype in each instantiation, in one order for all parameters |
    /// | `["shape", "..s", "d", "3", "_"]` | the items of `#[shape(…)]` |
    /// | `["writable"]` | that the function may write to it |
    ///
    /// The stub writers of every release pass over lists of strings, but not over numbers or maps.
    pub fn encode(&self) -> Result<Vec<Value>> {
        let dtypes: Vec<_> = self.dtypes.iter().map(DataType::to_string).collect();
        let dtypes: Vec<_> = dtypes.iter().map(String::as_str).collect();
        let lists = [
            (!dtypes.is_empty()).then_some(("dtypes", &*dtypes)),
            self.shape.map(|items| ("shape", items)),
            self.writable.then_some(("writable", &[])),
        ];
        let mut parts = vec![self.words().as_str().into()];
        for (key, items) in lists.into_iter().flatten() {
            parts.push(Array::new([&key].into_iter().chain(items).copied())?.into());
        }
        Ok(parts)
    }
}
