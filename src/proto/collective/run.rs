//! Takes the steps of each group's current operation.
//!
//! A member that meets a failure still takes every send and receive, with the error in place of
//! the data. So everyone who depends on it fails too, nobody waits, and the group stays in step.
#![forbid(unsafe_code)]

use std::sync::Arc;

use super::rewrite::Rewrite;
use super::schedule::{Schedule, Shape, Span, Step};
use super::workspace::Workspace;
use super::{Collectives, Ending, Membership, Task};
use crate::abi::{FI_COLLECTIVE, FI_JOIN_COMPLETE, FI_REMOTE_CQ_DATA};
use crate::error::{Error, Failure, Result};
use crate::object::buffer::{Buffers, BuffersMut};
use crate::object::cq::Completion;
use crate::object::event_queue::Event;
use crate::proto::completion::{Counted, INTERNAL_CTX};
use crate::proto::engine::Engine;
use crate::proto::request::{Queue, RecvRequest, TxRequest, Work};

pub(super) struct Run {
    task: Task,
    shape: Shape,
    membership: Arc<Membership>,
    /// The local step that is under way. It comes before the workspace, whose memory it uses.
    rewrite: Option<Rewrite>,
    workspace: Workspace,
    ending: Ending,
    /// Last first. Made when the run starts, so that those that wait hold no scratch space.
    steps: Option<Vec<Step>>,
    in_flight: usize,
    detail: Option<Failure>,
}

/// A send or a receive of the first run of a lane.
pub(super) struct Flight {
    tag: u64,
    rank: usize,
    len: usize,
}

enum Stop {
    Finished,
    Waiting,
    /// The engine has no room for the next step, and no completion will say when it has.
    Refused,
    /// Nor will one say when a device has ended its copies.
    OnDevice,
}

impl Run {
    pub fn new(
        task: Task,
        shape: Shape,
        membership: Arc<Membership>,
        workspace: Workspace,
        ending: Ending,
    ) -> Self {
        let (rewrite, steps, in_flight, detail) = Default::default();
        Self { task, shape, membership, rewrite, workspace, ending, steps, in_flight, detail }
    }

    fn steps(&mut self) -> &mut Vec<Step> {
        if self.steps.is_none() {
            let mut schedule = Schedule::new(self.task.pattern, self.shape);
            schedule.steps.reverse();
            self.steps = Some(schedule.steps);
            let prepared = self.workspace.prepare(schedule.scratch);
            let prepared = prepared.map(|copy| self.rewrite = copy);
            self.note(prepared, self.shape.rank);
        }
        self.steps.get_or_insert_default()
    }

    /// Whether a local step is still waiting for a device.
    fn is_rewriting(&mut self, bounce: &mut Vec<u8>) -> bool {
        let Some(rewrite) = &mut self.rewrite else { return false };
        let has_landed = rewrite.advance(bounce);
        if has_landed != Ok(false) {
            self.rewrite = None;
            self.note(has_landed.map(drop), self.shape.rank);
        }
        self.rewrite.is_some()
    }

    /// Keeps the first failure, which came from or by way of the member `rank`.
    fn note(&mut self, outcome: Result<()>, rank: usize) {
        let (Err(error), None) = (outcome, &self.detail) else { return };
        let member = self.membership.addresses[rank];
        let text = match error {
            Error::MSGSIZE => "the members of a collective disagree on its size".into(),
            _ => format!("a collective failed at or beyond the member {member}: {error}"),
        };
        self.detail = Some(Failure::new(error, text));
    }
}

impl Engine {
    /// Moves every collective as far as it can go. Returns whether one needs another call even if
    /// nothing completes.
    pub fn advance_collectives(&mut self) -> bool {
        // A refused step makes progress, and so may come back here: it then finds nothing.
        let Some(mut all) = self.core.collectives.take() else { return false };
        let mut refused = Vec::new();
        loop {
            while let Some((key, outcome)) = self.core.internal.pop_front() {
                all.land(key, outcome);
            }
            let Some(tag) = all.runnable.pop() else { break };
            let Some(mut lane) = all.lanes.remove(&tag) else { continue };
            while let Some(run) = lane.front_mut() {
                match self.advance(&mut all, tag, run) {
                    Stop::Finished => {
                        lane.pop_front().into_iter().for_each(|run| self.end(&mut all, run))
                    }
                    Stop::Waiting => break,
                    Stop::Refused => {
                        refused.push(tag);
                        break;
                    }
                    Stop::OnDevice => {
                        self.core.tx.note_fetching();
                        refused.push(tag);
                        break;
                    }
                }
            }
            if !lane.is_empty() {
                all.lanes.insert(tag, lane);
            }
        }
        refused.sort_unstable();
        refused.dedup();
        let must_retry = !refused.is_empty();
        all.runnable = refused;
        self.core.collectives = Some(all);
        self.core.needs_attention |= must_retry;
        must_retry
    }

    fn advance(&mut self, all: &mut Collectives, tag: u64, run: &mut Run) -> Stop {
        loop {
            let next = run.steps().last().copied();
            if run.is_rewriting(&mut all.bounce) {
                return Stop::OnDevice;
            }
            let Some(step) = next else { return Stop::Finished };
            let own = run.shape.rank;
            let (outcome, rank) = match step {
                Step::Wait if run.in_flight > 0 => return Stop::Waiting,
                Step::Send { to: rank, data } | Step::Receive { from: rank, data } => {
                    let key = all.flights.vacant_key();
                    let posted = self.post_step(step, tag, key, run, (rank, data));
                    match posted {
                        Ok(()) => {
                            all.flights.insert(Flight { tag, rank, len: data.len });
                            run.in_flight += 1;
                        }
                        Err(Error::AGAIN) => return Stop::Refused,
                        Err(_) => {}
                    }
                    (posted, rank)
                }
                _ if run.detail.is_some() => (Ok(()), own),
                Step::Wait => (Ok(()), own),
                Step::Copy { from, to } => {
                    run.rewrite = Some(run.workspace.copy(from, to));
                    (Ok(()), own)
                }
                Step::Reduce { from, into } => {
                    run.rewrite = Some(run.workspace.reduce(from, into, run.task));
                    (Ok(()), own)
                }
            };
            run.note(outcome, rank);
            run.steps().pop();
        }
    }

    fn post_step(
        &mut self,
        step: Step,
        tag: u64,
        context: usize,
        run: &Run,
        (rank, span): (usize, Span),
    ) -> Result<()> {
        let (peer, queue) = (run.membership.addresses[rank], Queue::Internal);
        let has_failed = run.detail.is_some();
        if let Step::Send { .. } = step {
            let code = run.detail.as_ref().map_or(0, |detail| detail.error.code() as u64);
            let flags = if has_failed { FI_REMOTE_CQ_DATA } else { 0 };
            let request = TxRequest { ctx: INTERNAL_CTX, to: peer, context, flags, data: code };
            let data = if has_failed { Buffers::default() } else { run.workspace.span(span) };
            return self.transmit(&request, Work::Message { queue, tag, data });
        }
        let ended = self.core.internal.len();
        let request = RecvRequest { ctx: 0, queue, from: peer, tag, ignore: 0, context, flags: 0 };
        let memory = if has_failed { BuffersMut::default() } else { run.workspace.span_mut(span) };
        self.receive(&request, memory)?;
        // Only a connection tells of a member's death. If none can be made, the receive fails.
        if !self.core.internal.range(ended..).any(|&(key, _)| key == context)
            && let Some((id, known)) = self.core.peers.known(peer)
            && known.conn().is_none()
        {
            let _ = self.connect_to(id);
        }
        Ok(())
    }

    fn end(&mut self, all: &mut Collectives, run: Run) {
        all.unfinished -= 1;
        match run.ending {
            Ending::Completion(TxRequest { ctx, context, flags, .. }) => {
                let ctx = self.core.tx.completer(ctx);
                let completion =
                    Completion { context, flags: FI_COLLECTIVE, ..Completion::default() };
                if let Some(detail) = run.detail {
                    return ctx.fail(Some(Counted::Message), detail.entry(completion));
                }
                if ctx.reports(flags) {
                    ctx.report(completion);
                }
                ctx.count(Counted::Message, run.shape.block);
            }
            Ending::Joined { group, queue, subject } => {
                let Some(group) = all.groups.get_mut(&group) else { return };
                match run.detail.map_or_else(|| run.workspace.word().map_err(Into::into), Err) {
                    Ok(tag) => {
                        group.tag = Some(tag);
                        queue.push(Event::control(FI_JOIN_COMPLETE, subject));
                    }
                    Err(failure) => queue.push_failure(subject, failure),
                }
            }
        }
    }
}

impl Collectives {
    fn land(&mut self, key: usize, outcome: Result<usize>) {
        let Flight { tag, rank, len } = self.flights.remove(key);
        let Some(run) = self.lanes.get_mut(&tag).and_then(|lane| lane.front_mut()) else { return };
        let outcome = match outcome {
            Ok(moved) if moved == len => Ok(()),
            Ok(_) | Err(Error::TRUNC) => Err(Error::MSGSIZE),
            Err(error) => Err(error),
        };
        run.note(outcome, rank);
        run.in_flight -= 1;
        if run.in_flight == 0 {
            self.runnable.push(tag);
        }
    }
}
