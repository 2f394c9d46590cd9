//! Derives `FromValue`.

use proc_macro2::{Ident, Span, TokenStream};
use quote::{quote, quote_spanned};
use syn::spanned::Spanned;
use syn::{DeriveInput, Result, parse_quote};

use super::{Field, Fields, Form, Variant, with_bound};
use crate::hint;

fn source() -> Ident {
    Ident::new("source", Span::mixed_site())
}

pub fn from_value(item: TokenStream) -> Result<TokenStream> {
    let input: DeriveInput = syn::parse2(item)?;
    let (form, source) = (Form::parse(&input)?, source());
    let hints = hint::of_derived(&input, &form, "input_hint");
    let (body, variants) = match &form {
        Form::Struct { fields, ignores_unknown } => {
            (read_fields(&quote!(Self), fields, *ignores_unknown), &[][..])
        }
        Form::Enum { variants, is_untagged } => (read_enum(variants, *is_untagged), &**variants),
    };

    let mut generics = with_bound(&input.generics, &quote!(::dlbridge::FromValue<'argument>));
    let borrows = input.generics.lifetimes().map(|param| &param.lifetime);
    generics.params.insert(0, parse_quote!('argument: #(#borrows)+*));
    let (name, (impl_generics, _, bounds)) = (&input.ident, generics.split_for_impl());
    let type_generics = input.generics.split_for_impl().1;
    let result = quote!(::core::result::Result<Self, ::dlbridge::Mismatch>);
    let of_variants = have_fields(variants).then(|| {
        let (index, indices) = (Ident::new("index", Span::mixed_site()), 0..variants.len());
        let reads = variants.iter().map(|Variant { ident, fields, .. }| match fields {
            Some(fields) => read_fields(&quote!(Self::#ident), fields, false),
            None => quote!(::core::result::Result::Ok(Self::#ident {})),
        });
        quote! {
            #[automatically_derived]
            impl #impl_generics ::dlbridge::__private::Enum<'argument> for #name #type_generics #bounds {
                fn read_fields<DlbridgeSource: ::dlbridge::Source<'argument>>(
                    #index: ::core::primitive::usize,
                    #source: &DlbridgeSource,
                ) -> #result {
                    match #index {
                        #(#indices => { #reads })*
                        _ => ::core::unreachable!(),
                    }
                }
            }
        }
    });
    Ok(quote! {
        #[automatically_derived]
        impl #impl_generics ::dlbridge::FromValue<'argument> for #name #type_generics #bounds {
            fn from_value<DlbridgeSource: ::dlbridge::Source<'argument>>(
                #source: &DlbridgeSource,
            ) -> #result {
                #body
            }

            #hints
        }

        #of_variants
    })
}

fn have_fields(variants: &[Variant]) -> bool {
    variants.iter().any(|variant| variant.fields.is_some())
}

/// Statements that read `fields` and make the struct or variant at `path` of them.
fn read_fields(path: &TokenStream, fields: &Fields, ignores_unknown: bool) -> TokenStream {
    let (source, record) = (source(), Ident::new("record", Span::mixed_site()));
    match fields {
        Fields::Record(fields) => {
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
            let open = if ignores_unknown { quote!(open_ignoring_unknown) } else { quote!(open) };
            quote! {
                let #record = ::dlbridge::__private::Record::#open(#source, &[#(#keys),*])?;
                ::core::result::Result::Ok(#path { #(#reads),* })
            }
        }
        Fields::Tuple(fields) => {
            let members: Vec<_> = fields.iter().map(|field| &field.member).collect();
            let blanks = members.iter().map(|_| quote!(_));
            quote! {
                let #record: (#(#blanks),*) = ::dlbridge::FromValue::from_value(#source)?;
                ::core::result::Result::Ok(#path(#(#record.#members),*))
            }
        }
        Fields::Newtype(field) => {
            quote_spanned!(field.written.span()=> ::dlbridge::FromValue::from_value(#source).map(#path))
        }
    }
}

fn read_enum(variants: &[Variant], is_untagged: bool) -> TokenStream {
    let (source, private) = (source(), quote!(::dlbridge::__private));
    let table = variants.iter().map(|Variant { name, fields, .. }| {
        let has_fields = fields.is_some();
        quote!(#private::Variant { name: #name, has_fields: #has_fields })
    });
    if is_untagged && have_fields(variants) {
        return quote!(#private::read_untagged(#source, &[#(#table),*]));
    }
    let arms =
        variants.iter().enumerate().map(|(index, Variant { ident, name, fields })| match fields {
            Some(_) => quote!(#index => #private::read_tagged::<Self, #index>(#source, #name)),
            None => quote!(#index => ::core::result::Result::Ok(Self::#ident {})),
        });
    quote! {
        match #private::read_tag(#source, &[#(#table),*])? {
            #(#arms,)*
            _ => ::core::unreachable!(),
        }
    }
}
