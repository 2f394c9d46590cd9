//! Parses and checks `T in [f32, f64]`, and lists the instantiations that it stands for.

use proc_macro2::{Ident, TokenStream, TokenTree};
use quote::{ToTokens, quote, quote_spanned};
use syn::parse::ParseStream;
use syn::punctuated::Punctuated;
use syn::{GenericParam, Generics, Token, Type};

use crate::function::Function;
use crate::report::Report;

/// The core's `Choice` has a bit for each type.
const MOST_TYPES: usize = 64;

/// A type parameter, and the types that it may be.
pub struct TypeList {
    pub name: Ident,
    pub types: Vec<Type>,
}

impl TypeList {
    /// Parses what follows `name`.
    pub fn parse(name: Ident, input: ParseStream<'_>) -> syn::Result<Self> {
        input.parse::<Token![in]>()?;
        let content;
        syn::bracketed!(content in input);
        let types = Vec::from_iter(Punctuated::<Type, Token![,]>::parse_terminated(&content)?);
        Ok(Self { name, types })
    }

    /// Whether `tokens` name this type parameter.
    pub fn is_in(&self, tokens: &TokenStream) -> bool {
        tokens.clone().into_iter().any(|token| match token {
            TokenTree::Ident(ident) => ident == self.name,
            TokenTree::Group(group) => self.is_in(&group.stream()),
            _ => false,
        })
    }
}

/// Checks that the lists of `function` are those of its type parameters, and puts them in the order
/// of those.
pub fn match_lists(function: &mut Function, generics: &Generics, report: &mut Report) {
    let mut unmatched = std::mem::take(&mut function.lists);
    for generic in &generics.params {
        let name = match generic {
            GenericParam::Type(generic) => &generic.ident,
            GenericParam::Lifetime(_) => continue,
            GenericParam::Const(_) => {
                report.error(generic, "an exported function cannot have a const parameter");
                continue;
            }
        };
        match unmatched.iter().position(|list| list.name == *name) {
            Some(index) => function.lists.push(unmatched.remove(index)),
            None => report.error(
                name,
                format!("list the types that `{name}` may be: `#[export({name} in [f32, f64])]`"),
            ),
        }
    }
    for TypeList { name, types } in &function.lists {
        if !(1..=MOST_TYPES).contains(&types.len()) {
            report.error(name, format!("list from 1 to {MOST_TYPES} types for `{name}`"));
        }
    }
    for TypeList { name, .. } in &unmatched {
        let is_repeated = function.lists.iter().any(|list| list.name == *name);
        let fault = if is_repeated { "has a list already" } else { "is no type parameter here" };
        report.error(name, format!("`{name}` {fault}"));
    }
}

/// Assertions for a constant that some tensor chooses each type, given the `Inferred` of each
/// parameter. Otherwise every call would silently get the last type of the list.
pub fn check_choosers(function: &Function, types: &[Ident]) -> TokenStream {
    let check = |list: &TypeList| {
        let name = &list.name;
        let params = function.params.iter().zip(types);
        let types = params.filter(|(param, _)| list.is_in(&param.written)).map(|(_, it)| it);
        let message = format!(
            "no argument chooses `{name}`; take a view or a `Converted` of it, such as `TensorView<'_, {name}>`"
        );
        let is_chosen = quote!(false #(|| ::dlbridge::__private::has_say(&|| #types.dtype()))*);
        let assertion = quote_spanned!(name.span()=> ::core::assert!(#is_chosen, #message););
        quote!({
            #[allow(unused_imports)]
            use ::dlbridge::__private::Untyped as _;
            #assertion
        })
    };
    function.lists.iter().map(check).collect()
}

/// A function with one type for each of its type parameters.
pub struct Instantiation {
    /// The index of the type in each list.
    pub indices: Vec<usize>,
    /// The path to call.
    pub callee: TokenStream,
    /// `type T = f32;`, for defaults that name `T`.
    pub aliases: TokenStream,
}

/// Every combination of types, with the last list changing fastest. A function that is not generic
/// has one instantiation.
pub fn instantiations(lists: &[TypeList], callee: &TokenStream) -> Vec<Instantiation> {
    let mut combinations = vec![Vec::new()];
    for list in lists {
        let extend =
            |start: Vec<usize>| (0..list.types.len()).map(move |i| [&start[..], &[i]].concat());
        combinations = combinations.into_iter().flat_map(extend).collect();
    }
    let instantiation = |indices: Vec<usize>| {
        let names = lists.iter().map(|list| &list.name);
        let types: Vec<_> = lists.iter().zip(&indices).map(|(list, &i)| &list.types[i]).collect();
        let arguments = (!types.is_empty()).then(|| quote!(::<#(#types),*>));
        let aliases = quote!(#(#[allow(dead_code)] type #names = #types;)*);
        Instantiation { indices, callee: quote!(#callee #arguments), aliases }
    };
    combinations.into_iter().map(instantiation).collect()
}

/// What Python calls the dtype of an element type. An alias is shown as it was written.
pub fn dtype_name(element: &Type) -> String {
    let written = element.to_token_stream().to_string().replace(' ', "");
    let name = match written.rsplit("::").next().unwrap_or_default() {
        "Bool" => "bool",
        "bf16" => "bfloat16",
        "isize" => "int64",
        "usize" => "uint64",
        "Complex<f32>" => "complex64",
        "Complex<f64>" => "complex128",
        name => name,
    };
    match name.split_at_checked(1).filter(|(_, bits)| bits.parse::<u8>().is_ok()) {
        Some(("f", bits)) => format!("float{bits}"),
        Some(("i", bits)) => format!("int{bits}"),
        Some(("u", bits)) => format!("uint{bits}"),
        _ => name.into(),
    }
}
