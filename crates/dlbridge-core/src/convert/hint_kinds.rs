//! The one table of the types that hints can name, with their spelling in each tool.
//!
//! Stub writers of any release read the names, so a name never changes its meaning. A tool takes a
//! name that it does not know for "any value".

/// One kind of [`Hint`](crate::Hint).
///
/// In an annotation, a word with a dot is a name to import, and braces stand for the hint's parts.
/// None names the `dlbridge` package, since an extension is used without it.
/// An empty annotation means that the stub writer has code for the kind.
#[derive(Debug)]
pub struct HintKind {
    /// What an encoded hint starts with.
    pub name: &'static str,
    /// Its names in the type schemas of TVM FFI. dlbridge writes the first.
    pub tvm_names: &'static [&'static str],
    /// Python's annotation of a result.
    pub result: &'static str,
    /// Python's annotation of a parameter, if that accepts more.
    pub parameter: Option<&'static str>,
    /// Python's annotation of a loaded library's result, if that differs.
    pub library_result: Option<&'static str>,
}

/// How the words in the tensor hint of a `Converted` start. Every release has these.
pub const CONVERTED: &str = "converted to ";

macro_rules! kinds {
    ($($NAME:ident $name:literal $tvm_names:tt $result:literal $(, $field:ident: $text:literal)*;)*) => {
        $(#[doc = concat!("`", $name, "`")]
        #[allow(clippy::needless_update)]
        pub static $NAME: HintKind = HintKind {
            $($field: Some($text),)*
            ..HintKind { name: $name, tvm_names: &$tvm_names, result: $result, parameter: None, library_result: None }
        };)*

        /// Every kind.
        pub static ALL: &[&HintKind] = &[$(&$NAME),*];
    };
}

kinds! {
    ANY "any" [] "";
    OPAQUE "opaque" [] "typing.Any", parameter: "builtins.object";
    NONE "none" ["None"] "None", parameter: "builtins.object";
    BOOL "bool" ["bool"] "builtins.bool";
    INT "int" ["int"] "builtins.int", parameter: "typing.SupportsIndex";
    FLOAT "float" ["float"] "builtins.float", parameter: "typing.SupportsFloat";
    STR "str" ["ffi.String", "std::string", "const char*"] "builtins.str";
    BYTES "bytes" ["ffi.Bytes", "TVMFFIByteArray*"] "builtins.bytes",
        parameter: "builtins.bytes | builtins.bytearray";
    PATH "path" [] "pathlib.Path",
        parameter: "builtins.str | builtins.bytes | os.PathLike[typing.Any]",
        library_result: "builtins.str";
    DURATION "duration" [] "datetime.timedelta",
        parameter: "datetime.timedelta | typing.SupportsFloat",
        library_result: "builtins.float";
    DTYPE "dtype" ["DataType"] r#"typing.Annotated[typing.Any, "DataType"]"#,
        parameter: r#"typing.Annotated[typing.Any, "dtype"]"#;
    DEVICE "device" ["Device"] r#"typing.Annotated[typing.Any, "Device"]"#,
        parameter: r#"typing.Annotated[typing.Any, "device"]"#;
    POINTER "pointer" ["void*"] "ctypes.c_void_p";
    SHAPE "shape" ["ffi.Shape"] "builtins.tuple[builtins.int, ...]",
        parameter: "collections.abc.Sequence[typing.SupportsIndex]";
    CALLABLE "callable" ["ffi.Function"] "collections.abc.Callable[..., typing.Any]";
    SHARED_ARRAY "Array" [] "collections.abc.Sequence[typing.Any]";
    SHARED_LIST "List" [] "collections.abc.MutableSequence[typing.Any]";
    SHARED_MAP "Map" [] "collections.abc.Mapping[typing.Any, typing.Any]";
    SHARED_DICT "Dict" [] "collections.abc.MutableMapping[typing.Any, typing.Any]";
    OPTIONAL "optional" ["Optional"] "{0} | None";
    LIST "list" ["ffi.Array"] "builtins.list[{0}]",
        parameter: "collections.abc.Sequence[{0}]",
        library_result: "collections.abc.Sequence[{0}]";
    SET "set" [] "builtins.set[{0}]",
        parameter: "collections.abc.Set[{0}] | collections.abc.Sequence[{0}]",
        library_result: "collections.abc.Sequence[{0}]";
    ITERATOR "iterator" [] "collections.abc.Iterator[{0}]", parameter: "collections.abc.Iterable[{0}]";
    ASYNC_ITERATOR "async_iterator" [] "collections.abc.AsyncIterator[{0}]",
        parameter: "collections.abc.AsyncIterable[{0}] | collections.abc.Iterable[{0}]";
    COROUTINE "coroutine" [] "collections.abc.Coroutine[typing.Any, typing.Any, {0}]";
    TUPLE "tuple" ["Tuple"] "builtins.tuple[{all}]",
        library_result: "collections.abc.Sequence[typing.Any]";
    DICT "dict" ["ffi.Map"] "builtins.dict[{0}, {1}]",
        parameter: "collections.abc.Mapping[{0}, {1}]",
        library_result: "collections.abc.Mapping[{0}, {1}]";
    TENSOR "tensor" ["ffi.Tensor", "DLTensor*"] "";
    CLASS "class" [] "";
    CHOICE "choice" [] "";
    TAGGED "tagged" [] "";
    UNTAGGED "untagged" [] "";
    RECORD "record" [] "", library_result: "collections.abc.Mapping[builtins.str, typing.Any]";
    FIELD "field" [] "";
}
