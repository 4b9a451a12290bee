//! Device memory, and the policy on when the library may call a GPU driver.
