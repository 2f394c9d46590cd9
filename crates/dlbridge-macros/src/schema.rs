//! The metadata of an exported function, in the JSON that TVM FFI's tools read.
//!
//! A macro sees only how types are spelled, so a name that it does not know is `Any`.

use syn::{FnArg, GenericArgument, PathArguments, ReturnType, Signature, Type};

use crate::function::{Function, ParamKind};

pub fn metadata(function: &Function, signature: &Signature) -> String {
    let result = match &signature.output {
        ReturnType::Default => node("None"),
        ReturnType::Type(_, result) => of_type(result),
    };
    let params = signature.inputs.iter().filter_map(|input| match input {
        FnArg::Typed(param) => Some(of_type(&param.ty)),
        FnArg::Receiver(_) => None,
    });
    let schema = if function.params.iter().any(|param| matches!(param.kind, ParamKind::Rest)) {
        node("ffi.Function")
    } else {
        generic("ffi.Function", std::iter::once(result).chain(params))
    };
    let (schema, signature) = (quoted(&schema), quoted(&function.text_signature()));
    format!(r#"{{"type_schema":{schema},"signature":{signature}}}"#)
}

fn of_type(written: &Type) -> String {
    let segment = match written {
        Type::Reference(reference) => return of_type(&reference.elem),
        Type::Group(group) => return of_type(&group.elem),
        Type::Tuple(tuple) if tuple.elems.is_empty() => return node("None"),
        Type::Tuple(tuple) => return generic("Tuple", tuple.elems.iter().map(of_type)),
        Type::Path(path) => path.path.segments.last(),
        _ => None,
    };
    let Some(segment) = segment else { return node("Any") };
    let first = match &segment.arguments {
        PathArguments::AngleBracketed(list) => list.args.iter().find_map(|it| match it {
            GenericArgument::Type(inner) => Some(of_type(inner)),
            _ => None,
        }),
        _ => None,
    };
    match (segment.ident.to_string().as_str(), first) {
        ("Result", Some(inner)) => inner,
        ("Option", Some(inner)) => generic("Optional", [inner]),
        ("Vec", Some(inner)) => generic("ffi.Array", [inner]),
        (name, _) => node(match name {
            "bool" => "bool",
            "i8" | "i16" | "i32" | "i64" | "i128" | "isize" => "int",
            "u8" | "u16" | "u32" | "u64" | "u128" | "usize" => "int",
            "f32" | "f64" => "float",
            "str" | "String" => "ffi.String",
            "Bytes" => "ffi.Bytes",
            "DataType" => "DataType",
            "Device" => "Device",
            "Function" => "ffi.Function",
            "Tensor" | "TensorRef" | "TensorView" | "TensorMut" | "Converted" => "ffi.Tensor",
            _ => "Any",
        }),
    }
}

fn node(name: &str) -> String {
    format!(r#"{{"type":"{name}"}}"#)
}

fn generic(name: &str, arguments: impl IntoIterator<Item = String>) -> String {
    let arguments: Vec<_> = arguments.into_iter().collect();
    format!(r#"{{"type":"{name}","args":[{}]}}"#, arguments.join(","))
}

/// Neither a schema nor a signature holds control characters.
fn quoted(text: &str) -> String {
    format!("\"{}\"", text.replace('\\', r"\\").replace('"', r#"\""#))
}
