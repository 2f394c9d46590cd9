//! Expands `#[export]`.

use proc_macro2::TokenStream;
use quote::quote;
use syn::ItemFn;
use syn::ext::IdentExt;

use crate::function::{Function, ParamKind};
use crate::report::Report;
use crate::{generic, hint, invoke, python_text, shape};

pub fn export(options: TokenStream, item: TokenStream) -> TokenStream {
    let mut item: ItemFn = match syn::parse2(item.clone()) {
        Ok(function) => function,
        Err(error) => {
            let error = syn::Error::new(error.span(), "`#[export]` goes on a function")
                .into_compile_error();
            return quote!(#item #error);
        }
    };
    let mut report = Report::default();
    let ident = item.sig.ident.clone();
    let mut function =
        Function::parse(ident.unraw().to_string(), &item.attrs, &mut item.sig, &mut report);
    report.check(function.parse_options(options));
    generic::match_lists(&mut function, &item.sig.generics, &mut report);
    if let Some(receiver) = item.sig.receiver() {
        report.error(
            receiver,
            "`#[export]` goes on a free function; for methods, use `#[dlbridge::class]`",
        );
    }
    let glue = report.or_expand(|| {
        let (vis, name) = (&item.vis, &function.name);
        let export = implement(&function, &quote!(#ident::Export), &quote!(#ident));
        // The module shares the function's name, so that one `use` brings both.
        quote! {
            #[doc(hidden)]
            #vis mod #ident {
                pub enum Export {}
                ::dlbridge::__private::python_entry!();
                ::dlbridge::__private::library_entry!(#name);
            }
            #export
        }
    });
    quote!(#item #glue)
}

/// Implements `Export` for `marker`, so that it calls `callee`.
pub fn implement(function: &Function, marker: &TokenStream, callee: &TokenStream) -> TokenStream {
    let instantiations = generic::instantiations(&function.lists, callee);
    let (signature, hints) =
        (signature(function, marker), hint::of_function(function, &instantiations));
    let (call, body) =
        (invoke::call(function.result_span), invoke::body(function, &instantiations));
    let has_checks = !function.lists.is_empty() || function.shapes().next().is_some();
    let checks = has_checks.then(|| {
        let hint::Inference { code, params, .. } = hint::infer(function, &instantiations[0], 0);
        let choosers = generic::check_choosers(function, &params);
        let ranks = shape::check_ranks(function, &params);
        quote!(const _: () = { #code #choosers #ranks };)
    });
    let (method, caller, output) = match function.is_async {
        true => (quote!(start), quote!(AsyncCall), quote!(Started)),
        false => (quote!(invoke), quote!(Call), quote!(Output)),
    };
    quote! {
        impl ::dlbridge::__private::Export for #marker {
            const SIGNATURE: &'static ::dlbridge::__private::Signature = &#signature;

            #hints

            #[inline(always)]
            #[allow(clippy::redundant_closure, clippy::let_unit_value, clippy::unit_arg, clippy::let_and_return)]
            fn #method<'a, DlbridgeCall: ::dlbridge::__private::#caller<'a>>(
                #call: DlbridgeCall,
            ) -> ::dlbridge::Result<DlbridgeCall::#output> {
                #body
            }
        }

        #checks
    }
}

fn signature(function: &Function, marker: &TokenStream) -> TokenStream {
    let Function { name, hold_gil, params, .. } = function;
    let short_name = name.rsplit('.').next().unwrap_or(name);
    let header = format!("{short_name}{}\n--\n\n", function.text_signature());
    let doc = python_text::docstring(&header, &function.with_notes(&function.docs));
    let name = python_text::docstring(name, &[]);
    let rest_at = params.iter().position(|param| matches!(param.kind, ParamKind::Rest));
    let positional = rest_at.unwrap_or(params.len());
    let rest = match rest_at.map(|index| &params[index].name) {
        Some(name) => quote!(::core::option::Option::Some(#name)),
        None => quote!(::core::option::Option::None),
    };
    let params =
        params.iter().filter(|param| !matches!(param.kind, ParamKind::Rest)).map(|param| {
            let (name, optional) = (&param.name, matches!(param.kind, ParamKind::Default(_)));
            quote!(::dlbridge::__private::Param { name: #name, optional: #optional })
        });
    let direct = function
        .is_member
        .then(|| quote!(.with_direct_entry(::dlbridge::__private::direct_entry::<#marker>())));
    let asynchronous = function.is_async.then(|| quote!(.asynchronous()));
    let below = function.hold_gil_below.as_ref().map(|size| quote!(.holding_gil_below(#size)));
    let capturable = function.capturable.then(|| quote!(.capturable()));
    let tensor_class = function.tensor_class.as_ref().map(|path| {
        let path = python_text::docstring(path, &[]);
        quote!(.with_tensor_class({
            #[inline(always)]
            extern "C" fn tensor_class() -> &'static ::dlbridge::__private::NamedClass {
                static CLASS: ::dlbridge::__private::NamedClass = ::dlbridge::__private::NamedClass::new(#path);
                &CLASS
            }
            tensor_class
        }))
    });
    quote! {
        ::dlbridge::__private::Signature {
            summary: ::dlbridge::__private::Summary::new(#name, #doc, #hold_gil)
                .with_hints(::dlbridge::__private::encoded_hints::<#marker>)
                #direct
                #asynchronous
                #below
                #capturable
                #tensor_class,
            params: &[#(#params),*],
            positional: #positional,
            rest: #rest,
        }
    }
}
