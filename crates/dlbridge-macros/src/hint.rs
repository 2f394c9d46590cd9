//! The code that describes a function's or a derived type's types, for stubs.

use proc_macro2::{Ident, Span, TokenStream};
use quote::{format_ident, quote};
use syn::{DeriveInput, Type, parse_quote};

use crate::derive::{Field, Form, names, with_bound};
use crate::function::Function;
use crate::python_text;

fn local(name: &str) -> Ident {
    Ident::new(name, Span::mixed_site())
}

/// Defines `marker::hints`. The types are inferred from `callee`, so aliases and `Self` work.
pub fn of_function(function: &Function, marker: &TokenStream, callee: &TokenStream) -> TokenStream {
    let name = |index| format_ident!("param{index}", span = Span::mixed_site());
    let params: Vec<_> = (0..function.params.len()).map(name).collect();
    let (result, taken, given) = (local("result"), local("taken"), local("given"));
    quote! {
        impl #marker {
            #[allow(unused, deprecated, clippy::redundant_closure)]
            extern "C" fn hints() -> ::dlbridge::Value {
                use ::dlbridge::__private::hint::Unhinted as _;
                #(let #params = <::dlbridge::__private::hint::Probe<_, _> as ::core::default::Default>::default();)*
                let #result = ::dlbridge::__private::hint::Probe::of_result(|| #callee(#(#params.argument()),*));
                let [mut #taken, mut #given]: [::dlbridge::__private::hint::Seen; 2] = ::core::default::Default::default();
                ::dlbridge::__private::hint::function(
                    ::std::vec![#(#params.hint(&mut #taken)),*],
                    #result.hint(&mut #given),
                )
            }
        }
    }
}

/// Implements `Hinted` for a derived type, in the direction `Taken` or `Given`.
pub fn of_derived(input: &DeriveInput, form: &Form, direction: &str) -> TokenStream {
    let (hint, seen) = (quote!(::dlbridge::__private::hint), local("seen"));
    let direction = format_ident!("{direction}");
    let of = |written: &Type| quote!(<#hint::Probe<#written, #hint::#direction> as ::core::default::Default>::default().hint(#seen));
    let node = |kind: &str, parts: Vec<_>| quote!(#hint::node(#kind, ::std::vec![#(#parts),*]));
    let field = |Field { key, written, default, .. }: &Field| {
        let (of, has_default) = (of(written), default.is_some());
        quote!(#hint::field(#key, #of, #has_default))
    };
    let body = match form {
        Form::Record(fields) => node("record", fields.iter().map(field).collect()),
        Form::Tuple(fields) => node("tuple", fields.iter().map(|it| of(&it.written)).collect()),
        Form::Newtype(field) => of(&field.written),
        Form::Choice(variants) => {
            node("choice", names(variants).iter().map(|it| quote!(#hint::word(#it))).collect())
        }
    };
    let generics = with_bound(&input.generics, &parse_quote!(#hint::Hinted<#hint::#direction>));
    let (name, (impl_generics, type_generics, bounds)) = (&input.ident, generics.split_for_impl());
    let doc = python_text::docstring("", &input.attrs);
    quote! {
        #[automatically_derived]
        impl #impl_generics #hint::Hinted<#hint::#direction> for #name #type_generics #bounds {
            #[allow(unused)]
            fn hint(#seen: &mut #hint::Seen) -> #hint::Hint {
                use #hint::Unhinted as _;
                #seen.named::<Self>(&#doc.to_string_lossy(), |#seen| #body)
            }
        }
    }
}
