//! What an engine has moved, and what it is waiting for.
//!
//! `weft-stat` runs this on a copy of another process's memory. So it takes no lock, and calls
//! nothing through a pointer that the engine holds.
#![forbid(unsafe_code)]

use std::fmt::{Result, Write};

use super::conn::Connection;
use super::conn::peers::PeerId;
use super::engine::Core;
use super::matching::{ANY_SOURCE, Pattern};
use super::request::{Queue, Work};
use super::rx::{Contents, Receive};
use super::wire::head_of;
use crate::link::caps::LinkKind;
use crate::stats::{ByLink, Way};

/// Of each kind of waiting thing. The endpoint's own record has their true numbers.
const MOST_LISTED: usize = 1000;

fn queue_name(queue: Queue) -> &'static str {
    match queue {
        Queue::Untagged => "untagged",
        Queue::Tagged => "tagged",
        Queue::Internal => "collective",
    }
}

fn state_of(connection: &Connection) -> &'static str {
    match connection.is_open() {
        _ if connection.has_hung_up() => "gone",
        true => "open",
        false => "connecting",
    }
}

impl Core {
    /// Of all its connections, ended or not.
    pub fn totals(&self) -> Box<ByLink> {
        let mut links = self.stats.ended.clone();
        self.conns.iter().for_each(|(_, connection)| connection.add_to(&mut links));
        links
    }

    /// How many unexpected messages it has, and how many connections.
    pub fn census(&self) -> (usize, usize) {
        (self.stats.unexpected(), self.conns.len())
    }

    /// What `FI_STATS` prints, each line after `prefix`.
    pub fn summary(&mut self, prefix: &str) -> String {
        self.stats.summary(&self.totals(), prefix)
    }

    fn name_of(&self, peer: PeerId) -> String {
        if peer == ANY_SOURCE { "any".into() } else { self.peers[peer].address().to_string() }
    }

    /// Writes a line for each thing: its kind, then `name=value` fields, all separated by tabs.
    /// It ends the endpoint's own line, which the caller has begun.
    pub fn inspect(&self, out: &mut impl Write) -> Result {
        writeln!(
            out,
            "\treceives_posted={}\tmessages_unexpected={}\toperations_under_way={}",
            self.rx.receives_posted(None),
            self.stats.unexpected(),
            self.tx.len(),
        )?;
        self.describe_traffic(out)?;
        self.describe_peers(out)?;
        let posted = self.rx.map_posted(|queue, pattern, it| self.posted_line(queue, pattern, it));
        posted.take(MOST_LISTED).try_for_each(|line| writeln!(out, "{line}"))?;
        self.describe_unexpected(out)?;
        self.describe_transmits(out)
    }

    fn describe_traffic(&self, out: &mut impl Write) -> Result {
        for (link, total) in LinkKind::ALL.into_iter().zip(self.totals().iter()) {
            for (protocol, [sent, received]) in total.counts.used() {
                writeln!(
                    out,
                    "traffic\tlink={}\tprotocol={protocol}\tsent={}\tsent_bytes={}\t\
                     received={}\treceived_bytes={}",
                    link.name(),
                    sent.operations,
                    sent.bytes,
                    received.operations,
                    received.bytes,
                )?;
            }
        }
        Ok(())
    }

    /// A peer has two connections after a simultaneous connect, and then one of them ends.
    fn describe_peers(&self, out: &mut impl Write) -> Result {
        self.conns.iter().try_for_each(|(conn, connection)| {
            let peer = &self.peers[connection.peer()];
            if peer.conn().or(peer.conns().first().copied()) != Some(conn) {
                return Ok(());
            }
            let sum = |of: &dyn Fn(&Connection) -> u64| -> u64 {
                peer.conns().iter().map(|&it| of(&self.conns[it])).fold(0, u64::wrapping_add)
            };
            let bytes =
                |way| peer.ended_bytes(way).wrapping_add(sum(&|it| it.all_counts().bytes(way)));
            writeln!(
                out,
                "peers\taddress={}\tshard={}\tlink={}\tstate={}\tsent_bytes={}\treceived_bytes={}\t\
                 queued={}\towes_us={}\twe_owe={}",
                peer.address(),
                peer.shard(),
                connection.lane().link().name(),
                state_of(connection),
                bytes(Way::Sent),
                bytes(Way::Received),
                sum(&|it| it.tx.queued() as u64),
                sum(&|it| it.tx.under_way() as u64),
                sum(&|it| it.tx.owed() as u64),
            )
        })
    }

    fn posted_line(&self, queue: Queue, pattern: &Pattern, receive: &Receive) -> String {
        format!(
            "posted\tqueue={}\tfrom={}\ttag={:#x}\tignore={:#x}\tbytes={}\tage={:.1}",
            queue_name(queue),
            self.name_of(pattern.source()),
            pattern.tag(),
            pattern.ignore(),
            receive.buffers.len(),
            self.clock.age_in_seconds(receive.posted_at()),
        )
    }

    fn describe_unexpected(&self, out: &mut impl Write) -> Result {
        self.rx.unexpected_msgs().take(MOST_LISTED).try_for_each(|(key, unexpected_msg)| {
            let state = match unexpected_msg.contents {
                _ if self.rx.is_claimed(key) => "claimed",
                Contents::Whole => "here",
                Contents::Filling(_) if head_of(&unexpected_msg.envelope.header) == 0 => "arriving",
                Contents::Filling(_) | Contents::AtSender => "at the sender",
                Contents::Lost(_) => "lost",
            };
            writeln!(
                out,
                "unexpected\tqueue={}\tfrom={}\ttag={:#x}\tbytes={}\tstate={state}\tage={:.1}",
                queue_name(key.place.queue),
                self.name_of(unexpected_msg.envelope.peer),
                unexpected_msg.envelope.header.tag,
                unexpected_msg.envelope.len,
                self.clock.age_in_seconds(unexpected_msg.arrived_at),
            )
        })
    }

    fn describe_transmits(&self, out: &mut impl Write) -> Result {
        self.tx.describe().take(MOST_LISTED).try_for_each(|(conn, work, state)| {
            let (kind, tag) = match work {
                Work::Message { tag, .. } => ("send", format!("{tag:#x}")),
                Work::Write { .. } => ("write", String::new()),
                Work::Read { .. } => ("read", String::new()),
                Work::Atomic { .. } => ("atomic", String::new()),
            };
            writeln!(
                out,
                "transmits\tkind={kind}\tto={}\ttag={tag}\tbytes={}\tstate={state}",
                self.address_of(conn),
                work.len(),
            )
        })
    }
}
