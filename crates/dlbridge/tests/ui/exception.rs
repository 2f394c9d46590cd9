use dlbridge::exception;

#[exception(base = "ValueErorr")]
#[derive(Debug, thiserror::Error)]
#[error("")]
struct Misspelt {
    step: u8,
}

#[exception(base = Misspelt)]
#[derive(Debug, thiserror::Error)]
#[error("")]
struct LacksAField;

#[exception(bases = "KeyError")]
struct Reserved<T> {
    args: T,
}

#[exception]
fn function() {}

fn main() {}
