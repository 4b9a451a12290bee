//! The memory of one collective operation: the program's buffers, and the library's own.

use super::Task;
use super::rewrite::Rewrite;
use super::schedule::{Buffer, Span};
use crate::error::{Error, Result};
use crate::object::buffer::{Buffers, BuffersMut};

pub struct Workspace {
    input: Buffers,
    output: BuffersMut,
    scratch: BuffersMut,
    /// What those of them that are not the program's point to.
    owned: Vec<Vec<u8>>,
}

impl Workspace {
    pub fn new(input: Buffers, output: BuffersMut) -> Self {
        Self { input, output, scratch: BuffersMut::default(), owned: Vec::new() }
    }

    /// For an operation of the library's own on eight bytes.
    pub fn of_word(input: [u8; 8]) -> Result<Self> {
        let mut this = Self::new(Buffers::default(), BuffersMut::default());
        this.adopt(Buffer::Input, input.into())?;
        this.adopt(Buffer::Output, input.into())?;
        Ok(this)
    }

    pub fn word(&self) -> Result<u64> {
        let mut bytes = [0; 8];
        self.output.read_at(0, &mut bytes)?;
        Ok(u64::from_ne_bytes(bytes))
    }

    pub fn len(&self, buffer: Buffer) -> usize {
        self.whole(buffer).len()
    }

    /// Whoever lends this to a send or a receive keeps the workspace until that has ended.
    pub fn span(&self, span: Span) -> Buffers {
        self.whole(span.buffer).slice(span.offset, span.len).apart()
    }

    /// As `span`, to be written. No schedule writes to its input.
    pub fn span_mut(&self, span: Span) -> BuffersMut {
        match span.buffer {
            Buffer::Input => unreachable!("a step writes to the input"),
            Buffer::Output => self.output.slice(span.offset, span.len).apart(),
            Buffer::Scratch => self.scratch.slice(span.offset, span.len),
        }
    }

    fn whole(&self, buffer: Buffer) -> &Buffers {
        match buffer {
            Buffer::Input => &self.input,
            Buffer::Output => &self.output,
            Buffer::Scratch => &self.scratch,
        }
    }

    fn adopt(&mut self, buffer: Buffer, mut bytes: Vec<u8>) -> Result<BuffersMut> {
        // SAFETY: `owned` keeps the bytes in place, and untouched, for as long as `span` requires.
        let memory = unsafe { Buffers::single(bytes.as_mut_ptr().cast(), bytes.len())?.into_mut() };
        match buffer {
            Buffer::Input => self.input = memory.clone().into(),
            Buffer::Output => self.output = memory.clone(),
            Buffer::Scratch => self.scratch = memory.clone(),
        }
        self.owned.push(bytes);
        Ok(memory)
    }

    /// Replaces one of the program's buffers with a copy.
    pub fn make_private(&mut self, buffer: Buffer) -> Result<()> {
        let mut copy = zeroed(self.len(buffer))?;
        self.whole(buffer).read_at(0, &mut copy)?;
        self.adopt(buffer, copy).map(drop)
    }

    /// Makes the scratch space, and parts an input from an output that shares its memory. That takes
    /// a copy, which must end before the first step.
    pub fn prepare(&mut self, scratch: usize) -> Result<Option<Rewrite>> {
        self.adopt(Buffer::Scratch, zeroed(scratch)?)?;
        let [input, output] =
            [&self.input, &self.output].map(|it| (it.start(), it.start() + it.len()));
        if input.0.max(output.0) >= input.1.min(output.1) {
            return Ok(None);
        }
        let shared = self.input.clone();
        let private = self.adopt(Buffer::Input, zeroed(shared.len())?)?;
        Ok(Some(Rewrite::new(shared, None, private)))
    }

    pub fn copy(&self, from: Span, to: Span) -> Rewrite {
        Rewrite::new(self.span(from), None, self.span_mut(to))
    }

    pub fn reduce(&self, from: Span, into: Span, task: Task) -> Rewrite {
        Rewrite::new(self.span(into), Some((self.span(from), task)), self.span_mut(into))
    }
}

fn zeroed(len: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(len).or(Err(Error::NOMEM))?;
    bytes.resize(len, 0);
    Ok(bytes)
}
