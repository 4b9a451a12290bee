//! The C types and constants of the API, with no logic. The headers are generated from them.
