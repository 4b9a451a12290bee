//! Endpoints, queues, counters and regions: everything that providers have in common.
pub mod buffer;
