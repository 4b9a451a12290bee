//! The fuzz target for hellos, the handshake, and what follows it on a connection request.
#![forbid(unsafe_code)]

use super::cm_socket::CmMessage;
use crate::address::Address;
use crate::link::api::Identity;
use crate::link::handshake::{Handshake, Role, Secret};
use crate::link::hello::{HELLO_SIZE, Hello};

struct Side {
    identity: Identity,
    handshake: Handshake,
    said: Vec<u8>,
    heard: usize,
}

impl Side {
    fn new(role: Role, secret: &Secret) -> Self {
        let identity = Identity { address: Address::Token(role as u64), incarnation: 7 };
        let own = Hello { nonce: [role as u8; 16], ..Hello::new(&identity, 0) };
        let (handshake, said) = Handshake::start(role, own, secret);
        Self { identity, handshake, said, heard: 0 }
    }

    /// Takes what is new in `stream`, in reads of up to `most` bytes. False if it refuses.
    fn hear(&mut self, stream: &[u8], most: usize) -> bool {
        while let len @ 1.. = self.handshake.missing().min(most).min(stream.len() - self.heard) {
            if self.handshake.receive(&stream[self.heard..][..len], &mut self.said).is_err() {
                return false;
            }
            self.heard += len;
        }
        assert!(self.heard <= 2 * HELLO_SIZE && self.said.len() <= 2 * HELLO_SIZE);
        true
    }
}

/// The input is either all that a stranger says, or damage to what an honest peer says.
pub fn handshake(bytes: &[u8]) {
    if let Ok(Some(message)) = CmMessage::decode(bytes) {
        assert_eq!(CmMessage::decode(&message.encode()), Ok(Some(message)));
    }
    let [mode, read_size, input @ ..] = bytes else { return };
    let secret: Secret = (mode & 1 != 0).then(|| b"secret"[..].into());
    let mut sides = [Role::Caller, Role::Answerer].map(|role| Side::new(role, &secret));
    sides.rotate_left(usize::from(mode >> 1 & 1));
    let ([own, other], most) = (&mut sides, usize::from(*read_size) + 1);
    if mode & 4 != 0 {
        own.hear(input, most);
        assert!(secret.is_none() || !own.handshake.lets_frames_leave(), "a stranger got in");
        return;
    }
    for _ in 0..2 {
        other.hear(&own.said, most);
        let damage = input.iter().chain(std::iter::repeat(&0));
        let stream: Vec<u8> = other.said.iter().zip(damage).map(|(byte, by)| byte ^ by).collect();
        if !own.hear(&stream, most) {
            break;
        }
    }
    match own.handshake.peer() {
        Some(peer) => assert!(secret.is_none() || *peer == other.identity, "a forged identity"),
        None => assert!(input.iter().any(|&damage| damage != 0), "an honest peer was refused"),
    }
}
