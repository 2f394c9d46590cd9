//! Parses `#[shape(…)]`, and expands it to checks at compile time and in each call.

use proc_macro2::{Ident, Span, TokenStream};
use quote::{ToTokens, quote, quote_spanned};
use syn::ext::IdentExt;
use syn::parse::{Parse, ParseStream};
use syn::punctuated::Punctuated;
use syn::{Attribute, LitInt, Token};

use crate::function::{Function, Param};
use crate::report::Report;

pub struct Shape {
    /// The list in the attribute, for errors to point at.
    span: Span,
    /// The run of leading axes: `..s` or `..`.
    leading: Option<Axis>,
    axes: Vec<Axis>,
}

enum Axis {
    Any,
    Fixed(usize),
    Named(Ident),
}

/// One item of the list.
struct Item {
    dots: Option<Token![..]>,
    axis: Axis,
}

impl Parse for Item {
    fn parse(input: ParseStream<'_>) -> syn::Result<Self> {
        let dots: Option<Token![..]> = input.parse()?;
        let axis = if input.peek(syn::Ident) {
            Axis::Named(input.parse::<Ident>()?.unraw())
        } else if dots.is_some() || input.parse::<Option<Token![_]>>()?.is_some() {
            Axis::Any
        } else if input.peek(LitInt) {
            Axis::Fixed(input.parse::<LitInt>()?.base10_parse()?)
        } else {
            return Err(input.error(USAGE));
        };
        if !input.is_empty() && !input.peek(Token![,]) {
            return Err(input.error(USAGE));
        }
        Ok(Self { dots, axis })
    }
}

const USAGE: &str = "an axis is a name, a size or `_`, and the leading axes are `..name` or `..`";

impl Axis {
    fn name(&self) -> Option<&Ident> {
        if let Self::Named(name) = self { Some(name) } else { None }
    }

    /// The core's `Axis`. `names` are all those of the function.
    fn expand(&self, names: &[&Ident]) -> TokenStream {
        let axis = quote!(::dlbridge::__private::Axis);
        match self {
            Self::Any => quote!(#axis::Any),
            Self::Fixed(size) => quote!(#axis::Fixed(#size)),
            Self::Named(name) => {
                let number = names.iter().take_while(|other| **other != name).count();
                let name = name.to_string();
                quote!(#axis::Named(#number, #name))
            }
        }
    }
}

impl Shape {
    pub fn parse(attr: &Attribute) -> syn::Result<Self> {
        let span = attr.meta.require_list()?.delimiter.span().join();
        let mut shape = Self { span, leading: None, axes: Vec::new() };
        let items = attr.parse_args_with(Punctuated::<Item, Token![,]>::parse_terminated)?;
        for (index, Item { dots, axis }) in items.into_iter().enumerate() {
            match dots {
                None => shape.axes.push(axis),
                Some(_) if index == 0 => shape.leading = Some(axis),
                Some(dots) => {
                    let message = "`..` stands for the leading axes, so it must come first";
                    return Err(syn::Error::new_spanned(dots, message));
                }
            }
        }
        Ok(shape)
    }

    /// The items as they were written.
    pub fn items(&self) -> Vec<String> {
        let run = |axis: &Axis| format!("..{}", axis.name().to_token_stream());
        let single = |axis: &Axis| match axis {
            Axis::Any => "_".into(),
            Axis::Fixed(size) => size.to_string(),
            Axis::Named(name) => name.to_string(),
        };
        self.leading.iter().map(run).chain(self.axes.iter().map(single)).collect()
    }

    /// Such as `(..s, d)`.
    pub fn text(&self) -> String {
        format!("({})", self.items().join(", "))
    }

    /// The core's `Pattern`.
    fn expand(&self, param: &Param, names: &[&Ident]) -> TokenStream {
        let (param, text) = (&param.name, self.text());
        let leading = match self.leading.as_ref().map(|axis| axis.expand(names)) {
            Some(axis) => quote!(::core::option::Option::Some(#axis)),
            None => quote!(::core::option::Option::None),
        };
        let axes = self.axes.iter().map(|axis| axis.expand(names));
        quote! {
            ::dlbridge::__private::Pattern {
                param: #param,
                text: #text,
                leading: #leading,
                axes: &[#(#axes),*],
            }
        }
    }
}

/// Refuses a name that stands both for one axis and for a run.
pub fn check_names(params: &[Param], report: &mut Report) {
    let shapes = || params.iter().filter_map(|param| param.shape.as_ref());
    for run in shapes().filter_map(|shape| shape.leading.as_ref()?.name()) {
        if shapes().flat_map(|shape| &shape.axes).any(|axis| axis.name() == Some(run)) {
            report.error(run, format!("`{run}` names a single axis too; choose another name"));
        }
    }
}

/// Each name of `function`, once.
fn names(function: &Function) -> Vec<&Ident> {
    let axes = function.shapes().flat_map(|(_, _, shape)| shape.leading.iter().chain(&shape.axes));
    let mut names = Vec::new();
    for name in axes.filter_map(Axis::name) {
        if !names.contains(&name) {
            names.push(name);
        }
    }
    names
}

/// The statements that check `arguments` in `call`.
pub fn check_arguments(function: &Function, call: &Ident, arguments: &[Ident]) -> TokenStream {
    let (names, sizes) = (names(function), Ident::new("sizes", Span::mixed_site()));
    let checks = function.shapes().map(|(index, param, shape)| {
        let (pattern, argument) = (shape.expand(param, &names), &arguments[index]);
        // With this name's span, a type that has no shape is reported at the user's parameter.
        let tensors = Ident::new("dlbridge_tensors", param.type_span);
        quote_spanned! {param.type_span=>
            let #tensors = &#argument;
            #sizes.check(&#pattern, #tensors)?;
        }
    });
    let (checks, count) = (checks.collect::<Vec<_>>(), names.len());
    if checks.is_empty() {
        return TokenStream::new();
    }
    quote!({
        let mut #sizes = ::dlbridge::__private::Sizes::<#count>::new(#call.signature());
        #(#checks)*
    })
}

/// Assertions for a constant that each shape suits the rank of its parameter, given the `Inferred`
/// of each of those.
pub fn check_ranks(function: &Function, types: &[Ident]) -> TokenStream {
    let names = names(function);
    let checks = function.shapes().map(|(index, param, shape)| {
        let pattern = shape.expand(param, &names);
        let (inferred, at_type) = (&types[index], Ident::new("dlbridge_type", param.type_span));
        let least = if shape.leading.is_some() { "at least " } else { "" };
        let message = format!(
            "this shape needs a rank of {least}{}, which the type of `{}` rules out",
            shape.axes.len(),
            param.name,
        );
        let suits = quote!({
            let #at_type = &#inferred;
            #pattern.suits(#at_type)
        });
        quote_spanned!(shape.span=> ::core::assert!(#suits, #message);)
    });
    checks.collect()
}
