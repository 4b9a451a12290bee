//! Runs every member's schedule on a network with no buffering, against each definition.

use super::*;

struct Member {
    steps: std::vec::IntoIter<Step>,
    buffers: [Vec<u8>; 3],
    sends: Vec<(usize, Span)>,
    receives: Vec<(usize, Span)>,
    waiting: bool,
}

impl Member {
    fn bytes(&mut self, span: Span) -> &mut [u8] {
        &mut self.buffers[span.buffer as usize][span.offset..][..span.len]
    }

    fn write(&mut self, span: Span, bytes: &[u8]) {
        assert_ne!(span.buffer, Buffer::Input);
        self.bytes(span).copy_from_slice(bytes);
    }

    /// Takes one step, unless it has none or is waiting.
    fn advance(&mut self) -> bool {
        self.waiting &= !(self.sends.is_empty() && self.receives.is_empty());
        match if self.waiting { None } else { self.steps.next() } {
            None => return false,
            Some(Step::Send { to, data }) => self.sends.push((to, data)),
            Some(Step::Receive { from, data }) => self.receives.push((from, data)),
            Some(Step::Wait) => self.waiting = true,
            Some(Step::Copy { from, to }) => {
                let bytes = self.bytes(from).to_vec();
                self.write(to, &bytes);
            }
            Some(Step::Reduce { from, into }) => {
                let total = sum(&[self.bytes(from).to_vec(), self.bytes(into).to_vec()]);
                self.write(into, &total);
            }
        }
        true
    }
}

fn sum(arrays: &[Vec<u8>]) -> Vec<u8> {
    let column = |at: usize| arrays.iter().fold(0_u8, |sum, array| sum.wrapping_add(array[at]));
    (0..arrays[0].len()).map(column).collect()
}

/// Moves the oldest message of `sender` for which a receive is posted.
fn deliver(members: &mut [Member], sender: usize) -> bool {
    let matched = members[sender].sends.iter().enumerate().find_map(|(send, &(to, _))| {
        Some((send, members[to].receives.iter().position(|&(from, _)| from == sender)?))
    });
    let Some((send, receive)) = matched else { return false };
    let (to, data) = members[sender].sends.remove(send);
    let bytes = members[sender].bytes(data).to_vec();
    let (_, into) = members[to].receives.remove(receive);
    members[to].write(into, &bytes);
    true
}

/// Runs until nothing can move, with the `absent` member never starting.
fn run(members: &mut [Member], absent: Option<usize>) {
    let present = (0..members.len()).filter(|&rank| Some(rank) != absent);
    let mut step = |rank: usize| members[rank].advance() || deliver(members, rank);
    while present.clone().filter(|&rank| step(rank)).count() > 0 {}
}

fn group(pattern: Pattern, members: usize, block: usize) -> Vec<Member> {
    let mut random = fastrand::Rng::with_seed(6);
    let member = |rank| {
        let shape = Shape { rank, members, block, element: 4 };
        let (schedule, (input, output)) = (Schedule::new(pattern, shape), shape.sizes(pattern));
        let buffers = [input, output, schedule.scratch].map(|len| {
            let mut bytes = vec![0; len];
            random.fill(&mut bytes);
            bytes
        });
        let steps = schedule.steps.into_iter();
        Member { steps, buffers, sends: Vec::new(), receives: Vec::new(), waiting: false }
    };
    (0..members).map(member).collect()
}

fn patterns(root: usize) -> [Pattern; 9] {
    use Pattern::*;
    let [a, b, c, d] = [Broadcast, Reduce, Scatter, Gather].map(|pattern| pattern(root));
    [a, b, c, d, Barrier, AllToAll, AllReduce, AllGather, ReduceScatter]
}

fn check(pattern: Pattern, count: usize, block: usize) {
    let mut members = group(pattern, count, block);
    let [inputs, before] = [0, 1]
        .map(|at| members.iter().map(|member| member.buffers[at].clone()).collect::<Vec<_>>());
    run(&mut members, None);
    let total = std::cell::LazyCell::new(|| sum(&inputs));
    for (rank, member) in members.iter().enumerate() {
        let own = |array: &Vec<u8>| array[rank * block..][..block].to_vec();
        let expected = match pattern {
            Pattern::Barrier => Vec::new(),
            Pattern::Reduce(root) | Pattern::Gather(root) if root != rank => Vec::new(),
            Pattern::Broadcast(root) => before[root].clone(),
            Pattern::AllToAll => inputs.iter().flat_map(own).collect(),
            Pattern::AllReduce | Pattern::Reduce(_) => total.clone(),
            Pattern::AllGather | Pattern::Gather(_) => inputs.concat(),
            Pattern::ReduceScatter => own(&total),
            Pattern::Scatter(root) => own(&inputs[root]),
        };
        let finished = member.steps.len() + member.sends.len() + member.receives.len() == 0;
        assert!(finished && member.buffers[1] == expected, "{pattern:?} {rank}/{count} {block}");
    }
}

#[test]
fn every_pattern_is_right_for_any_group_and_root() {
    for members in 1..=18 {
        for root in 0..members {
            let distinct = if root == 0 { 9 } else { 4 };
            for pattern in patterns(root).into_iter().take(distinct) {
                check(pattern, members, 0);
                check(pattern, members, 12);
            }
        }
        check(Pattern::AllToAll, members, DIRECT_EXCHANGE_SIZE);
        check(Pattern::AllReduce, members, SPLIT_REDUCTION_SIZE + 4);
    }
}

#[test]
fn nobody_leaves_a_barrier_that_someone_has_not_entered() {
    for count in 2..=13 {
        for absent in 0..count {
            let mut members = group(Pattern::Barrier, count, 0);
            run(&mut members, Some(absent));
            assert!(members.iter().all(|member| member.waiting || member.steps.len() > 0));
        }
    }
}

#[test]
fn a_thousand_members_send_a_few_messages_each() {
    for pattern in patterns(7) {
        for rank in [0, 7, 8, 511, 999] {
            let steps = Schedule::new(pattern, Shape { rank, members: 1000, block: 8, element: 8 });
            let sends = steps.steps.iter().filter(|step| matches!(step, Step::Send { .. }));
            assert!(sends.count() <= 20, "{pattern:?}");
        }
    }
}
