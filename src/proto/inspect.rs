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
use super::tx::{Stage, TxOp};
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
    match connection.incarnation {
        _ if connection.has_hung_up => "gone",
        Some(_) => "open",
        None => "connecting",
    }
}

impl TxOp {
    fn state(&self) -> &'static str {
        match self.stage {
            Stage::Queued => "queued",
            Stage::Streaming => "leaving",
            Stage::Awaiting if self.is_held_back() && !self.has_cts => "awaiting a receive",
            Stage::Offered | Stage::Awaiting => "awaiting an answer",
        }
    }
}

impl Core {
    /// Of all its connections, ended or not.
    pub fn totals(&self) -> Box<ByLink> {
        let mut links = self.stats.ended.clone();
        for (lane, connection) in self.connections.iter() {
            connection.add_to(&mut links, lane);
        }
        links
    }

    fn name_of(&self, peer: PeerId) -> String {
        if peer == ANY_SOURCE { "any".into() } else { self.peers[peer].address.to_string() }
    }

    /// Writes a line for each thing: its kind, then `name=value` fields, all separated by tabs.
    /// It ends the endpoint's own line, which the caller has begun.
    pub fn inspect(&self, out: &mut impl Write) -> Result {
        let queues = || {
            let contexts = self.rx_contexts.iter();
            contexts.flat_map(|ctx| self.places().map(|place| place.queue).zip(&ctx.queues))
        };
        writeln!(
            out,
            "\treceives_posted={}\tmessages_unexpected={}\toperations_under_way={}",
            queues().map(|(_, match_queues)| match_queues.posted.len()).sum::<usize>(),
            self.stats.unexpected(),
            self.tx_ops.len() + self.short_rmas.len(),
        )?;
        self.describe_traffic(out)?;
        let posted = queues().flat_map(|(queue, match_queues)| {
            match_queues
                .posted
                .map(move |pattern, receive| self.posted_line(queue, pattern, receive))
        });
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
        self.connections.iter().try_for_each(|(lane, connection)| {
            writeln!(
                out,
                "peers\taddress={}\tlink={}\tstate={}\tsent_bytes={}\treceived_bytes={}\t\
                 queued={}\towes_us={}\twe_owe={}",
                self.name_of(connection.peer),
                lane.link().name(),
                state_of(connection),
                connection.all_counts().bytes(Way::Sent),
                connection.counts.bytes(Way::Received),
                connection.requests.len(),
                connection.under_way,
                connection.replies.len() + connection.streams.len(),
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
            self.clock.age_in_seconds(receive.rx_info.posted_at),
        )
    }

    fn describe_unexpected(&self, out: &mut impl Write) -> Result {
        self.unexpected_msgs().take(MOST_LISTED).try_for_each(|(key, unexpected_msg)| {
            let state = match unexpected_msg.contents {
                _ if self.is_claimed(key) => "claimed",
                Contents::Whole => "here",
                Contents::Filling(_) => "arriving",
                Contents::AtSender => "at the sender",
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
        self.tx_ops.iter().take(MOST_LISTED).try_for_each(|(_, operation)| {
            let (kind, tag) = match operation.work {
                Work::Message { tag, .. } => ("send", format!("{tag:#x}")),
                Work::Write { .. } => ("write", String::new()),
                Work::Read { .. } => ("read", String::new()),
                Work::Atomic { .. } => ("atomic", String::new()),
            };
            writeln!(
                out,
                "transmits\tkind={kind}\tto={}\ttag={tag}\tbytes={}\tstate={}",
                self.name_of(self.connections[operation.lane].peer),
                operation.work.len(),
                operation.state(),
            )
        })
    }
}
