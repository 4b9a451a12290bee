//! Providers loaded from other libraries.
