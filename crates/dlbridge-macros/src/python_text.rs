//! What Python shows of a Rust item: names, defaults and docs.

use proc_macro2::TokenStream;
use quote::quote;
use syn::{Attribute, Expr, Lit, Meta, UnOp};

const KEYWORDS: &str = "False None True and as assert async await break class continue def del \
    elif else except finally for from global if import in is lambda nonlocal not or pass raise \
    return try while with yield";

pub fn is_keyword(name: &str) -> bool {
    KEYWORDS.split_whitespace().any(|keyword| keyword == name)
}

pub fn is_identifier(name: &str) -> bool {
    let is_word = |c: char| c == '_' || c.is_alphanumeric();
    name.starts_with(|c: char| !c.is_numeric()) && name.chars().all(is_word) && !is_keyword(name)
}

/// A default as Python would write it, if it is a literal.
pub fn literal(expr: &Expr) -> Option<String> {
    match expr {
        Expr::Lit(literal) => match &literal.lit {
            Lit::Bool(value) => Some(if value.value { "True" } else { "False" }.into()),
            Lit::Int(value) => Some(value.base10_digits().into()),
            Lit::Float(value) => Some(value.base10_digits().into()),
            Lit::Str(text) => Some(string(&text.value())),
            _ => None,
        },
        Expr::Unary(unary) if matches!(unary.op, UnOp::Neg(_)) => {
            Some(format!("-{}", literal(&unary.expr)?))
        }
        Expr::Path(path) if path.path.is_ident("None") => Some("None".into()),
        Expr::Call(call) if matches!(&*call.func, Expr::Path(f) if f.path.is_ident("Some")) => {
            literal(call.args.first()?)
        }
        Expr::MethodCall(call)
            if ["into", "to_owned", "to_string"].iter().any(|m| call.method == m) =>
        {
            literal(&call.receiver)
        }
        Expr::Group(group) => literal(&group.expr),
        _ => None,
    }
}

/// A Python string literal. All but printable ASCII is escaped, because `inspect` parses signatures
/// as ASCII.
fn string(text: &str) -> String {
    let escape = |c: char| match c {
        '\'' | '\\' => format!("\\{c}"),
        ' '..='~' => c.into(),
        _ => format!("\\U{:08x}", c as u32),
    };
    format!("'{}'", text.chars().map(escape).collect::<String>())
}

/// An expression for the C string of `header` followed by the doc comment.
pub fn docstring(header: &str, attrs: &[Attribute]) -> TokenStream {
    let lines = attrs.iter().filter_map(|attr| match &attr.meta {
        Meta::NameValue(doc) if doc.path.is_ident("doc") => Some(match &doc.value {
            Expr::Lit(syn::ExprLit { lit: Lit::Str(line), .. }) => {
                let line = line.value().replace('\0', "");
                let line = line.strip_prefix(' ').unwrap_or(&line);
                quote!(#line)
            }
            computed => quote!(#computed),
        }),
        _ => None,
    });
    let separators = std::iter::once("").chain(std::iter::repeat("\n"));
    let pieces = separators.zip(lines).map(|(separator, line)| quote!(#separator, #line,));
    quote!(::dlbridge::__private::c_str(::core::concat!(#header, #(#pieces)* "\0")))
}

/// `HTTPServer` becomes `http_server`.
pub fn snake_case(name: &str) -> String {
    let chars: Vec<char> = name.chars().collect();
    let mut snake = String::new();
    for (index, c) in chars.iter().enumerate() {
        let starts_word = index > 0
            && c.is_uppercase()
            && chars[index - 1] != '_'
            && (!chars[index - 1].is_uppercase()
                || chars.get(index + 1).is_some_and(|c| c.is_lowercase()));
        snake.extend(starts_word.then_some('_'));
        snake.extend(c.to_lowercase());
    }
    snake
}
