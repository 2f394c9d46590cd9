//! The code that describes the types of a function, or of a derived type.

use proc_macro2::{Ident, Span, TokenStream};
use quote::{format_ident, quote};
use syn::{DeriveInput, Type};

use crate::derive::{Field, Fields, Form, Variant};
use crate::function::Function;
use crate::generic::Instantiation;
use crate::python_text;

/// Statements that give each parameter and the result a variable of the type `Inferred<_>`.
pub struct Inference {
    pub code: TokenStream,
    pub params: Vec<Ident>,
    result: Ident,
}

/// Infers the types from a call that is never made. `number` makes the variables' names unique.
pub fn infer(
    function: &Function,
    Instantiation { callee, .. }: &Instantiation,
    number: usize,
) -> Inference {
    let name =
        |index| format_ident!("_instantiation{number}_param{index}", span = Span::mixed_site());
    let params: Vec<_> = (0..function.params.len()).map(name).collect();
    let result = format_ident!("_instantiation{number}_result", span = Span::mixed_site());
    let inferred = quote!(::dlbridge::__private::Inferred);
    let mut arguments: Vec<_> = params.iter().map(|param| quote!(#param.argument())).collect();
    if function.this.is_some() {
        arguments.insert(1, quote!(#inferred::NEW.argument()));
    }
    let shared = function.returns_receiver.then(|| quote!(.shared()));
    let mut call = quote!(#callee(#(#arguments),*));
    if function.is_async {
        call = quote!(::dlbridge::__private::output_of(#call));
    }
    let body = crate::result::adapted(function, call);
    let code = quote! {
        #(let #params = #inferred::NEW;)*
        #[allow(deprecated, clippy::let_unit_value, clippy::unit_arg)]
        let #result = #inferred::result_of(&|| #body)#shared;
    };
    Inference { code, params, result }
}

/// The method `Export::hints`.
pub fn of_function(function: &Function, instantiations: &[Instantiation]) -> TokenStream {
    let private = quote!(::dlbridge::__private);
    let mut each = instantiations.iter().map(|instantiation| {
        let Inference { code, params, result } = infer(function, instantiation, 0);
        quote!({
            #code
            #private::FunctionHints {
                params: ::std::vec![#(#params.input_hint()),*],
                result: #result.output_hint(),
            }
        })
    });
    let (first, hints) = (each.next(), Ident::new("hints", Span::mixed_site()));
    let shapes = function.shapes().map(|(index, _, shape)| {
        let items = shape.items();
        quote!(.with_shape(#index, &[#(#items),*]))
    });
    let asynchronous = function.is_async.then(|| quote!(.asynchronous()));
    quote! {
        #[allow(unused, clippy::let_and_return)]
        fn hints() -> #private::FunctionHints {
            use #private::Inconvertible as _;
            let #hints = #first;
            #hints #(.or(#each))* #(#shapes)* #asynchronous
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
        Form::Struct { fields, .. } => of_fields(fields),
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
