//! Reads a [`ShapeRule`] from a function's hints, or says why they do not determine one.

use super::{Axis, Operand, Pattern, ShapeRule};
use crate::convert::hint_kinds as kinds;
use crate::{Error, Result, Value, ValueRef};

/// A parameter as the function's signature spells it, such as `x` or `*rest`, and its hint.
pub type Parameter<'a> = (&'static str, &'a ValueRef);

impl ShapeRule {
    /// The rule of the function called `function`, as an op that `mutates` the inputs at those
    /// positions. Its other writable tensors are the outputs.
    pub fn new<'a>(
        function: &'static str,
        parameters: impl Iterator<Item = Parameter<'a>>,
        mutates: &[usize],
    ) -> Result<Self> {
        let (names, inputs, outputs) = Default::default();
        let mut rule = Self { function, names, inputs, outputs, instantiations: 1 };
        let operands = rule.read_operands(parameters, mutates)?;
        rule.instantiations = operands.iter().fold(1, |most, it| most.max(it.dtypes.len()));
        for (position, operand) in operands.into_iter().enumerate() {
            if operand.is_writable && !mutates.contains(&position) {
                rule.outputs.push(operand);
            } else if let Some(Operand { name, .. }) = rule.outputs.first() {
                return Err(rule.undetermined(format!(
                    "it writes '{name}', which comes before the input '{}' and is not in `mutates`",
                    operand.name
                )));
            } else {
                rule.inputs.push(Operand { is_writable: mutates.contains(&position), ..operand });
            }
        }
        if rule.inputs.is_empty() {
            return Err(
                rule.undetermined("its parameters do not start with an input tensor".into())
            );
        }
        if rule.outputs.is_empty() && mutates.is_empty() {
            return Err(rule.undetermined("it takes no `TensorMut` to fill".into()));
        }
        match rule.outputs.iter().find_map(|output| rule.what_is_open(output)) {
            Some(reason) => Err(rule.undetermined(reason)),
            None => Ok(rule),
        }
    }

    /// The tensors that an op passes by position. Whatever follows them is left to attributes.
    fn read_operands<'a>(
        &mut self,
        parameters: impl Iterator<Item = Parameter<'a>>,
        mutates: &[usize],
    ) -> Result<Vec<Operand>> {
        let (mut operands, mut first_other) = (Vec::new(), None);
        for (name, hint) in parameters {
            let mut parts: Vec<Value> = hint.get()?;
            let is_optional = is_kind(&parts, kinds::OPTIONAL.name);
            if is_optional && let Some(inner) = parts.get(1) {
                parts = inner.get()?;
            }
            if !is_kind(&parts, kinds::TENSOR.name) {
                first_other = first_other.or(Some(name));
                continue;
            }
            let operand = self.read_operand(name, &parts[1..])?;
            let is_output = operand.is_writable && !mutates.contains(&operands.len());
            match first_other {
                // The function can do without this output, and the op cannot make it.
                None if is_optional && is_output && operand.pattern.is_none() => {
                    first_other = Some(name);
                }
                None => operands.push(operand),
                Some(_) if is_optional => {}
                Some(other) => {
                    return Err(self.undetermined(format!(
                        "'{other}' is not one tensor, and comes before the tensor '{name}'"
                    )));
                }
            }
        }
        Ok(operands)
    }

    /// `parts` are those that `convert/tensor_hint.rs` describes.
    fn read_operand(&mut self, name: &'static str, parts: &[Value]) -> Result<Operand> {
        let words: String = parts.first().map(|words| words.get()).transpose()?.unwrap_or_default();
        let mut operand = Operand {
            name,
            dtypes: Vec::new(),
            is_converted: words.starts_with(kinds::CONVERTED),
            is_writable: false,
            has_fixed_rank: words.split(' ').any(|word| word.ends_with("-d")),
            pattern: None,
        };
        for list in parts.iter().skip(1) {
            let list: Vec<String> = list.get()?;
            match list.split_first().map(|(key, items)| (key.as_str(), items)) {
                Some(("dtypes", names)) => {
                    operand.dtypes = names.iter().map(|it| it.parse()).collect::<Result<_>>()?;
                }
                Some(("shape", items)) => operand.pattern = Some(self.read_pattern(items)),
                Some(("writable", _)) => operand.is_writable = true,
                _ => {}
            }
        }
        Ok(operand)
    }

    fn read_pattern(&mut self, items: &[String]) -> Pattern {
        let run = items.first().and_then(|item| item.strip_prefix(".."));
        Pattern {
            text: format!("({})", items.join(", ")),
            leading: run.map(|name| self.read_axis(name)),
            axes: items.iter().skip(run.iter().len()).map(|item| self.read_axis(item)).collect(),
        }
    }

    fn read_axis(&mut self, item: &str) -> Axis {
        if let Ok(size) = item.parse() {
            return Axis::Fixed(size);
        }
        if matches!(item, "" | "_") {
            return Axis::Any;
        }
        Axis::Named(self.names.iter().position(|name| name == item).unwrap_or_else(|| {
            self.names.push(item.into());
            self.names.len() - 1
        }))
    }

    /// What the inputs do not tell about `output`.
    fn what_is_open(&self, output: &Operand) -> Option<String> {
        let name = output.name;
        let Some(pattern) = &output.pattern else {
            return Some(format!("the output '{name}' has no `#[shape(…)]`"));
        };
        let given = || self.inputs.iter().flat_map(|it| &it.pattern).flat_map(Pattern::items);
        for item in pattern.items() {
            match item {
                Axis::Any => {
                    return Some(format!("the output '{name}' has an axis without a name"));
                }
                Axis::Named(index) if !given().any(|other| other == item) => {
                    let axis = &self.names[index];
                    return Some(format!("no input has the axis {axis} of the output '{name}'"));
                }
                _ => {}
            }
        }
        let same_inputs = |a, b| self.inputs.iter().all(|it| it.dtypes.get(a) == it.dtypes.get(b));
        let conflict = |a, b| output.dtypes[a] != output.dtypes[b] && same_inputs(a, b);
        let is_open = output.dtypes.len() != self.instantiations
            || (0..self.instantiations).any(|a| (0..a).any(|b| conflict(a, b)));
        is_open.then(|| format!("no input decides the dtype of the output '{name}'"))
    }

    fn undetermined(&self, reason: String) -> Error {
        Error::type_error(format!(
            "op(): the signature of {}() does not determine its outputs, because {reason}; pass \
             `out`, or declare its inputs and then its outputs with `#[shape(…)]`",
            self.function
        ))
    }
}

impl Pattern {
    fn items(&self) -> impl Iterator<Item = Axis> {
        self.leading.iter().chain(&self.axes).copied()
    }
}

fn is_kind(hint: &[Value], kind: &str) -> bool {
    hint.first().is_some_and(|name| name.get::<String>().is_ok_and(|name| name == kind))
}
