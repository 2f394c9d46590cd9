//! The code that describes the types of a function, or of a derived type.

use proc_macro2::{Ident, Span, TokenStream};
use quote::{format_ident, quote};
use syn::{DeriveInput, Type};

use crate::derive::{Field, Fields, Form, Variant};
use crate::function::Function;
use crate::python_text;

/// The method `Export::hints`. The types are inferred from a call of `callee` that is never made.
pub fn of_function(function: &Function, callee: &TokenStream) -> TokenStream {
    let name = |index| format_ident!("param{index}", span = Span::mixed_site());
    let params: Vec<_> = (0..function.params.len()).map(name).collect();
    let (private, result) =
        (quote!(::dlbridge::__private), Ident::new("result", Span::mixed_site()));
    quote! {
        #[allow(unused, deprecated, clippy::redundant_closure)]
        fn hints() -> #private::FunctionHints {
            use #private::Inconvertible as _;
            #(let #params = #private::Inferred::NEW;)*
            let #result = #private::Inferred::result_of(|| #callee(#(#params.argument()),*));
            #private::FunctionHints {
                params: ::std::vec![#(#params.input_hint()),*],
                result: #result.output_hint(),
            }
        }
    }
}

/// The method `input_hint` or `output_hint` of a derived type.
pub fn of_derived(input: &DeriveInput, form: &Form, method: &str) -> TokenStream {
    let (private, method) = (quote!(::dlbridge::__private), format_ident!("{method}"));
    let of = |written: &Type| quote!(#private::Inferred::<#written>::NEW.#method());
    let of_fields = |fields: &Fields| match fields {
        Fields::Record(fields) => {
            let fields = fields.iter().map(|Field { key, written, default, .. }| {
                let (hint, has_default) = (of(written), default.is_some());
                quote!(::dlbridge::Hint::field(#key, #hint, #has_default))
            });
            quote!(#private::hint_kinds::RECORD.of([#(#fields),*]))
        }
        Fields::Tuple(fields) => {
            let fields = fields.iter().map(|field| of(&field.written));
            quote!(#private::hint_kinds::TUPLE.of([#(#fields),*]))
        }
        Fields::Newtype(field) => of(&field.written),
    };
    let body = match form {
        Form::Struct(fields) => of_fields(fields),
        Form::Enum { variants, is_untagged } => {
            let kind = match variants.iter().any(|variant| variant.fields.is_some()) {
                false => quote!(CHOICE),
                true if *is_untagged => quote!(UNTAGGED),
                true => quote!(TAGGED),
            };
            let variants = variants.iter().map(|Variant { name, fields, .. }| {
                match fields.as_ref().map(of_fields) {
                    Some(hint) => quote!(::dlbridge::Hint::field(#name, #hint, false)),
                    None => quote!(::dlbridge::Hint::text(#name)),
                }
            });
            quote!(#private::hint_kinds::#kind.of([#(#variants),*]))
        }
    };
    let doc = python_text::docstring("", &input.attrs);
    quote! {
        #[allow(unused)]
        fn #method() -> ::dlbridge::Hint {
            use #private::Inconvertible as _;
            ::dlbridge::Hint::named::<Self>(&#doc.to_string_lossy(), || #body)
        }
    }
}
