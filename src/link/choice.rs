//! Which links an endpoint has, and where they listen.
#![forbid(unsafe_code)]

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use super::handshake::Secret;
use crate::mem::Serial;
use crate::mem::directory::Directory;
use crate::sys::interfaces::Interface;

/// Whom an endpoint takes lanes from.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Listens {
    #[default]
    ToAnyone,
    /// To the endpoint that accepts its call.
    ForAnswer,
    /// It accepts a call, and its address is only a name.
    Never,
}

/// Which links an endpoint has.
#[derive(Clone, Default)]
pub struct LinkChoice {
    pub shm: bool,
    pub tcp: bool,
    /// Beside tcp, only where there is a device.
    pub verbs: bool,
    pub secret: Secret,
    pub listens: Listens,
    /// See `Address::named_by`.
    pub interface: Option<SocketAddr>,
    /// Where an endpoint on that interface listens too.
    pub fallback: Option<Ipv4Addr>,
    /// That interface, and then the others that are about as good. Empty if there are none.
    pub rails: Vec<Interface>,
    /// The domain's name, which beside tcp may be that of an RDMA device.
    pub domain: String,
    /// The endpoints of one domain share their registrations.
    pub domain_id: Serial,
    /// What the program's `tclass` asks for.
    pub dscp: Option<u8>,
    /// The regions that local peers may reach by themselves.
    pub directory: Option<Arc<Directory>>,
}

impl LinkChoice {
    pub fn has_many_peers(&self) -> bool {
        self.listens == Listens::ToAnyone && (self.shm || self.tcp || self.verbs)
    }
}
