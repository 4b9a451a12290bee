//! Both queues against plain lists.

use fastrand::Rng;

use super::*;

fn label(random: &mut Rng) -> Label {
    Label { tag: random.u64(..64), source: random.u32(..3) }
}

/// More masks than `Unexpected` keeps indexes for.
fn pattern(random: &mut Rng) -> Pattern {
    let ignore = random.choice([0, 0, 0, 0, 1, 2, 4, 7, 48, u64::MAX]).unwrap();
    let Label { tag, source } = label(random);
    Pattern::new(tag, ignore, if random.bool() { source } else { ANY_SOURCE })
}

/// The share of steps that add an entry, so that the lists grow deep and drain again.
fn growth(step: usize) -> f32 {
    if step % 1000 < 400 { 0.8 } else { 0.15 }
}

#[test]
fn a_message_takes_the_oldest_receive_that_accepts_it() {
    for seed in 0..8 {
        let mut random = Rng::with_seed(seed);
        let (mut posted, mut model) = (Posted::<usize, usize>::default(), Vec::new());
        for step in 0..4000 {
            if random.f32() < growth(step) {
                let pattern = pattern(&mut random);
                model.push((pattern, step));
                if random.u8(..8) == 0 {
                    posted.push(pattern, step);
                } else {
                    posted.push_plain(pattern, step);
                }
            } else if random.u8(..4) == 0 && !model.is_empty() {
                let (_, cancelled) = model.remove(random.usize(..model.len()));
                let (id, ..) = posted.iter().find(|entry| *entry.2 == cancelled).unwrap();
                assert_eq!(posted.remove(id), cancelled);
            } else {
                let label = label(&mut random);
                let expected = model.iter().position(|entry| entry.0.accepts(label));
                let first = match random.bool() {
                    true => posted.take_first(label, |_| true),
                    false => posted.with_line(|line| line.take(label, |_| true).copied()),
                };
                let found = first.or_else(|| posted.find(label).map(|id| posted.remove(id)));
                assert_eq!(found, expected.map(|place| model.remove(place).1), "seed {seed}");
            }
        }
    }
}

#[test]
fn a_receive_takes_the_oldest_message_that_it_accepts() {
    for seed in 0..8 {
        let mut random = Rng::with_seed(seed);
        let (mut waiting, mut model) =
            (Unexpected::default(), Vec::<(Label, usize, NodeId)>::new());
        let mut hidden = Vec::new();
        for step in 0..4000 {
            if random.f32() < growth(step) {
                let label = label(&mut random);
                model.push((label, step, waiting.push(label, step)));
            } else if random.u8(..4) == 0 && !model.is_empty() {
                let (_, message, id) = model.remove(random.usize(..model.len()));
                waiting.hide(id);
                hidden.push((message, id));
            } else if random.u8(..8) == 0 && !hidden.is_empty() {
                assert_eq!(waiting.iter().count(), model.len() + hidden.len());
                let (message, id) = hidden.swap_remove(random.usize(..hidden.len()));
                assert!(waiting.is_hidden(id));
                assert_eq!(waiting.remove(id), message);
            } else {
                let pattern = pattern(&mut random);
                let expected = model.iter().position(|entry| pattern.accepts(entry.0));
                let found = waiting.find(pattern).map(|id| waiting.remove(id));
                assert_eq!(found, expected.map(|place| model.remove(place).1), "seed {seed}");
            }
        }
    }
}
