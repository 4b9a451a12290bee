//! The indented `key: value` text that structures are shown in.
#![forbid(unsafe_code)]

use std::fmt::Display;

use crate::abi::names::Names;

const INDENT: &str = "    ";
pub const NULL: &str = "(null)";

#[derive(Default)]
pub struct Report {
    text: String,
    depth: usize,
}

impl Report {
    pub fn finish(self) -> String {
        self.text
    }

    pub fn field(&mut self, key: &str, value: impl Display) {
        self.text += &format!("{}{key}: {value}\n", INDENT.repeat(self.depth));
    }

    pub fn hex(&mut self, key: &str, value: impl Into<u64>) {
        self.field(key, format_args!("{:#x}", value.into()));
    }

    pub fn flags(&mut self, key: &str, names: &Names, flags: u64) {
        self.field(key, format_args!("[ {} ]", names.flags(flags)));
    }

    pub fn version(&mut self, key: &str, version: u32) {
        self.field(key, format_args!("{}.{}", version >> 16, version & 0xffff));
    }

    /// As `%p` prints it.
    pub fn pointer<T>(&mut self, key: &str, pointer: *const T) {
        match pointer.addr() {
            0 => self.field(key, "(nil)"),
            address => self.hex(key, address as u64),
        }
    }

    /// A heading with the fields of `value` indented under it.
    pub fn section<T>(&mut self, key: &str, value: Option<&T>, fields: impl FnOnce(&mut Self, &T)) {
        let Some(value) = value else { return self.field(key, NULL) };
        self.text += &format!("{}{key}:\n", INDENT.repeat(self.depth));
        self.depth += 1;
        fields(self, value);
        self.depth -= 1;
    }
}
