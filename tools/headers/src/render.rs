//! Runs cbindgen, and adds the few forms of C that it cannot write.

use std::fs;

use quote::quote;
use syn::Item;

use crate::Result;
use crate::module::{Abi, UNNAMED, is_opaque, tag};

/// Fields that C also knows by a second declaration, through an unnamed union.
const ALIASED_FIELDS: [(&str, &str); 2] = [
    ("enum fi_progress data_progress;", "enum fi_progress progress;"),
    ("const struct iovec *mr_iov;", "const struct fi_mr_dmabuf *dmabuf;"),
];

pub struct Renderer<'a> {
    pub abi: &'a Abi,
    config: cbindgen::Config,
}

impl<'a> Renderer<'a> {
    pub fn new(abi: &'a Abi, config: cbindgen::Config) -> Self {
        Self { abi, config }
    }

    /// The constants and types of one module.
    pub fn types(&self, module: &str) -> Result<String> {
        let items: Vec<Item> =
            self.abi.module(module)?.iter().filter(|item| !is_opaque(item)).cloned().collect();
        let mut text = self.cbindgen(&items)?.replace("[0];", "[];");
        for (field, alias) in ALIASED_FIELDS {
            text = text.replace(field, &format!("union {{\n    {field}\n    {alias}\n  }};"));
        }
        for (_, name) in items.iter().filter_map(tag).filter(|(_, name)| name.starts_with(UNNAMED))
        {
            text = text.replace(&format!("enum {name} {{"), "enum {");
        }
        Ok(format!("{}\n{text}", self.forward_declarations(&text)))
    }

    /// C would otherwise scope a structure first named in a parameter list to that list.
    fn forward_declarations(&self, text: &str) -> String {
        let structures = self.abi.items().filter_map(tag).filter(|(kind, _)| *kind == "struct ");
        let named_early = structures.filter(|(_, name)| {
            let first_use = text.find(&format!("struct {name} *"));
            let definition = text.find(&format!("struct {name} {{"));
            first_use.is_some_and(|used| definition.is_none_or(|defined| used < defined))
        });
        named_early.map(|(_, name)| format!("struct {name};\n")).collect()
    }

    /// Declares exactly `items`, and refers to every other type by its tag.
    pub fn cbindgen(&self, items: &[Item]) -> Result<String> {
        let mut config = self.config.clone();
        config.export.include = items.iter().filter_map(tag).map(|(_, name)| name).collect();
        for (kind, name) in self.abi.items().filter_map(tag) {
            if !config.export.include.contains(&name) {
                config.export.rename.insert(name.clone(), format!("{kind}{name}"));
            }
        }
        let source = tempfile::Builder::new().suffix(".rs").tempfile()?;
        fs::write(&source, quote!(#(#items)*).to_string())?;
        let mut text = Vec::new();
        cbindgen::Builder::new().with_config(config).with_src(&source).generate()?.write(&mut text);
        Ok(String::from_utf8(text)?)
    }
}
