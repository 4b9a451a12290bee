//! Real engines over the link in `link/sim`, for the simulation and the fuzzer.

#[cfg(test)]
mod cases;
pub mod fuzz;
#[cfg(test)]
mod ledger;
mod node;
#[cfg(test)]
mod world;
