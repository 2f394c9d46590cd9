//! Derives `IntoValue`.

use proc_macro2::{Ident, Span, TokenStream};
use quote::{format_ident, quote, quote_spanned};
use syn::spanned::Spanned;
use syn::{DeriveInput, Result};

use super::{Fields, Form, Variant, with_bound};
use crate::hint;

fn sink() -> Ident {
    Ident::new("sink", Span::mixed_site())
}

pub fn into_value(item: TokenStream) -> Result<TokenStream> {
    let input: DeriveInput = syn::parse2(item)?;
    let (form, sink) = (Form::parse(&input)?, sink());
    let hints = hint::of_derived(&input, &form, "output_hint");
    let arms = match &form {
        Form::Struct { fields, .. } => {
            let (pattern, written) = write_fields(fields);
            quote!(Self #pattern => #written)
        }
        Form::Enum { variants, is_untagged } => {
            variants.iter().map(|variant| write_variant(variant, *is_untagged)).collect()
        }
    };
    let generics = with_bound(&input.generics, &quote!(::dlbridge::IntoValue));
    let (name, (impl_generics, type_generics, bounds)) = (&input.ident, generics.split_for_impl());
    Ok(quote! {
        #[automatically_derived]
        impl #impl_generics ::dlbridge::IntoValue for #name #type_generics #bounds {
            fn into_value<'call, DlbridgeSink: ::dlbridge::Sink<'call>>(
                self,
                #sink: DlbridgeSink,
            ) -> ::dlbridge::Result<DlbridgeSink::Output>
            where
                Self: 'call,
            {
                match self { #arms }
            }

            #hints
        }
    })
}

/// An arm of a `match`.
fn write_variant(Variant { ident, name, fields }: &Variant, is_untagged: bool) -> TokenStream {
    let Some((pattern, written)) = fields.as_ref().map(write_fields) else {
        let sink = sink();
        return quote!(Self::#ident {} => #sink.str(#name),);
    };
    let written = if is_untagged { written } else { write_map([(name, written)]) };
    quote!(Self::#ident #pattern => #written,)
}

/// A pattern that binds the fields, and an expression that converts them.
fn write_fields(fields: &Fields) -> (TokenStream, TokenStream) {
    let (all, sink) = (fields.all(), sink());
    let bind = |index: usize| {
        let span = Span::mixed_site().located_at(all[index].written.span());
        format_ident!("field{index}", span = span)
    };
    let bindings: Vec<_> = (0..all.len()).map(bind).collect();
    let values = all.iter().zip(&bindings).map(|(field, binding)| {
        quote_spanned!(field.written.span()=> ::dlbridge::IntoValue::into_value(#binding, #sink))
    });
    let written = match fields {
        Fields::Record(_) => write_map(all.iter().map(|field| &field.key).zip(values)),
        Fields::Tuple(_) => quote!(#sink.tuple([#(#values?),*])),
        Fields::Newtype(_) => values.collect(),
    };
    let members = all.iter().map(|field| &field.member);
    (quote!({ #(#members: #bindings),* }), written)
}

fn write_map<'a>(entries: impl IntoIterator<Item = (&'a String, TokenStream)>) -> TokenStream {
    let sink = sink();
    let entry = |(key, value)| quote!(::core::result::Result::Ok([#sink.str(#key)?, #value?]));
    let entries = entries.into_iter().map(entry);
    quote!(#sink.map(::core::iter::IntoIterator::into_iter([#(#entries),*])))
}
