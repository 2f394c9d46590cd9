//! Refuses the special methods that Python would never call.
//!
//! An unknown name between underscores is allowed, since any library may define a protocol.

/// The methods that Python or its standard library calls on an instance, besides the operators.
const CALLED: &str = "abs aenter aexit aiter anext await bool bytes call ceil complex contains copy \
    deepcopy delattr delete delitem dir enter eq exit float floor format fspath ge get getattr \
    getattribute getitem getnewargs getstate gt hash index int invert iter le len length_hint lt ne \
    neg next pos reduce reduce_ex repr reversed round set set_name setattr setitem setstate sizeof \
    str trunc";
/// Each has a reflected form with an `r`, and an in-place one with an `i`.
const OPERATORS: &str =
    "add and divmod floordiv lshift matmul mod mul or pow rshift sub truediv xor";

fn word_of(name: &str) -> Option<&str> {
    name.strip_prefix("__")?.strip_suffix("__")
}

/// Whether Python would call a method of this name, if it were a member.
pub fn is_called_by_python(name: &str) -> bool {
    let is_in = |list: &str, word: &str| list.split_whitespace().any(|known| known == word);
    word_of(name).is_some_and(|word| {
        let plain = word.strip_prefix(['r', 'i']).unwrap_or(word);
        is_in(CALLED, word) || is_in(OPERATORS, word) || is_in(OPERATORS, plain)
    })
}

/// What decides whether a special method is called.
pub struct Surroundings<'a> {
    pub has_constructor: bool,
    pub allows_subclasses: bool,
    /// The names of all members.
    pub names: &'a [&'a str],
}

/// Why the member `name` would be ignored, and what to write instead.
pub fn why_ignored(name: &str, has_self: bool, class: &Surroundings<'_>) -> Option<&'static str> {
    let has = |name| class.names.contains(&name);
    let reduces_itself = has("__reduce__") || has("__reduce_ex__");
    Some(match word_of(name)? {
        "del" | "dealloc" => "implement `Drop`",
        "new" if class.has_constructor => "the `#[new]` function takes its place",
        "init" if class.allows_subclasses => "the `#[new]` function takes its place",
        "init_subclass" if !class.allows_subclasses => "the class has no subclasses",
        "init_subclass" | "class_getitem" | "subclasshook" if has_self => {
            "it is called on the class, so it takes no `self`"
        }
        "prepare" | "slots" | "metaclass" => "it has a meaning only in a `class` statement",
        "traverse" | "clear" => "use `#[class(gc)]` and `#[derive(Traverse)]`",
        "getbuffer" | "releasebuffer" => "return a `Tensor`, which exports a buffer",
        "richcmp" | "cmp" => "define `__eq__`, `__lt__` and the others one by one",
        "concat" | "inplace_concat" => "define `__add__` or `__iadd__`",
        "repeat" | "inplace_repeat" => "define `__mul__` or `__imul__`",
        "nonzero" => "define `__bool__`",
        "div" | "rdiv" | "idiv" => "define `__truediv__` or its kin",
        "unicode" => "define `__str__`",
        "long" => "define `__int__`",
        "getslice" | "setslice" | "delslice" => "`__getitem__` and its kin get the slice",
        "getinitargs" | "getnewargs_ex" if !reduces_itself => "define `__getnewargs__`",
        "setstate" if !has("__getstate__") && !reduces_itself => "there is no `__getstate__`",
        "getstate" | "setstate" if !has_self => "it must take `self`",
        _ => return None,
    })
}
