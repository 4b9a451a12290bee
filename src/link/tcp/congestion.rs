//! Keeping BBR off short paths.
//!
//! It paces a connection at the rate that it has measured. Messages that come in bursts measure low,
//! so between the hosts of a cluster a large one takes about three times as long.
#![forbid(unsafe_code)]

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::config::settings;
use crate::sys::socket::Socket;

const PACED: &str = "bbr";
/// Every user may have it. CUBIC, which most may not, also takes longer to open its window.
const UNPACED: &str = "reno";
/// Beyond this a path may well lose packets, which BBR takes better.
const LONG_PATH: Duration = Duration::from_millis(1);

static HAS_REPLACED: AtomicBool = AtomicBool::new(false);

/// For a socket that has yet to connect or listen: one that has begun with BBR stays paced.
pub fn assume_short_path(socket: &Socket) {
    if socket.congestion_control().is_ok_and(|name| name == PACED)
        && !settings::TCP_KEEP_BBR.get()
        && socket.set_congestion_control(UNPACED).is_ok()
    {
        HAS_REPLACED.store(true, Relaxed);
    }
}

/// For one that has connected.
pub fn review_path(socket: &Socket) {
    if HAS_REPLACED.load(Relaxed) && socket.round_trip() > LONG_PATH {
        // If this fails, it works as on a host with the other default.
        let _ = socket.set_congestion_control(PACED);
    }
}
