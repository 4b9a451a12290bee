//! A poll set: drives several queues and counters, and says which have news.
#![forbid(unsafe_code)]

use std::sync::Arc;

use super::domain::Domain;
use super::held::Held;
use super::sleeper::Sources;
use super::wait::{Observer, Waitable};
use crate::error::{Error, Result};
use crate::sys::lock::Lock;

struct Member {
    object: Held<dyn Waitable>,
    context: usize,
}

pub struct PollSet {
    domain: Held<Domain>,
    members: Lock<Vec<Member>>,
}

impl PollSet {
    pub fn new(domain: &Arc<Domain>) -> Self {
        Self { domain: Held::new(domain), members: Lock::default() }
    }

    pub fn domain(&self) -> &Domain {
        &self.domain
    }

    pub fn len(&self) -> usize {
        self.members.lock().len()
    }

    /// Adding a member again changes nothing.
    pub fn add(&self, object: &Arc<dyn Waitable>, context: usize) {
        let mut members = self.members.lock();
        if position(&members, object).is_none() {
            members.push(Member { object: Held::new(object), context });
        }
    }

    pub fn remove(&self, object: &Arc<dyn Waitable>) -> Result<()> {
        let mut members = self.members.lock();
        let index = position(&members, object).ok_or(Error::INVAL)?;
        members.remove(index);
        Ok(())
    }

    /// Reports the contexts of up to `limit` members, by their place in the answer.
    pub fn poll(&self, limit: usize, mut report: impl FnMut(usize, usize)) -> usize {
        let mut members = self.members.lock();
        members.iter().for_each(|member| member.object.wait().progress());
        let (mut found, mut asked) = (0, 0);
        while found < limit && asked < members.len() {
            let member = &members[asked];
            asked += 1;
            if member.object.has_news(Observer::PollSet) {
                report(found, member.context);
                found += 1;
            }
        }
        if found == 0 {
            members.iter().for_each(|member| member.object.wait().idle());
        }
        // Those who did not fit go first next time.
        members.rotate_left(asked);
        found
    }
}

fn position(members: &[Member], object: &Arc<dyn Waitable>) -> Option<usize> {
    members.iter().position(|member| Arc::ptr_eq(member.object.arc(), object))
}
