//! Weft: a drop-in `libfabric.so.1`. `docs/architecture.md` describes the layers.
//!
//! Imports point one way: `capi` -> `info`, `engine`, `plugin` -> `link`, `hmem` -> `config` ->
//! `sys`, `abi` and the small shared vocabulary (`address`, `error`, `limits`).

pub mod abi;
mod address;
mod capi;
mod config;
mod engine;
mod error;
mod hmem;
mod info;
mod limits;
mod link;
mod plugin;
mod provider;
mod sys;
