use std::net::TcpStream;
use std::time::Duration;

use super::*;
use crate::address::Address;
use crate::link::recorder::Recorder;

fn await_input(fd: i32) {
    assert_eq!(poll::wait_readable(fd, Some(Duration::from_secs(30))), Ok(true));
}

/// The second caller has the first's index, and mostly its tick of the clock too.
#[test]
fn a_silent_caller_that_follows_a_brief_one_is_dismissed_once() {
    let mut port = "127.0.0.1:0".parse().unwrap();
    let listener = listen(&mut port).unwrap();
    let (fd, watchlist) = (listener.raw(), Watchlist::long().unwrap());
    let mut tcp =
        Tcp::new(port, &Identity { address: Address::Ip(port), incarnation: 1 }, None, &watchlist);
    tcp.listen_on(listener).unwrap();
    let call = |tcp: &mut Tcp| {
        let caller = TcpStream::connect(port).unwrap();
        await_input(fd);
        tcp.accept(&mut Recorder::default());
        caller
    };
    for _ in 0..5 {
        drop(call(&mut tcp));
        await_input(tcp.lanes[0].wire.socket.raw());
        tcp.serve(0, false, &mut Recorder::default());
        let _silent = call(&mut tcp);
        std::thread::sleep(Duration::from_millis(25));
        assert!(tcp.dismiss_callers(0, 0, &mut Recorder::default()));
        assert!(tcp.lanes.is_empty() && tcp.callers.is_empty());
    }
}

/// A frame that it took would be in no socket and in no replay.
#[test]
fn a_stopped_wire_has_no_room_although_its_socket_has() {
    let mut port = "127.0.0.1:0".parse().unwrap();
    let _listener = listen(&mut port).unwrap();
    let own = Identity { address: Address::Ip(port), incarnation: 1 };
    let mut tcp = Tcp::new("127.0.0.1:0".parse().unwrap(), &own, None, &Watchlist::long().unwrap());
    tcp.attempt(port, 0).unwrap();
    assert!(tcp.takes_head(0, 100));
    tcp.lanes[0].wire.retire();
    assert!(!tcp.takes_head(0, 100));
    assert!(!tcp.lanes[0].wire.lock().append_whole(&Header::default(), &[]));
}
