use parking_lot::Mutex;

use std::ptr::{from_ref, null};

use super::*;
use crate::address::Address;

fn text<T>(value: &T, datatype: fi_type) -> String {
    // Tests run at once, and one uses up every buffer.
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock();
    // SAFETY: each test passes the type that it names.
    unsafe { CStr::from_ptr(fi_tostr(from_ref(value).cast(), datatype)) }.to_string_lossy().into()
}

#[test]
fn values_and_flags_show_their_c_names() {
    assert_eq!(text(&FI_EP_RDM, FI_TYPE_EP_TYPE), "FI_EP_RDM");
    assert_eq!(text(&99u32, FI_TYPE_EP_TYPE), "Unknown");
    assert_eq!(text(&(FI_TAGGED | FI_MSG), FI_TYPE_CAPS), "FI_MSG, FI_TAGGED");
    assert_eq!(text(&FI_CONTEXT, FI_TYPE_MODE), "FI_CONTEXT");
    assert_eq!(text(&[FI_MR_RAW, -1], FI_TYPE_MR_MODE), "FI_MR_RAW");
    assert_eq!(text(&FI_LOG_INFO, FI_TYPE_LOG_LEVEL), "info");
    assert_eq!(text(&FI_LOG_EP_DATA, FI_TYPE_LOG_SUBSYS), "ep_data");
    assert_eq!(text(&(), FI_TYPE_VERSION), "2.6.0");
}

#[test]
fn every_type_is_known() {
    let zeros = [0u64; 32];
    for datatype in FI_TYPE_INFO..=FI_TYPE_WAIT_OBJ {
        assert!(!text(&zeros, datatype).contains("Unknown"), "type {datatype}");
    }
    assert_eq!(text(&zeros, FI_TYPE_WAIT_OBJ + 1), "Unknown type");
}

#[test]
fn an_info_nests_its_parts_and_marks_the_missing_ones() {
    let mut source = Address::parse("fi_sockaddr_in://127.0.0.1:9").unwrap().to_bytes();
    let mut fabric_attr = fi_fabric_attr {
        prov_name: c"tcp".as_ptr().cast_mut(),
        api_version: version(1, 18),
        ..Default::default()
    };
    let info = fi_info {
        caps: FI_MSG | FI_RMA,
        addr_format: FI_SOCKADDR_IN,
        src_addr: source.as_mut_ptr().cast(),
        src_addrlen: source.len(),
        fabric_attr: &mut fabric_attr,
        ..Default::default()
    };
    let expected = "fi_info:
    caps: [ FI_MSG, FI_RMA ]
    mode: [  ]
    addr_format: FI_SOCKADDR_IN
    src_addrlen: 16
    dest_addrlen: 0
    src_addr: fi_sockaddr_in://127.0.0.1:9
    dest_addr: (null)
    handle: (nil)
    fi_tx_attr: (null)
    fi_rx_attr: (null)
    fi_ep_attr: (null)
    fi_domain_attr: (null)
    fi_fabric_attr:
        name: (null)
        prov_name: tcp
        prov_version: 0.0
        api_version: 1.18
    nic: (nil)
";
    assert_eq!(text(&info, FI_TYPE_INFO), expected);
}

#[test]
fn a_short_buffer_gets_a_terminated_prefix_and_bad_arguments_get_null() {
    let mut buffer = [b'#'; 8];
    let (start, data) = (buffer.as_mut_ptr().cast(), from_ref(&FI_EP_DGRAM).cast());
    // SAFETY: no size exceeds the buffer's.
    unsafe {
        assert!(fi_tostr_r(start, 0, data, FI_TYPE_EP_TYPE).is_null());
        assert!(fi_tostr_r(null_mut(), 6, data, FI_TYPE_EP_TYPE).is_null());
        assert!(fi_tostr_r(start, 6, null(), FI_TYPE_EP_TYPE).is_null());
        assert_eq!(fi_tostr_r(start, 6, data, FI_TYPE_EP_TYPE), start);
    }
    assert_eq!(&buffer, b"FI_EP\0##");
}

#[test]
fn an_object_may_use_every_buffer_to_describe_itself() {
    unsafe extern "C" fn tostr(_: *const fid, buffer: *mut c_char, size: usize) -> i32 {
        let data = from_ref(&FI_EP_RDM).cast();
        // SAFETY: the data is of that type, and the caller has that much room.
        unsafe {
            (0..BUFFER_COUNT).for_each(|_| _ = fi_tostr(data, FI_TYPE_EP_TYPE));
            fi_tostr_r(buffer, size, data, FI_TYPE_EP_TYPE);
        }
        0
    }
    // SAFETY: a table holds a size and optional functions.
    let empty = unsafe { std::mem::zeroed() };
    let mut ops = fi_ops { size: size_of::<fi_ops>(), tostr: Some(tostr), ..empty };
    let object = fid { ops: &mut ops, ..Default::default() };
    assert_eq!(text(&object, FI_TYPE_FID), "FI_EP_RDM");
}
