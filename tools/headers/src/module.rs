//! Reads `src/abi`, and restates it in the Rust that cbindgen turns into the C we want.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use syn::{Item, ItemConst, ItemStruct, ItemType, Type, Visibility, parse_quote};

use crate::Result;

/// Starts the name of an enumeration that has none in C.
pub const UNNAMED: &str = "Unnamed";

pub struct Abi {
    modules: BTreeMap<String, Vec<Item>>,
}

impl Abi {
    pub fn read(directory: &Path) -> Result<Self> {
        let mut modules = BTreeMap::new();
        for entry in fs::read_dir(directory)? {
            let path = entry?.path();
            let name = path.file_stem().unwrap_or_default().to_string_lossy().into_owned();
            // A comment over a group of items reaches the header only as documentation.
            let source = fs::read_to_string(&path)?.replace("\n// ", "\n/// ");
            if !matches!(name.as_str(), "mod" | "names") {
                modules.insert(name, restate(&syn::parse_file(&source)?.items));
            }
        }
        Ok(Self { modules })
    }

    pub fn module(&self, name: &str) -> Result<&[Item]> {
        Ok(self.modules.get(name).ok_or_else(|| format!("no module {name}"))?)
    }

    pub fn items(&self) -> impl Iterator<Item = &Item> {
        self.modules.values().flatten()
    }

    pub fn structure(&self, name: &str) -> Result<&ItemStruct> {
        let found = self.items().find_map(|item| match item {
            Item::Struct(structure) if structure.ident == name => Some(structure),
            _ => None,
        });
        Ok(found.ok_or_else(|| format!("no structure {name}"))?)
    }
}

/// The keyword and name by which C refers to a type.
pub fn tag(item: &Item) -> Option<(&'static str, String)> {
    match item {
        Item::Struct(item) => Some(("struct ", item.ident.to_string())),
        Item::Union(item) => Some(("union ", item.ident.to_string())),
        Item::Enum(item) => Some(("enum ", item.ident.to_string())),
        Item::Type(item) => Some(("", item.ident.to_string())),
        _ => None,
    }
}

/// Whether C sees only the structure's name.
pub fn is_opaque(item: &Item) -> bool {
    matches!(item, Item::Struct(structure)
        if structure.fields.iter().all(|field| field.vis == Visibility::Inherited))
}

/// Gathers each integer alias and its constants into an enumeration.
fn restate(items: &[Item]) -> Vec<Item> {
    let enumerations: Vec<&ItemType> = items
        .iter()
        .filter_map(|item| match item {
            Item::Type(alias) if !alias.ident.to_string().ends_with("_t") => Some(alias),
            _ => None,
        })
        .collect();
    let restated = items.iter().filter_map(|item| match item {
        Item::Type(alias) if enumerations.contains(&alias) => Some(enumeration(alias, items)),
        Item::Const(constant) if enumerations.iter().any(|of| is_member(constant, of)) => None,
        Item::Const(_) | Item::Struct(_) | Item::Type(_) | Item::Union(_) => Some(item.clone()),
        _ => None,
    });
    restated.collect()
}

fn is_member(constant: &ItemConst, alias: &ItemType) -> bool {
    matches!(&*constant.ty, Type::Path(path) if path.path.is_ident(&alias.ident))
}

fn enumeration(alias: &ItemType, items: &[Item]) -> Item {
    let variants = items.iter().filter_map(|item| match item {
        Item::Const(constant) if is_member(constant, alias) => {
            let ItemConst { attrs, ident, expr, .. } = constant;
            Some(quote::quote!(#(#attrs)* #ident = #expr))
        }
        _ => None,
    });
    let name = match alias.vis {
        Visibility::Inherited => quote::format_ident!("{UNNAMED}{}", alias.ident),
        _ => alias.ident.clone(),
    };
    let attrs = &alias.attrs;
    parse_quote!(#(#attrs)* #[repr(C)] pub enum #name { #(#variants),* })
}
