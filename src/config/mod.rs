//! Parameters, their precedence, and logging.
