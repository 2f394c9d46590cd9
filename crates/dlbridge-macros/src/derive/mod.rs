//! Derives `FromValue` and `IntoValue`.

mod form;
mod read;
mod write;

use proc_macro2::TokenStream;
use syn::{Generics, parse_quote};

pub use self::form::{Field, Fields, Form, Variant};
pub use self::read::from_value;
pub use self::write::into_value;

fn with_bound(generics: &Generics, bound: &TokenStream) -> Generics {
    let mut bounded = generics.clone();
    bounded.type_params_mut().for_each(|param| param.bounds.push(parse_quote!(#bound)));
    bounded
}
