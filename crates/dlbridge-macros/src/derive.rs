//! Derives `FromValue` and `IntoValue`.

use proc_macro2::{Ident, Span, TokenStream};
use quote::{quote, quote_spanned};
use syn::ext::IdentExt;
use syn::spanned::Spanned;
use syn::{Data, DeriveInput, Error, Fields, Generics, Member, Result, parse_quote};

use crate::python_text::snake_case;

enum Shape {
    Record(Vec<Field>),
    Tuple(Vec<Field>),
    Newtype(Span),
    Choice(Vec<Ident>),
}

struct Field {
    member: Member,
    key: String,
    type_span: Span,
}

fn shape(input: &DeriveInput) -> Result<Shape> {
    match &input.data {
        Data::Struct(data) if !data.fields.is_empty() => {
            let field = |(member, field): (Member, &syn::Field)| {
                let key =
                    field.ident.as_ref().map(|name| name.unraw().to_string()).unwrap_or_default();
                Field { member, key, type_span: field.ty.span() }
            };
            let fields: Vec<_> = data.fields.members().zip(&data.fields).map(field).collect();
            Ok(match (&data.fields, fields.as_slice()) {
                (Fields::Named(_), _) => Shape::Record(fields),
                (_, [only]) => Shape::Newtype(only.type_span),
                _ => Shape::Tuple(fields),
            })
        }
        Data::Enum(data) if !data.variants.is_empty() => {
            match data.variants.iter().find(|variant| !matches!(variant.fields, Fields::Unit)) {
                Some(variant) => Err(Error::new_spanned(
                    &variant.fields,
                    "a variant crosses as its name, so it cannot have fields",
                )),
                None => Ok(Shape::Choice(
                    data.variants.iter().map(|variant| variant.ident.clone()).collect(),
                )),
            }
        }
        _ => Err(Error::new_spanned(
            &input.ident,
            "this takes a struct with fields or an enum with variants",
        )),
    }
}

fn names(variants: &[Ident]) -> Vec<String> {
    variants.iter().map(|variant| snake_case(&variant.unraw().to_string())).collect()
}

fn with_bound(generics: &Generics, bound: &TokenStream) -> Generics {
    let mut bounded = generics.clone();
    bounded.type_params_mut().for_each(|param| param.bounds.push(parse_quote!(#bound)));
    bounded
}

pub fn from_value(item: TokenStream) -> Result<TokenStream> {
    let input: DeriveInput = syn::parse2(item)?;
    let (source, record) =
        (Ident::new("source", Span::mixed_site()), Ident::new("record", Span::mixed_site()));
    let body = match shape(&input)? {
        Shape::Record(fields) => {
            let keys = fields.iter().map(|field| &field.key);
            let reads = fields.iter().map(|Field { member, key, type_span }| {
                quote_spanned!(*type_span=> #member: #record.field(#key)?)
            });
            quote! {
                let #record = ::dlbridge::__private::Record::open(#source, &[#(#keys),*])?;
                ::core::result::Result::Ok(Self { #(#reads),* })
            }
        }
        Shape::Tuple(fields) => {
            let members: Vec<_> = fields.iter().map(|field| &field.member).collect();
            let blanks = members.iter().map(|_| quote!(_));
            quote! {
                let #record: (#(#blanks),*) = ::dlbridge::FromValue::read(#source)?;
                ::core::result::Result::Ok(Self(#(#record.#members),*))
            }
        }
        Shape::Newtype(span) => {
            quote_spanned!(span=> ::dlbridge::FromValue::read(#source).map(Self))
        }
        Shape::Choice(variants) => {
            let (names, indices) = (names(&variants), 0..variants.len());
            quote! {
                match ::dlbridge::__private::read_variant(#source, &[#(#names),*])? {
                    #(#indices => ::core::result::Result::Ok(Self::#variants),)*
                    _ => ::core::unreachable!(),
                }
            }
        }
    };
    let mut generics = with_bound(&input.generics, &quote!(::dlbridge::FromValue<'argument>));
    let borrows = input.generics.lifetimes().map(|param| &param.lifetime);
    generics.params.insert(0, parse_quote!('argument: #(#borrows)+*));
    let (name, (impl_generics, _, bounds)) = (&input.ident, generics.split_for_impl());
    let type_generics = input.generics.split_for_impl().1;
    Ok(quote! {
        #[automatically_derived]
        impl #impl_generics ::dlbridge::FromValue<'argument> for #name #type_generics #bounds {
            fn read<DlbridgeSource: ::dlbridge::Source<'argument>>(
                #source: &DlbridgeSource,
            ) -> ::core::result::Result<Self, ::dlbridge::Mismatch> {
                #body
            }
        }
    })
}

pub fn into_value(item: TokenStream) -> Result<TokenStream> {
    let input: DeriveInput = syn::parse2(item)?;
    let (this, sink) = (quote!(self), Ident::new("sink", Span::mixed_site()));
    let write = |Field { member, type_span, .. }: &Field| quote_spanned!(*type_span=> ::dlbridge::IntoValue::write(#this.#member, #sink)?);
    let body = match shape(&input)? {
        Shape::Record(fields) => {
            let (keys, values) = (fields.iter().map(|field| &field.key), fields.iter().map(write));
            quote! {
                let entries = [#(::core::result::Result::Ok([#sink.str(#keys)?, #values])),*];
                #sink.map(::core::iter::IntoIterator::into_iter(entries))
            }
        }
        Shape::Tuple(fields) => {
            let values = fields.iter().map(write);
            quote!(#sink.tuple([#(#values),*]))
        }
        Shape::Newtype(span) => quote_spanned!(span=> ::dlbridge::IntoValue::write(#this.0, #sink)),
        Shape::Choice(variants) => {
            let names = names(&variants);
            quote!(#sink.str(match self { #(Self::#variants => #names),* }))
        }
    };
    let generics = with_bound(&input.generics, &quote!(::dlbridge::IntoValue));
    let (name, (impl_generics, type_generics, bounds)) = (&input.ident, generics.split_for_impl());
    Ok(quote! {
        #[automatically_derived]
        impl #impl_generics ::dlbridge::IntoValue for #name #type_generics #bounds {
            fn write<'call, DlbridgeSink: ::dlbridge::Sink<'call>>(
                self,
                #sink: DlbridgeSink,
            ) -> ::dlbridge::Result<DlbridgeSink::Output>
            where
                Self: 'call,
            {
                #body
            }
        }
    })
}
