//! What a library's file says of it, which can be read without running it.
#![forbid(unsafe_code)]

use std::error::Error;
use std::fs::File;
use std::path::Path;

use ::object::elf::{self, FileHeader64};
use ::object::read::elf::{Dyn, FileHeader, SectionHeader, Sym};
use ::object::{NativeEndian as Native, ReadCache, SymbolIndex};

type Header = FileHeader64<Native>;
type Outcome<T> = Result<T, Box<dyn Error>>;

/// The machine, and its relocations that hold the address of a function.
#[cfg(target_arch = "x86_64")]
const NATIVE: (u16, [u32; 3]) =
    (elf::EM_X86_64, [elf::R_X86_64_JUMP_SLOT, elf::R_X86_64_GLOB_DAT, elf::R_X86_64_64]);
#[cfg(target_arch = "aarch64")]
const NATIVE: (u16, [u32; 3]) =
    (elf::EM_AARCH64, [elf::R_AARCH64_JUMP_SLOT, elf::R_AARCH64_GLOB_DAT, elf::R_AARCH64_ABS64]);

/// A word that the loader fills with a symbol's address. Both offsets count from the library's base.
pub struct Reference {
    pub name: String,
    pub place: usize,
    /// Where the file has that symbol itself.
    pub definition: Option<usize>,
}

pub struct Symbols {
    pub exports: Vec<String>,
    pub references: Vec<Reference>,
}

fn open(path: &Path) -> Outcome<ReadCache<File>> {
    // Opening a pipe would wait for a writer.
    if !path.metadata()?.is_file() {
        return Err("it is not a file".into());
    }
    Ok(ReadCache::new(File::open(path)?))
}

pub fn symbols(path: &Path) -> Outcome<Symbols> {
    let data = &open(path)?;
    let header = Header::parse(data).or(Err("it is no 64-bit shared library"))?;
    if header.e_machine(Native::default()) != NATIVE.0 {
        return Err("it was built for another processor".into());
    }
    let endian = header.endian()?;
    let sections = header.sections(endian, data)?;
    let table = sections.symbols(endian, data, elf::SHT_DYNSYM)?;
    let name = |symbol| table.symbol_name(endian, symbol).map(String::from_utf8_lossy);
    let defined = table.iter().filter(|symbol| !symbol.is_undefined(endian));
    let exports = defined.map(|symbol| Ok(name(symbol)?.into())).collect::<Outcome<_>>()?;
    let mut references = Vec::new();
    for section in sections.iter() {
        let relocations = section.rela(endian, data)?.filter(|(_, of)| *of == table.section());
        for it in relocations.map_or(&[][..], |(all, _)| all) {
            let index = SymbolIndex(it.r_sym(endian, false) as usize);
            if index.0 != 0 && NATIVE.1.contains(&it.r_type(endian, false)) {
                let symbol = table.symbol(index)?;
                let own = (!symbol.is_undefined(endian)).then(|| symbol.st_value(endian) as usize);
                let place = it.r_offset.get(endian) as usize;
                references.push(Reference { name: name(symbol)?.into(), place, definition: own });
            }
        }
    }
    Ok(Symbols { exports, references })
}

/// Whether the file is linked against a library of this name.
pub fn needs(path: &Path, library: &str) -> Outcome<bool> {
    let data = &open(path)?;
    let header = Header::parse(data)?;
    let endian = header.endian()?;
    let sections = header.sections(endian, data)?;
    let Some((entries, link)) = sections.dynamic(endian, data)? else { return Ok(false) };
    let strings = sections.strings(endian, data, link)?;
    let mut needed = entries.iter().filter(|it| it.tag32(endian) == Some(elf::DT_NEEDED));
    let name = |entry: &elf::Dyn64<Native>| strings.get(entry.val32(endian)?).ok();
    Ok(needed.any(|entry| name(entry) == Some(library.as_bytes())))
}
