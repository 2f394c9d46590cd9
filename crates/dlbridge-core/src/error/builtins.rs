//! Python's builtin exceptions, so that an error knows its bases in a process without Python too.

/// Each class that has subclasses, with those.
const SUBCLASSES: &[(&str, &[&str])] = &[
    ("BaseException", &["Exception", "GeneratorExit", "KeyboardInterrupt", "SystemExit"]),
    (
        "Exception",
        &[
            "ArithmeticError",
            "AssertionError",
            "AttributeError",
            "BufferError",
            "EOFError",
            "ImportError",
            "LookupError",
            "MemoryError",
            "NameError",
            "OSError",
            "ReferenceError",
            "RuntimeError",
            "StopAsyncIteration",
            "StopIteration",
            "SyntaxError",
            "SystemError",
            "TypeError",
            "ValueError",
            "Warning",
        ],
    ),
    ("ArithmeticError", &["FloatingPointError", "OverflowError", "ZeroDivisionError"]),
    ("ImportError", &["ModuleNotFoundError"]),
    ("LookupError", &["IndexError", "KeyError"]),
    ("NameError", &["UnboundLocalError"]),
    (
        "OSError",
        &[
            "BlockingIOError",
            "ChildProcessError",
            "ConnectionError",
            "FileExistsError",
            "FileNotFoundError",
            "InterruptedError",
            "IsADirectoryError",
            "NotADirectoryError",
            "PermissionError",
            "ProcessLookupError",
            "TimeoutError",
        ],
    ),
    (
        "ConnectionError",
        &[
            "BrokenPipeError",
            "ConnectionAbortedError",
            "ConnectionRefusedError",
            "ConnectionResetError",
        ],
    ),
    ("RuntimeError", &["NotImplementedError", "RecursionError"]),
    ("SyntaxError", &["IndentationError"]),
    ("IndentationError", &["TabError"]),
    // Its subclasses are left out. They cannot be made from a message, so no Rust error is one.
    ("ValueError", &["UnicodeError"]),
    (
        "Warning",
        &[
            "BytesWarning",
            "DeprecationWarning",
            "EncodingWarning",
            "FutureWarning",
            "ImportWarning",
            "PendingDeprecationWarning",
            "ResourceWarning",
            "RuntimeWarning",
            "SyntaxWarning",
            "UnicodeWarning",
            "UserWarning",
        ],
    ),
];

/// Whether `name` is among `names`. `contains` would do, were it a `const fn`.
pub(super) const fn is_among(name: &str, mut names: &[&str]) -> bool {
    const fn is_same(a: &[u8], b: &[u8]) -> bool {
        match (a, b) {
            ([a, rest_of_a @ ..], [b, rest_of_b @ ..]) => *a == *b && is_same(rest_of_a, rest_of_b),
            _ => a.is_empty() && b.is_empty(),
        }
    }
    while let [first, rest @ ..] = names {
        if is_same(name.as_bytes(), first.as_bytes()) {
            return true;
        }
        names = rest;
    }
    false
}

const fn base_of(name: &str) -> Option<&'static str> {
    let mut rows = SUBCLASSES;
    while let [(base, subclasses), rest @ ..] = rows {
        if is_among(name, subclasses) {
            return Some(base);
        }
        rows = rest;
    }
    None
}

/// Whether `name` is a builtin exception that can be made from a message.
pub const fn is_builtin_exception(name: &str) -> bool {
    is_among(name, &["BaseException"]) || base_of(name).is_some()
}

/// The name that the class called `name` has itself.
pub(super) fn without_alias(name: &str) -> &str {
    if matches!(name, "IOError" | "EnvironmentError") { "OSError" } else { name }
}

/// `name`, and then each of its bases in turn.
pub(super) fn lineage(name: &str) -> impl Iterator<Item = &str> {
    std::iter::successors(Some(name), |name| base_of(name))
}
