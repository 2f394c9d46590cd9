//! Prints the public items in the files of rustdoc's JSON that it is given, one a line.

use std::collections::HashSet;

use public_api::{Builder, PublicItem};

fn implements_a_trait(item: &PublicItem) -> bool {
    let text = item.to_string();
    text.starts_with("impl") && text.contains(" for ")
}

fn main() -> public_api::Result<()> {
    for path in std::env::args_os().skip(1) {
        let api = Builder::from_rustdoc_json(path).omit_blanket_impls(true).build()?;
        let impls: HashSet<_> =
            api.items().filter(|item| implements_a_trait(item)).map(PublicItem::id).collect();
        // The trait says what its methods are.
        let is_implied = |item: &PublicItem| {
            item.parent_id().is_some_and(|parent| impls.contains(&parent))
                && !item.to_string().starts_with("pub type")
        };
        api.items().filter(|item| !is_implied(item)).for_each(|item| println!("{item}"));
    }
    Ok(())
}
