//! Collective operations over the endpoint's internal tagged queue.

mod schedule;
