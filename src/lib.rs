//! Weft: a drop-in `libfabric.so.1`. `docs/architecture.md` describes the layers.
//!
//! Imports point one way: `capi` -> `info`, `engine`, `plugin` -> `link`, `hmem` -> `config` ->
//! `sys`, `abi` and the small shared vocabulary (`address`, `error`, `limits`).
#![cfg_attr(fuzzing, no_main)]

pub mod abi;
mod address;
#[cfg(not(fuzzing))]
mod capi;
mod config;
mod engine;
mod error;
#[cfg(any(test, fuzzing))]
mod fuzz;
mod hmem;
mod info;
mod limits;
mod link;
mod plugin;
mod provider;
mod sys;
