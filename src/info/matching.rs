//! Hint matching: one offer and one request give an answer or a reason.

use super::{Info, Refusal, Request, caps};
use crate::abi::names::{CAPS, EP_TYPES, MODES, MR_MODES, Names, OP_FLAGS, ORDERS, PROTOCOLS};
use crate::abi::*;
use crate::limits::MAX_MESSAGE_SIZE;
use crate::provider::PROVIDER_VERSION;

/// The queue size reported unless more is asked for. Programs size their own buffers by it.
const USUAL_QUEUE_SIZE: usize = 16384;

const BASIC_MR_BITS: i32 = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;

type Verdict = Result<(), Refusal>;

/// The answer, still without its names and addresses.
pub(super) fn answer(best: &Info, request: &Request) -> Result<Info, Refusal> {
    let hints = &request.hints;
    equal("ep_attr.type", &EP_TYPES, hints.ep.r#type, best.ep.r#type)?;
    equal("ep_attr.protocol", &PROTOCOLS, hints.ep.protocol, best.ep.protocol)?;
    check_flags(hints, best)?;
    check_sizes(&binding_sizes(hints), best)?;
    check_enumerations(&hints.domain)?;
    if request.has_hints && best.mode & !hints.mode != 0 {
        return Err(Refusal::needs("mode", &MODES, hints.mode, best.mode));
    }
    let asked = hints.caps | hints.tx.caps | hints.rx.caps | hints.domain.caps;
    let caps = caps::grant(best.caps, asked);
    let mr_mode = mr_mode(best.domain.mr_mode, request)?;
    let queue = |asked: usize, most: usize| or(asked, USUAL_QUEUE_SIZE.min(most));
    Ok(Info {
        caps: caps.all,
        mode: best.mode,
        handle: hints.handle,
        tx: fi_tx_attr {
            caps: caps.transmit,
            op_flags: hints.tx.op_flags,
            size: queue(hints.tx.size, best.tx.size),
            tclass: hints.tx.tclass,
            ..best.tx
        },
        rx: fi_rx_attr {
            caps: caps.receive,
            op_flags: hints.rx.op_flags,
            size: queue(hints.rx.size, best.rx.size),
            ..best.rx
        },
        ep: fi_ep_attr {
            mem_tag_format: or(hints.ep.mem_tag_format, best.ep.mem_tag_format),
            tx_ctx_cnt: or(hints.ep.tx_ctx_cnt, 1),
            rx_ctx_cnt: or(hints.ep.rx_ctx_cnt, 1),
            auth_key_size: hints.ep.auth_key_size,
            ..best.ep
        },
        domain: fi_domain_attr { caps: caps.domain, mr_mode, ..domain(hints, best) },
        fabric: fi_fabric_attr {
            prov_version: PROVIDER_VERSION,
            api_version: request.version,
            ..Default::default()
        },
        ep_auth_key: hints.ep_auth_key.clone(),
        domain_auth_key: hints.domain_auth_key.clone(),
        ..Default::default()
    })
}

fn domain(hints: &Info, best: &Info) -> fi_domain_attr {
    let (hints, best) = (&hints.domain, &best.domain);
    let is_automatic = hints.data_progress == FI_PROGRESS_AUTO;
    let data_progress = if is_automatic { FI_PROGRESS_AUTO } else { FI_PROGRESS_MANUAL };
    // The 2.x API has one `progress` field, in the place of `data_progress`.
    let is_unified = hints.data_progress == FI_PROGRESS_CONTROL_UNIFIED;
    let control_progress = if is_unified { FI_PROGRESS_CONTROL_UNIFIED } else { data_progress };
    fi_domain_attr {
        threading: or(hints.threading, FI_THREAD_SAFE),
        control_progress: or(hints.control_progress, control_progress),
        data_progress,
        resource_mgmt: or(hints.resource_mgmt, FI_RM_ENABLED),
        av_type: hints.av_type,
        cq_cnt: hints.cq_cnt.max(best.cq_cnt),
        ep_cnt: hints.ep_cnt.max(best.ep_cnt),
        tx_ctx_cnt: hints.tx_ctx_cnt.max(best.tx_ctx_cnt),
        rx_ctx_cnt: hints.rx_ctx_cnt.max(best.rx_ctx_cnt),
        max_ep_stx_ctx: hints.max_ep_stx_ctx.max(best.max_ep_stx_ctx),
        max_ep_srx_ctx: hints.max_ep_srx_ctx.max(best.max_ep_srx_ctx),
        cntr_cnt: hints.cntr_cnt.max(best.cntr_cnt),
        mr_cnt: hints.mr_cnt.max(best.mr_cnt),
        auth_key_size: hints.auth_key_size,
        tclass: hints.tclass,
        ..*best
    }
}

/// Zero in a hint leaves the choice to the provider.
fn or<T: Default + PartialEq>(asked: T, otherwise: T) -> T {
    if asked == T::default() { otherwise } else { asked }
}

fn equal(field: &str, names: &Names, asked: u32, offered: u32) -> Verdict {
    if or(asked, offered) == offered {
        return Ok(());
    }
    Err(Refusal::value(field, names, asked, offered))
}

fn check_flags(hints: &Info, best: &Info) -> Verdict {
    for (field, names, asked, offered) in [
        ("caps", &CAPS, hints.caps, best.caps),
        ("tx_attr.caps", &CAPS, hints.tx.caps, best.caps),
        ("rx_attr.caps", &CAPS, hints.rx.caps, best.caps),
        ("domain_attr.caps", &CAPS, hints.domain.caps, best.caps),
        ("tx_attr.op_flags", &OP_FLAGS, hints.tx.op_flags, best.tx.op_flags),
        ("rx_attr.op_flags", &OP_FLAGS, hints.rx.op_flags, best.rx.op_flags),
        ("tx_attr.msg_order", &ORDERS, hints.tx.msg_order, best.tx.msg_order),
        ("rx_attr.msg_order", &ORDERS, hints.rx.msg_order, best.rx.msg_order),
        ("tx_attr.comp_order", &ORDERS, hints.tx.comp_order, best.tx.comp_order),
        ("rx_attr.comp_order", &ORDERS, hints.rx.comp_order, best.rx.comp_order),
    ] {
        if asked & !offered != 0 {
            return Err(Refusal::flags(field, names, asked, offered));
        }
    }
    Ok(())
}

fn at_most(field: &str, asked: u64, most: u64) -> Verdict {
    if asked <= most {
        return Ok(());
    }
    Err(Refusal::differs(field, asked, format!("at most {most}")))
}

/// The hints, without sizes that ask for nothing that a program could miss.
fn binding_sizes(hints: &Info) -> Info {
    const WRITE_AFTER_READ: u64 = FI_ORDER_WAR | FI_ORDER_RMA_WAR | FI_ORDER_ATOMIC_WAR;
    let mut hints = hints.clone();
    // No buffer is larger, so `SIZE_MAX` means "any".
    hints.ep.max_msg_size = hints.ep.max_msg_size.min(MAX_MESSAGE_SIZE);
    if (hints.tx.msg_order | hints.rx.msg_order) & WRITE_AFTER_READ == 0 {
        hints.ep.max_order_war_size = 0;
    }
    // This is the room that the program has for a key.
    hints.domain.mr_key_size = hints.domain.mr_key_size.min(size_of::<u64>());
    hints
}

fn check_sizes(hints: &Info, best: &Info) -> Verdict {
    macro_rules! limits {
        ($($part:ident: $($field:ident)+;)+) => {$($(
            let field = concat!(stringify!($part), "_attr.", stringify!($field));
            at_most(field, hints.$part.$field as u64, best.$part.$field as u64)?;
        )+)+};
    }
    if hints.domain.auth_key_size == FI_AV_AUTH_KEY {
        let offered = "one key for a domain or an endpoint";
        return Err(Refusal::differs("domain_attr.auth_key_size", "FI_AV_AUTH_KEY", offered));
    }
    limits! {
        tx: inject_size size iov_limit rma_iov_limit;
        rx: size iov_limit;
        ep: protocol_version max_msg_size auth_key_size
            max_order_raw_size max_order_war_size max_order_waw_size;
        domain: mr_key_size cq_data_size mr_iov_limit auth_key_size max_ep_auth_key max_group_id
            max_ep_tx_ctx max_ep_rx_ctx
            max_cntr_value max_err_cntr_value;
    }
    let most = &best.domain;
    contexts("ep_attr.tx_ctx_cnt", hints.ep.tx_ctx_cnt, most.max_ep_tx_ctx, most.max_ep_stx_ctx)?;
    contexts("ep_attr.rx_ctx_cnt", hints.ep.rx_ctx_cnt, most.max_ep_rx_ctx, most.max_ep_srx_ctx)
}

fn contexts(field: &str, asked: usize, most: usize, most_sharing: usize) -> Verdict {
    match (asked, most_sharing) {
        (FI_SHARED_CONTEXT, 0) => Err(Refusal::differs(field, "FI_SHARED_CONTEXT", "no sharing")),
        (FI_SHARED_CONTEXT, _) => Ok(()),
        _ => at_most(field, asked as u64, most as u64),
    }
}

/// Every value that the API defines is served.
fn check_enumerations(hints: &fi_domain_attr) -> Verdict {
    [
        ("domain_attr.threading", hints.threading, FI_THREAD_ENDPOINT),
        ("domain_attr.control_progress", hints.control_progress, FI_PROGRESS_CONTROL_UNIFIED),
        ("domain_attr.data_progress", hints.data_progress, FI_PROGRESS_CONTROL_UNIFIED),
        ("domain_attr.resource_mgmt", hints.resource_mgmt, FI_RM_ENABLED),
        ("domain_attr.av_type", hints.av_type, FI_AV_TABLE),
    ]
    .into_iter()
    .try_for_each(|(field, asked, last)| at_most(field, asked.into(), last.into()))
}

/// Before API 1.5 there were only two modes, and a later program may still insist on either.
fn mr_mode(needed: i32, request: &Request) -> Result<i32, Refusal> {
    let asked = request.hints.domain.mr_mode;
    // MPICH surveys providers with version 0.0 and reads the answer as modern bits.
    let is_old = (version(1, 0)..version(1, 5)).contains(&request.version);
    let (answer, allowed) = match asked & !FI_MR_LOCAL {
        FI_MR_BASIC => (FI_MR_BASIC, BASIC_MR_BITS),
        FI_MR_SCALABLE => (FI_MR_SCALABLE, 0),
        _ if is_old && needed == 0 => (FI_MR_SCALABLE, 0),
        _ if is_old => (FI_MR_BASIC, BASIC_MR_BITS),
        _ if request.has_hints => (needed, asked),
        _ => (needed, needed),
    };
    if needed & !allowed == 0 {
        return Ok(answer);
    }
    let (asked, needed) = (u64::from(asked as u32), needed as u64);
    Err(Refusal::needs("domain_attr.mr_mode", &MR_MODES, asked, needed))
}
