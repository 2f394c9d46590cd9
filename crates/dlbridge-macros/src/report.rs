//! Collects mistakes, so that the user sees them all in one compilation.

use std::fmt::Display;

use proc_macro2::TokenStream;
use quote::ToTokens;

#[derive(Default)]
pub struct Report(Vec<syn::Error>);

impl Report {
    pub fn error(&mut self, at: impl ToTokens, message: impl Display) {
        self.0.push(syn::Error::new_spanned(at, message));
    }

    pub fn check<T>(&mut self, result: syn::Result<T>) -> Option<T> {
        result.map_err(|error| self.0.push(error)).ok()
    }

    /// The mistakes as compile errors, or else the expansion.
    pub fn or_expand(self, expand: impl FnOnce() -> TokenStream) -> TokenStream {
        if self.0.is_empty() {
            return expand();
        }
        self.0.into_iter().map(syn::Error::into_compile_error).collect()
    }
}
