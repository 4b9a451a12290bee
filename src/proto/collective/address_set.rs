//! An ordered set of a vector's addresses. A member's place in it is its rank.
#![forbid(unsafe_code)]

use hashbrown::HashSet;

#[derive(Clone, Default)]
pub struct AddressSet {
    order: Vec<u64>,
    present: HashSet<u64>,
}

impl AddressSet {
    pub fn members(&self) -> &[u64] {
        &self.order
    }

    /// Appends an address; false if it is there already.
    pub fn insert(&mut self, address: u64) -> bool {
        let is_new = self.present.insert(address);
        self.order.extend(is_new.then_some(address));
        is_new
    }

    /// False if the address was not there.
    pub fn remove(&mut self, address: u64) -> bool {
        let before = self.order.len();
        self.retain(|member| member != address);
        self.order.len() < before
    }

    pub fn unite(&mut self, other: &Self) {
        for &address in &other.order {
            self.insert(address);
        }
    }

    pub fn intersect(&mut self, other: &Self) {
        self.retain(|member| other.present.contains(&member));
    }

    pub fn subtract(&mut self, other: &Self) {
        self.retain(|member| !other.present.contains(&member));
    }

    fn retain(&mut self, keep: impl Fn(u64) -> bool) {
        self.order.retain(|&member| keep(member) || !self.present.remove(&member));
    }
}

impl FromIterator<u64> for AddressSet {
    fn from_iter<I: IntoIterator<Item = u64>>(addresses: I) -> Self {
        let mut present = HashSet::new();
        let order = addresses.into_iter().filter(|&address| present.insert(address)).collect();
        Self { order, present }
    }
}
