//! A fabric: a provider, and the API version that the program asked for.
#![forbid(unsafe_code)]

use super::held::{Users, holdable};
use crate::provider::Provider;

pub struct Fabric {
    provider: Provider,
    api_version: u32,
    users: Users,
}

holdable!(Fabric);

impl Fabric {
    pub fn new(provider: Provider, api_version: u32) -> Self {
        Self { provider, api_version, users: Users::default() }
    }

    pub fn provider(&self) -> Provider {
        self.provider
    }

    pub fn api_version(&self) -> u32 {
        self.api_version
    }
}
