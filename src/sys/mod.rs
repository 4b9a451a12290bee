//! Small safe wrappers over the operating system.
