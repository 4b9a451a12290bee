//! The makers of the devices that have a driver here.
#![forbid(unsafe_code)]

use super::policy::Setting;
use crate::abi::{
    FI_HMEM_CUDA, FI_HMEM_ROCR, FI_HMEM_SETTING_API_PERMITTED, FI_HMEM_SETTING_SYNC_MEMOPS,
    FI_HMEM_SETTING_USE_DEV_REG_COPY, FI_HMEM_SETTING_USE_DMABUF, FI_HMEM_SETTING_USE_P2P,
    fi_hmem_iface, fi_hmem_setting,
};
use crate::error::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Vendor {
    Cuda,
    Rocr,
}

impl Vendor {
    pub const ALL: [Self; 2] = [Self::Cuda, Self::Rocr];

    pub fn iface(self) -> fi_hmem_iface {
        match self {
            Self::Cuda => FI_HMEM_CUDA,
            Self::Rocr => FI_HMEM_ROCR,
        }
    }

    /// Its interface, as messages spell it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Cuda => "CUDA",
            Self::Rocr => "ROCR",
        }
    }

    /// The setting that permits calls into its driver.
    pub fn api(self) -> Setting {
        match self {
            Self::Cuda => Setting::ApiPermitted,
            Self::Rocr => Setting::RocrApiPermitted,
        }
    }

    pub fn dmabuf(self) -> Setting {
        match self {
            Self::Cuda => Setting::Dmabuf,
            Self::Rocr => Setting::RocrDmabuf,
        }
    }

    /// What one of the C interface's settings means for it.
    pub fn setting(self, name: fi_hmem_setting) -> Result<Setting> {
        let setting = match name {
            FI_HMEM_SETTING_API_PERMITTED => self.api(),
            FI_HMEM_SETTING_USE_P2P => Setting::P2p,
            FI_HMEM_SETTING_USE_DEV_REG_COPY => Setting::MappedCopy,
            FI_HMEM_SETTING_USE_DMABUF => self.dmabuf(),
            FI_HMEM_SETTING_SYNC_MEMOPS => Setting::SyncMemops,
            _ => return Err(Error::INVAL),
        };
        if setting.concerns(self) { Ok(setting) } else { Err(Error::OPNOTSUPP) }
    }
}
