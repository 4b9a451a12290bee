//! The engine of every reliable endpoint: its protocols, with no system call and no link's name.

pub mod collective;
pub mod completion;
pub mod conn;
mod dispatch;
pub mod engine;
mod inspect;
mod matching;
pub mod request;
mod rma;
mod rndv;
pub mod rx;
pub mod select;
pub mod sharding;
#[cfg(any(test, fuzzing))]
pub mod simulation;
mod ticket;
pub mod triggered;
mod tx;
mod wire;
