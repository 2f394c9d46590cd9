//! Parses a struct or enum, and its `#[dlbridge(…)]` options, into the form that it crosses in.

use proc_macro2::Ident;
use quote::ToTokens;
use syn::ext::IdentExt;
use syn::meta::ParseNestedMeta;
use syn::{
    Attribute, Data, DataStruct, DeriveInput, Error, Expr, LitStr, Member, Result, Token, Type,
    parse_quote,
};

use crate::python_text::snake_case;

pub enum Form {
    Struct { fields: Fields, ignores_unknown: bool },
    Enum { variants: Vec<Variant>, is_untagged: bool },
}

/// The fields of a struct or of a variant.
pub enum Fields {
    Record(Vec<Field>),
    Tuple(Vec<Field>),
    Newtype(Box<Field>),
}

pub struct Field {
    pub member: Member,
    pub key: String,
    pub written: Type,
    pub default: Option<Expr>,
}

pub struct Variant {
    pub ident: Ident,
    pub name: String,
    pub fields: Option<Fields>,
}

fn parse_options(
    attrs: &[Attribute],
    mut parse: impl FnMut(ParseNestedMeta<'_>) -> Result<()>,
) -> Result<()> {
    let mut ours = attrs.iter().filter(|attr| attr.path().is_ident("dlbridge"));
    ours.try_for_each(|attr| attr.parse_nested_meta(&mut parse))
}

fn parse_rename(option: &ParseNestedMeta<'_>, name: &mut Option<String>) -> Result<()> {
    match name.replace(option.value()?.parse::<LitStr>()?.value()) {
        Some(_) => Err(option.error("this has been renamed already")),
        None => Ok(()),
    }
}

/// Refuses a name that an earlier item has, since one of the two could never be read.
fn check_distinct<'a>(names: impl Iterator<Item = (&'a String, impl ToTokens)>) -> Result<()> {
    let mut seen = Vec::new();
    for (name, item) in names {
        if seen.contains(&name) {
            return Err(Error::new_spanned(item, format!("the name '{name}' is taken")));
        }
        seen.push(name);
    }
    Ok(())
}

impl Field {
    fn parse((member, field): (Member, &syn::Field)) -> Result<Self> {
        let (mut default, mut key) = (None, None);
        parse_options(&field.attrs, |option| {
            if option.path.is_ident("rename") {
                if field.ident.is_none() {
                    return Err(option.error("only a named field can be renamed"));
                }
                return parse_rename(&option, &mut key);
            }
            if !option.path.is_ident("default") {
                return Err(option.error("unknown option; a field has `default` and `rename`"));
            }
            if field.ident.is_none() || default.is_some() {
                return Err(option.error("only a named field has a default, and only one"));
            }
            default = Some(match option.input.peek(Token![=]) {
                true => option.value()?.parse()?,
                false => parse_quote!(::core::default::Default::default()),
            });
            Ok(())
        })?;
        let key = key.or_else(|| field.ident.as_ref().map(|name| name.unraw().to_string()));
        Ok(Self { member, key: key.unwrap_or_default(), written: field.ty.clone(), default })
    }
}

impl Fields {
    /// `None` if there are no fields.
    fn parse(written: &syn::Fields) -> Result<Option<Self>> {
        let fields = written.members().zip(written).map(Field::parse);
        let mut fields = fields.collect::<Result<Vec<_>>>()?;
        Ok(Some(match (written, fields.len()) {
            (_, 0) => return Ok(None),
            (syn::Fields::Named(_), _) => {
                check_distinct(fields.iter().map(|field| (&field.key, &field.member)))?;
                Self::Record(fields)
            }
            (_, 1) => Self::Newtype(fields.remove(0).into()),
            _ => Self::Tuple(fields),
        }))
    }

    pub fn all(&self) -> &[Field] {
        match self {
            Self::Record(fields) | Self::Tuple(fields) => fields,
            Self::Newtype(field) => std::slice::from_ref(field),
        }
    }
}

impl Variant {
    fn parse(variant: &syn::Variant) -> Result<Self> {
        let mut name = None;
        parse_options(&variant.attrs, |option| match option.path.is_ident("rename") {
            true => parse_rename(&option, &mut name),
            false => Err(option.error("unknown option; a variant has `rename`")),
        })?;
        Ok(Self {
            ident: variant.ident.clone(),
            name: name.unwrap_or_else(|| snake_case(&variant.ident.unraw().to_string())),
            fields: Fields::parse(&variant.fields)?,
        })
    }
}

impl Form {
    pub fn parse(input: &DeriveInput) -> Result<Self> {
        let (mut is_untagged, mut ignores_unknown) = (false, false);
        parse_options(&input.attrs, |option| {
            match &input.data {
                Data::Enum(_) if option.path.is_ident("untagged") => is_untagged = true,
                Data::Struct(DataStruct { fields: syn::Fields::Named(_), .. })
                    if option.path.is_ident("ignore_unknown") =>
                {
                    ignores_unknown = true
                }
                _ => {
                    return Err(option.error(
                        "unknown option; an enum has `untagged`, and a struct with named fields has `ignore_unknown`",
                    ));
                }
            }
            Ok(())
        })?;
        let form = match &input.data {
            Data::Struct(data) => {
                Fields::parse(&data.fields)?.map(|fields| Self::Struct { fields, ignores_unknown })
            }
            Data::Enum(data) if !data.variants.is_empty() => {
                let variants: Vec<_> =
                    data.variants.iter().map(Variant::parse).collect::<Result<_>>()?;
                check_distinct(variants.iter().map(|variant| (&variant.name, &variant.ident)))?;
                Some(Self::Enum { variants, is_untagged })
            }
            _ => None,
        };
        let fault = "this takes a struct with fields or an enum with variants";
        form.ok_or_else(|| Error::new_spanned(&input.ident, fault))
    }
}
