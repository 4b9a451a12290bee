//! Names and values as people write them.

use crate::abi::{FI_PARAM_BOOL, FI_PARAM_INT, FI_PARAM_SIZE_T, FI_PARAM_STRING, fi_param_type};

/// What a parameter accepts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Text,
    /// Text that is never shown.
    Secret,
    Bool,
    /// A whole number in this range, ends included. C sees an `int`.
    Int(i32, i32),
    /// A time, in the unit named. C sees an `int`.
    Time(&'static str),
    /// A count of bytes. C sees a `size_t`.
    Size,
    /// One of these words, or its position among them.
    Choice(&'static [&'static str]),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Value {
    Text(String),
    /// Any other kind: a boolean is 0 or 1, and a choice is its position.
    Number(i128),
}

impl Kind {
    /// The kind of a parameter that another library defines.
    pub fn of_c_type(r#type: fi_param_type) -> Option<Self> {
        Some(match r#type {
            FI_PARAM_STRING => Self::Text,
            FI_PARAM_INT => Self::Int(i32::MIN, i32::MAX),
            FI_PARAM_BOOL => Self::Bool,
            FI_PARAM_SIZE_T => Self::Size,
            _ => return None,
        })
    }

    pub fn parse(self, text: &str) -> Option<Value> {
        let text = unquoted(text);
        let within = |low, high| number(text).filter(|number| (low..=high).contains(number));
        let position = |words: &[&str]| {
            words.iter().position(|word| word.eq_ignore_ascii_case(text)).map(|at| at as i128)
        };
        let number = match self {
            Self::Text | Self::Secret => return Some(Value::Text(text.into())),
            Self::Bool => {
                position(&["0", "1", "no", "yes", "off", "on", "false", "true", "n", "y"])? % 2
            }
            Self::Int(low, high) => within(low.into(), high.into())?,
            // Whoever writes 5m means minutes, not five million seconds.
            Self::Time(_) if text.ends_with(['m', 'M']) => return None,
            Self::Time(_) => within(0, i32::MAX.into())?,
            // Providers document -1 as "no limit".
            Self::Size if text == "-1" => usize::MAX as i128,
            Self::Size => within(0, usize::MAX as i128)?,
            Self::Choice(words) => {
                position(words).or_else(|| within(0, words.len() as i128 - 1))?
            }
        };
        Some(Value::Number(number))
    }

    /// Completes the sentence "It accepts ...".
    pub fn accepted(self) -> String {
        match self {
            Self::Text | Self::Secret => "any text".into(),
            Self::Bool => "1, yes, on or true, and 0, no, off or false".into(),
            Self::Int(low, high) => format!("a whole number from {low} to {high}"),
            Self::Time(unit) => format!("a whole number of {unit}, with no unit"),
            Self::Size => "a size such as 4096, 64k or 2M".into(),
            Self::Choice(words) => format!("one of {}", words.join(", ")),
        }
    }

    /// The text of a value of this kind, fit for a log or a listing.
    pub fn shown(self, text: &str) -> &str {
        if self == Self::Secret { "(hidden)" } else { text }
    }
}

/// Without the spaces and the one pair of quotes that a shell would have removed.
pub fn unquoted(text: &str) -> &str {
    let text = text.trim();
    let inside = |&(open, close): &(char, char)| text.strip_prefix(open)?.strip_suffix(close);
    QUOTES.iter().find_map(inside).unwrap_or(text)
}

/// Straight quotes, and the curly ones that come with text pasted from a document.
pub const QUOTES: [(char, char); 4] = [('"', '"'), ('\'', '\''), ('“', '”'), ('‘', '’')];

/// A number in C's notation, with an optional binary multiplier such as `k`, `MB` or `GiB`.
fn number(text: &str) -> Option<i128> {
    let text = text.to_ascii_lowercase();
    let (sign, text) = match text.strip_prefix('-') {
        Some(rest) => (-1, rest),
        None => (1, text.strip_prefix('+').unwrap_or(&text)),
    };
    let (radix, text) = match text.strip_prefix("0x") {
        Some(rest) => (16, rest),
        None if text.starts_with('0') => (8, text),
        None => (10, text),
    };
    let (digits, unit) =
        text.split_at(text.find(|c: char| !c.is_digit(radix)).unwrap_or(text.len()));
    let shift = match unit.trim_start() {
        "" | "b" => 0,
        "k" | "kb" | "kib" => 10,
        "m" | "mb" | "mib" => 20,
        "g" | "gb" | "gib" => 30,
        "t" | "tb" | "tib" => 40,
        _ => return None,
    };
    Some(sign * (i128::from(u64::from_str_radix(digits, radix).ok()?) << shift))
}

/// The variable for a parameter: `tcp` and `iface` give `FI_TCP_IFACE`, as does `fi_tcp_iface`.
pub fn variable(provider: Option<&str>, name: &str) -> String {
    let name = name.to_ascii_uppercase();
    let prefix = match provider {
        Some(provider) => format!("FI_{}_", provider.to_ascii_uppercase()),
        None => "FI_".into(),
    };
    let rest = name.strip_prefix(&prefix).or_else(|| name.strip_prefix("FI_")).unwrap_or(&name);
    prefix + rest
}

/// A list such as `tcp,shm`, or `^tcp,shm` for everything else.
#[derive(Clone, Debug, Default)]
pub struct NameFilter {
    names: Vec<String>,
    negated: bool,
}

impl NameFilter {
    pub const EVERYTHING: Self = Self { names: Vec::new(), negated: false };

    pub fn new(list: Option<&str>) -> Self {
        let list = list.unwrap_or_default().trim_start();
        let names = list.split(',').map(|name| name.trim().trim_start_matches('^').trim_start());
        let names = names.filter(|name| !name.is_empty()).map(String::from).collect();
        Self { names, negated: list.starts_with('^') }
    }

    pub fn names(&self) -> &[String] {
        &self.names
    }

    /// Whether the list asks for something that `is_it` recognises.
    pub fn selects(&self, is_it: impl Fn(&str) -> bool) -> bool {
        !self.negated && self.names.iter().any(|name| is_it(name))
    }

    pub fn admits_by(&self, is_it: impl Fn(&str) -> bool) -> bool {
        self.names.is_empty() || self.names.iter().any(|name| is_it(name)) != self.negated
    }

    pub fn admits(&self, name: &str) -> bool {
        self.admits_by(|listed| listed.eq_ignore_ascii_case(name))
    }
}

impl std::fmt::Display for NameFilter {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}{}", if self.negated { "^" } else { "" }, self.names.join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_read_as_people_write_them() {
        let choice = Kind::Choice(&["enabled", "required"]);
        for (kind, text, expected) in [
            (Kind::Bool, " TRUE\r", 1),
            (Kind::Bool, "'Off'", 0),
            (Kind::Size, "64k", 65536),
            (Kind::Size, "\"2 MiB\"", 2 << 20),
            (Kind::Size, "0x1b", 27),
            (Kind::Size, "0", 0),
            (Kind::Size, "-1", usize::MAX as i128),
            (Kind::Int(-9, 511), "0600", 384),
            (Kind::Int(-9, 511), "-9", -9),
            (Kind::Time("seconds"), "300", 300),
            (choice, "Required", 1),
            (choice, "1", 1),
        ] {
            assert_eq!(kind.parse(text), Some(Value::Number(expected)), "{text}");
        }
    }

    #[test]
    fn a_bad_value_is_never_a_number() {
        for text in ["", "k", "12x", "1.5M", "1,000", "09", "-2", "--1", "99999999999T", "1 2"] {
            assert_eq!(Kind::Size.parse(text), None, "{text}");
        }
        for text in ["5m", "5 M", "30s", "500ms", "-1"] {
            assert_eq!(Kind::Time("seconds").parse(text), None, "{text}");
        }
        assert_eq!(Kind::Bool.parse("2"), None);
        assert_eq!(Kind::Int(0, 65535).parse("64k"), None);
        assert_eq!(Kind::Choice(&["a", "b"]).parse("2"), None);
    }

    #[test]
    fn every_spelling_of_a_name_gives_one_variable() {
        for (provider, name) in [
            (None, "tcp_iface"),
            (None, "fi_Tcp_Iface"),
            (Some("tcp"), "iface"),
            (Some("tcp"), "FI_TCP_IFACE"),
        ] {
            assert_eq!(variable(provider, name), "FI_TCP_IFACE");
        }
    }

    #[test]
    fn one_caret_negates_a_whole_list() {
        let filter = NameFilter::new(Some("^TCP, shm"));
        assert!(!filter.admits("tcp") && !filter.admits("shm") && filter.admits("udp"));
        assert!(NameFilter::new(Some("")).admits("tcp"));
        assert!(!NameFilter::new(Some("shm")).admits("tcp"));
    }
}
