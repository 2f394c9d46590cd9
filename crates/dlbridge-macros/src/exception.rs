//! Expands `#[exception]`.

use proc_macro2::{Span, TokenStream};
use quote::{quote, quote_spanned};
use syn::ext::IdentExt;
use syn::parse::Parser;
use syn::spanned::Spanned;
use syn::{Data, DeriveInput, Field, LitStr, Type};

use crate::function::take_attrs;
use crate::python_text::{docstring, is_identifier};
use crate::report::Report;

/// Every exception has these attributes, and needs them.
const TAKEN: [&str; 3] = ["args", "add_note", "with_traceback"];

enum Base {
    Python(LitStr),
    Declared(Box<Type>),
}

pub fn expand(options: TokenStream, item: TokenStream) -> TokenStream {
    let mut item: DeriveInput = match syn::parse2(item.clone()) {
        Ok(declaration) => declaration,
        Err(error) => {
            let error = syn::Error::new(error.span(), "`#[exception]` goes on a struct or an enum")
                .into_compile_error();
            return quote!(#item #error);
        }
    };
    let mut report = Report::default();
    let base = report.check(parse_base(options));
    if !item.generics.params.is_empty() {
        report.error(&item.generics, "an exception has no generic parameters");
    }
    let fields: Vec<_> = match &mut item.data {
        Data::Struct(data) => data.fields.iter_mut().filter_map(as_attribute).collect(),
        _ => Vec::new(),
    };
    for field in &fields {
        let name = name_of(field);
        if TAKEN.contains(&&*name) || name.starts_with("__") || !is_identifier(&name) {
            let cure = "rename the field, or mark it `#[skip]`";
            report.error(&field.ident, format!("Python reserves the name `{name}`; {cure}"));
        }
    }
    let glue = report.or_expand(|| implement(&item, &base.expect("it was parsed"), &fields));
    quote!(#item #glue)
}

fn parse_base(options: TokenStream) -> syn::Result<Base> {
    let mut base = None;
    let parser = syn::meta::parser(|option| {
        if !option.path.is_ident("base") || base.is_some() {
            return Err(option.error("the one option is `base`, given once"));
        }
        let value = option.value()?;
        base = Some(match value.peek(LitStr) {
            true => Base::Python(value.parse()?),
            false => Base::Declared(value.parse()?),
        });
        Ok(())
    });
    parser.parse2(options)?;
    match base {
        Some(Base::Python(path)) if !path.value().split('.').all(is_identifier) => {
            Err(syn::Error::new_spanned(path, "this is neither a class's name nor a dotted path"))
        }
        Some(base) => Ok(base),
        None => Ok(Base::Python(LitStr::new("Exception", Span::call_site()))),
    }
}

/// The field, if Python sees it as an attribute. A source, as `thiserror` marks it, is `__cause__`.
fn as_attribute(field: &mut Field) -> Option<Field> {
    let is_skipped = !take_attrs(&mut field.attrs, "skip").is_empty();
    let has_mark = |mark| field.attrs.iter().any(|attr| attr.path().is_ident(mark));
    let is_source = field.ident.as_ref()? == "source" || has_mark("source") || has_mark("from");
    (!is_skipped && !is_source).then(|| field.clone())
}

fn name_of(field: &Field) -> String {
    field.ident.as_ref().map(|name| name.unraw().to_string()).unwrap_or_default()
}

fn implement(item: &DeriveInput, base: &Base, fields: &[Field]) -> TokenStream {
    let (error, private) = (&item.ident, quote!(::dlbridge::__private));
    let name = error.unraw().to_string();
    let (c_name, doc) = (docstring(&name, &[]), docstring("", &item.attrs));
    let (info, check) = match base {
        Base::Python(path) => {
            let c_path = docstring(&path.value(), &[]);
            let check = quote_spanned! {path.span()=>
                ::core::assert!(
                    #private::is_builtin_exception(#path),
                    "no builtin exception of this name can be made from a message; \
                     give any other class as a dotted path",
                );
            };
            let check = (!path.value().contains('.')).then_some(check);
            (quote!(new::<#error>([#c_name, #doc], #c_path)), check)
        }
        Base::Declared(base) => {
            let check = quote_spanned! {base.span()=>
                ::core::assert!(
                    #private::has_fields_of::<#error, #base>(),
                    "an exception must have every field of its base",
                );
            };
            (quote!(derived::<#error, #base>([#c_name, #doc])), Some(check))
        }
    };
    let (this, names) = (quote!(self), fields.iter().map(name_of));
    let values = fields.iter().map(|Field { ident, ty, .. }| {
        quote_spanned!(ty.span()=> ::dlbridge::Value::new(::core::clone::Clone::clone(&#this.#ident))?)
    });
    let types = fields.iter().map(|field| &field.ty);
    quote! {
        const _: () = {
            #check

            static DLBRIDGE_INFO: #private::ExceptionInfo = #private::ExceptionInfo::#info;

            impl #private::DeclaredError for #error {
                const FIELDS: &'static [&'static ::core::primitive::str] = &[#(#names),*];
                const INFO: &'static #private::ExceptionInfo = &DLBRIDGE_INFO;

                fn values(&#this) -> ::dlbridge::Result<::std::vec::Vec<::dlbridge::Value>> {
                    ::core::result::Result::Ok(::std::vec![#(#values),*])
                }

                #[allow(unused)]
                fn hints() -> ::std::vec::Vec<::dlbridge::Hint> {
                    use #private::Inconvertible as _;
                    ::std::vec![#(#private::Inferred::<#types>::NEW.output_hint()),*]
                }
            }

            impl ::core::convert::From<#error> for ::dlbridge::Error {
                fn from(error: #error) -> Self {
                    Self::from_std(error)
                }
            }

            #private::submit!(#private::Recognizer::of::<#error>());
            #private::python_exception!(#error);
            #private::library_exception!(#error, #name);
        };
    }
}
