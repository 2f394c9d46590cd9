//! The macros' errors, and their output among hostile names.

#[test]
fn misuse_is_reported_at_the_users_tokens() {
    trybuild::TestCases::new().compile_fail("tests/ui/*.rs");
}

#[no_implicit_prelude]
#[allow(dead_code, non_camel_case_types)]
mod hygiene {
    struct Result;
    struct Option;
    struct Export;
    struct C(::core::primitive::u8);

    #[::dlbridge::export]
    pub fn call(
        call: i32,
        result: i32,
        #[default(3)] argument0: i32,
        #[rest] rest: ::std::vec::Vec<i32>,
    ) -> i32 {
        call * 1000 + result * 100 + argument0 * 10 + rest.len() as i32
    }

    #[::dlbridge::export]
    pub fn first_word<'a>(text: &'a str, _other: &str) -> &'a str {
        text.split_once(' ').map_or(text, |parts| parts.0)
    }

    #[::dlbridge::export(T in [f32, i64])]
    pub fn sizes<T: ::dlbridge::Element>(
        #[shape(..sizes, call)] choice0: ::dlbridge::TensorView<'_, T>,
        #[shape(call)]
        #[rest]
        hints: ::std::vec::Vec<::dlbridge::TensorView<'_, T, 1>>,
    ) -> usize {
        choice0.len() * 10 + hints.len()
    }

    #[::dlbridge::export]
    pub async fn awaited(result: i32, receiver: i32) -> i32 {
        result + receiver
    }

    #[::dlbridge::exception(base = "KeyError")]
    #[derive(::core::fmt::Debug, ::thiserror::Error)]
    #[error("missing")]
    pub struct Missing {
        error: i32,
    }

    #[::dlbridge::class]
    impl C {
        #[new]
        pub fn new() -> Self {
            Self(1)
        }
    }

    #[derive(::dlbridge::Traverse)]
    struct Open<T> {
        visitor: T,
        field0: ::dlbridge::Value,
    }

    #[derive(::dlbridge::Traverse)]
    struct D(Open<::dlbridge::Function>);

    #[::dlbridge::class(gc, base = "abc.ABC", tensor_cls = "numpy.ndarray")]
    impl D {
        #[new]
        pub fn new(visitor: ::dlbridge::Function, field0: ::dlbridge::Value) -> Self {
            Self(Open { visitor, field0 })
        }

        pub fn chain(&mut self, #[this] _me: ::dlbridge::Handle<Self>, this: i32) -> &mut Self {
            self.0.field0 = ::core::convert::From::from(this as i64);
            self
        }
    }
}

#[test]
fn the_expansion_depends_on_no_name_in_scope() {
    assert_eq!(dlbridge::function!(hygiene::call).call::<i32>((1, 2)).unwrap(), 1230);
    let word = dlbridge::function!(hygiene::first_word).call::<String>(("borrowed result", ""));
    assert_eq!(word.unwrap(), "borrowed");
    let x = dlbridge::Tensor::zeros::<i64>([3]).unwrap();
    assert_eq!(dlbridge::function!(hygiene::sizes).call::<i32>((&x, &x)).unwrap(), 31);
}
