//! What makes closing an object that is in use fail with `FI_EBUSY`.
#![forbid(unsafe_code)]

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

/// How many other objects depend on this one.
#[derive(Default)]
pub struct Users(AtomicUsize);

impl Users {
    pub fn count(&self) -> usize {
        self.0.load(Ordering::Acquire)
    }
}

pub trait Holdable {
    fn users(&self) -> &Users;
}

/// A reference that keeps the program from closing the object.
pub struct Held<T: Holdable + ?Sized>(Arc<T>);

impl<T: Holdable + ?Sized> Held<T> {
    pub fn new(object: &Arc<T>) -> Self {
        object.users().0.fetch_add(1, Ordering::Relaxed);
        Self(Arc::clone(object))
    }

    /// The object as a reference that does not count as a user.
    pub fn arc(&self) -> &Arc<T> {
        &self.0
    }
}

impl<T: Holdable + ?Sized> Clone for Held<T> {
    fn clone(&self) -> Self {
        Self::new(&self.0)
    }
}

impl<T: Holdable + ?Sized> Deref for Held<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: Holdable + ?Sized> Drop for Held<T> {
    fn drop(&mut self) {
        self.0.users().0.fetch_sub(1, Ordering::Release);
    }
}

/// Implements `Holdable` for a structure with a `users` field.
macro_rules! holdable {
    ($object:ty) => {
        impl $crate::object::held::Holdable for $object {
            fn users(&self) -> &$crate::object::held::Users {
                &self.users
            }
        }
    };
}
pub(crate) use holdable;
