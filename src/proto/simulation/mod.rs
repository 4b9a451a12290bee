//! Real engines over a link that exists only in memory, for the simulation and the fuzzer.

#[cfg(test)]
mod cases;
pub mod fuzz;
#[cfg(test)]
mod ledger;
mod link;
mod node;
#[cfg(test)]
mod world;
