//! Parses and checks a function that is to be exported.

use proc_macro2::{Span, TokenStream};
use quote::ToTokens;
use syn::ext::IdentExt;
use syn::meta::ParseNestedMeta;
use syn::parse::Parser;
use syn::spanned::Spanned;
use syn::{
    Attribute, Expr, FnArg, LitStr, Pat, PatType, ReturnType, Safety, Signature, Token, Type,
};

use crate::generic::{self, TypeList};
use crate::python_text;
use crate::report::Report;
use crate::shape::{self, Shape};

pub struct Function {
    /// What callers see; for a method, `Class.method`.
    pub name: String,
    pub hold_gil: bool,
    pub hold_gil_below: Option<Expr>,
    pub is_async: bool,
    pub capturable: bool,
    pub tensor_class: Option<String>,
    /// One for each type parameter.
    pub lists: Vec<TypeList>,
    pub docs: Vec<Attribute>,
    pub params: Vec<Param>,
    pub result_span: Span,
    /// Whether it belongs to a class, and so has no builtin of its own.
    pub is_member: bool,
    /// Where a method has a `#[this]` parameter. It follows `self`, and is not among `params`.
    pub this: Option<Span>,
    /// Whether it is a method whose result is, or holds, a reference to its receiver.
    pub returns_receiver: bool,
}

pub struct Param {
    pub name: String,
    /// Its place among the parameters other than `#[rest]`.
    pub index: usize,
    /// Its type, or nothing for a receiver.
    pub written: TokenStream,
    pub type_span: Span,
    pub kind: ParamKind,
    pub shape: Option<Shape>,
}

pub enum ParamKind {
    Required,
    Default(Box<Expr>),
    Rest,
}

/// Removes the attributes called `name` and returns them.
pub fn take_attrs(attrs: &mut Vec<Attribute>, name: &str) -> Vec<Attribute> {
    attrs.extract_if(.., |attr| attr.path().is_ident(name)).collect()
}

impl Function {
    /// Checks `sig`, and removes our attributes from its parameters. A receiver becomes `self`.
    pub fn parse(
        name: String,
        attrs: &[Attribute],
        sig: &mut Signature,
        report: &mut Report,
    ) -> Self {
        check_qualifiers(sig, report);
        let mut params: Vec<Param> = Vec::new();
        for input in &mut sig.inputs {
            let index = params.iter().filter(|it| !matches!(it.kind, ParamKind::Rest)).count();
            let param = match input {
                FnArg::Receiver(this) => {
                    for attr in take_attrs(&mut this.attrs, "shape") {
                        report.error(attr, "`#[shape]` goes on a tensor");
                    }
                    Param {
                        name: "self".into(),
                        index,
                        written: TokenStream::new(),
                        type_span: this.span(),
                        kind: ParamKind::Required,
                        shape: None,
                    }
                }
                FnArg::Typed(typed) => parse_param(typed, index, report),
            };
            let has =
                |wanted: fn(&ParamKind) -> bool| params.iter().any(|earlier| wanted(&earlier.kind));
            let after_rest = has(|kind| matches!(kind, ParamKind::Rest));
            match param.kind {
                ParamKind::Rest if after_rest => {
                    report.error(input, "only one parameter can be `#[rest]`")
                }
                ParamKind::Required
                    if !after_rest && has(|kind| matches!(kind, ParamKind::Default(_))) =>
                {
                    report.error(
                        input,
                        "a parameter without a default cannot follow one with a default",
                    );
                }
                _ => {}
            }
            params.push(param);
        }
        shape::check_names(&params, report);
        let result_span = match &sig.output {
            ReturnType::Type(_, result) => result.span(),
            ReturnType::Default => sig.ident.span(),
        };
        Self {
            name,
            hold_gil: false,
            hold_gil_below: None,
            is_async: sig.asyncness.is_some(),
            capturable: false,
            tensor_class: None,
            lists: Vec::new(),
            docs: attrs.to_vec(),
            params,
            result_span,
            is_member: false,
            this: None,
            returns_receiver: false,
        }
    }

    /// Applies what stands between the parentheses of `#[export(…)]`.
    pub fn parse_options(&mut self, options: TokenStream) -> syn::Result<()> {
        let parser = syn::meta::parser(|option| {
            if option.input.peek(Token![in]) {
                self.lists
                    .push(TypeList::parse(option.path.require_ident()?.clone(), option.input)?);
            } else if option.path.is_ident("hold_gil") {
                self.hold_gil = true;
            } else if option.path.is_ident("hold_gil_below") {
                self.hold_gil_below = Some(option.value()?.parse()?);
            } else if option.path.is_ident("capturable") {
                self.capturable = true;
            } else if option.path.is_ident("name") {
                let name: LitStr = option.value()?.parse()?;
                if !python_text::is_identifier(&name.value()) {
                    return Err(syn::Error::new_spanned(name, "this is not a Python identifier"));
                }
                self.name = name.value();
            } else if option.path.is_ident("tensor_cls") {
                self.tensor_class = Some(class_path(&option, "numpy.ndarray")?);
            } else {
                return Err(option.error(
                    "unknown option; there are `capturable`, `hold_gil`, `hold_gil_below`, `name`, `tensor_cls` and `T in […]`",
                ));
            }
            Ok(())
        });
        parser.parse2(options)?;
        match &self.hold_gil_below {
            Some(size) if self.hold_gil => Err(syn::Error::new_spanned(
                size,
                "`hold_gil` keeps the GIL at every size; use it or `hold_gil_below`",
            )),
            _ => Ok(()),
        }
    }

    /// The parameters that have a `#[shape]`, each with its place among all parameters.
    pub fn shapes(&self) -> impl Iterator<Item = (usize, &Param, &Shape)> {
        let params = self.params.iter().enumerate();
        params.filter_map(|(index, param)| Some((index, param, param.shape.as_ref()?)))
    }

    /// The doc comment in `attrs`, followed by what `help()` says of the shapes and the dtypes.
    pub fn with_notes(&self, attrs: &[Attribute]) -> Vec<Attribute> {
        let shapes =
            self.shapes().map(|(_, param, shape)| format!("{} {}", param.name, shape.text()));
        let shapes = shapes.collect::<Vec<_>>().join(", ");
        let mut lines = Vec::from_iter((!shapes.is_empty()).then(|| format!("Shapes: {shapes}")));
        for list in &self.lists {
            let params = self.params.iter().filter(|param| list.is_in(&param.written));
            let params = params.map(|param| &*param.name).collect::<Vec<_>>().join(", ");
            let dtypes = list.types.iter().map(generic::dtype_name).collect::<Vec<_>>();
            lines.push(format!("Generic over {}: {params}", dtypes.join(" | ")));
        }
        if !lines.is_empty() && attrs.iter().any(|attr| attr.path().is_ident("doc")) {
            lines.insert(0, String::new());
        }
        let notes = lines.iter().map(|line| syn::parse_quote!(#[doc = #line]));
        attrs.iter().cloned().chain(notes).collect()
    }

    /// The parameter list as Python writes it.
    pub fn text_signature(&self) -> String {
        let param = |Param { name, kind, .. }: &Param| match kind {
            ParamKind::Required => name.clone(),
            ParamKind::Rest => format!("*{name}"),
            ParamKind::Default(expr) => {
                format!("{name}={}", python_text::literal(expr).as_deref().unwrap_or("..."))
            }
        };
        format!("({})", self.params.iter().map(param).collect::<Vec<_>>().join(", "))
    }
}

/// The value of an option that names a Python class, as `example` does.
pub fn class_path(option: &ParseNestedMeta<'_>, example: &str) -> syn::Result<String> {
    let literal: LitStr = option.value()?.parse()?;
    let path = literal.value();
    if !path.contains('.') || !path.split('.').all(python_text::is_identifier) {
        let message = format!("write a module and a class, such as \"{example}\"");
        return Err(syn::Error::new_spanned(literal, message));
    }
    Ok(path)
}

/// Whether `written` could be a struct under `#[class]`. The compiler checks those that could.
fn may_be_class(written: &Type) -> bool {
    let Type::Path(path) = written else { return matches!(written, Type::Group(_)) };
    path.path.segments.last().is_some_and(|last| {
        let name = last.ident.to_string();
        last.arguments.is_empty()
            && name.starts_with(char::is_uppercase)
            && !matches!(&*name, "Tensor" | "TensorRef" | "String")
    })
}

fn check_qualifiers(sig: &Signature, report: &mut Report) {
    if let Safety::Unsafe(token) = sig.safety {
        report.error(
            token,
            "an exported function cannot be `unsafe`: its callers cannot keep a contract",
        );
    }
}

fn parse_param(typed: &mut PatType, index: usize, report: &mut Report) -> Param {
    let name = match &*typed.pat {
        Pat::Ident(pattern) => pattern.ident.unraw().to_string(),
        pattern => {
            report
                .error(pattern, "a parameter needs a plain name, for callers to use as a keyword");
            String::new()
        }
    };
    if python_text::is_keyword(&name) {
        report.error(&typed.pat, format!("`{name}` is a keyword in Python; choose another name"));
    }
    match &*typed.ty {
        Type::ImplTrait(_) => {
            report.error(&typed.ty, "an exported function cannot take `impl Trait`")
        }
        Type::Reference(reference)
            if reference.mutability.is_some() && !may_be_class(&reference.elem) =>
        {
            report.error(&typed.ty, "arguments are shared, so only an instance of a class can be `&mut`; to write a tensor, take a `TensorMut`");
        }
        _ => {}
    }
    for attr in take_attrs(&mut typed.attrs, "this") {
        report.error(attr, "`#[this]` goes on the parameter that follows a method's `self`");
    }
    let mut kinds = Vec::new();
    for attr in take_attrs(&mut typed.attrs, "default") {
        kinds.extend(report.check(attr.parse_args()).map(|expr| (ParamKind::Default(expr), attr)));
    }
    for attr in take_attrs(&mut typed.attrs, "rest") {
        report.check(attr.meta.require_path_only());
        kinds.push((ParamKind::Rest, attr));
    }
    let mut kinds = kinds.into_iter();
    let kind = kinds.next().map_or(ParamKind::Required, |(kind, _)| kind);
    for (_, attr) in kinds {
        report.error(attr, "a parameter takes one `#[default]` or one `#[rest]`");
    }
    let mut shapes = take_attrs(&mut typed.attrs, "shape").into_iter();
    let shape = shapes.next().and_then(|attr| report.check(Shape::parse(&attr)));
    for attr in shapes {
        report.error(attr, "a parameter takes one `#[shape]`");
    }
    Param {
        name,
        index,
        written: typed.ty.to_token_stream(),
        type_span: typed.ty.span(),
        kind,
        shape,
    }
}
