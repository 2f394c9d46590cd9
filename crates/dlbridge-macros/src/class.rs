//! Expands `#[class]`.

use proc_macro2::{Ident, Span, TokenStream, TokenTree};
use quote::{ToTokens, format_ident, quote, quote_spanned};
use syn::ext::IdentExt;
use syn::parse::Parser;
use syn::spanned::Spanned;
use syn::{
    FnArg, ImplItem, ImplItemFn, ItemImpl, Meta, PatType, Path, ReceiverKind, Signature, Type,
    Visibility,
};

use crate::function::{Function, class_path, take_attrs};
use crate::report::Report;
use crate::special::{self, Surroundings};
use crate::{expand, generic, python_text};

#[derive(Clone, Copy, PartialEq)]
enum MemberKind {
    Constructor,
    Method,
    Static,
    Getter,
    Setter,
}

struct Member {
    kind: MemberKind,
    ident: Ident,
    function: Function,
    takes_mut_self: bool,
}

/// What stands between the parentheses of `#[class(…)]`.
#[derive(Default)]
struct Options {
    subclass: bool,
    base: Option<String>,
    gc: bool,
    tensor_class: Option<String>,
}

impl Options {
    fn parse(&mut self, tokens: TokenStream) -> syn::Result<()> {
        let parser = syn::meta::parser(|option| {
            match option.path.get_ident().map(Ident::to_string).as_deref() {
                Some("subclass") => self.subclass = true,
                Some("base") => {
                    self.base = Some(class_path(&option, "gymnasium.Env")?);
                    self.subclass = true;
                }
                Some("gc") => self.gc = true,
                Some("tensor_cls") => {
                    self.tensor_class = Some(class_path(&option, "numpy.ndarray")?)
                }
                _ => {
                    let known =
                        "unknown option; there are `base`, `gc`, `subclass` and `tensor_cls`";
                    return Err(option.error(known));
                }
            }
            Ok(())
        });
        parser.parse2(tokens)
    }
}

pub fn expand(tokens: TokenStream, item: TokenStream) -> TokenStream {
    let mut item: ItemImpl = match syn::parse2(item.clone()) {
        Ok(block) => block,
        Err(error) => {
            let error = syn::Error::new(error.span(), "`#[class]` goes on an `impl` block")
                .into_compile_error();
            return quote!(#item #error);
        }
    };
    let (mut report, mut options) = (Report::default(), Options::default());
    report.check(options.parse(tokens.clone()));
    if let Some((path, _)) = &item.trait_ {
        report.error(path, "`#[class]` goes on the struct's own `impl` block, not a trait's");
    }
    let name = match &*item.self_ty {
        Type::Path(path) if item.generics.params.is_empty() => path.path.segments.last(),
        _ => None,
    };
    let name = name.map(|segment| segment.ident.unraw().to_string()).unwrap_or_else(|| {
        report.error(&item.self_ty, "a class is a named type without generic parameters");
        String::new()
    });
    let mut members = Vec::new();
    for function in &mut item.items {
        if let ImplItem::Fn(function) = function {
            members.extend(parse_member(&name, function, &mut report));
        }
    }
    for Member { function, .. } in &mut members {
        function.tensor_class = function.tensor_class.take().or(options.tensor_class.clone());
    }
    check_members(&members, &mut report);
    check_special_methods(&members, &options, &mut report);
    if options.subclass && !members.iter().any(|member| member.kind == MemberKind::Constructor) {
        report.error(tokens, "a class needs a `#[new]` to have a subclass or a base");
    }
    let glue = report.or_expand(|| implement(&item, &name, &options, &members));
    quote!(#item #glue)
}

fn parse_member(class: &str, item: &mut ImplItemFn, report: &mut Report) -> Option<Member> {
    let hold_gil = !take_attrs(&mut item.attrs, "hold_gil").is_empty();
    let options: Vec<_> = item.attrs.extract_if(.., |attr| is_export(attr.path())).collect();
    let mut marks = Vec::new();
    for (name, kind) in [
        ("new", MemberKind::Constructor),
        ("getter", MemberKind::Getter),
        ("setter", MemberKind::Setter),
    ] {
        marks.extend(take_attrs(&mut item.attrs, name).into_iter().map(|attr| (kind, attr)));
    }
    if let Some((_, second)) = marks.get(1) {
        report.error(second, "a function is at most one of `#[new]`, `#[getter]` and `#[setter]`");
    }
    let ident = item.sig.ident.clone();
    if !matches!(item.vis, Visibility::Public(_)) {
        let is_special = special::is_called_by_python(&ident.to_string());
        if hold_gil || !options.is_empty() || !marks.is_empty() || is_special {
            report.error(ident, "only `pub` functions are members of the class");
        }
        return None;
    }
    let receiver = item.sig.receiver();
    let takes_mut_self = match receiver.map(|this| &this.kind) {
        Some(ReceiverKind::Reference(_, _, mutability)) => mutability.is_some(),
        Some(_) => {
            report.error(
                receiver,
                "Python shares the object, so a method takes `&self` or `&mut self`",
            );
            false
        }
        None => false,
    };
    let has_self = receiver.is_some();
    let this = if has_self { take_this(&mut item.sig, report) } else { None };
    let kind = marks
        .first()
        .map_or(if has_self { MemberKind::Method } else { MemberKind::Static }, |mark| mark.0);
    let name = ident.unraw().to_string();
    let property = name.strip_prefix("set_");
    let is_async = item.sig.asyncness.is_some();
    let fault = match (kind, has_self, item.sig.inputs.len()) {
        (MemberKind::Constructor | MemberKind::Setter, ..) if is_async => {
            Some("Python cannot await a constructor or a setter; make it a function of its own")
        }
        (MemberKind::Constructor, true, _) => Some("a constructor takes no `self`"),
        (MemberKind::Getter, true, 1) => None,
        (MemberKind::Getter, ..) => Some("a getter takes `&self` alone"),
        (MemberKind::Setter, true, 2) if property.is_some() => None,
        (MemberKind::Setter, ..) => {
            Some("a setter is `fn set_x(&mut self, value: T)`, or takes `&self`")
        }
        _ => None,
    };
    if let Some(fault) = fault {
        report.error(&ident, fault);
    }
    let name = if kind == MemberKind::Setter { property.unwrap_or_default() } else { &name };
    let mut function = Function {
        hold_gil,
        is_member: true,
        this: this.as_ref().map(|this| this.ty.span()),
        returns_receiver: has_self
            && mentions_reference_to(item.sig.output.to_token_stream(), class),
        ..Function::parse(name.to_owned(), &item.attrs, &mut item.sig, report)
    };
    if let Some(this) = this {
        item.sig.inputs.insert(1, FnArg::Typed(this));
    }
    for attr in &options {
        if !matches!(attr.meta, Meta::Path(_)) {
            report.check(
                attr.meta
                    .require_list()
                    .and_then(|list| function.parse_options(list.tokens.clone())),
            );
        }
        if kind == MemberKind::Constructor && function.name != name {
            report.error(attr, "a constructor has the name of its class");
        }
    }
    generic::match_lists(&mut function, &item.sig.generics, report);
    function.name = match kind {
        MemberKind::Constructor => class.to_owned(),
        _ => format!("{class}.{}", function.name),
    };
    Some(Member { kind, ident, function, takes_mut_self })
}

/// Removes the parameter after `self`, if that has `#[this]`.
fn take_this(sig: &mut Signature, report: &mut Report) -> Option<PatType> {
    let FnArg::Typed(second) = sig.inputs.iter_mut().nth(1)? else { return None };
    let mark = take_attrs(&mut second.attrs, "this").pop()?;
    report.check(mark.meta.require_path_only());
    let (this, inputs) = (second.clone(), std::mem::take(&mut sig.inputs).into_iter());
    sig.inputs = inputs.enumerate().filter(|(at, _)| *at != 1).map(|(_, input)| input).collect();
    Some(this)
}

/// Whether a type holds `&Self`, `&'a mut Self` or the like.
fn mentions_reference_to(written: TokenStream, class: &str) -> bool {
    let (mut follows_ampersand, mut is_lifetime) = (false, false);
    written.into_iter().any(|token| {
        match token {
            TokenTree::Punct(mark) if mark.as_char() == '\'' => is_lifetime = true,
            TokenTree::Punct(mark) => follows_ampersand = mark.as_char() == '&',
            TokenTree::Ident(word) if std::mem::take(&mut is_lifetime) || word == "mut" => {}
            TokenTree::Ident(word) => {
                return std::mem::take(&mut follows_ampersand) && (word == "Self" || word == class);
            }
            TokenTree::Group(group) => return mentions_reference_to(group.stream(), class),
            TokenTree::Literal(_) => {}
        }
        false
    })
}

/// Whether `path` is `export` or `dlbridge::export`.
fn is_export(path: &Path) -> bool {
    let names: Vec<_> = path.segments.iter().map(|segment| segment.ident.to_string()).collect();
    names == ["export"] || names == ["dlbridge", "export"]
}

fn check_members(members: &[Member], report: &mut Report) {
    let of = |kind| members.iter().filter(move |member| member.kind == kind);
    for second in of(MemberKind::Constructor).skip(1) {
        report.error(&second.ident, "a class has one constructor");
    }
    for (index, member) in members.iter().enumerate() {
        let is_setter = |member: &Member| member.kind == MemberKind::Setter;
        let clashes = |earlier: &Member| {
            earlier.ident != member.ident
                && earlier.function.name == member.function.name
                && is_setter(earlier) == is_setter(member)
        };
        if member.kind != MemberKind::Constructor && members[..index].iter().any(clashes) {
            report.error(&member.ident, "another member has this name");
        }
    }
    for setter in of(MemberKind::Setter) {
        if !of(MemberKind::Getter).any(|getter| getter.function.name == setter.function.name) {
            report.error(&setter.ident, "this setter has no `#[getter]`");
        }
    }
}

fn check_special_methods(members: &[Member], options: &Options, report: &mut Report) {
    let methods = members.iter().filter(|member| member.kind != MemberKind::Constructor);
    let names: Vec<_> =
        methods.clone().filter_map(|member| member.function.name.rsplit('.').next()).collect();
    let has_constructor = names.len() < members.len();
    let class =
        Surroundings { has_constructor, allows_subclasses: options.subclass, names: &names };
    for (member, name) in methods.zip(&names) {
        if let Some(why) = special::why_ignored(name, member.kind != MemberKind::Static, &class) {
            report.error(&member.ident, format_args!("Python would never call `{name}`: {why}"));
        }
    }
}

fn implement(item: &ItemImpl, name: &str, options: &Options, members: &[Member]) -> TokenStream {
    let class = &item.self_ty;
    let (mut exports, mut entries) = (Vec::new(), Vec::new());
    for (index, Member { kind, ident, function, .. }) in members.iter().enumerate() {
        let marker = format_ident!("DlbridgeMember{index}");
        let export = expand::implement(function, &quote!(#marker), &quote!(<#class>::#ident));
        exports.push(quote!(enum #marker {} #export));
        let kind = match kind {
            MemberKind::Constructor => "CONSTRUCTOR",
            MemberKind::Method => "METHOD",
            MemberKind::Static => "STATIC",
            MemberKind::Getter => "GETTER",
            MemberKind::Setter => "SETTER",
        };
        let kind = Ident::new(kind, Span::call_site());
        entries.push(quote!(::dlbridge::__private::Member::new::<#marker>(::dlbridge::__private::MemberKind::#kind)));
    }
    let constructor = members.iter().find(|member| member.kind == MemberKind::Constructor);
    let header = constructor.map(|new| format!("{name}{}\n--\n\n", new.function.text_signature()));
    let docs = constructor.map_or(item.attrs.clone(), |new| new.function.with_notes(&item.attrs));
    let doc = python_text::docstring(&header.unwrap_or_default(), &docs);
    let c_name = python_text::docstring(name, &[]);
    let Options { subclass, gc, .. } = *options;
    let (kind, storage) = match (gc, members.iter().any(|member| member.takes_mut_self)) {
        (true, _) => ("LockedClass", "COLLECTED"),
        (false, true) => ("LockedClass", "LOCKED"),
        (false, false) => ("Class", "SHARED"),
    };
    let [kind, storage] = [kind, storage].map(|name| Ident::new(name, Span::call_site()));
    if subclass || gc {
        entries.push(quote!(::dlbridge::__private::Member::options::<#class>()));
    }
    let base = match &options.base {
        Some(path) => quote!(::core::option::Option::Some(#path)),
        None => quote!(::core::option::Option::None),
    };
    let check_gc = (!gc).then(|| {
        quote_spanned! {class.span()=>
            #[allow(unused_imports)]
            use ::dlbridge::__private::Lacks as _;
            ::core::assert!(
                !::dlbridge::__private::Traits::<#class>::HAS_TRAVERSE,
                "the collector sees into a struct only if its class says `#[class(gc)]`",
            );
        }
    });
    let class_trait = quote_spanned!(class.span()=> ::dlbridge::AnyClass);
    quote! {
        const _: () = {
            #(#exports)*

            #check_gc

            impl ::dlbridge::#kind for #class {}

            impl #class_trait for #class {
                const STORAGE: ::dlbridge::__private::Storage<Self> =
                    ::dlbridge::__private::Storage::<Self>::#storage;
                const INHERITANCE: (
                    ::core::primitive::bool,
                    ::core::option::Option<&'static ::core::primitive::str>,
                ) = (#subclass, #base);

                fn info() -> &'static ::dlbridge::__private::ClassInfo {
                    static INFO: ::dlbridge::__private::ClassInfo =
                        ::dlbridge::__private::ClassInfo::new(#c_name, #doc, &[#(#entries),*]);
                    &INFO
                }
            }

            ::dlbridge::__private::class_into_value!(#class);
            ::dlbridge::__private::python_class!(#class);
            ::dlbridge::__private::library_class!(#class, #name);
        };
    }
}
