//! Generates the public headers: `weft-headers REPOSITORY OUTPUT_DIRECTORY`.
//!
//! Each file in `templates/` is C text with two kinds of directive, each a line of its own:
//!
//! - `@types MODULE` becomes cbindgen's rendering of `src/abi/MODULE.rs`.
//! - `@forward NAME TABLE.SLOT [optional]` becomes an inline function that passes its arguments to
//!   that slot. An optional slot may be missing from an older provider's table.

mod layout;
mod module;
mod render;
mod wrapper;

use std::error::Error;
use std::fs;
use std::path::{Path, PathBuf};

use module::Abi;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn main() -> Result<()> {
    let arguments: Vec<PathBuf> = std::env::args_os().skip(1).map(PathBuf::from).collect();
    let [repository, output] = arguments.as_slice() else {
        return Err("usage: weft-headers REPOSITORY OUTPUT_DIRECTORY".into());
    };
    let abi = Abi::read(&repository.join("src/abi"))?;
    let config = cbindgen::Config::from_file(repository.join("cbindgen.toml"))?;
    let renderer = render::Renderer::new(&abi, config);
    generate(&renderer, &repository.join("tools/headers/templates"), output)
}

fn generate(renderer: &render::Renderer, templates: &Path, output: &Path) -> Result<()> {
    fs::create_dir_all(output)?;
    for entry in fs::read_dir(templates)? {
        let entry = entry?;
        let target = output.join(entry.file_name());
        if entry.file_type()?.is_dir() {
            generate(renderer, &entry.path(), &target)?;
            continue;
        }
        let body = expand(renderer, &fs::read_to_string(entry.path())?)
            .map_err(|error| format!("{}: {error}", entry.path().display()))?;
        fs::write(target, layout::header(&entry.file_name().to_string_lossy(), &body))?;
    }
    Ok(())
}

fn expand(renderer: &render::Renderer, template: &str) -> Result<String> {
    let mut text = String::new();
    for line in template.lines() {
        text += &match line.split_whitespace().collect::<Vec<_>>().as_slice() {
            ["@types", module] => renderer.types(module)?,
            ["@forward", name, slot] => wrapper::forward(renderer, name, slot, false)?,
            ["@forward", name, slot, "optional"] => wrapper::forward(renderer, name, slot, true)?,
            _ if line.starts_with('@') => return Err(format!("bad directive: {line}").into()),
            _ => line.to_owned(),
        };
        text.push('\n');
    }
    Ok(text)
}
