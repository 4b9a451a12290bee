//! The open fabrics and domains of the built-in providers, which hints and answers refer to.
#![forbid(unsafe_code)]

use std::ptr::with_exposed_provenance_mut;

use crate::abi::fid;
use crate::info::Info;
use crate::info::names::has_part;
use crate::sys::fork;
use crate::sys::pthread_mutex::PthreadMutex;

#[derive(Clone)]
struct Instance {
    handle: usize,
    prov_name: &'static str,
    fabric_name: Option<String>,
    domain: Option<DomainFacts>,
    /// A forked child is told of none of its parent's.
    generation: u32,
}

#[derive(Clone)]
struct DomainFacts {
    fabric: usize,
    name: Option<String>,
    caps: u64,
    mr_mode: i32,
}

/// Oldest first.
static INSTANCES: PthreadMutex<Vec<Instance>> = PthreadMutex::new(Vec::new());

pub fn add_fabric(handle: *mut fid, prov_name: &'static str, name: Option<String>) {
    let (handle, generation) = (handle.expose_provenance(), fork::generation());
    let fabric = Instance { handle, prov_name, fabric_name: name, domain: None, generation };
    INSTANCES.with(|all| all.push(fabric));
}

pub fn add_domain(handle: *mut fid, fabric: *mut fid, info: &Info) {
    let (handle, fabric) = (handle.expose_provenance(), fabric.addr());
    let (caps, mr_mode) = (info.caps | info.domain.caps, info.domain.mr_mode);
    let domain = Some(DomainFacts { fabric, name: info.domain_name.clone(), caps, mr_mode });
    INSTANCES.with(|all| {
        let parent = all.iter().find(|it| it.handle == fabric).cloned();
        let generation = fork::generation();
        all.extend(parent.map(|it| Instance { handle, domain, generation, ..it }));
    });
}

pub fn remove(handle: *mut fid) {
    INSTANCES.with(|all| all.retain(|it| it.handle != handle.addr()));
}

impl Instance {
    fn domain_name(&self) -> Option<String> {
        self.domain.as_ref()?.name.clone()
    }

    fn is_in_fabric_of(&self, answer: &Info) -> bool {
        answer.prov_name.as_deref() == Some(self.prov_name)
            && self.fabric_name == answer.fabric_name
    }

    /// A domain that was opened for less could not serve the answer.
    fn is_domain_of(&self, answer: &Info) -> bool {
        self.is_in_fabric_of(answer)
            && self.domain.as_ref().is_some_and(|it| {
                it.name == answer.domain_name
                    && (answer.caps | answer.domain.caps) & !it.caps == 0
                    && it.mr_mode & !answer.domain.mr_mode == 0
            })
    }

    /// Hints are often an old answer with another name put in. The name then counts.
    fn agrees_with(&self, hints: &Info) -> bool {
        let agree = |own: &Option<String>, asked: &Option<String>| {
            own.iter().zip(asked).all(|(own, asked)| own.eq_ignore_ascii_case(asked))
        };
        let mut parts = hints.prov_name.iter().flat_map(|name| name.split(';'));
        parts.all(|part| part.starts_with('^') || has_part(self.prov_name, part))
            && agree(&self.fabric_name, &hints.fabric_name)
            && agree(&self.domain_name(), &hints.domain_name)
    }
}

/// What was open when a call of `fi_getinfo` began.
pub struct Opened {
    instances: Vec<Instance>,
    /// The domain, or else the fabric, that the hints refer to.
    chosen: Option<Instance>,
}

impl Opened {
    /// Puts the names of the instance that `hints` refer to in them. A pointer that is no open
    /// instance of ours is left to the external providers.
    pub fn narrow(hints: &mut Info) -> Self {
        let mut instances = INSTANCES.with(|all| all.clone());
        instances.retain(|it| it.generation == fork::generation());
        let find = |handle: usize, is_domain: bool| {
            let is_it = |it: &&Instance| it.handle == handle && it.domain.is_some() == is_domain;
            instances.iter().find(is_it).filter(|it| it.agrees_with(hints)).cloned()
        };
        let chosen = find(hints.domain.domain.addr(), true);
        let chosen = chosen.or_else(|| find(hints.fabric.fabric.addr(), false));
        if let Some(chosen) = &chosen {
            hints.prov_name.get_or_insert_with(|| chosen.prov_name.into());
            hints.fabric_name = chosen.fabric_name.clone().or(hints.fabric_name.take());
            hints.domain_name = chosen.domain_name().or(hints.domain_name.take());
        }
        Self { instances, chosen }
    }

    pub fn has_narrowed(&self) -> bool {
        self.chosen.is_some()
    }

    /// Has `answer` refer to its open instances. False if the hints rule it out.
    pub fn refer(&self, answer: &mut Info) -> bool {
        let (mut fabrics, mut domains) = (self.instances.iter(), self.instances.iter());
        let (fabric, domain) = match &self.chosen {
            Some(chosen) if answer.prov_name.as_deref() != Some(chosen.prov_name) => return false,
            Some(chosen @ Instance { domain: Some(facts), .. }) => {
                (Some(facts.fabric), Some(chosen))
            }
            Some(fabric) => {
                let is_inside =
                    |it: &Instance| it.domain.iter().any(|it| it.fabric == fabric.handle);
                (Some(fabric.handle), domains.find(|it| is_inside(it) && it.is_domain_of(answer)))
            }
            None => {
                let fabric = fabrics.find(|it| it.domain.is_none() && it.is_in_fabric_of(answer));
                (fabric.map(|it| it.handle), domains.find(|it| it.is_domain_of(answer)))
            }
        };
        answer.fabric.fabric = with_exposed_provenance_mut(fabric.unwrap_or(0));
        answer.domain.domain = with_exposed_provenance_mut(domain.map_or(0, |it| it.handle));
        true
    }
}
