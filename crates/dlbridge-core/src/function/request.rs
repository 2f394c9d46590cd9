//! What a caller asks of a callee that is a Python function, or an async one. Others ignore it.

/// The form in which a result is handed over.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ResultForm {
    /// Converted as a whole. Callers that ask for nothing get this.
    Value = 0,
    /// The caller does not look at it.
    Nothing = 1,
    /// Converted to a tensor.
    Tensor = 2,
    /// Unconverted, unless it is a plain scalar or string.
    Unconverted = 3,
    /// Converted as a whole, which is quickest, unless it is of a subclass of a container. It suits
    /// types that read all of their value.
    Plain = 4,
}

impl ResultForm {
    /// The form for a container whose parts have these forms.
    pub(crate) const fn around(mut parts: &[Self]) -> Self {
        while let [first, rest @ ..] = parts {
            if matches!(first, Self::Unconverted | Self::Nothing) {
                return Self::Unconverted;
            }
            parts = rest;
        }
        Self::Plain
    }
}

/// A result's form, and whether the arguments go as builtins. Copies of dlbridge share the bits.
#[repr(transparent)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Request(pub(super) u32);

const FORM: u32 = 0b111;
const BUILTINS: u32 = 0b1000;
const AWAITS: u32 = 0b1_0000;

impl Request {
    /// A request for a result of this form.
    #[inline(always)]
    pub const fn new(form: ResultForm) -> Self {
        Self(form as u32)
    }

    /// The same, with arrays and maps passed as the host's own containers.
    #[inline(always)]
    pub const fn with_builtins(self) -> Self {
        Self(self.0 | BUILTINS)
    }

    /// See [`Request::with_builtins`].
    #[inline(always)]
    pub fn has_builtins(self) -> bool {
        self.0 & BUILTINS != 0
    }

    /// The same, from a caller that can take a future as the result.
    #[inline(always)]
    pub const fn awaiting(self) -> Self {
        Self(self.0 | AWAITS)
    }

    /// See [`Request::awaiting`].
    #[inline(always)]
    pub fn can_await(self) -> bool {
        self.0 & AWAITS != 0
    }

    /// The form of the result.
    #[inline(always)]
    pub fn form(self) -> ResultForm {
        match self.0 & FORM {
            0 => ResultForm::Value,
            1 => ResultForm::Nothing,
            2 => ResultForm::Tensor,
            3 => ResultForm::Unconverted,
            _ => ResultForm::Plain,
        }
    }
}
