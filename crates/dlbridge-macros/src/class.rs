//! Expands `#[class]`.

use proc_macro2::{Ident, Span, TokenStream};
use quote::{format_ident, quote, quote_spanned};
use syn::ext::IdentExt;
use syn::spanned::Spanned;
use syn::{ImplItem, ImplItemFn, ItemImpl, Meta, Path, ReceiverKind, Type, Visibility};

use crate::function::{Function, take_attrs};
use crate::report::Report;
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
}

pub fn expand(options: TokenStream, item: TokenStream) -> TokenStream {
    let mut item: ItemImpl = match syn::parse2(item.clone()) {
        Ok(block) => block,
        Err(error) => {
            let error = syn::Error::new(error.span(), "`#[class]` goes on an `impl` block")
                .into_compile_error();
            return quote!(#item #error);
        }
    };
    let mut report = Report::default();
    if !options.is_empty() {
        report.error(options, "`#[class]` takes no options");
    }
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
    check_members(&members, &mut report);
    let glue = report.or_expand(|| implement(&item, &name, &members));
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
        if hold_gil || !options.is_empty() || !marks.is_empty() {
            report.error(ident, "only `pub` functions are members of the class");
        }
        return None;
    }
    let receiver = item.sig.receiver();
    if let Some(receiver) =
        receiver.filter(|this| !matches!(this.kind, ReceiverKind::Reference(_, _, None)))
    {
        report.error(receiver, "threads share the object, so methods take `&self`; keep mutable state in a `Mutex` or an atomic");
    }
    let has_self = receiver.is_some();
    let kind = marks
        .first()
        .map_or(if has_self { MemberKind::Method } else { MemberKind::Static }, |mark| mark.0);
    let name = ident.unraw().to_string();
    let property = name.strip_prefix("set_");
    let fault = match (kind, has_self, item.sig.inputs.len()) {
        (MemberKind::Constructor, true, _) => Some("a constructor takes no `self`"),
        (MemberKind::Getter, true, 1) => None,
        (MemberKind::Getter, ..) => Some("a getter takes `&self` alone"),
        (MemberKind::Setter, true, 2) if property.is_some() => None,
        (MemberKind::Setter, ..) => Some("a setter is `fn set_x(&self, value: T)`"),
        _ => None,
    };
    if let Some(fault) = fault {
        report.error(&ident, fault);
    }
    let name = if kind == MemberKind::Setter { property.unwrap_or_default() } else { &name };
    let mut function = Function {
        hold_gil,
        is_member: true,
        ..Function::parse(name.to_owned(), &item.attrs, &mut item.sig, report)
    };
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
    Some(Member { kind, ident, function })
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

fn implement(item: &ItemImpl, name: &str, members: &[Member]) -> TokenStream {
    let class = &item.self_ty;
    let (mut exports, mut entries) = (Vec::new(), Vec::new());
    for (index, Member { kind, ident, function }) in members.iter().enumerate() {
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
    let class_trait = quote_spanned!(class.span()=> ::dlbridge::Class);
    quote! {
        const _: () = {
            #(#exports)*

            impl #class_trait for #class {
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
