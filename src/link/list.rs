//! The one list of links, and all that is generated from it.
#![forbid(unsafe_code)]

use super::caps::{LinkCaps, LinkFlags};
use super::contract::{Link, Opening};
use crate::error::Result;

macro_rules! links {
    ($($(#[$cfg:meta])? $module:ident::$Link:ident,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum LinkKind {
            $($(#[$cfg])? $Link,)*
            /// No link: see `LaneId::NONE`.
            Unconnected,
        }

        impl LinkKind {
            /// The real ones, in order of preference.
            pub const ALL: [Self; LinkKind::Unconnected as usize] = [$($(#[$cfg])? Self::$Link),*];

            #[inline(always)]
            pub(super) fn decode(code: u32) -> Self {
                match code {
                    $($(#[$cfg])? _ if code == Self::$Link as u32 => Self::$Link,)*
                    _ => Self::Unconnected,
                }
            }

            pub const fn caps(self) -> &'static LinkCaps {
                match self {
                    $($(#[$cfg])? Self::$Link => super::$module::$Link::CAPS,)*
                    Self::Unconnected => &LinkCaps::PLAIN,
                }
            }

            #[inline(always)]
            pub(super) fn flags(self, index: usize) -> LinkFlags {
                match self {
                    $($(#[$cfg])? Self::$Link => super::$module::$Link::flags(index),)*
                    Self::Unconnected => LinkFlags::empty(),
                }
            }
        }

        #[derive(Default)]
        pub struct Links {
            $($(#[$cfg])? pub $module: Option<super::$module::$Link>,)*
        }

        impl Links {
            pub fn open(&mut self, kind: LinkKind, opening: Opening<'_>) -> Result<()> {
                match kind {
                    $($(#[$cfg])? LinkKind::$Link => self.$module = Link::open(opening)?,)*
                    LinkKind::Unconnected => {}
                }
                Ok(())
            }
        }

        /// Runs `$body` for each open link. `$get` is the method of `Option` that gives it.
        macro_rules! each_link {
            ($set:ident.$get:ident(), $link:ident => $body:expr) => {
                $($(#[$cfg])? if let Some($link) = $set.links.$module.$get() { $body; })*
            };
        }

        /// `$body` for the link whose kind has that code. With a chain of tests, the first link takes only one.
        macro_rules! on_link {
            ($set:ident.$get:ident($code:expr), $link:ident => $body:expr, $otherwise:expr) => {
                'found: {
                    $($(#[$cfg])? if $code == $crate::link::list::LinkKind::$Link as u32
                        && let Some($link) = $set.links.$module.$get()
                    {
                        break 'found $body;
                    })*
                    $otherwise
                }
            };
        }

        pub(super) use {each_link, on_link};
    };
}

// In order of preference.
links! {
    shm::Shm,
    verbs::Verbs,
    tcp::Tcp,
    #[cfg(any(test, fuzzing))] sim::Sim,
}

impl LinkKind {
    pub fn name(self) -> &'static str {
        self.caps().name
    }
}
