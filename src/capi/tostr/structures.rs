//! The fields that each structure shows, under the keys that scripts around `fi_info` look for.

use std::ffi::c_void;

use super::report::{NULL, Report};
use crate::abi::names::*;
use crate::abi::*;
use crate::address::Address;
use crate::capi::handle::array;
use crate::capi::text::text;

/// Shows each field as it is, under its own name.
macro_rules! plain {
    ($report:ident, $value:ident: $($field:ident)+) => {
        $($report.field(stringify!($field), $value.$field);)+
    };
}

/// Shows each string field under its own name. Its `Structure` vouches for the pointers.
macro_rules! strings {
    ($report:ident, $value:ident: $($field:ident)+) => {
        $(
            // SAFETY: the promise of `Structure::fields`.
            let shown = unsafe { text($value.$field) };
            $report.field(stringify!($field), shown.as_deref().unwrap_or(NULL));
        )+
    };
}

pub trait Structure {
    const KEY: &str;

    /// # Safety
    /// The structure's strings, addresses and parts are NULL or valid.
    unsafe fn fields(&self, report: &mut Report);
}

/// # Safety
/// `structure` is NULL or meets the promise of `Structure::fields`.
pub unsafe fn show<T: Structure>(report: &mut Report, structure: *const T) {
    // SAFETY: the caller's promise.
    unsafe { report.section(T::KEY, structure.as_ref(), |report, value| value.fields(report)) }
}

/// # Safety
/// `address` is NULL or valid for `length` bytes.
unsafe fn address(format: u32, address: *const c_void, length: usize) -> String {
    // SAFETY: the caller's promise.
    let bytes = unsafe { array(address.cast::<u8>(), length) }.unwrap_or_default();
    match (format, Address::from_bytes(bytes)) {
        _ if bytes.is_empty() => NULL.into(),
        (FI_ADDR_STR, _) => {
            String::from_utf8_lossy(bytes.split(|&byte| byte == 0).next().unwrap_or(bytes)).into()
        }
        (FI_FORMAT_UNSPEC..=FI_SOCKADDR_IN6 | FI_SOCKADDR_IP, Ok(known @ Address::Ip(_))) => {
            known.to_string()
        }
        // An external provider's own format.
        _ => bytes.iter().fold("0x".into(), |text, byte| format!("{text}{byte:02x}")),
    }
}

impl Structure for fi_info {
    const KEY: &str = "fi_info";

    unsafe fn fields(&self, report: &mut Report) {
        report.flags("caps", &CAPS, self.caps);
        report.flags("mode", &MODES, self.mode);
        report.field("addr_format", ADDRESS_FORMATS.value(self.addr_format));
        plain!(report, self: src_addrlen dest_addrlen);
        // SAFETY: the caller's promise.
        unsafe {
            report.field("src_addr", address(self.addr_format, self.src_addr, self.src_addrlen));
            report.field("dest_addr", address(self.addr_format, self.dest_addr, self.dest_addrlen));
            report.pointer("handle", self.handle);
            show(report, self.tx_attr);
            show(report, self.rx_attr);
            show(report, self.ep_attr);
            show(report, self.domain_attr);
            show(report, self.fabric_attr);
            if self.nic.is_null() {
                report.pointer(fid_nic::KEY, self.nic)
            } else {
                show(report, self.nic)
            }
        }
    }
}

fn context_flags(report: &mut Report, caps: u64, mode: u64, op_flags: u64, msg_order: u64) {
    report.flags("caps", &CAPS, caps);
    report.flags("mode", &MODES, mode);
    report.flags("op_flags", &OP_FLAGS, op_flags);
    report.flags("msg_order", &ORDERS, msg_order);
}

impl Structure for fi_tx_attr {
    const KEY: &str = "fi_tx_attr";

    unsafe fn fields(&self, report: &mut Report) {
        context_flags(report, self.caps, self.mode, self.op_flags, self.msg_order);
        plain!(report, self: inject_size size iov_limit rma_iov_limit);
        report.hex("tclass", self.tclass);
    }
}

impl Structure for fi_rx_attr {
    const KEY: &str = "fi_rx_attr";

    unsafe fn fields(&self, report: &mut Report) {
        context_flags(report, self.caps, self.mode, self.op_flags, self.msg_order);
        plain!(report, self: size iov_limit);
    }
}

impl Structure for fi_ep_attr {
    const KEY: &str = "fi_ep_attr";

    unsafe fn fields(&self, report: &mut Report) {
        report.field("type", EP_TYPES.value(self.r#type));
        report.field("protocol", PROTOCOLS.value(self.protocol));
        plain!(report, self: protocol_version max_msg_size msg_prefix_size);
        plain!(report, self: max_order_raw_size max_order_war_size max_order_waw_size);
        report.field("mem_tag_format", format_args!("{:#018x}", self.mem_tag_format));
        for (key, count) in [("tx_ctx_cnt", self.tx_ctx_cnt), ("rx_ctx_cnt", self.rx_ctx_cnt)] {
            match count {
                FI_SHARED_CONTEXT => report.field(key, "FI_SHARED_CONTEXT"),
                _ => report.field(key, count),
            }
        }
        plain!(report, self: auth_key_size);
    }
}

impl Structure for fi_domain_attr {
    const KEY: &str = "fi_domain_attr";

    unsafe fn fields(&self, report: &mut Report) {
        report.pointer("domain", self.domain);
        strings!(report, self: name);
        report.field("threading", THREADING.value(self.threading));
        report.field("progress", PROGRESS.value(self.data_progress));
        report.field("resource_mgmt", RESOURCE_MANAGEMENT.value(self.resource_mgmt));
        report.field("av_type", AV_TYPES.value(self.av_type));
        report.flags("mr_mode", &MR_MODES, self.mr_mode as u64);
        plain!(report, self: mr_key_size cq_data_size cq_cnt ep_cnt tx_ctx_cnt rx_ctx_cnt);
        plain!(report, self: max_ep_tx_ctx max_ep_rx_ctx max_ep_stx_ctx max_ep_srx_ctx);
        plain!(report, self: cntr_cnt mr_iov_limit);
        report.flags("caps", &CAPS, self.caps);
        report.flags("mode", &MODES, self.mode);
        plain!(report, self: auth_key_size max_err_data mr_cnt);
        report.hex("tclass", self.tclass);
        plain!(report, self: max_ep_auth_key max_group_id max_cntr_value max_err_cntr_value);
    }
}

impl Structure for fi_fabric_attr {
    const KEY: &str = "fi_fabric_attr";

    unsafe fn fields(&self, report: &mut Report) {
        strings!(report, self: name prov_name);
        report.version("prov_version", self.prov_version);
        report.version("api_version", self.api_version);
    }
}

impl Structure for fid_nic {
    const KEY: &str = "nic";

    unsafe fn fields(&self, report: &mut Report) {
        // SAFETY: the caller's promise.
        unsafe {
            show(report, self.device_attr);
            show(report, self.bus_attr);
            show(report, self.link_attr);
        }
    }
}

impl Structure for fi_device_attr {
    const KEY: &str = "fi_device_attr";

    unsafe fn fields(&self, report: &mut Report) {
        strings!(report, self: name device_id device_version vendor_id driver firmware);
    }
}

impl Structure for fi_bus_attr {
    const KEY: &str = "fi_bus_attr";

    unsafe fn fields(&self, report: &mut Report) {
        report.field("bus_type", BUS_TYPES.value(self.bus_type));
        if self.bus_type == FI_BUS_PCI {
            // SAFETY: the bus type says which member is in use.
            report.section("fi_pci_attr", Some(unsafe { &self.attr.pci }), |report, pci| {
                plain!(report, pci: domain_id bus_id device_id function_id);
            });
        }
    }
}

impl Structure for fi_link_attr {
    const KEY: &str = "fi_link_attr";

    unsafe fn fields(&self, report: &mut Report) {
        strings!(report, self: address);
        plain!(report, self: mtu speed);
        report.field("state", LINK_STATES.value(self.state));
        strings!(report, self: network_type);
    }
}

impl Structure for fi_av_attr {
    const KEY: &str = "fi_av_attr";

    unsafe fn fields(&self, report: &mut Report) {
        report.field("type", AV_TYPES.value(self.r#type));
        plain!(report, self: count ep_per_node);
        strings!(report, self: name);
        report.flags("flags", &AV_FLAGS, self.flags);
    }
}

impl Structure for fi_cq_attr {
    const KEY: &str = "fi_cq_attr";

    unsafe fn fields(&self, report: &mut Report) {
        plain!(report, self: size);
        report.flags("flags", &OP_FLAGS, self.flags);
        report.field("format", CQ_FORMATS.value(self.format));
        report.field("wait_obj", WAIT_OBJECTS.value(self.wait_obj));
        plain!(report, self: signaling_vector);
        report.field("wait_cond", CQ_WAIT_CONDITIONS.value(self.wait_cond));
    }
}

impl Structure for fi_mr_attr {
    const KEY: &str = "fi_mr_attr";

    unsafe fn fields(&self, report: &mut Report) {
        report.pointer("mr_iov", self.mr_iov);
        plain!(report, self: iov_count);
        report.flags("access", &CAPS, self.access);
        report.hex("offset", self.offset);
        report.hex("requested_key", self.requested_key);
        report.pointer("context", self.context);
        plain!(report, self: auth_key_size);
        report.field("iface", HMEM_IFACES.value(self.iface));
    }
}

impl Structure for fi_cntr_attr {
    const KEY: &str = "fi_cntr_attr";

    unsafe fn fields(&self, report: &mut Report) {
        report.field("events", COUNTER_EVENTS.value(self.events));
        report.field("wait_obj", WAIT_OBJECTS.value(self.wait_obj));
        report.hex("flags", self.flags);
    }
}

impl Structure for fi_cq_err_entry {
    const KEY: &str = "fi_cq_err_entry";

    // Leaves out `src_addr`, which an older program's entry does not have.
    unsafe fn fields(&self, report: &mut Report) {
        report.pointer("op_context", self.op_context);
        report.hex("flags", self.flags);
        plain!(report, self: len);
        report.pointer("buf", self.buf);
        plain!(report, self: data);
        report.hex("tag", self.tag);
        plain!(report, self: olen err prov_errno);
        report.pointer("err_data", self.err_data);
        plain!(report, self: err_data_size);
    }
}
