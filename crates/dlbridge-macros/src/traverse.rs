//! Expands `#[derive(Traverse)]`.

use proc_macro2::{Ident, Span, TokenStream};
use quote::{format_ident, quote, quote_spanned};
use syn::spanned::Spanned;
use syn::{Data, DeriveInput, Field, Fields, parse_quote};

pub fn derive(item: TokenStream) -> syn::Result<TokenStream> {
    let mut input: DeriveInput = syn::parse2(item)?;
    let visitor = Ident::new("visitor", Span::mixed_site());
    let arms = match &input.data {
        Data::Struct(data) => vec![arm(quote!(Self), &data.fields, &visitor)?],
        Data::Enum(data) => {
            let of = |syn::Variant { ident, fields, .. }: &_| {
                arm(quote!(Self::#ident), fields, &visitor)
            };
            data.variants.iter().map(of).collect::<syn::Result<_>>()?
        }
        Data::Union(data) => {
            return Err(syn::Error::new_spanned(data.union_token, "a union cannot be traversed"));
        }
    };
    for param in input.generics.type_params_mut() {
        param.bounds.push(parse_quote!(::dlbridge::Traverse));
    }
    let (name, (generics, arguments, bounds)) = (&input.ident, input.generics.split_for_impl());
    // Each field is shown at most once, through a `&mut` that proves nothing else can reach it.
    Ok(quote! {
        #[automatically_derived]
        unsafe impl #generics ::dlbridge::Traverse for #name #arguments #bounds {
            fn traverse(&mut self, #visitor: &mut ::dlbridge::__private::Visitor<'_>) {
                #[allow(unused_imports)]
                use ::dlbridge::__private::Lacks as _;
                if ::dlbridge::__private::Traits::<Self>::HAS_DROP {
                    #visitor.note_destructor();
                }
                match *self {
                    #(#arms)*
                }
            }
        }
    })
}

fn arm(path: TokenStream, fields: &Fields, visitor: &Ident) -> syn::Result<TokenStream> {
    let (mut patterns, mut visits) = (Vec::new(), Vec::new());
    for (index, (field, member)) in fields.iter().zip(fields.members()).enumerate() {
        if !is_skipped(field)? {
            let span = Span::mixed_site().located_at(field.ty.span());
            let binding = format_ident!("field{index}", span = span);
            patterns.push(quote!(#member: ref mut #binding));
            visits.push(quote_spanned!(span=> ::dlbridge::Traverse::traverse(#binding, #visitor);));
        }
    }
    Ok(quote!(#path { #(#patterns,)* .. } => { #(#visits)* }))
}

fn is_skipped(field: &Field) -> syn::Result<bool> {
    let mut is_skipped = false;
    for attr in field.attrs.iter().filter(|attr| attr.path().is_ident("traverse")) {
        attr.parse_nested_meta(|option| {
            is_skipped = option.path.is_ident("skip");
            if is_skipped { Ok(()) } else { Err(option.error("unknown option; there is `skip`")) }
        })?;
    }
    Ok(is_skipped)
}
