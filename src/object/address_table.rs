//! The table behind an address vector: dense indices, found by index or by address.
#![forbid(unsafe_code)]

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::hash::BuildHasher;

use foldhash::fast::RandomState;
use hashbrown::{HashMap, HashTable};

use crate::address::Address;
use crate::error::{Error, Result};

#[derive(Default)]
pub struct AddressTable {
    slots: Vec<Option<Address>>,
    by_address: HashTable<u32>,
    hasher: RandomState,
    free: BinaryHeap<Reverse<u32>>,
    /// Further insertions of an address that is present. Each needs a removal of its own.
    repeats: HashMap<u32, u64>,
    /// Reaches only as far as the last index that was given an id.
    user_ids: Vec<u64>,
}

const NO_USER_ID: u64 = u64::MAX;

impl AddressTable {
    pub fn get(&self, index: u32) -> Option<&Address> {
        self.slots.get(index as usize)?.as_ref()
    }

    pub fn extent(&self) -> usize {
        self.slots.len()
    }

    pub fn find(&self, address: &Address) -> Option<u32> {
        let is_it = |&index: &u32| self.get(index) == Some(address);
        self.by_address.find(self.hasher.hash_one(address), is_it).copied()
    }

    /// The address's index if it has one, else the lowest that is free.
    pub fn insert(&mut self, address: Address) -> Result<u32> {
        if let Some(index) = self.find(&address) {
            *self.repeats.entry(index).or_default() += 1;
            return Ok(index);
        }
        let index = match self.free.pop() {
            Some(Reverse(index)) => index,
            None => {
                let index = u32::try_from(self.slots.len()).or(Err(Error::NOSPC))?;
                extend(&mut self.slots, index, None)?;
                index
            }
        };
        let hash = self.hasher.hash_one(&address);
        self.slots[index as usize] = Some(address);
        self.by_address.insert_unique(hash, index, |&index| {
            self.slots[index as usize].as_ref().map_or(0, |address| self.hasher.hash_one(address))
        });
        Ok(index)
    }

    /// Undoes one insertion, and says whether that freed the index.
    pub fn remove(&mut self, index: u32) -> Result<bool> {
        if let Some(repeats) = self.repeats.remove(&index) {
            if repeats > 1 {
                self.repeats.insert(index, repeats - 1);
            }
            return Ok(false);
        }
        let address = self.slots.get_mut(index as usize).and_then(Option::take);
        let hash = self.hasher.hash_one(address.ok_or(Error::INVAL)?);
        if let Ok(entry) = self.by_address.find_entry(hash, |&other| other == index) {
            entry.remove();
        }
        if let Some(id) = self.user_ids.get_mut(index as usize) {
            *id = NO_USER_ID;
        }
        self.free.push(Reverse(index));
        Ok(true)
    }

    pub fn user_id(&self, index: u32) -> Option<u64> {
        self.user_ids.get(index as usize).copied().filter(|&id| id != NO_USER_ID)
    }

    pub fn set_user_id(&mut self, index: u32, id: u64) -> Result<()> {
        self.get(index).ok_or(Error::INVAL)?;
        extend(&mut self.user_ids, index, NO_USER_ID)?;
        self.user_ids[index as usize] = id;
        Ok(())
    }
}

/// Makes `index` valid. Grows by a quarter: doubling would pass 64 bytes an address.
fn extend<T: Clone>(items: &mut Vec<T>, index: u32, filler: T) -> Result<()> {
    let len = (index as usize + 1).max(items.len());
    if len > items.capacity() {
        items.try_reserve_exact(len + len / 4 - items.len()).or(Err(Error::NOMEM))?;
    }
    items.resize(len, filler);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn random_changes_agree_with_a_plain_list() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut table = AddressTable::default();
        let mut model: Vec<(u64, u32)> = Vec::new();
        for _ in 0..20_000 {
            let token = random.u64(..60);
            let known = model.iter().position(|&(other, uses)| other == token && uses > 0);
            assert_eq!(table.find(&Address::Token(token)), known.map(|index| index as u32));
            if random.u8(..3) == 0 {
                let free = model.iter().position(|&(_, uses)| uses == 0);
                let index = known.or(free).unwrap_or(model.len());
                model.resize(model.len().max(index + 1), (0, 0));
                model[index] = (token, model[index].1 + 1);
                assert_eq!(table.insert(Address::Token(token)), Ok(index as u32));
            } else {
                let index = random.usize(..=model.len());
                let uses = model.get_mut(index).map(|slot| &mut slot.1).filter(|uses| **uses > 0);
                let expected = uses.ok_or(Error::INVAL).map(|uses| {
                    *uses -= 1;
                    *uses == 0
                });
                assert_eq!(table.remove(index as u32), expected);
            }
        }
    }

    #[test]
    fn an_address_with_a_user_id_never_takes_more_than_64_bytes() {
        let mut table = AddressTable::default();
        for count in 1..=120_000 {
            let index = table.insert(Address::Token(count as u64)).unwrap();
            table.set_user_id(index, 7).unwrap();
            let bytes = table.slots.capacity() * size_of::<Option<Address>>()
                + table.user_ids.capacity() * size_of::<u64>()
                + table.by_address.allocation_size();
            assert!(count < 16 || bytes <= 64 * count, "{bytes} bytes for {count}");
        }
    }
}
