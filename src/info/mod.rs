//! What each provider offers, hint matching, and the reason for each refusal.
