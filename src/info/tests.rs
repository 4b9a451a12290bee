use std::io;
use std::net::{IpAddr, SocketAddr};

use super::ip_sites::{Ends, Host};
use super::names::Selection;
use super::ranking::rank;
use super::*;
use crate::config::value::NameFilter;
use crate::provider::Provider;
use crate::sys::interfaces::Interface;

fn request(edit: impl FnOnce(&mut Info)) -> Request {
    let mut request = Request { version: API_VERSION, has_hints: true, ..Default::default() };
    edit(&mut request.hints);
    request
}

fn best(provider: Provider) -> Info {
    let is_it = |it: &offer::Offer| it.provider == provider && it.best.ep.r#type == FI_EP_RDM;
    offer::offers().into_iter().find(is_it).unwrap().best
}

fn answer(edit: impl FnOnce(&mut Info)) -> Info {
    matching::answer(&best(Provider::Tcp), &request(edit)).unwrap()
}

#[test]
fn primary_capabilities_are_granted_only_when_asked() {
    let granted = answer(|hints| hints.caps = FI_TAGGED | FI_RMA | FI_READ);
    let free = FI_MULTI_RECV | FI_FENCE | FI_LOCAL_COMM | FI_REMOTE_COMM;
    assert_eq!(granted.caps, FI_TAGGED | FI_SEND | FI_RECV | FI_RMA | FI_READ | free);
    assert_eq!(granted.tx.caps, FI_TAGGED | FI_SEND | FI_RMA | FI_READ | FI_FENCE);
    assert_eq!(granted.rx.caps, FI_TAGGED | FI_RECV | FI_RMA | FI_MULTI_RECV);
}

#[test]
fn a_survey_s_answer_can_be_asked_for_again_and_keeps_wildcard_sources() {
    for offer in offer::offers() {
        let survey = matching::answer(&offer.best, &Request::default()).unwrap();
        assert_eq!(survey.caps & FI_EXACT_DIRECTED_RECV, 0);
        let again = matching::answer(&offer.best, &request(|hints| *hints = survey.clone()));
        assert_eq!(again.unwrap().caps, survey.caps);
    }
}

#[test]
fn a_refusal_names_the_field_and_both_values() {
    let refusal = |edit: fn(&mut Info)| {
        matching::answer(&best(Provider::Shm), &request(edit)).err().unwrap().0
    };
    let caps = refusal(|it| it.caps = FI_MSG | FI_REMOTE_COMM);
    assert!(caps.starts_with("caps: asked FI_REMOTE_COMM, offered FI_MSG|"));
    let kind = refusal(|it| it.ep.r#type = FI_EP_DGRAM);
    assert_eq!(kind, "ep_attr.type: asked FI_EP_DGRAM, offered FI_EP_RDM");
    let size = refusal(|it| it.domain.cq_data_size = 9);
    assert_eq!(size, "domain_attr.cq_data_size: asked 9, offered at most 8");
}

#[test]
fn registration_modes_follow_the_api_version() {
    let modern = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
    for (version, needed, asked, expected) in [
        (0, 0, 0, Some(0)),
        (version(1, 4), 0, 0, Some(FI_MR_SCALABLE)),
        (version(1, 4), modern, 0, Some(FI_MR_BASIC)),
        (version(1, 4), modern, FI_MR_SCALABLE, None),
        (version(1, 5), 0, FI_MR_BASIC, Some(FI_MR_BASIC)),
        (version(1, 5), 0, !0, Some(0)),
        (version(1, 5), modern, modern | FI_MR_LOCAL, Some(modern)),
        (version(1, 5), modern, FI_MR_ALLOCATED, None),
    ] {
        let mut best = best(Provider::Tcp);
        best.domain.mr_mode = needed;
        let request = Request { version, ..request(|hints| hints.domain.mr_mode = asked) };
        assert_eq!(matching::answer(&best, &request).ok().map(|it| it.domain.mr_mode), expected);
    }
}

#[test]
fn providers_are_chosen_by_the_parts_of_their_names() {
    for (filter, hint, expected) in [
        ("", "", "hybrid tcp tcp;ofi_rxm"),
        ("TCP", "", "tcp tcp;ofi_rxm"),
        ("tcp;ofi_rxm", "tcp", "tcp;ofi_rxm"),
        ("^tcp,shm", "", "hybrid"),
        ("", "ofi_rxm", "tcp;ofi_rxm"),
        ("", "tcp;^ofi_rxm", "tcp"),
        ("hybrid", "tcp", ""),
    ] {
        let selection =
            Selection { filter: &NameFilter::new(Some(filter)), hint, core_only: false };
        let mut names = vec!["hybrid", "tcp", "tcp;ofi_rxm"];
        names.retain(|name| selection.admits(name).is_ok());
        assert_eq!(names.join(" "), expected, "{filter} and {hint}");
    }
}

#[test]
fn only_a_service_or_a_whole_address_fixes_a_shm_name() {
    for (node, service, flags, source, destination) in [
        (Some("127.0.0.1"), None, FI_SOURCE, "fi_shm://\0", ""),
        (Some("fi_shm://"), None, FI_SOURCE, "fi_shm://\0", ""),
        (Some("host"), Some("7"), FI_SOURCE, "fi_ns://host:7\0", ""),
        (Some("fi_ns://a"), None, FI_SOURCE, "fi_ns://a\0", ""),
        (Some("fi_shm://a"), None, FI_SOURCE, "fi_shm://a\0", ""),
        (Some("host"), Some("7"), 0, "fi_shm://\0", "fi_shm://host:7\0"),
    ] {
        let (node, service) = (node.map(String::from), service.map(String::from));
        let site = shm_site::site(&Request { node, service, flags, ..Default::default() }).unwrap();
        assert_eq!(site.src_addr, source.as_bytes());
        assert_eq!(site.dest_addr, destination.as_bytes());
    }
}

fn route(destination: SocketAddr) -> io::Result<IpAddr> {
    match destination.ip().to_string().as_str() {
        "10.2.0.9" => Ok([10, 2, 0, 1].into()),
        _ => Err(io::ErrorKind::NetworkUnreachable.into()),
    }
}

fn interface((name, driver, ip): (&str, &str, &str)) -> Interface {
    Interface {
        name: name.into(),
        address: (ip.parse::<IpAddr>().unwrap(), 0).into(),
        prefix_length: 16,
        is_loopback: name == "lo",
        is_point_to_point: false,
        has_carrier: name != "unplugged",
        driver: driver.into(),
    }
}

const ANY: &str = "0.0.0.0:0";

/// The domains that a machine with every kind of interface gives, or its reason for giving none.
fn domains(chosen: &str, source: &str, destination: Option<&str>) -> String {
    let mut interfaces = [
        ("lo", "", "127.0.0.1"),
        ("unplugged", "igb", "10.6.0.1"),
        ("vpn", "tun", "10.5.0.1"),
        ("pod", "veth", "10.4.0.1"),
        ("docker0", "bridge", "10.3.0.1"),
        ("ib0", "ipoib", "10.2.0.1"),
        ("uplink", "bridge", "10.1.0.1"),
    ]
    .map(interface);
    rank(&mut interfaces, &["uplink".into()], |_| None);
    let (chosen, variable) = (NameFilter::new(Some(chosen)), "FI_TCP_IFACE");
    let host = Host { interfaces: interfaces.into(), chosen, variable, source_for: &route };
    let destinations = destination.map(|it| it.parse().unwrap()).into_iter().collect();
    let ends = Ends { sources: vec![source.parse().unwrap()], destinations, is_source_given: true };
    match host.sites(&ends, false) {
        Ok(sites) => sites.into_iter().map(|site| site.domain).collect::<Vec<_>>().join(" "),
        Err(Refusal(reason)) => reason,
    }
}

#[test]
fn interfaces_are_ranked_chosen_and_routed() {
    assert_eq!(domains("", ANY, None), "ib0 uplink docker0 pod vpn lo unplugged");
    assert_eq!(domains("lo,10.2.0.0/16", ANY, None), "lo ib0");
    assert_eq!(domains("^uplink,pod,vpn,unplugged", ANY, None), "ib0 docker0 lo");
    assert_eq!(domains("", "127.0.1.1:7", None), "lo");
    assert_eq!(domains("", ANY, Some("10.2.0.9:7")), "ib0");
    assert_eq!(domains("uplink", ANY, Some("10.2.0.9:7")), "uplink");
}

#[test]
fn an_interface_is_chosen_by_pattern_address_or_any_network_around_it() {
    for (chosen, expected) in [
        ("ib*", "ib0"),
        ("[uv]p*,i?0", "uplink vpn ib0"),
        ("^*p*", "ib0 docker0 lo"),
        ("10.2.0.1", "ib0"),
        ("10.2.0.0/24", "ib0"),
        ("10.2.7.7/16", "ib0"),
        ("10.0.0.0/14", "ib0 uplink docker0"),
    ] {
        assert_eq!(domains(chosen, ANY, None), expected, "{chosen}");
    }
    for chosen in ["ib", "10.2.1.0/24", "10.2.0.0/33", "::/0", "ib["] {
        assert!(domains(chosen, ANY, None).contains("leaves no interface"), "{chosen}");
    }
}

/// Each is `NAME/DRIVER/SPEED`, and the first holds the default route.
fn ranked(host: &str) -> String {
    let rows: Vec<Vec<&str>> = host.split(' ').map(|it| it.split('/').collect()).collect();
    let mut interfaces: Vec<_> =
        rows.iter().rev().map(|row| interface((row[0], row[1], "10.0.0.1"))).collect();
    let speed = |name: &str| rows.iter().find(|row| row[0] == name)?[2].parse().ok();
    rank(&mut interfaces, &[rows[0][0].into()], speed);
    interfaces.iter().map(|it| &*it.name).collect::<Vec<_>>().join(" ")
}

#[test]
fn speed_ranks_cards_and_the_default_route_breaks_ties() {
    assert_eq!(ranked("eno1/igb/1000 ib0/ipoib/200000 ens2/ice/25000"), "ib0 ens2 eno1");
    assert_eq!(ranked("ens2/ice/25000 ens1/ice/25000"), "ens2 ens1");
    assert_eq!(ranked("eth0/ena/? old/e100/100 usb0/cdc_ether/?"), "eth0 old usb0");
    let one_card = "eno1/igb/1000 br0/bridge/400000 pod/veth/400000 wg0/wireguard/400000";
    assert_eq!(ranked(one_card), "eno1 br0 pod wg0");
    assert_eq!(ranked("vpn/tun/10000 docker0/bridge/10000 eno1/igb/1000"), "eno1 vpn docker0");
    let no_card = "eth0/veth/1000 net1/veth/10000 veth7/veth/400000 br0/bridge/400000";
    assert_eq!(ranked(no_card), "net1 eth0 br0 veth7");
    assert_eq!(ranked("eth0/veth/10000 net1/mlx5_core/?"), "net1 eth0");
}

#[test]
fn a_missing_interface_is_named() {
    for (reason, start) in [
        (
            domains("eth9", ANY, None),
            "FI_TCP_IFACE=eth9 leaves no interface; those that are up: ib0 (10.2.0.1), uplink (10.1.0.1)",
        ),
        (domains("", "10.9.0.1:0", None), "no interface has the source address 10.9.0.1"),
        (domains("", "[::]:0", None), "no usable interface has an address of this format"),
        (domains("", ANY, Some("10.9.0.1:7")), "no route to 10.9.0.1"),
        (domains("lo", ANY, Some("10.2.0.9:7")), "10.2.0.9 cannot be reached from lo (127.0.0.1)"),
    ] {
        assert!(reason.starts_with(start), "{reason}");
    }
}
