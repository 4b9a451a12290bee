//! The C edge: each entry point checks pointers, converts, makes one call and maps the result.

mod av;
mod av_input;
mod counter;
mod cq;
mod domain;
mod domain_option;
mod error_entry;
mod event_queue;
mod exports;
mod fabric;
mod getinfo;
pub mod handle;
mod hmem;
mod hmem_external;
mod hmem_options;
mod log;
mod object;
mod open;
mod params;
mod poll_set;
mod region;
pub mod strerror;
mod text;
mod tostr;
mod unsupported;
mod wait;
mod wait_set;
