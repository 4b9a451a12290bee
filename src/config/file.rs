//! `libfabric.conf`: lines of `NAME=value`.

use std::collections::BTreeMap;
use std::io::{self, Read};

use super::settings::HMEM;
use super::value::{QUOTES, variable};

/// Stops a path such as `/dev/zero` from taking all memory.
const SIZE_LIMIT: u64 = 1 << 20;

#[derive(Debug, Default)]
pub struct File {
    /// Each variable's value and line number.
    pub values: BTreeMap<String, (String, usize)>,
    /// What was ignored, and why. No value is quoted, as it could be a secret.
    pub faults: Vec<String>,
    /// For each variable, the first ignored line that may have been meant to set it.
    pub ignored: BTreeMap<String, usize>,
}

impl File {
    pub fn read(path: &str) -> io::Result<Self> {
        let mut bytes = Vec::new();
        std::fs::File::open(path)?.take(SIZE_LIMIT + 1).read_to_end(&mut bytes)?;
        if bytes.len() as u64 > SIZE_LIMIT {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        Ok(Self::parse(&bytes))
    }

    pub fn parse(bytes: &[u8]) -> Self {
        let mut file = Self::default();
        let (text, ..) = encoding_rs::UTF_8.decode(bytes);
        let text = text.replace("\r\n", "\n").replace(['\u{feff}', '\u{200b}', '\x1a'], "");
        for (line, number) in text.split(['\n', '\r']).map(str::trim).zip(1..) {
            if line.is_empty() || line.starts_with(['#', ';']) {
                continue;
            }
            let fault = match assignment(line) {
                Err(fault) => fault.into(),
                Ok((name, value)) => match file.values.get(&name) {
                    Some((earlier, _)) if earlier == value => continue,
                    Some((_, first)) => format!("line {first} has already set {name}"),
                    None => {
                        file.values.insert(name, (value.into(), number));
                        continue;
                    }
                },
            };
            file.faults.push(format!("line {number} is ignored: {fault}"));
            // Whatever is wrong with a line that names the secret, it must be noticed.
            for name in leading_variables(&line.replace('\0', "")) {
                file.ignored.entry(name).or_insert(number);
            }
        }
        file
    }
}

fn is_in_names(c: char) -> bool {
    c.is_ascii_alphanumeric() || "_-".contains(c)
}

/// What a line may have been meant to set, in this syntax or one such as `declare -x NAME=value`.
fn leading_variables(line: &str) -> impl Iterator<Item = String> {
    let before_value = line.split_once('=').map_or(line, |(before, _)| before);
    let words = before_value.split(|c| !is_in_names(c)).filter(|word| !word.is_empty());
    words.take(3).map(|word| variable(None, word))
}

fn assignment(line: &str) -> Result<(String, &str), &'static str> {
    const EXPECTED: &str = "expected NAME=value";
    if line.contains('\0') {
        return Err("it holds a NUL character; UTF-16 needs a byte-order mark");
    }
    let (name, rest) = line.split_once('=').ok_or(EXPECTED)?;
    let name = match *name.split_whitespace().collect::<Vec<_>>() {
        [name] | ["export", name] => name,
        _ => return Err(EXPECTED),
    };
    if !name.chars().all(is_in_names) {
        return Err(EXPECTED);
    }
    let name = variable(None, name);
    // That list is separated by semicolons.
    let comment_marks: &[char] = if name == HMEM.variable { &['#'] } else { &['#', ';'] };
    Ok((name, value(rest, comment_marks)?))
}

/// The value without its quotes or a comment after it.
fn value<'a>(text: &'a str, comment_marks: &[char]) -> Result<&'a str, &'static str> {
    for (open, close) in QUOTES {
        if let Some(quoted) = text.trim_start().strip_prefix(open) {
            let (value, after) = quoted.split_once(close).ok_or("the closing quote is missing")?;
            let ends_there = after.is_empty() || after.trim_start().starts_with(['#', ';']);
            return if ends_there { Ok(value) } else { Err("text follows the closing quote") };
        }
    }
    let starts_comment = |&at: &usize| text[..at].ends_with(char::is_whitespace);
    let comment = text.match_indices(comment_marks).map(|(at, _)| at).find(starts_comment);
    Ok(text[..comment.unwrap_or(text.len())].trim())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pairs(file: &File) -> Vec<(&str, &str)> {
        file.values.iter().map(|(name, (value, _))| (&**name, &**value)).collect()
    }

    #[test]
    fn every_way_to_write_a_line_gives_the_same_value() {
        for text in [
            "FI_A=x#y",
            "\u{feff}FI_A=x#y\r\n",
            "# note\r; note\r\rFI_A=x#y\r",
            "\t export  FI_A = x#y  # note\n",
            "FI_A=x#y ; note",
            "fi_a=\"x#y\" # note",
            "A\u{a0}=\u{a0}“x#y”",
        ] {
            let marked = format!("\u{feff}{text}");
            let wide = |order: fn(u16) -> [u8; 2]| marked.encode_utf16().flat_map(order).collect();
            for bytes in [Vec::from(text), wide(u16::to_le_bytes), wide(u16::to_be_bytes)] {
                let file = File::parse(&bytes);
                assert_eq!((pairs(&file), file.faults.len()), (vec![("FI_A", "x#y")], 0), "{text}");
            }
        }
    }

    #[test]
    fn utf_16_with_no_mark_is_refused_by_name() {
        for order in [u16::to_le_bytes, u16::to_be_bytes] {
            let bytes: Vec<u8> = "FI_TCP_SECRET=x".encode_utf16().flat_map(order).collect();
            let file = File::parse(&bytes);
            assert!(file.values.is_empty() && file.faults[0].ends_with("byte-order mark"));
            assert_eq!(file.ignored.get("FI_TCP_SECRET"), Some(&1));
        }
    }

    #[test]
    fn a_semicolon_in_a_list_starts_no_comment() {
        let file = File::parse(b"FI_HMEM=system ; cuda # note\nFI_PROVIDER=tcp;ofi_rxm ;note");
        assert_eq!(pairs(&file), [("FI_HMEM", "system ; cuda"), ("FI_PROVIDER", "tcp;ofi_rxm")]);
    }

    #[test]
    fn faults_name_their_line_and_spare_the_rest() {
        let file = File::parse(b"FI_A=1\nFI_B 2\nFI_A=3\nFI_C=\"4\nFI_D=a=b;c\n");
        assert_eq!(pairs(&file), [("FI_A", "1"), ("FI_D", "a=b;c")]);
        let expected = [
            "line 2 is ignored: expected NAME=value",
            "line 3 is ignored: line 1 has already set FI_A",
            "line 4 is ignored: the closing quote is missing",
        ];
        assert_eq!(file.faults, expected);
    }

    #[test]
    fn an_ignored_line_is_traced_to_its_variable() {
        for line in [
            "FI_B 2",
            "fi_b: 2",
            "export FI_B='2",
            "declare -x FI_B=2",
            "\"B\"=2",
            "FI_B",
            "FI_B=2",
        ] {
            let file = File::parse(format!("FI_B=\n{line}\n# FI_C 3\nFI_B 4\nD='FI_C").as_bytes());
            let ignored = ["FI_B", "FI_C"].map(|name| file.ignored.get(name).copied());
            assert_eq!(ignored, [Some(2), None], "{line}");
        }
    }
}
