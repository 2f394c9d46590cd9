//! The body of `Export::invoke` or `start`, which reads the arguments, checks them and calls the function.
//!
//! The types are inferred from the callee. The spans make the compiler report a type that cannot be
//! converted at the user's own parameter or result.

use proc_macro2::{Ident, Span, TokenStream};
use quote::{format_ident, quote, quote_spanned};

use crate::function::{Function, Param, ParamKind};
use crate::generic::Instantiation;
use crate::{hint, shape};

/// The name of the parameter of `invoke`.
pub fn call(at: Span) -> Ident {
    Ident::new("call", Span::mixed_site().located_at(at))
}

/// The variable that holds each argument.
fn arguments(function: &Function) -> Vec<Ident> {
    let name = |(index, param): (usize, &Param)| {
        format_ident!("argument{index}", span = Span::mixed_site().located_at(param.type_span))
    };
    function.params.iter().enumerate().map(name).collect()
}

pub fn body(function: &Function, instantiations: &[Instantiation]) -> TokenStream {
    if !function.lists.is_empty() {
        return generic_body(function, instantiations);
    }
    let (arguments, reads) = (arguments(function), function.params.iter().map(read));
    let run = run(function, &instantiations[0]);
    quote!(#(let #arguments = #reads;)* #run)
}

fn read(param: &Param) -> TokenStream {
    let (span, call, index) = (param.type_span, call(param.type_span), param.index);
    match &param.kind {
        ParamKind::Required => quote_spanned!(span=> #call.required(#index)?),
        ParamKind::Default(default) => quote_spanned! {span=>
            match #call.optional(#index)? {
                ::core::option::Option::Some(given) => given,
                ::core::option::Option::None => #default,
            }
        },
        ParamKind::Rest => quote_spanned!(span=> #call.rest()?),
    }
}

/// What follows once every argument is read.
fn run(function: &Function, Instantiation { callee, .. }: &Instantiation) -> TokenStream {
    let (span, call) = (function.result_span, call(function.result_span));
    let (mut arguments, result) = (arguments(function), Ident::new("result", span));
    let checks = shape::check_arguments(function, &call, &arguments);
    let this = function.this.map(|span| {
        let (this, call) =
            (Ident::new("this", Span::mixed_site().located_at(span)), self::call(span));
        arguments.insert(1, this.clone());
        quote_spanned!(span=> let #this = #call.required(0)?;)
    });
    let (private, receiver) =
        (quote_spanned!(span=> ::dlbridge::__private), Ident::new("receiver", call.span()));
    let find_receiver = (function.returns_receiver)
        .then(|| quote_spanned!(span=> let #receiver = #private::Receiver::of(&#call)?;));
    let mut finished = quote!(#result);
    if function.returns_receiver {
        finished = quote_spanned!(span=> #private::OwnInstance::shared(#result, &#receiver));
    }
    let called = quote_spanned!(span=> #callee(#(#arguments),*));
    let finish = if function.is_async {
        let adapted = crate::result::adapted(function, quote!(#result));
        quote_spanned! {span=>
            ::core::result::Result::Ok(#call.finish_later(#called, move |#result| {
                let #result = #adapted;
                #finished
            }))
        }
    } else {
        let adapted = crate::result::adapted(function, called);
        quote_spanned! {span=>
            let #result = #call.run(move || #adapted);
            #call.finish(#finished)
        }
    };
    quote_spanned! {span=>
        #checks
        #this
        #find_receiver
        #call.prepare()?;
        #finish
    }
}

/// Reads the arguments in their order, as any function does, since the first tensor decides the
/// class of the results and the stream. Those whose type depends on a type parameter are only
/// opened, and are closed in the branch of the instantiation that they have chosen.
fn generic_body(function: &Function, instantiations: &[Instantiation]) -> TokenStream {
    let (arguments, lists) = (arguments(function), &function.lists);
    let inferred = instantiations.iter().enumerate().map(|(at, it)| hint::infer(function, it, at));
    let (inference, types): (Vec<_>, Vec<_>) = inferred.map(|it| (it.code, it.params)).unzip();
    let choices: Vec<_> =
        (0..lists.len()).map(|at| format_ident!("choice{at}", span = Span::mixed_site())).collect();
    let (mut opening, mut closing) = (Vec::new(), vec![Vec::new(); instantiations.len()]);
    for (at, (param, argument)) in function.params.iter().zip(&arguments).enumerate() {
        let (span, call, index, read) =
            (param.type_span, call(param.type_span), param.index, read(param));
        let depends_on: Vec<_> =
            (0..lists.len()).filter(|&list| lists[list].is_in(&param.written)).collect();
        let list = match depends_on[..] {
            [] => {
                opening.push(quote!(let #argument = #read;));
                continue;
            }
            [list] => list,
            // No tensor has two element types.
            _ => {
                closing.iter_mut().for_each(|steps| steps.push(quote!(let #argument = #read;)));
                continue;
            }
        };
        let (open, close, place) = match param.kind {
            ParamKind::Rest => (quote!(open_rest), quote!(close_rest), quote!(&#call)),
            _ => (quote!(open), quote!(close), quote!(&#call, #index)),
        };
        let varies_alone = |instantiation: &Instantiation| {
            instantiation
                .indices
                .iter()
                .enumerate()
                .all(|(other, &index)| other == list || index == 0)
        };
        let along_list = instantiations
            .iter()
            .zip(&types)
            .filter(|(instantiation, _)| varies_alone(instantiation));
        let along_list = along_list.map(|(_, types)| &types[at]);
        let (first, choice) = (&types[0][at], &choices[list]);
        opening.push(quote! {
            let #argument = #first.#open(#place, [#(#along_list.dtype()),*], &mut #choice)?;
        });
        for (steps, types) in closing.iter_mut().zip(&types) {
            let inferred = &types[at];
            steps.push(quote_spanned! {span=>
                let #argument = match #inferred.#close(#place, #argument)? {
                    ::core::option::Option::Some(closed) => closed,
                    ::core::option::Option::None => #read,
                };
            });
        }
    }
    let branches =
        instantiations.iter().zip(closing).enumerate().map(|(at, (instantiation, closing))| {
            let Instantiation { indices, aliases, .. } = instantiation;
            let pattern =
                if at + 1 == instantiations.len() { quote!(_) } else { quote!([#(#indices),*]) };
            let run = run(function, instantiation);
            quote!(#pattern => { #aliases #(#closing)* #run })
        });
    let counts = lists.iter().map(|list| list.types.len());
    quote! {
        #[allow(unused_imports)]
        use ::dlbridge::__private::Untyped as _;
        #(#inference)*
        #(#[allow(unused_mut)] let mut #choices = ::dlbridge::__private::Choice::among(#counts);)*
        #(#opening)*
        match [#(#choices.index()),*] {
            #(#branches)*
        }
    }
}
