//! Weft: a drop-in `libfabric.so.1`. `docs/architecture.md` describes the layers.
#![cfg_attr(fuzzing, no_main)]

pub mod abi;
mod address;
#[cfg(not(fuzzing))]
mod backend;
#[cfg(not(fuzzing))]
mod capi;
mod config;
mod endpoint;
mod error;
#[cfg(any(test, fuzzing))]
mod fuzz;
mod hmem;
mod info;
mod limits;
mod link;
mod mem;
mod object;
mod plugin;
mod proto;
mod provider;
mod stats;
mod sys;

/// `hmem` imports no link, so they meet here.
#[ctor::ctor(unsafe)]
fn provide_nic_copies() {
    mem::nic_copy::PROVIDER.get_or_init(|| &link::verbs::loopback::LoopbackCopy);
}
