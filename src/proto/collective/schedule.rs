//! The algorithms, as lists of steps for one member. Nothing here moves data.
//!
//! Messages between two members match in the order of their steps.
#![forbid(unsafe_code)]

use std::iter::successors;

/// From this many bytes, an all-reduce splits the arithmetic among the members.
const SPLIT_REDUCTION_SIZE: usize = 16 << 10;
/// From this many bytes for each member, forwarding costs an all-to-all more than it saves.
const DIRECT_EXCHANGE_SIZE: usize = 512;
/// Members that a direct all-to-all exchanges with at once.
const EXCHANGE_WINDOW: usize = 16;

/// A collective operation. A root is a rank in the group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pattern {
    Barrier,
    /// The data is in `Buffer::Output` at every member, the root included.
    Broadcast(usize),
    AllToAll,
    AllReduce,
    AllGather,
    ReduceScatter,
    Reduce(usize),
    Scatter(usize),
    Gather(usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Buffer {
    Input,
    Output,
    Scratch,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    pub buffer: Buffer,
    pub offset: usize,
    pub len: usize,
}

/// `Wait` is for every send and receive so far. A schedule that has any ends with one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Send { to: usize, data: Span },
    Receive { from: usize, data: Span },
    Wait,
    Copy { from: Span, to: Span },
    Reduce { from: Span, into: Span },
}

/// One member's view of a call.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub rank: usize,
    pub members: usize,
    /// Bytes that one member contributes or gets: the call's count of elements.
    pub block: usize,
    pub element: usize,
}

impl Shape {
    /// The bytes that this member reads from its input and writes to its output.
    pub fn sizes(self, pattern: Pattern) -> (usize, usize) {
        let (one, all) = (self.block, self.block * self.members);
        let at_root = |root, size| if root == self.rank { size } else { 0 };
        match pattern {
            Pattern::Barrier => (0, 0),
            Pattern::Broadcast(_) => (0, one),
            Pattern::AllToAll => (all, all),
            Pattern::AllReduce => (one, one),
            Pattern::AllGather => (one, all),
            Pattern::ReduceScatter => (all, one),
            Pattern::Reduce(root) => (one, at_root(root, one)),
            Pattern::Scatter(root) => (at_root(root, all), one),
            Pattern::Gather(root) => (one, at_root(root, all)),
        }
    }

    fn ahead(self, distance: usize) -> usize {
        (self.rank + distance) % self.members
    }

    fn behind(self, distance: usize) -> usize {
        (self.rank + self.members - distance) % self.members
    }

    /// 1, 2, 4 and so on, below the number of members.
    fn doublings(self) -> impl Iterator<Item = usize> {
        successors(Some(1), |distance| Some(distance * 2)).take_while(move |&d| d < self.members)
    }

    /// The rounds of a circulant exchange, longest first: a distance, and the blocks that travel it.
    fn halvings(self) -> Vec<(usize, usize)> {
        let held = successors(Some(self.members), |held| Some(held.div_ceil(2)));
        held.take_while(|&held| held > 1).map(|held| (held.div_ceil(2), held / 2)).collect()
    }

    /// This member's place in the binomial tree under `root`.
    fn tree(self, root: usize) -> Tree {
        let place = self.behind(root);
        let reach = if place == 0 { self.members } else { 1 << place.trailing_zeros() };
        let size = reach.min(self.members - place);
        let children = self.doublings().take_while(|&distance| distance < size);
        Tree {
            parent: (place != 0).then(|| self.behind(reach)),
            size,
            children: children.map(|d| (self.ahead(d), d.min(size - d))).collect(),
        }
    }
}

struct Tree {
    parent: Option<usize>,
    /// The members under this one, itself included. Their ranks follow its own, cyclically.
    size: usize,
    /// Each child's rank and `size`, smallest first.
    children: Vec<(usize, usize)>,
}

impl Span {
    fn part(self, offset: usize, len: usize) -> Self {
        Self { offset: self.offset + offset, len, ..self }
    }
}

/// A span cut as evenly as its elements allow into blocks for `count` members from rank `first`.
#[derive(Clone, Copy)]
struct Blocks {
    span: Span,
    first: usize,
    count: usize,
    shape: Shape,
}

impl Blocks {
    /// The blocks of `count` members from `first`, in two pieces where the ranks wrap around.
    /// Both ends of a transfer cut at that place, so neither has to rotate its data.
    fn pieces(self, first: usize, count: usize) -> impl Iterator<Item = Span> {
        let Shape { members, element, .. } = self.shape;
        let elements = self.span.len / element;
        let (each, spare) = (elements / self.count, elements % self.count);
        let start = move |index: usize| (index * each + index.min(spare)) * element;
        let unwrapped = count.min(members - first);
        let runs = [(first, unwrapped), (0, count - unwrapped)];
        runs.into_iter().filter(|&(_, count)| count > 0).map(move |(first, count)| {
            let index = (first + members - self.first) % members;
            self.span.part(start(index), start(index + count) - start(index))
        })
    }

    fn of(self, rank: usize) -> Span {
        self.pieces(rank, 1).next().expect("one block is one piece")
    }
}

pub struct Schedule {
    pub steps: Vec<Step>,
    /// Bytes needed in `Buffer::Scratch`.
    pub scratch: usize,
    shape: Shape,
}

impl Schedule {
    pub fn new(pattern: Pattern, shape: Shape) -> Self {
        let mut this = Self { steps: Vec::new(), scratch: 0, shape };
        let (input, output) = shape.sizes(pattern);
        let input = Span { buffer: Buffer::Input, offset: 0, len: input };
        let output = Span { buffer: Buffer::Output, offset: 0, len: output };
        match pattern {
            Pattern::Barrier => this.barrier(output),
            Pattern::Broadcast(root) => this.broadcast(root, output),
            Pattern::AllToAll if shape.block < DIRECT_EXCHANGE_SIZE => {
                this.exchange_by_forwarding(this.blocks(input), this.blocks(output));
            }
            Pattern::AllToAll => this.exchange_directly(this.blocks(input), this.blocks(output)),
            Pattern::AllReduce => {
                this.copy(input, output);
                if shape.block < SPLIT_REDUCTION_SIZE {
                    this.reduce_by_doubling(output);
                } else {
                    this.reduce_own_block(this.blocks(output));
                    this.share_own_block(this.blocks(output));
                }
            }
            Pattern::AllGather => {
                this.copy(input, this.blocks(output).of(shape.rank));
                this.share_own_block(this.blocks(output));
            }
            Pattern::ReduceScatter => {
                let work = this.reserve(input.len);
                this.copy(input, work);
                this.reduce_own_block(this.blocks(work));
                this.copy(this.blocks(work).of(shape.rank), output);
            }
            Pattern::Reduce(root) => this.reduce(root, input, output),
            Pattern::Scatter(root) => this.scatter(root, input, output),
            Pattern::Gather(root) => this.gather(root, input, output),
        }
        this
    }

    fn reserve(&mut self, len: usize) -> Span {
        self.scratch += len;
        Span { buffer: Buffer::Scratch, offset: self.scratch - len, len }
    }

    /// A span with a block for every member.
    fn blocks(&self, span: Span) -> Blocks {
        Blocks { span, first: 0, count: self.shape.members, shape: self.shape }
    }

    fn send(&mut self, to: usize, pieces: impl IntoIterator<Item = Span>) {
        self.steps.extend(pieces.into_iter().map(|data| Step::Send { to, data }));
    }

    fn receive(&mut self, from: usize, pieces: impl IntoIterator<Item = Span>) {
        self.steps.extend(pieces.into_iter().map(|data| Step::Receive { from, data }));
    }

    fn wait(&mut self) {
        self.steps.push(Step::Wait);
    }

    fn exchange(&mut self, (to, outgoing): (usize, Span), (from, incoming): (usize, Span)) {
        self.receive(from, [incoming]);
        self.send(to, [outgoing]);
        self.wait();
    }

    fn copy(&mut self, from: Span, to: Span) {
        if from != to {
            self.steps.push(Step::Copy { from, to });
        }
    }

    fn absorb(&mut self, from: usize, incoming: Span, into: Span) {
        self.receive(from, [incoming]);
        self.wait();
        self.steps.push(Step::Reduce { from: incoming, into });
    }

    fn barrier(&mut self, nothing: Span) {
        let shape = self.shape;
        for distance in shape.doublings() {
            self.exchange((shape.ahead(distance), nothing), (shape.behind(distance), nothing));
        }
    }

    fn broadcast(&mut self, root: usize, data: Span) {
        let tree = self.shape.tree(root);
        if let Some(parent) = tree.parent {
            self.receive(parent, [data]);
            self.wait();
        }
        for &(child, _) in tree.children.iter().rev() {
            self.send(child, [data]);
        }
        self.wait();
    }

    fn reduce(&mut self, root: usize, input: Span, output: Span) {
        let tree = self.shape.tree(root);
        let total = match tree.parent {
            None => output,
            Some(_) if tree.size == 1 => input,
            Some(_) => self.reserve(input.len),
        };
        self.copy(input, total);
        let incoming = self.reserve(if tree.size == 1 { 0 } else { input.len });
        for (child, _) in tree.children {
            self.absorb(child, incoming, total);
        }
        if let Some(parent) = tree.parent {
            self.send(parent, [total]);
            self.wait();
        }
    }

    /// Where a member keeps the blocks of those under it: `all` at the root, `own` at a leaf.
    fn subtree(&mut self, tree: &Tree, all: Span, own: Span) -> Blocks {
        if tree.parent.is_none() {
            return self.blocks(all);
        }
        let span = if tree.size == 1 { own } else { self.reserve(own.len * tree.size) };
        Blocks { span, first: self.shape.rank, count: tree.size, shape: self.shape }
    }

    fn scatter(&mut self, root: usize, input: Span, output: Span) {
        let (rank, tree) = (self.shape.rank, self.shape.tree(root));
        let blocks = self.subtree(&tree, input, output);
        if let Some(parent) = tree.parent {
            self.receive(parent, blocks.pieces(rank, tree.size));
            self.wait();
        }
        for &(child, size) in tree.children.iter().rev() {
            self.send(child, blocks.pieces(child, size));
        }
        self.copy(blocks.of(rank), output);
        self.wait();
    }

    fn gather(&mut self, root: usize, input: Span, output: Span) {
        let (rank, tree) = (self.shape.rank, self.shape.tree(root));
        let blocks = self.subtree(&tree, output, input);
        for &(child, size) in &tree.children {
            self.receive(child, blocks.pieces(child, size));
        }
        self.copy(input, blocks.of(rank));
        self.wait();
        if let Some(parent) = tree.parent {
            self.send(parent, blocks.pieces(rank, tree.size));
            self.wait();
        }
    }

    /// Recursive doubling. Members past the largest power of two work through a partner.
    fn reduce_by_doubling(&mut self, total: Span) {
        let Shape { rank, members, .. } = self.shape;
        let core = 1 << members.ilog2();
        if rank >= core {
            self.send(rank - core, [total]);
            self.wait();
            self.receive(rank - core, [total]);
            return self.wait();
        }
        let incoming = self.reserve(total.len);
        if rank + core < members {
            self.absorb(rank + core, incoming, total);
        }
        for partner in self.shape.doublings().take_while(|&d| d < core).map(|d| rank ^ d) {
            self.exchange((partner, total), (partner, incoming));
            // Both put the lower rank's value first, so that they agree even on NaNs and zeros.
            let (into, from) = if rank < partner { (total, incoming) } else { (incoming, total) };
            self.steps.push(Step::Reduce { from, into });
            self.copy(into, total);
        }
        if rank + core < members {
            self.send(rank + core, [total]);
            self.wait();
        }
    }

    /// Leaves in each member's own block the reduction of that block over all members.
    fn reduce_own_block(&mut self, work: Blocks) {
        let shape = self.shape;
        let largest_block = work.of(0).len;
        let staging = self.reserve(largest_block * (shape.members / 2));
        for (distance, count) in shape.halvings() {
            let (mut used, mut reductions) = (0, Vec::new());
            for into in work.pieces(shape.rank, count) {
                let from = staging.part(used, into.len);
                used += into.len;
                self.receive(shape.behind(distance), [from]);
                reductions.push(Step::Reduce { from, into });
            }
            self.send(shape.ahead(distance), work.pieces(shape.ahead(distance), count));
            self.wait();
            self.steps.extend(reductions);
        }
    }

    /// Gives every member's own block to all: `reduce_own_block` backwards.
    fn share_own_block(&mut self, blocks: Blocks) {
        let shape = self.shape;
        for (distance, count) in shape.halvings().into_iter().rev() {
            self.receive(shape.ahead(distance), blocks.pieces(shape.ahead(distance), count));
            self.send(shape.behind(distance), blocks.pieces(shape.rank, count));
            self.wait();
        }
    }

    /// Bruck's algorithm: a block hops by each power of two in the distance to its destination.
    fn exchange_by_forwarding(&mut self, input: Blocks, output: Blocks) {
        let shape @ Shape { members, block, .. } = self.shape;
        // A block that travels `distance` waits, at each stop, where the one from that far ends up.
        let slot = |distance| output.of(shape.behind(distance));
        for distance in 0..members {
            self.copy(input.of(shape.ahead(distance)), slot(distance));
        }
        let [outgoing, incoming] = [(); 2].map(|()| self.reserve(block * (members / 2)));
        for hop in shape.doublings() {
            let moving: Vec<_> = (0..members).filter(|far| far & hop != 0).map(slot).collect();
            for (index, &slot) in moving.iter().enumerate() {
                self.copy(slot, outgoing.part(index * block, block));
            }
            let [sent, received] =
                [outgoing, incoming].map(|all| all.part(0, moving.len() * block));
            self.exchange((shape.ahead(hop), sent), (shape.behind(hop), received));
            for (index, &slot) in moving.iter().enumerate() {
                self.copy(incoming.part(index * block, block), slot);
            }
        }
    }

    fn exchange_directly(&mut self, input: Blocks, output: Blocks) {
        let shape = self.shape;
        self.copy(input.of(shape.rank), output.of(shape.rank));
        for distance in 1..shape.members {
            self.receive(shape.behind(distance), [output.of(shape.behind(distance))]);
            self.send(shape.ahead(distance), [input.of(shape.ahead(distance))]);
            if distance % EXCHANGE_WINDOW == 0 {
                self.wait();
            }
        }
        self.wait();
    }
}

#[cfg(test)]
mod tests;
