//! The exchange of hellos, and with a job secret the proof that both sides know it.
//!
//! With no secret the caller's frames follow its hello at once. With one, the answer proves the
//! secret over the caller's hello, the caller greets again with its own proof, and only then do
//! frames leave. Each hello has a fresh nonce, so no proof can be used twice.
#![forbid(unsafe_code)]

use std::sync::Arc;

use hmac::{Hmac, Mac};
use sha2::{Digest, Sha256};

use super::api::{Identity, LaneError};
use super::hello::{HELLO_SIZE, Hello, JOIN, Nonce, Proof, wrong_secret};

pub type Secret = Option<Arc<[u8]>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Caller,
    Answerer,
}

pub struct Handshake {
    role: Role,
    secret: Secret,
    own: Hello,
    theirs: Option<Hello>,
    incoming: Vec<u8>,
    done: bool,
    failure: Option<LaneError>,
}

impl Handshake {
    /// Returns it with what must be sent first.
    pub fn start(role: Role, own: Hello, secret: &Secret) -> (Self, Vec<u8>) {
        let detail = own.detail | u8::from(secret.is_some());
        let (own, secret) = (Hello { detail, ..own }, secret.clone());
        let output = if role == Role::Caller { own.encode().into() } else { Vec::new() };
        (
            Self {
                role,
                secret,
                own,
                theirs: None,
                incoming: Vec::new(),
                done: false,
                failure: None,
            },
            output,
        )
    }

    pub fn role(&self) -> Role {
        self.role
    }

    /// The most that `receive` may be given: anything beyond is frames.
    pub fn missing(&self) -> usize {
        if self.done { 0 } else { HELLO_SIZE - self.incoming.len() }
    }

    pub fn peer(&self) -> Option<&Identity> {
        self.hello().map(|hello| &hello.identity)
    }

    /// The peer's, once the handshake is done.
    pub fn hello(&self) -> Option<&Hello> {
        self.theirs.as_ref().filter(|_| self.done)
    }

    /// The hello of a caller that has been refused only because it wants to join a lane.
    pub fn joiner(&self) -> Option<&Hello> {
        self.theirs.as_ref().filter(|it| it.detail & JOIN != 0 && self.failure.is_some())
    }

    /// What only the two sides know once it is done, and whoever saw the hellos if there is no secret.
    pub fn key(&self) -> Option<Arc<[u8]>> {
        let mut nonces = [self.own.nonce, self.hello()?.nonce];
        nonces.sort();
        let secret = self.secret.as_deref().unwrap_or_default();
        Some(
            Sha256::new_with_prefix(nonces.as_flattened()).chain_update(secret).finalize()[..]
                .into(),
        )
    }

    pub fn lets_frames_leave(&self) -> bool {
        self.done || self.secret.is_none()
    }

    /// Whatever must be sent is added to `output`. A failure is final, and leaves bytes missing, so
    /// that whoever reads next meets it too.
    pub fn receive(&mut self, bytes: &[u8], output: &mut Vec<u8>) -> Result<(), LaneError> {
        self.failure.clone().map_or(Ok(()), Err)?;
        self.advance(bytes, output).inspect_err(|fault| {
            (self.incoming, self.failure) = (Vec::new(), Some(fault.clone()));
        })
    }

    fn advance(&mut self, bytes: &[u8], output: &mut Vec<u8>) -> Result<(), LaneError> {
        self.incoming.extend(bytes);
        let Some(hello) = Hello::decode(&self.incoming)? else { return Ok(()) };
        self.incoming = Vec::new();
        if hello.detail != self.own.detail {
            self.theirs.get_or_insert(hello);
            return Err(wrong_secret());
        }
        let proof = hello.proof;
        let is_first = self.theirs.is_none();
        let theirs = self.theirs.get_or_insert(hello);
        let Some(secret) = &self.secret else {
            if self.role == Role::Answerer {
                output.extend(self.own.encode());
            }
            self.done = true;
            return Ok(());
        };
        if self.role == Role::Caller || !is_first {
            let role = if self.role == Role::Caller { Role::Answerer } else { Role::Caller };
            let expected = sign(secret, role, theirs, &self.own);
            expected.verify_slice(&proof).map_err(|_| wrong_secret())?;
            self.done = true;
        }
        if is_first {
            let proof = sign(secret, self.role, &self.own, theirs).finalize().into_bytes().into();
            output.extend(Hello { proof, ..self.own.clone() }.encode());
        }
        Ok(())
    }
}

/// A proof of the secret that fits a request of rdma_cm, so that a stranger is given no queue pair.
/// Whoever has seen one can repeat it, so the handshake still follows.
pub fn voucher(secret: &Secret, nonce: Nonce) -> Vec<u8> {
    let proof = |secret| [&nonce[..], &vouch(secret, &nonce).finalize().into_bytes()].concat();
    secret.as_deref().map(proof).unwrap_or_default()
}

/// `bytes` may have padding at their end.
pub fn check_voucher(secret: &Secret, bytes: &[u8]) -> Result<(), LaneError> {
    let Some(secret) = secret else { return Ok(()) };
    let (nonce, rest) = bytes.split_first_chunk().ok_or_else(wrong_secret)?;
    let proof: &Proof = rest.first_chunk().ok_or_else(wrong_secret)?;
    vouch(secret, nonce).verify_slice(proof).map_err(|_| wrong_secret())
}

fn vouch(secret: &[u8], nonce: &Nonce) -> Hmac<Sha256> {
    let mac = Hmac::new_from_slice(secret).expect("HMAC takes a key of any length");
    mac.chain_update(b"voucher").chain_update(nonce)
}

/// The role is part of it, so that a side cannot be handed its own proof.
fn sign(secret: &[u8], role: Role, signer: &Hello, other: &Hello) -> Hmac<Sha256> {
    let unsigned = |hello: &Hello| Hello { proof: Proof::default(), ..hello.clone() }.encode();
    let mac = Hmac::new_from_slice(secret).expect("HMAC takes a key of any length");
    mac.chain_update([role as u8]).chain_update(unsigned(signer)).chain_update(unsigned(other))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::address::Address;
    use crate::link::hello::Refusal;

    fn side(role: Role, secret: Option<&str>, nonce: u8) -> (Handshake, Vec<u8>) {
        let identity = Identity { address: Address::Token(role as u64), incarnation: 1 };
        let own = Hello { nonce: [nonce; 16], ..Hello::new(&identity, 0) };
        Handshake::start(role, own, &secret.map(|secret| secret.as_bytes().into()))
    }

    /// Returns all that the caller sent.
    fn shake([caller_secret, answerer_secret]: [Option<&str>; 2]) -> Result<Vec<u8>, LaneError> {
        let (mut caller, mut calls) = side(Role::Caller, caller_secret, 1);
        let (mut answerer, mut answers) = side(Role::Answerer, answerer_secret, 2);
        assert_eq!(caller.lets_frames_leave(), caller_secret.is_none());
        answerer.receive(&calls, &mut answers)?;
        caller.receive(&answers, &mut calls)?;
        if answerer.missing() > 0 {
            answerer.receive(&calls[HELLO_SIZE..], &mut answers)?;
        }
        assert_eq!(caller.peer().unwrap().address, Address::Token(Role::Answerer as u64));
        assert_eq!(answerer.peer().unwrap().address, Address::Token(Role::Caller as u64));
        Ok(calls)
    }

    #[test]
    fn only_equal_secrets_get_through() {
        assert!(shake([None, None]).is_ok());
        assert!(shake([Some("a"), Some("a")]).is_ok());
        for secrets in [[Some("a"), Some("b")], [None, Some("b")], [Some("a"), None]] {
            assert_eq!(shake(secrets), Err(wrong_secret()));
        }
    }

    /// The flusher may read the refusal, and the endpoint must then not take the lane for waiting.
    #[test]
    fn a_refusal_is_final() {
        let (mut caller, mut calls) = side(Role::Caller, Some("a"), 1);
        let (mut answerer, mut answers) = side(Role::Answerer, Some("a"), 2);
        answerer.receive(&calls, &mut answers).unwrap();
        let refusal = Refusal::of(&wrong_secret()).encode();
        assert_eq!(caller.receive(&refusal, &mut calls), Err(wrong_secret()));
        assert_eq!(caller.missing(), HELLO_SIZE);
        assert_eq!(caller.receive(&answers, &mut calls), Err(wrong_secret()));
    }

    #[test]
    fn a_recorded_handshake_cannot_be_played_again() {
        let recorded = shake([Some("a"), Some("a")]).unwrap();
        let (mut answerer, mut answers) = side(Role::Answerer, Some("a"), 3);
        answerer.receive(&recorded[..HELLO_SIZE], &mut answers).unwrap();
        assert_eq!(answerer.receive(&recorded[HELLO_SIZE..], &mut answers), Err(wrong_secret()));
        assert_eq!(answerer.peer(), None);
    }
}
