//! The call of the user's function, with its result made into a type that converts.

use proc_macro2::{Ident, TokenStream};
use quote::quote_spanned;

use crate::function::Function;

/// An expression for the result of `call`. The core's `export/adapt.rs` has the rules.
pub fn adapted(function: &Function, call: TokenStream) -> TokenStream {
    let (span, holds_gil) = (function.result_span, function.hold_gil);
    let result = Ident::new("result", proc_macro2::Span::mixed_site().located_at(span));
    let inferred = quote_spanned!(span=> ::dlbridge::__private::Inferred::of(&#result));
    let stop = match function.name.split_once('.') {
        Some((_, "__next__")) => Some("StopIteration"),
        Some((_, "__anext__")) if function.is_async => Some("StopAsyncIteration"),
        _ => None,
    };
    let stop = stop
        .map(|stop| quote_spanned!(span=> let #result = #inferred.stop_at_none(#result, #stop);));
    quote_spanned! {span=> {
        #[allow(unused_imports)]
        use ::dlbridge::__private::{Adapt as _, StopsByError as _};
        let #result = #call;
        #stop
        #inferred.adapt(#result, #holds_gil)
    }}
}
