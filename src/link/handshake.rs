//! The exchange of greetings, and with a job secret the proof that both sides know it.
//!
//! With no secret the caller's frames follow its greeting at once. With one, the answer proves the
//! secret over the caller's greeting, the caller greets again with its own proof, and only then do
//! frames leave. Each greeting has a fresh nonce, so no proof can be used twice.
#![forbid(unsafe_code)]

use std::sync::Arc;

use hmac::{Hmac, Mac};
use sha2::Sha256;

use super::api::{Fault, Identity};
use super::hello::{GREETING_SIZE, Greeting, Nonce, Proof, Whereabouts, wrong_secret};

pub type Secret = Option<Arc<[u8]>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Caller,
    Answerer,
}

pub struct Handshake {
    role: Role,
    secret: Secret,
    own: Greeting,
    theirs: Option<Greeting>,
    incoming: Vec<u8>,
    done: bool,
}

impl Handshake {
    /// Whatever must be sent is added to `output`.
    pub fn start(
        role: Role,
        (identity, whereabouts): (&Identity, Whereabouts),
        secret: Secret,
        nonce: Nonce,
        output: &mut Vec<u8>,
    ) -> Self {
        let own =
            Greeting { nonce, whereabouts, ..Greeting::new(identity, secret.is_some().into()) };
        if role == Role::Caller {
            output.extend(own.encode());
        }
        Self { role, secret, own, theirs: None, incoming: Vec::new(), done: false }
    }

    pub fn role(&self) -> Role {
        self.role
    }

    /// The most that `receive` may be given: anything beyond is frames.
    pub fn missing(&self) -> usize {
        if self.done { 0 } else { GREETING_SIZE - self.incoming.len() }
    }

    pub fn peer(&self) -> Option<&Identity> {
        self.greeting().map(|greeting| &greeting.identity)
    }

    /// The peer's, once the handshake is done.
    pub fn greeting(&self) -> Option<&Greeting> {
        self.theirs.as_ref().filter(|_| self.done)
    }

    pub fn lets_frames_leave(&self) -> bool {
        self.done || self.secret.is_none()
    }

    pub fn receive(&mut self, bytes: &[u8], output: &mut Vec<u8>) -> Result<(), Fault> {
        self.incoming.extend(bytes);
        let Some(greeting) = Greeting::decode(&self.incoming)? else { return Ok(()) };
        self.incoming = Vec::new();
        if greeting.detail != self.own.detail {
            return Err(wrong_secret());
        }
        let proof = greeting.proof;
        let is_first = self.theirs.is_none();
        let theirs = self.theirs.get_or_insert(greeting);
        let Some(secret) = &self.secret else {
            if self.role == Role::Answerer {
                output.extend(self.own.encode());
            }
            self.done = true;
            return Ok(());
        };
        if self.role == Role::Caller || !is_first {
            let role = if self.role == Role::Caller { Role::Answerer } else { Role::Caller };
            sign(secret, role, theirs, &self.own)
                .verify_slice(&proof)
                .map_err(|_| wrong_secret())?;
            self.done = true;
        }
        if is_first {
            let proof = sign(secret, self.role, &self.own, theirs).finalize().into_bytes().into();
            output.extend(Greeting { proof, ..self.own.clone() }.encode());
        }
        Ok(())
    }
}

/// The role is part of it, so that a side cannot be handed its own proof.
fn sign(secret: &[u8], role: Role, signer: &Greeting, other: &Greeting) -> Hmac<Sha256> {
    let unsigned =
        |greeting: &Greeting| Greeting { proof: Proof::default(), ..greeting.clone() }.encode();
    let mac = Hmac::new_from_slice(secret).expect("HMAC takes a key of any length");
    mac.chain_update([role as u8]).chain_update(unsigned(signer)).chain_update(unsigned(other))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::address::Address;

    fn side(role: Role, secret: Option<&str>, nonce: u8) -> (Handshake, Vec<u8>) {
        let identity = Identity { address: Address::Token(role as u64), incarnation: 1 };
        let (secret, mut output) = (secret.map(|secret| secret.as_bytes().into()), Vec::new());
        (
            Handshake::start(
                role,
                (&identity, Whereabouts::default()),
                secret,
                [nonce; 16],
                &mut output,
            ),
            output,
        )
    }

    /// Returns all that the caller sent.
    fn shake(caller_secret: Option<&str>, answerer_secret: Option<&str>) -> Result<Vec<u8>, Fault> {
        let (mut caller, mut calls) = side(Role::Caller, caller_secret, 1);
        let (mut answerer, mut answers) = side(Role::Answerer, answerer_secret, 2);
        assert_eq!(caller.lets_frames_leave(), caller_secret.is_none());
        answerer.receive(&calls, &mut answers)?;
        caller.receive(&answers, &mut calls)?;
        if answerer.missing() > 0 {
            answerer.receive(&calls[GREETING_SIZE..], &mut answers)?;
        }
        assert_eq!(caller.peer().unwrap().address, Address::Token(Role::Answerer as u64));
        assert_eq!(answerer.peer().unwrap().address, Address::Token(Role::Caller as u64));
        Ok(calls)
    }

    #[test]
    fn only_equal_secrets_get_through() {
        assert!(shake(None, None).is_ok());
        assert!(shake(Some("a"), Some("a")).is_ok());
        for (caller, answerer) in [(Some("a"), Some("b")), (None, Some("b")), (Some("a"), None)] {
            assert_eq!(shake(caller, answerer), Err(wrong_secret()));
        }
    }

    #[test]
    fn a_recorded_handshake_cannot_be_played_again() {
        let recorded = shake(Some("a"), Some("a")).unwrap();
        let (mut answerer, mut answers) = side(Role::Answerer, Some("a"), 3);
        answerer.receive(&recorded[..GREETING_SIZE], &mut answers).unwrap();
        assert_eq!(answerer.receive(&recorded[GREETING_SIZE..], &mut answers), Err(wrong_secret()));
        assert_eq!(answerer.peer(), None);
    }
}
