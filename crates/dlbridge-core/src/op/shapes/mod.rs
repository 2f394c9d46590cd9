//! The shapes and dtypes of an op's outputs, as they follow from its function's signature.
//!
//! Every framework asks this one rule: its tracers through Python, and its eager calls directly.

mod declared;

use std::fmt;

use smallvec::SmallVec;

use crate::convert::one_of;
use crate::{DataType, Error, Result, TensorRef};

/// The sizes of a tensor. A negative one stands for a size that is symbolic or not known yet. It
/// agrees with any other and is passed on as it is, and the function checks it when it runs.
pub type Sizes = SmallVec<[i64; 6]>;

/// What is known of an input or an output.
#[derive(Clone, Copy)]
pub struct Spec<'a> {
    /// Its dtype.
    pub dtype: DataType,
    /// Its [`Sizes`], unless even its rank is unknown.
    pub sizes: Option<&'a [i64]>,
}

impl<'a> From<&'a TensorRef> for Spec<'a> {
    #[inline]
    fn from(tensor: &'a TensorRef) -> Self {
        Self { dtype: tensor.dtype(), sizes: Some(tensor.sizes()) }
    }
}

/// One item of a `#[shape(…)]`.
#[derive(Clone, Copy, PartialEq)]
enum Axis {
    Any,
    Fixed(i64),
    /// The index of its name in [`ShapeRule::names`].
    Named(usize),
}

struct Pattern {
    /// The items as they were written, such as `(..s, d)`.
    text: String,
    leading: Option<Axis>,
    axes: Vec<Axis>,
}

/// A parameter that takes one tensor.
struct Operand {
    name: &'static str,
    /// Its dtype in each instantiation of the function, or none if any will do.
    dtypes: Vec<DataType>,
    is_converted: bool,
    is_writable: bool,
    has_fixed_rank: bool,
    pattern: Option<Pattern>,
}

/// Maps the inputs of an op to its outputs.
pub struct ShapeRule {
    function: &'static str,
    names: Vec<String>,
    inputs: Vec<Operand>,
    /// Each has a dtype, and a pattern whose names the inputs have too.
    outputs: Vec<Operand>,
    instantiations: usize,
}

/// One axis of an input, or its run of leading axes.
#[derive(Clone, Copy)]
struct Part<'a> {
    input: &'a Operand,
    /// `None` for the leading axes.
    axis: Option<usize>,
    sizes: &'a [i64],
}

/// For each name, the use that says the most about it.
type Bindings<'a> = [Option<Part<'a>>];

impl ShapeRule {
    /// The size of an axis that only an input of unknown rank has.
    pub const UNKNOWN: i64 = -1;

    /// The name of the op's function.
    pub fn name(&self) -> &'static str {
        self.function
    }

    /// How many inputs the op takes.
    #[inline]
    pub fn input_count(&self) -> usize {
        self.inputs.len()
    }

    /// The positions of those that it writes to.
    #[inline]
    pub fn mutated(&self) -> impl Iterator<Item = usize> {
        self.inputs.iter().enumerate().filter(|(_, it)| it.is_writable).map(|(at, _)| at)
    }

    /// Runs `body`, and meanwhile keeps Rust from writing to the other `inputs`.
    #[inline(always)]
    pub fn reserving<R>(
        &self,
        inputs: &[&TensorRef],
        body: impl FnOnce() -> Result<R>,
    ) -> Result<R> {
        let mut borrows = SmallVec::<[_; 6]>::new();
        for (operand, input) in self.inputs.iter().zip(inputs) {
            if !operand.is_writable {
                borrows.push(input.reserve()?);
            }
        }
        body()
    }

    /// Whether each tensor has declared dtypes, all of which pass `test`.
    pub fn takes_only(&self, test: impl Fn(DataType) -> bool) -> bool {
        let passes = |it: &Operand| !it.dtypes.is_empty() && it.dtypes.iter().copied().all(&test);
        self.inputs.iter().chain(&self.outputs).all(passes)
    }

    /// Tells `each` the outputs for `inputs`, or fails in the words that a direct call would use.
    #[inline(always)]
    pub fn for_each_output<'a>(
        &self,
        inputs: &[impl Into<Spec<'a>> + Copy],
        mut each: impl FnMut(Spec<'_>) -> Result<()>,
    ) -> Result<()> {
        if inputs.len() != self.inputs.len() {
            return Err(self.wrong_count(inputs.len()));
        }
        let instantiation = self.instantiation_for(inputs)?;
        let (mut inline, mut heap) = ([None; 6], Vec::new());
        let bindings = inline.get_mut(..self.names.len()).unwrap_or_else(|| {
            heap.resize(self.names.len(), None);
            &mut heap
        });
        for (operand, &input) in self.inputs.iter().zip(inputs) {
            if let (Some(pattern), Some(sizes)) = (&operand.pattern, input.into().sizes) {
                self.bind(operand, pattern, sizes, bindings)?;
            }
        }
        let mut room = Sizes::new();
        for output in &self.outputs {
            let sizes = output.pattern.as_ref().and_then(|it| it.sizes(bindings, &mut room));
            each(Spec { dtype: output.dtypes[instantiation], sizes })?;
        }
        Ok(())
    }

    /// If all that the function writes has one named run of leading axes: for each input with that
    /// run, the number of its other axes.
    pub fn batch_axes(&self) -> Option<Vec<Option<usize>>> {
        let run_of = |operand: &Operand| operand.pattern.as_ref()?.leading;
        let operands = || self.inputs.iter().chain(&self.outputs);
        let run = run_of(operands().find(|it| it.is_writable)?).filter(|run| *run != Axis::Any);
        let has_run = |operand: &Operand| run.is_some() && run_of(operand) == run;
        let suits = |it: &Operand| if has_run(it) { !it.has_fixed_rank } else { !it.is_writable };
        let other_axes =
            |it: &Operand| Some(it.pattern.as_ref().filter(|_| has_run(it))?.axes.len());
        operands().all(suits).then(|| self.inputs.iter().map(other_axes).collect())
    }

    /// The last one that suits the views, and if possible spares each `Converted` its conversion.
    #[inline(always)]
    fn instantiation_for<'a>(&self, inputs: &[impl Into<Spec<'a>> + Copy]) -> Result<usize> {
        let mut converting = None;
        for at in (0..self.instantiations).rev() {
            let (mut suits, mut is_exact) = (true, true);
            for (operand, &input) in self.inputs.iter().zip(inputs) {
                let has_dtype = operand.has(at, input.into().dtype);
                suits &= has_dtype || operand.is_converted;
                is_exact &= has_dtype;
            }
            if is_exact {
                return Ok(at);
            }
            converting = converting.or(suits.then_some(at));
        }
        converting.ok_or_else(|| {
            self.wrong_dtype(&inputs.iter().map(|&it| it.into()).collect::<Vec<_>>())
        })
    }

    #[inline]
    fn bind<'a>(
        &self,
        input: &'a Operand,
        pattern: &Pattern,
        sizes: &'a [i64],
        bindings: &mut Bindings<'a>,
    ) -> Result<()> {
        let surplus = sizes.len().checked_sub(pattern.axes.len());
        let Some(surplus) = surplus.filter(|&count| count == 0 || pattern.leading.is_some()) else {
            return Err(self.wrong_rank(input, pattern, sizes));
        };
        if let Some(rule) = pattern.leading {
            self.bind_part(rule, Part { input, axis: None, sizes: &sizes[..surplus] }, bindings)?;
        }
        for (axis, &rule) in (surplus..).zip(&pattern.axes) {
            let part = Part { input, axis: Some(axis), sizes: &sizes[axis..=axis] };
            self.bind_part(rule, part, bindings)?;
        }
        Ok(())
    }

    #[inline(always)]
    fn bind_part<'a>(&self, rule: Axis, part: Part<'a>, bindings: &mut Bindings<'a>) -> Result<()> {
        match rule {
            Axis::Fixed(size) if !part.may_be(&[size]) => {
                return Err(self.wrong_size(part, format_args!("must be {size}")));
            }
            Axis::Named(name) => match bindings[name] {
                Some(first) if !part.may_be(first.sizes) => {
                    return Err(self.disagreement(part, name, first));
                }
                Some(first) if first.unknown_sizes() <= part.unknown_sizes() => {}
                _ => bindings[name] = Some(part),
            },
            _ => {}
        }
        Ok(())
    }

    #[cold]
    fn wrong_count(&self, given: usize) -> Error {
        let names: Vec<_> = self.inputs.iter().map(|input| input.name).collect();
        let (function, count, names) = (self.function, names.len(), names.join(", "));
        let s = if count == 1 { "" } else { "s" };
        Error::type_error(format!(
            "{function}() as an op takes {count} input{s} ({names}) and allocates any outputs, \
             but got {given}"
        ))
    }

    /// Blames the first view that leaves no instantiation.
    #[cold]
    fn wrong_dtype(&self, inputs: &[Spec<'_>]) -> Error {
        let mut possible: Vec<_> = (0..self.instantiations).collect();
        let (mut decided_by, mut problem) = (None, String::new());
        let views = self.inputs.iter().zip(inputs).filter(|(operand, _)| !operand.is_converted);
        for (operand, &Spec { dtype, .. }) in views {
            if !possible.iter().any(|&at| operand.has(at, dtype)) {
                let wanted = match decided_by.filter(|_| operand.dtypes.contains(&dtype)) {
                    Some(other) => {
                        let left = one_of(possible.iter().map(|&at| operand.dtypes[at]));
                        format!("{left}, to match '{other}'")
                    }
                    None => one_of(operand.dtypes.iter().copied()),
                };
                problem = format!("'{}' must be a tensor of {wanted}, got {dtype}", operand.name);
                break;
            }
            let before = possible.len();
            possible.retain(|&at| operand.has(at, dtype));
            decided_by = decided_by.or((possible.len() < before).then_some(operand.name));
        }
        Error::type_error(format!("{}(): argument {problem}; convert it first", self.function))
    }

    #[cold]
    fn wrong_rank(&self, input: &Operand, pattern: &Pattern, sizes: &[i64]) -> Error {
        let (function, name, wanted) = (self.function, input.name, &pattern.text);
        let got = Part { input, axis: None, sizes }.value();
        Error::type_error(format!(
            "{function}(): argument '{name}' must have the shape {wanted}, got {got}"
        ))
    }

    #[cold]
    fn disagreement(&self, part: Part<'_>, name: usize, first: Part<'_>) -> Error {
        let (name, size, place) = (&self.names[name], first.value(), first.name());
        self.wrong_size(part, format_args!("{name} is {size} ({place})"))
    }

    #[cold]
    fn wrong_size(&self, part: Part<'_>, objection: fmt::Arguments<'_>) -> Error {
        let (function, place, size) = (self.function, part.name(), part.value());
        Error::value_error(format!("{function}(): {place} is {size}, but {objection}"))
    }
}

impl Operand {
    #[inline(always)]
    fn has(&self, instantiation: usize, dtype: DataType) -> bool {
        self.dtypes.get(instantiation).is_none_or(|&own| own == dtype)
    }
}

impl Pattern {
    /// `None` if it has the leading axes of an input whose rank is unknown.
    #[inline(always)]
    fn sizes<'r>(&self, bindings: &Bindings<'_>, room: &'r mut Sizes) -> Option<&'r [i64]> {
        room.clear();
        if let Some(Axis::Named(run)) = self.leading {
            bindings[run]?.sizes.iter().for_each(|&size| room.push(size));
        }
        for &axis in &self.axes {
            room.push(match axis {
                Axis::Fixed(size) => size,
                Axis::Named(name) => bindings[name].map_or(ShapeRule::UNKNOWN, |it| it.sizes[0]),
                Axis::Any => ShapeRule::UNKNOWN,
            });
        }
        Some(room)
    }
}

impl Part<'_> {
    #[inline(always)]
    fn may_be(&self, sizes: &[i64]) -> bool {
        let agree = |(&a, &b): (&i64, &i64)| a == b || a < 0 || b < 0;
        self.sizes.len() == sizes.len() && self.sizes.iter().zip(sizes).all(agree)
    }

    #[inline(always)]
    fn unknown_sizes(&self) -> usize {
        self.sizes.iter().filter(|&&size| size < 0).count()
    }

    fn name(&self) -> String {
        let has_more_axes = self.input.pattern.as_ref().is_some_and(|it| !it.axes.is_empty());
        let what = match self.axis {
            Some(axis) => format!("axis {axis}"),
            None => if has_more_axes { "the leading shape" } else { "the shape" }.into(),
        };
        format!("{what} of '{}'", self.input.name)
    }

    fn value(&self) -> String {
        let text = |&size: &i64| if size < 0 { "?".into() } else { size.to_string() };
        let sizes = self.sizes.iter().map(text).collect::<Vec<_>>().join(", ");
        if self.axis.is_some() { sizes } else { format!("[{sizes}]") }
    }
}
