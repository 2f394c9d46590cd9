//! Derives `FromValue` and `IntoValue`.

use proc_macro2::{Ident, Span, TokenStream};
use quote::{quote, quote_spanned};
use syn::ext::IdentExt;
use syn::spanned::Spanned;
use syn::{
    Data, DeriveInput, Error, Expr, Fields, Generics, Member, Result, Token, Type, parse_quote,
};

use crate::hint;
use crate::python_text::snake_case;

pub enum Form {
    Record(Vec<Field>),
    Tuple(Vec<Field>),
    Newtype(Box<Field>),
    Choice(Vec<Ident>),
}

pub struct Field {
    member: Member,
    pub key: String,
    pub written: Type,
    pub default: Option<Expr>,
}

impl Field {
    fn parse((member, field): (Member, &syn::Field)) -> Result<Self> {
        let mut default = None;
        for attr in field.attrs.iter().filter(|attr| attr.path().is_ident("dlbridge")) {
            attr.parse_nested_meta(|option| {
                if !option.path.is_ident("default") {
                    return Err(option.error("unknown option; there is `default`"));
                }
                if field.ident.is_none() || default.is_some() {
                    return Err(option.error("only a named field has a default, and only one"));
                }
                default = Some(match option.input.peek(Token![=]) {
                    true => option.value()?.parse()?,
                    false => parse_quote!(::core::default::Default::default()),
                });
                Ok(())
            })?;
        }
        let key = field.ident.as_ref().map(|name| name.unraw().to_string()).unwrap_or_default();
        Ok(Self { member, key, written: field.ty.clone(), default })
    }
}

fn form(input: &DeriveInput) -> Result<Form> {
    let of_variants = match &input.data {
        Data::Enum(data) => data.variants.iter().flat_map(|variant| &variant.attrs).collect(),
        _ => Vec::new(),
    };
    let mut outside_fields = input.attrs.iter().chain(of_variants);
    if let Some(attr) = outside_fields.find(|attr| attr.path().is_ident("dlbridge")) {
        return Err(Error::new_spanned(attr, "this attribute goes on a field"));
    }
    match &input.data {
        Data::Struct(data) if !data.fields.is_empty() => {
            let fields = data.fields.members().zip(&data.fields).map(Field::parse);
            let mut fields = fields.collect::<Result<Vec<_>>>()?;
            Ok(match (&data.fields, fields.len()) {
                (Fields::Named(_), _) => Form::Record(fields),
                (_, 1) => Form::Newtype(fields.remove(0).into()),
                _ => Form::Tuple(fields),
            })
        }
        Data::Enum(data) if !data.variants.is_empty() => {
            match data.variants.iter().find(|variant| !matches!(variant.fields, Fields::Unit)) {
                Some(variant) => Err(Error::new_spanned(
                    &variant.fields,
                    "a variant crosses as its name, so it cannot have fields",
                )),
                None => Ok(Form::Choice(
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

pub fn names(variants: &[Ident]) -> Vec<String> {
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
    let form = form(&input)?;
    let hints = hint::of_derived(&input, &form, "input_hint");
    let body = match form {
        Form::Record(fields) => {
            let keys = fields.iter().map(|field| &field.key);
            let reads = fields.iter().map(|Field { member, key, written, default }| match default {
                None => quote_spanned!(written.span()=> #member: #record.field(#key)?),
                Some(default) => quote_spanned! {written.span()=>
                    #member: match #record.field::<::dlbridge::__private::Defaulted<_>>(#key)?.0 {
                        ::core::option::Option::Some(given) => given,
                        ::core::option::Option::None => #default,
                    }
                },
            });
            quote! {
                let #record = ::dlbridge::__private::Record::open(#source, &[#(#keys),*])?;
                ::core::result::Result::Ok(Self { #(#reads),* })
            }
        }
        Form::Tuple(fields) => {
            let members: Vec<_> = fields.iter().map(|field| &field.member).collect();
            let blanks = members.iter().map(|_| quote!(_));
            quote! {
                let #record: (#(#blanks),*) = ::dlbridge::FromValue::from_value(#source)?;
                ::core::result::Result::Ok(Self(#(#record.#members),*))
            }
        }
        Form::Newtype(field) => {
            quote_spanned!(field.written.span()=> ::dlbridge::FromValue::from_value(#source).map(Self))
        }
        Form::Choice(variants) => {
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
            fn from_value<DlbridgeSource: ::dlbridge::Source<'argument>>(
                #source: &DlbridgeSource,
            ) -> ::core::result::Result<Self, ::dlbridge::Mismatch> {
                #body
            }

            #hints
        }
    })
}

pub fn into_value(item: TokenStream) -> Result<TokenStream> {
    let input: DeriveInput = syn::parse2(item)?;
    let (this, sink) = (quote!(self), Ident::new("sink", Span::mixed_site()));
    let write = |Field { member, written, .. }: &Field| quote_spanned!(written.span()=> ::dlbridge::IntoValue::into_value(#this.#member, #sink)?);
    let form = form(&input)?;
    let hints = hint::of_derived(&input, &form, "output_hint");
    let body = match form {
        Form::Record(fields) => {
            let (keys, values) = (fields.iter().map(|field| &field.key), fields.iter().map(write));
            quote! {
                let entries = [#(::core::result::Result::Ok([#sink.str(#keys)?, #values])),*];
                #sink.map(::core::iter::IntoIterator::into_iter(entries))
            }
        }
        Form::Tuple(fields) => {
            let values = fields.iter().map(write);
            quote!(#sink.tuple([#(#values),*]))
        }
        Form::Newtype(field) => {
            quote_spanned!(field.written.span()=> ::dlbridge::IntoValue::into_value(#this.0, #sink))
        }
        Form::Choice(variants) => {
            let names = names(&variants);
            quote!(#sink.str(match self { #(Self::#variants => #names),* }))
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
                #body
            }

            #hints
        }
    })
}
